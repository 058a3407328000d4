"""Implements operations along the rows, columns or diagonal of a matrix."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING

from cudamat.matrix import functions
from cudamat.matrix.operands import expect, expect_count, in_place, new_or, refuse_transposed, run
from cudamat.matrix.storage import Storage

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix


def add_diagonal(x: CUDAMatrix, val: CUDAMatrix | float, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Adds a number or a vector to the diagonal. Only the target's diagonal is written, here and in `mult_diagonal`."""
    return _change_diagonal(x, val, target, multiplies=False)


def mult_diagonal(x: CUDAMatrix, val: CUDAMatrix | float, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Multiplies the diagonal by a number or a vector."""
    return _change_diagonal(x, val, target, multiplies=True)


def norm_limit(
    x: CUDAMatrix, norm: float, axis: int, target: CUDAMatrix | None = None, constraint: int = 0
) -> CUDAMatrix:
    """Scales to length `norm` each column (axis 0) or row (axis 1) that is longer; with `constraint`, every one."""
    out = in_place(x, target)
    factors = functions.float64_sqsums(x, axis)
    run("limiting_factors", (factors.length, 1), factors, norm, bool(constraint))
    run("scale_lines", x.shape, x, factors, out, axis == 1)
    return out


def normalize_backprop(x: CUDAMatrix, val: CUDAMatrix, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Backpropagates the gradient x through the normalization of each row of `val` to length 1."""
    refuse_transposed(x)
    out = in_place(x, target)
    run("unit_rows_gradient", x.shape[::-1], x, expect(val, x.shape), out, *x.shape)
    return out


def cumsum(x: CUDAMatrix, axis: int, temp: CUDAMatrix | None = None, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Returns the cumulative sums down the columns, in `target` or a new matrix. `temp` is ignored."""
    if axis != 0:
        raise AssertionError(f"cumsum works along axis 0, not {axis!r}.")
    refuse_transposed(x)
    out = new_or(target, x, x.shape)
    run("running_sums", x.shape, x, out, x.shape[0])
    return out


def _change_diagonal(x: CUDAMatrix, val: CUDAMatrix | float, target: CUDAMatrix | None, multiplies: bool) -> CUDAMatrix:
    side, out = x.shape[0], in_place(x, target)
    if x.shape[1] != side:
        raise AssertionError(f"Only a square matrix has a diagonal, and this has shape {x.shape}.")
    refuse_transposed(x)
    if isinstance(val, Storage):
        expect_count(val, side)
    elif not isinstance(val, Real):
        raise ValueError(f"Value must be a CUDAMatrix or a real number, not {type(val).__name__}.")
    vector, scalar = (val, 0.0) if isinstance(val, Storage) else (None, val)
    run("change_diagonal", (side, 1), x, vector, out, side, scalar, multiplies)
    return out
