"""Creates matrices as NumPy creates arrays. Whatever would have one axis there is a row."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cudamat.matrix import storage
from cudamat.matrix.array_like.conversion import (
    MATRICES,
    as_matrices,
    device_of,
    is_vector,
    marked,
    shape_error,
    uploaded,
)
from cudamat.matrix.array_like.reductions import require_float32
from cudamat.matrix.array_like.shapes import vstack
from cudamat.matrix.operands import Shape
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Device

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix


def array(values: Any, dtype: Any = None) -> CUDAMatrix:
    """Returns a new matrix with the values of a matrix, an array or nested lists."""
    require_float32(dtype)
    if isinstance(values, list | tuple) and values and all(map(is_vector, values)):
        return vstack(values)
    if not isinstance(values, MATRICES):
        return uploaded(values, storage.use_device())
    (matrix,) = as_matrices(values)
    return matrix.copy() if matrix is values or 1 in matrix.shape else matrix  # Any other `T` has just been copied.


def asarray(values: Any, dtype: Any = None) -> CUDAMatrix:
    """Works like `array`, but returns a matrix as it is."""
    require_float32(dtype)
    return values if isinstance(values, storage.matrix_class) else array(values)


def full(shape: int | Sequence[int], fill_value: Any, dtype: Any = None) -> CUDAMatrix:
    """Returns a new matrix that is filled with a value."""
    return marked(_filled(storage.use_device(), as_shape(shape), fill_value, dtype), np.size(shape) < 2)


def zeros(shape: int | Sequence[int], dtype: Any = None) -> CUDAMatrix:
    """Returns a new matrix of zeros."""
    return full(shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: Any = None) -> CUDAMatrix:
    """Returns a new matrix of ones."""
    return full(shape, 1, dtype)


def full_like(a: Any, fill_value: Any, dtype: Any = None) -> CUDAMatrix:
    """Returns a new matrix of `a`'s shape that is filled with a value."""
    return marked(_filled(device_of([a]), as_shape(np.shape(a)), fill_value, dtype), is_vector(a) or np.ndim(a) < 2)


def zeros_like(a: Any, dtype: Any = None) -> CUDAMatrix:
    """Returns a new matrix of zeros with `a`'s shape."""
    return full_like(a, 0, dtype)


def ones_like(a: Any, dtype: Any = None) -> CUDAMatrix:
    """Returns a new matrix of ones with `a`'s shape."""
    return full_like(a, 1, dtype)


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> CUDAMatrix:
    """Returns a new matrix with ones on diagonal `k`, and zeros elsewhere."""
    result = zeros((N, N if M is None else M), dtype)
    rows = np.arange(max(-k, 0), min(N, result.shape[1] - k))
    result[rows, rows + k] = 1
    return result


def arange(*limits: float, dtype: Any = None, **keywords: float) -> CUDAMatrix:
    """Returns a row with the values of `np.arange`."""
    return array(np.arange(*limits, **keywords), dtype)  # type: ignore[call-overload]


def linspace(start: float, stop: float, num: int = 50, endpoint: bool = True, dtype: Any = None) -> CUDAMatrix:
    """Returns a row with the values of `np.linspace`."""
    return array(np.linspace(start, stop, num, endpoint), dtype)


def as_shape(shape: Any) -> Shape:
    sizes = [operator.index(size) for size in (shape if np.ndim(shape) else [shape])]
    if len(sizes) > 2 or min(sizes, default=0) < 0:
        raise shape_error(f"A CUDAMatrix has two axes, and cannot have shape {shape}.")
    rows, columns = [1, 1, *sizes][-2:]
    return rows, columns


def _filled(device: Device, shape: Shape, value: Any, dtype: Any) -> CUDAMatrix:
    require_float32(dtype)
    result = storage.matrix_on(device.empty((shape[0] * shape[1],), FLOAT32), shape)
    if isinstance(value, int | float):
        return result.assign(value)
    result[...] = value
    return result
