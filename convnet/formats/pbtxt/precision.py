"""What `Model.precision` means on a device."""

from typing import NamedTuple

from convnet.formats.pbtxt.schema import Config, enum_name
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from cudamat.runtime.gpu import Gpu, Tier
from cudamat.runtime.memory import Device


class Precision(NamedTuple):
    """`dtype` is that of activations, their gradients, and the weights that they meet."""

    dtype: DType = FLOAT32
    tf32: bool = False

    def __str__(self) -> str:
        return "tf32" if self.tf32 else self.dtype.name


def precision_on(device: Device, model: Config) -> Precision:
    name = enum_name(model, "precision") if device.is_gpu else "FLOAT32"
    return Precision({"BFLOAT16": BFLOAT16, "FLOAT16": FLOAT16}.get(name, FLOAT32), name == "TF32")


def leaves_tensor_cores_idle(device: Device, precision: Precision) -> bool:
    return isinstance(device, Gpu) and Tier.MMA in device.chip.tiers and precision == Precision()
