"""Says what `Model.precision` means on a device."""

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.values import Precision
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from cudamat.runtime.gpu import Gpu, Tier
from cudamat.runtime.memory import Device


def precision_on(device: Device, model: schema.Model) -> Precision:
    name = enum_name(model, "precision") if device.is_gpu else "FLOAT32"
    return Precision({"BFLOAT16": BFLOAT16, "FLOAT16": FLOAT16}.get(name, FLOAT32), name == "TF32")


def leaves_tensor_cores_idle(device: Device, precision: Precision) -> bool:
    return isinstance(device, Gpu) and Tier.MMA in device.chip.tiers and precision == Precision()
