"""Provides upstream cudamat's `cudamat.learn`."""

from cudamat.matrix import errors
from cudamat.matrix.cudamatrix import CUDAMatrix

__all__ = ["mult_by_sigmoid_deriv"]


def mult_by_sigmoid_deriv(target: CUDAMatrix, acts: CUDAMatrix) -> None:
    """Sets target = target * acts * (1 - acts)."""
    if isinstance(acts, CUDAMatrix) and isinstance(target, CUDAMatrix) and target._transposed != acts._transposed:
        raise errors.generate_exception(errors.TRANSPOSED)
    CUDAMatrix.apply_logistic_deriv(target, acts)
