"""Describes where a network runs."""

from convnet.formats.pbtxt.precision import leaves_tensor_cores_idle
from convnet.ir.values import Precision
from cudamat.runtime.memory import Device


def describe_device(device: Device, precision: Precision | None, faster: str = "bfloat16") -> str:
    """Names the device and the precision, and suggests the `faster` precision if the tensor cores are unused.

    A precision of None stands for `auto`, which reports its own choice.
    """
    if not precision:
        return f"Running on {device}."
    hint = f" Its tensor cores are several times faster: try --precision {faster}."
    return f"Running on {device} in {precision}.{hint if leaves_tensor_cores_idle(device, precision) else ''}"
