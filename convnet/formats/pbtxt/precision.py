"""Says what `Model.precision`, and the precision `auto`, mean on a device."""

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.values import Precision
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from cudamat.runtime.gpu import Gpu, Tier
from cudamat.runtime.memory import Device


def precision_on(device: Device, model: schema.Model) -> Precision:
    name = enum_name(model, "precision") if device.is_gpu else "FLOAT32"
    return Precision({"BFLOAT16": BFLOAT16, "FLOAT16": FLOAT16}.get(name, FLOAT32), name == "TF32")


def stated_precision(device: Device, network: Network) -> Precision | None:
    """Returns the precision of the network's inference, or None if `auto` has yet to choose it."""
    return None if network.has_auto_precision and device.is_gpu else precision_on(device, network.model)


def has_tensor_cores(device: Device) -> bool:
    """Returns whether the kernels that the device may run multiply 16-bit types on tensor cores."""
    return isinstance(device, Gpu) and Tier.MMA in device.allowed_tiers


def leaves_tensor_cores_idle(device: Device, precision: Precision) -> bool:
    return has_tensor_cores(device) and precision == Precision()
