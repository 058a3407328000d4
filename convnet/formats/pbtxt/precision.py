"""Says what `Model.precision`, and the precision `auto`, mean on a device."""

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.values import Precision
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from cudamat.runtime.memory import Device


def precision_on(device: Device, model: schema.Model) -> Precision:
    name = enum_name(model, "precision") if device.is_gpu else "FLOAT32"
    return Precision({"BFLOAT16": BFLOAT16, "FLOAT16": FLOAT16}.get(name, FLOAT32), name == "TF32")


def stated_precision(device: Device, network: Network) -> Precision | None:
    """Returns the precision of the network's inference, or None if `auto` has yet to choose it."""
    return None if network.has_auto_precision and device.is_gpu else precision_on(device, network.model)


def leaves_tensor_cores_idle(device: Device, precision: Precision) -> bool:
    return has_tensor_cores(device, FLOAT16) and precision == Precision()
