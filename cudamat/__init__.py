"""Provides matrices on the GPU, or on the CPU where there is none, with upstream cudamat's API."""

import importlib
import importlib.util
from types import ModuleType

if not importlib.util.find_spec("cudamat.matrix.cudamatrix"):
    raise ImportError(
        f"{__path__[0]} is source that has not been built; start Python in another folder to use an installed copy, "
        "or run `pip install -e .` in the project's folder"
    )

from cudamat import learn as learn
from cudamat.cudamat import *  # noqa: F403
from cudamat.cudamat import __all__ as _upstream_names
from cudamat.cudamat import _cudamat as _cudamat
from cudamat.cudamat import ct as ct
from cudamat.learn import *  # noqa: F403

# These are not in `__all__`, so that `from cudamat import *` does not hide NumPy's functions of the same names.
from cudamat.matrix.array_like.creation import (  # noqa: F401
    arange,
    array,
    asarray,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)

__all__ = [*_upstream_names, *learn.__all__]


def __getattr__(name: str) -> ModuleType:
    """Imports the other modules of Toronto's fork on first access."""
    if name in ("cudamat_conv", "cudamat_conv_gemm", "gpu_lock", "gpu_lock2"):
        return importlib.import_module(f"cudamat.{name}")
    raise AttributeError(f"module 'cudamat' has no attribute '{name}'")
