"""Joins, reshapes and multiplies matrices as NumPy does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cudamat.matrix import functions
from cudamat.matrix.array_like.conversion import (
    MATRICES,
    UnsupportedError,
    as_matrices,
    device_of,
    shape_error,
    transposed,
    uploaded,
)
from cudamat.matrix.array_like.reductions import plain_axis
from cudamat.matrix.operands import blank, count_of, view_of

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix


def matmul(a: Any, b: Any) -> CUDAMatrix:
    """Returns a @ b. An array with one axis is a row on the left, and a column on the right."""
    if not all(isinstance(own, MATRICES) or (isinstance(own, np.ndarray | list) and np.ndim(own)) for own in (a, b)):
        raise UnsupportedError("A matmul takes two matrices or arrays.")
    device = device_of((a, b))
    a = a if isinstance(a, MATRICES) else uploaded(a, device)
    b = b if isinstance(b, MATRICES) else uploaded(np.transpose(b), device).T
    return functions.dot(a, b)


def outer(a: Any, b: Any) -> CUDAMatrix:
    left, right = map(ravel, as_matrices(a, b))
    return transposed(left) * right


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    if axes is not None and (len(axes) != 2 or plain_axis(tuple(axes)) is not None):
        raise ValueError(f"The axes must be 0 and 1 in some order, not {axes!r}.")
    return a if axes is not None and axes[0] % 2 == 0 else a.T


def reshape(a: Any, shape: Any, order: str = "C") -> CUDAMatrix:
    """Returns a copy with another shape. The method of that name works in place, and in Fortran order."""
    if order not in ("C", "F") or np.size(shape) > 2:
        raise UnsupportedError("The device reshapes to one or two axes, in C or Fortran order.")
    (x,) = as_matrices(a)
    rows, columns = (1, 1, *np.broadcast_to(0, count_of(x)).reshape(shape).shape)[-2:]
    result = view_of(x.copy(), (rows, columns)) if order == "F" else transposed(view_of(x.transpose(), (columns, rows)))
    result._is_mask = x._is_mask
    return result


def ravel(a: Any, order: str = "C") -> CUDAMatrix:
    return reshape(a, -1, order)


def concatenate(arrays: Sequence[Any], /, axis: int | None = 0) -> CUDAMatrix:
    parts = as_matrices(*arrays)
    if (axis := plain_axis(axis)) is None:
        parts, axis = [*map(ravel, parts)], 1
    if len({part.shape[1 - axis] for part in parts}) > 1:
        raise shape_error(f"Cannot join {' and '.join(str(part.shape) for part in parts)} along axis {axis}.")
    length, other = sum(part.shape[axis] for part in parts), parts[0].shape[1 - axis]
    result, start = blank(parts[0], (other, length) if axis else (length, other)), 0
    for part in parts:
        span = slice(start, start := start + part.shape[axis])
        result[(..., span) if axis else span] = part
    return result


def vstack(tup: Sequence[Any]) -> CUDAMatrix:
    return concatenate(tup, 0)


def hstack(tup: Sequence[Any]) -> CUDAMatrix:
    return concatenate(tup, 1)
