"""Matrices on the GPU, or on the CPU where there is none, with the API of the original cudamat."""

from cudamat.cudamat import *  # noqa: F403
from cudamat.cudamat import __all__ as __all__
