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
    is_auto = (network.has_auto_precision and device.is_gpu) or replaces_bfloat16(device, network.model)
    return None if is_auto else precision_on(device, network.model)


def unchecked_precision(device: Device, model: schema.Model) -> Precision:
    """Returns the precision of training and of timings, where no check against float32 can run."""
    return Precision(FLOAT16) if replaces_bfloat16(device, model) else precision_on(device, model)


def scales_loss(device: Device, model: schema.Model) -> bool:
    """Returns whether training uses loss scaling. The CPU does for FLOAT16, so that a run can change devices."""
    return enum_name(model, "precision") == "FLOAT16" or replaces_bfloat16(device, model)


def replaces_bfloat16(device: Device, model: schema.Model) -> bool:
    """Returns whether the model asks for bfloat16 on a GPU whose tensor cores take only float16."""
    has_only_float16 = has_tensor_cores(device, FLOAT16) and not has_tensor_cores(device, BFLOAT16)
    return has_only_float16 and enum_name(model, "precision") == "BFLOAT16"


def gains_from_16_bits(device: Device, precision: Precision) -> bool:
    """Returns whether the device has 16-bit tensor cores, and the precision is float32 or one that they do not take."""
    is_on_tensor_cores = precision != Precision() and has_tensor_cores(device, precision.dtype)
    return has_tensor_cores(device, FLOAT16) and not is_on_tensor_cores
