"""Computes NumPy's reductions. An axis leaves a row or a column, and no axis gives a number on the host."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from cudamat.matrix import functions
from cudamat.matrix.array_like.conversion import (
    UnsupportedError,
    as_matrices,
    expanded,
    is_vector,
    marked,
    oriented,
    shape_error,
    transposed,
)
from cudamat.matrix.array_like.ufuncs import compute
from cudamat.matrix.operands import count_of, view_of
from cudamat.matrix.storage import Transposition

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix

Axis = int | tuple[int, ...] | None


def sum(a: Any, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """Returns the sum along an axis, or of all elements."""
    require_float32(dtype)
    return _reduce(lambda x, axis: x.sum(axis), a, axis, out, keepdims)


def mean(a: Any, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """Returns the mean along an axis, or of all elements."""
    require_float32(dtype)
    return _reduce(_mean, a, axis, out, keepdims)


def var(a: Any, axis: Axis = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False) -> Any:
    """Returns the variance along an axis, or of all elements."""
    require_float32(dtype)
    return _reduce(functools.partial(_variance, ddof=ddof), a, axis, out, keepdims)


def std(a: Any, axis: Axis = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False) -> Any:
    """Returns the standard deviation along an axis, or of all elements."""
    require_float32(dtype)
    return _reduce(lambda x, axis: _variance(x, axis, ddof) ** 0.5, a, axis, out, keepdims)


def max(a: Any, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Any:
    """Returns the maximum along an axis, or of all elements. A NaN makes it NaN."""
    return _reduce(functools.partial(_extreme, is_largest=True), a, axis, out, keepdims)


def min(a: Any, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Any:
    """Returns the minimum along an axis, or of all elements. A NaN makes it NaN."""
    return _reduce(functools.partial(_extreme, is_largest=False), a, axis, out, keepdims)


def argmax(a: Any, axis: Axis = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """Returns the index of the first maximum. Without an axis, the elements count row by row."""
    return _position(a, axis, out, keepdims, is_largest=True)


def argmin(a: Any, axis: Axis = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """Returns the index of the first minimum. Without an axis, the elements count row by row."""
    return _position(a, axis, out, keepdims, is_largest=False)


def count_nonzero(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    counts = sum(compute("not_equal", a, 0), axis, keepdims=keepdims)
    return np.int64(counts) if isinstance(counts, float) else counts


def any(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """Returns whether any element is nonzero, along an axis or in all."""
    return count_nonzero(a, axis, keepdims=keepdims) > 0


def all(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """Returns whether every element is nonzero, along an axis or in all."""
    return count_nonzero(compute("equal", a, 0), axis, keepdims=keepdims) == 0


def norm(x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    if ord not in (None, "fro" if axis is None and not is_vector(x) else 2):
        raise UnsupportedError(f"The device has only the Euclidean norm, not that of order {ord}.")
    return _reduce(lambda x, axis: x.euclid_norm() if axis is None else x.sqsum(axis) ** 0.5, x, axis, None, keepdims)


def cumsum(a: Any, axis: int | None = None) -> CUDAMatrix:
    (x,), axis = as_matrices(a), axis_of(a, axis)
    if axis is not None:
        return transposed(transposed(x).cumsum(0)) if axis else x.cumsum(0)
    return oriented(marked(view_of(transposed(x), (count_of(x), 1)).cumsum(0), True), x._is_vector and x.shape[1] == 1)


def axis_of(a: Any, axis: Axis) -> int | None:
    """Works like `plain_axis`. The only axis of a vector is the whole."""
    return None if is_vector(a) and axis in (0, -1) else plain_axis(axis)


def plain_axis(axis: Axis) -> int | None:
    """Returns 0, 1, or None for both axes."""
    if axis is None:
        return None
    axes = [operator.index(own) for own in (axis if isinstance(axis, tuple) else (axis,))]
    if not axes or [own for own in axes if not -2 <= own < 2] or len({own % 2 for own in axes}) < len(axes):
        raise ValueError(f"The axis must be 0 or 1, -2 or -1, both or None, not {axis!r}.")
    return axes[0] % 2 if len(axes) == 1 else None


def require_float32(dtype: Any) -> None:
    if dtype is not None and np.dtype(dtype) != np.float32:
        raise UnsupportedError(f"A CUDAMatrix holds float32, not {np.dtype(dtype)}.")


def _reduce(reduce: Callable[..., Any], a: Any, axis: Axis, out: Any, keepdims: bool) -> Any:
    """Calls `reduce(matrix, axis)`. For a `T`, it reduces the other axis of its matrix, which needs no copy."""
    is_flipped, axis = isinstance(a, Transposition), axis_of(a, axis)
    (x,) = as_matrices(a.T if is_flipped else a)
    result: Any
    if axis is not None:
        result = marked(transposed(reduce(x, 1 - axis)) if is_flipped else reduce(x, axis), not keepdims)
    elif keepdims:
        result = marked(expanded(float(reduce(x, None)), (1, 1), x), x._is_vector)
    else:
        result = np.asarray(reduce(x, None))[()]
    if out is None:
        return result
    if np.size(out) != np.size(result):
        raise shape_error(f"The result has shape {np.shape(result)}, and `out` has shape {out.shape}.")
    out[...] = result
    return out


def _length(x: CUDAMatrix, axis: int | None) -> int:
    return count_of(x) if axis is None else x.shape[axis]


def _mean(x: CUDAMatrix, axis: int | None) -> Any:
    return x.sum() / (count_of(x) or math.nan) if axis is None else functions.mean(x, axis)


def _variance(x: CUDAMatrix, axis: int | None, ddof: float) -> Any:
    centered, freedom = x - _mean(x, axis), _length(x, axis) - ddof
    scale = 1 / freedom if freedom > 0 else math.nan
    return centered.euclid_norm() ** 2 * scale if axis is None else centered.sqsum(axis, mult=scale)


def _extreme(x: CUDAMatrix, axis: int | None, is_largest: bool, wants_index: bool = False) -> Any:
    if not _length(x, axis):
        raise ValueError(f"A matrix of shape {x.shape} has no extreme{'' if axis is None else f' along axis {axis}'}.")
    result = functions.extremes(x, axis, is_largest, wants_index)
    return result if axis is not None or wants_index else x.read_value(result % x.shape[0], result // x.shape[0])


def _position(a: Any, axis: Axis, out: Any, keepdims: bool, is_largest: bool) -> Any:
    if axis_of(a, axis) is None and not isinstance(a, Transposition):  # NumPy counts the elements row by row.
        a = transposed(*as_matrices(a))
    return _reduce(functools.partial(_extreme, is_largest=is_largest, wants_index=True), a, axis, out, keepdims)
