"""Decides whether an op multiplies on tensor cores."""

from cudamat.runtime.chips import Tier
from cudamat.runtime.dtypes import DType
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.memory import Device


def has_tensor_cores(device: Device, dtype: DType) -> bool:
    """Returns whether the tiers that the device may run multiply `dtype` on tensor cores. Float32 stands for TF32."""
    return isinstance(device, Gpu) and Tier.MMA in device.allowed_tiers and dtype in device.chip.tensor_core_dtypes
