"""Makes checked calls into the CUDA driver. Importing this module needs the `cuda` extra, but no driver."""

from typing import Any

from cuda.bindings import driver as cu

from cudamat.runtime.errors import DeviceError, DriverOutOfMemoryError, ForkError
from cudamat.runtime.processes import is_forked

__all__ = ["ADD_EDGES", "call", "cu", "entry_point", "fail"]

# CUDA 12's function of the plain name takes no edge data. Either one needs a driver for CUDA 12.3.
ADD_EDGES = "cuGraphAddDependencies" if cu.CUDA_VERSION >= 13000 else "cuGraphAddDependencies_v2"


def fail(status: int, function: str) -> None:
    """Raises the exception for a driver status, and records its text for `get_last_cuda_error`."""
    _, text = cu.cuGetErrorString(cu.CUresult(status))
    DeviceError.last_cuda_error = (text or b"unknown error").decode()
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED and is_forked():
        raise ForkError(
            "CUDA was initialized before this process was forked, so it cannot use a GPU. Start workers with "
            "multiprocessing's 'spawn' or 'forkserver' method, or fork before the first use of a GPU."
        )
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
