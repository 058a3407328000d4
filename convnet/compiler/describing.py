"""Describes where a network runs."""

from convnet.formats.pbtxt.precision import gains_from_16_bits
from convnet.ir.values import Precision
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime.dtypes import BFLOAT16
from cudamat.runtime.memory import Device


def describe_device(device: Device, precision: Precision | None, faster: str | None = None) -> str:
    """Names the device and the precision. If 16 bits are much faster, it suggests `faster`, or the device's best type.

    A precision of None stands for `auto`, which reports its own choice.
    """
    if not precision:
        return f"Running on {device}."
    faster = faster or ("bfloat16" if has_tensor_cores(device, BFLOAT16) else "float16")
    hint = f" Its tensor cores are several times faster in 16 bits: try --precision {faster}."
    return f"Running on {device} in {precision}.{hint if gains_from_16_bits(device, precision) else ''}"
