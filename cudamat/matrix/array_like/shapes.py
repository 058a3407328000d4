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
    is_vector,
    marked,
    oriented,
    shape_error,
    stored,
    transposed,
    uploaded,
)
from cudamat.matrix.array_like.reductions import plain_axis
from cudamat.matrix.operands import blank, count_of, view_of

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix


def matmul(a: Any, b: Any) -> Any:
    """Returns the product. A vector is a row on the left and a column on the right, and two vectors give a number."""
    if not all(isinstance(own, MATRICES) or (isinstance(own, np.ndarray | list) and np.ndim(own)) for own in (a, b)):
        raise UnsupportedError("A matmul takes two matrices or arrays.")
    a, b = (own if isinstance(own, MATRICES) else uploaded(own, device_of((a, b))) for own in (a, b))
    a, b = (
        oriented(as_matrices(own)[0], is_right) if is_vector(own) else own for own, is_right in ((a, False), (b, True))
    )
    if a.shape[1] != b.shape[0]:
        raise shape_error(f"Cannot multiply {a.shape} by {b.shape}.")
    product = marked(functions.dot(a, b), is_vector(a) or is_vector(b))
    return product[0] if is_vector(a) and is_vector(b) else product


def operator_matmul(a: Any, b: Any) -> Any:
    """Returns a @ b. That is `cudamat.dot` for matrices whose shapes fit, even vectors, and after `set_trans`."""
    are_matrices = isinstance(a, MATRICES) and isinstance(b, MATRICES)
    if not are_matrices:
        return matmul(a, b)
    left, right = stored(a), stored(b)
    if left._transposed or right._transposed:
        return functions.dot(a, b)
    if a.shape[1] != b.shape[0]:
        return matmul(a, b)
    product = functions.dot(a, b)
    product._is_vector = (left._is_vector or right._is_vector) and 1 in product.shape
    return product


def outer(a: Any, b: Any) -> CUDAMatrix:
    left, right = map(_as_row, as_matrices(a, b))
    return marked(transposed(left), False) * marked(right, False)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    if axes is not None and (len(axes) != 2 or plain_axis(tuple(axes)) is not None):
        raise ValueError(f"The axes must be 0 and 1 in some order, not {axes!r}.")
    return a if axes is not None and axes[0] % 2 == 0 else a.T


def reshape(a: Any, shape: Any, order: str = "C") -> CUDAMatrix:
    """Returns a copy with another shape. The method of that name works in place, and in Fortran order."""
    if order not in ("C", "F") or np.size(shape) > 2:
        raise UnsupportedError("The device reshapes to one or two axes, in C or Fortran order.")
    (x,) = as_matrices(a)
    sizes = np.broadcast_to(0, count_of(x)).reshape(shape).shape
    rows, columns = (1, 1, *sizes)[-2:]
    result = view_of(x.copy(), (rows, columns)) if order == "F" else transposed(view_of(x.transpose(), (columns, rows)))
    return marked(result, len(sizes) < 2, x._is_mask)


def ravel(a: Any, order: str = "C") -> CUDAMatrix:
    """Returns a copy of the elements as a vector."""
    return reshape(a, -1, order)


def concatenate(arrays: Sequence[Any], /, axis: int | None = 0) -> CUDAMatrix:
    parts = as_matrices(*arrays)
    if is_flat := axis is None or all(map(is_vector, parts)):
        parts, axis = [*map(_as_row, parts)], 1
    axis = plain_axis(axis) or 0
    if len({part.shape[1 - axis] for part in parts}) > 1:
        raise shape_error(f"Cannot join {' and '.join(str(part.shape) for part in parts)} along axis {axis}.")
    length, other = sum(part.shape[axis] for part in parts), parts[0].shape[1 - axis]
    result, start = blank(parts[0], (other, length) if axis else (length, other)), 0
    for part in parts:
        span = slice(start, start := start + part.shape[axis])
        result[(..., span) if axis else span] = part
    return marked(result, is_flat, all(part._is_mask for part in parts))


def vstack(tup: Sequence[Any]) -> CUDAMatrix:
    parts = as_matrices(*tup)
    return concatenate([marked(_as_row(own), False, own._is_mask) if own._is_vector else own for own in parts], 0)


def hstack(tup: Sequence[Any]) -> CUDAMatrix:
    return concatenate(tup, 1)


def _as_row(x: CUDAMatrix) -> CUDAMatrix:
    """Works like `ravel`, but returns a view of a row or a column."""
    return marked(view_of(x, (1, count_of(x))), True, x._is_mask) if 1 in x.shape else ravel(x)
