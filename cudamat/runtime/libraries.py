"""Finds NVIDIA's libraries, which exist for CUDA 12 and for CUDA 13. Importing this module needs none of them."""

import contextlib
import ctypes
import importlib.util
import sys
from pathlib import Path

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
CUDA_12_FILES = {"nvrtc": "cuda_nvrtc/lib/libnvrtc.so.12", "cublas": "cublas/lib/libcublas.so.12"}


def driver_version() -> int:
    """Returns 12040 for a driver of CUDA 12.4, and 0 without a driver. It does not initialize CUDA."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return version.value


def prefers_cuda_12() -> bool:
    """Returns whether the driver cannot run CUDA 13, or CUDA 12's wheels are installed without CUDA 13's bindings."""
    if 0 < driver_version() < 13000:
        return True
    if not wheel_file(CUDA_12_FILES["nvrtc"]):
        return False
    from importlib import metadata

    bindings = next(iter(metadata.distributions(name="cuda-bindings")), None)
    return bindings is None or bindings.version.startswith("12.")


def wheel_file(name: str) -> Path | None:
    """Returns a file or folder that one of NVIDIA's wheels installed, by its path within the package `nvidia`."""
    package = importlib.util.find_spec("nvidia")
    paths = (Path(root, name) for root in (package and package.submodule_search_locations) or ())
    return next((path for path in paths if path.exists()), None)


def path_of(name: str) -> str | None:
    """Returns the path of the library `nvrtc`, `cublas` or `nccl`, or None if it is not installed."""
    # Given both, cuda-pathfinder takes CUDA 13's library whatever the driver.
    if name in CUDA_12_FILES and prefers_cuda_12() and (path := wheel_file(CUDA_12_FILES[name])):
        return str(path)
    try:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    except ImportError:
        return None
    try:
        return load_nvidia_dynamic_lib(name).abs_path
    except DynamicLibNotFoundError:
        return None


def dotted(version: int) -> str:
    """Returns "9.19.1" for 91901, as cuBLAS, cuDNN and NCCL number their versions."""
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
