"""Exports `gpu_lock2` under its older name."""

from cudamat.gpu_lock2 import *  # noqa: F403
from cudamat.gpu_lock2 import __all__ as __all__
