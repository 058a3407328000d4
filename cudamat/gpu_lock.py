"""The older name of `gpu_lock2`."""

from cudamat.gpu_lock2 import *  # noqa: F403
from cudamat.gpu_lock2 import __all__ as __all__
