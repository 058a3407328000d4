"""Matrices on the GPU, or on the CPU where there is none, with the API of the original cudamat."""

import importlib
from types import ModuleType

from cudamat import learn as learn
from cudamat.cudamat import *  # noqa: F403
from cudamat.cudamat import __all__ as __all__
from cudamat.cudamat import _cudamat as _cudamat
from cudamat.cudamat import ct as ct


def __getattr__(name: str) -> ModuleType:
    """The fork's other modules load when they are first named."""
    if name in ("cudamat_conv", "cudamat_conv_gemm", "gpu_lock", "gpu_lock2"):
        return importlib.import_module(f"cudamat.{name}")
    raise AttributeError(f"module 'cudamat' has no attribute '{name}'")
