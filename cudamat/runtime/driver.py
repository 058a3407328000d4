"""Makes checked calls into the CUDA driver. Importing this module needs the `cuda` extra, but no driver."""

from typing import Any

from cuda.bindings import driver as cu

from cudamat.runtime.errors import DeviceError, DriverOutOfMemoryError

__all__ = ["call", "cu", "entry_point", "fail"]


def fail(status: int, function: str) -> None:
    """Raises the exception for a driver status, and records its text for `get_last_cuda_error`."""
    _, text = cu.cuGetErrorString(cu.CUresult(status))
    DeviceError.last_cuda_error = (text or b"unknown error").decode()
    kind = DriverOutOfMemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    raise kind(f"CUDA error: {DeviceError.last_cuda_error} (code {int(status)}, in {function})")


def call(function: str, *arguments: Any) -> Any:
    """Calls a driver function by name and returns its results: nothing, one, or a list."""
    status, *results = getattr(cu, function)(*arguments)
    if status:
        fail(status, function)
    return results[0] if len(results) == 1 else results


def entry_point(function: str) -> int:
    address, _ = call("cuGetProcAddress", function.encode(), 12000, 0)
    if not address:
        raise DeviceError(f"The NVIDIA driver lacks {function}; update the driver.")
    return int(address)
