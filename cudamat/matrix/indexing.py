"""Selects elements, columns and rows. Indices are row vectors of floats, which are truncated.

An index that is out of range gives NaN in a read, and is skipped in a write. An index that float32 may have rounded is
an error.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from cudamat.matrix import errors
from cudamat.matrix.float_indices import check_given
from cudamat.matrix.operands import assert_shape, buffer_of, expect, in_place, run, shape_of, summing

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix


def where(
    condition_mat: CUDAMatrix, if_mat: CUDAMatrix, else_mat: CUDAMatrix, target: CUDAMatrix | None = None
) -> CUDAMatrix:
    """Selects `if_mat` where the condition is not 0, and `else_mat` elsewhere. The default target is the condition."""
    out = in_place(condition_mat, target)
    if any(expect(choice, out.shape)._transposed != condition_mat._transposed for choice in (if_mat, else_mat)):
        raise errors.generate_exception(errors.TRANSPOSEDNESS)
    run("choose", out.shape, condition_mat, if_mat, else_mat, out)
    return out


def select_columns(x: CUDAMatrix, indices: CUDAMatrix, target: CUDAMatrix) -> CUDAMatrix:
    """Sets target[:, j] = x[:, indices[j]]. Negative indices count from the end.

    Here and in the other methods that take indices, those are a row vector of floats, which are truncated. An index
    that is out of range gives NaN in a read, and is skipped in a write.

    A float32 holds every integer only up to 2^24. Along a longer axis, an index or a label of 2^24 or more raises
    `CUDAMatException`, because it may have been rounded: index a `slice` instead. That check downloads the indices, so
    such a call cannot be captured.
    """
    return _gather(x, indices, target, wraps=True)


def expand(x: CUDAMatrix, expansion_indices: CUDAMatrix, target: CUDAMatrix) -> CUDAMatrix:
    """Works like `select_columns`, but negative indices are out of range."""
    return _gather(x, expansion_indices, target, wraps=False)


def expand_and_add(
    x: CUDAMatrix, val: CUDAMatrix, expansion_indices: CUDAMatrix, target: CUDAMatrix | None = None, mult: float = 1.0
) -> CUDAMatrix:
    """Computes x[:, j] + mult * val[:, expansion_indices[j]]."""
    out, indices = in_place(x, target), expect(expansion_indices, (1, x.shape[1]))
    check_given(indices, shape_of(val)[1])
    run("add_gathered_columns", x.shape, x, _as_tall_as(x, val), indices, out, *val.shape, mult)
    return out


def set_selected_columns(x: CUDAMatrix, indices: CUDAMatrix, source: CUDAMatrix) -> CUDAMatrix:
    """Sets x[:, indices[j]] = source[:, j]. Negative indices count from the end. Repeated indices race."""
    shape = x.shape[0], _length_of(indices)
    check_given(indices, x.shape[1])
    run("scatter_columns", shape, expect(source, shape), indices, x, *x.shape)
    return x


def swap_columns(x: CUDAMatrix, indices1: CUDAMatrix, indices2: CUDAMatrix, target: CUDAMatrix) -> CUDAMatrix:
    """Exchanges x[:, indices1[j]] with target[:, indices2[j]]. `target` may be x."""
    assert_shape(indices2, shape_of(indices1))
    shape = x.shape[0], _length_of(indices1)
    check_given(indices1, x.shape[1])
    check_given(indices2, shape_of(target)[1])
    pairs = [(x, _as_tall_as(x, target))]
    if target is not x and any(buffer_of(own).memory.origin is not None for own in (x, target)):
        # The two may share elements but not memory, so one's mirror would undo the other's writes.
        pairs, indices1, indices2 = [(x, target.copy()), (x.copy(), target)], indices1.copy(), indices2.copy()
    for pair in pairs:
        run("swap_columns", shape, *pair, indices1, indices2, 1, *x.shape, target.shape[1])
    return target


def shuffle_columns(x: CUDAMatrix, rand_per_indices: CUDAMatrix) -> None:
    """Exchanges the columns that the first two indices name, those of the next two, and so on."""
    (rows, columns), indices = x.shape, expect(rand_per_indices, (1, x.shape[1]))
    check_given(indices, columns)
    run("swap_columns", (rows, columns // 2), x, x, indices, indices, 2, rows, columns, columns)


def accumulate_columns(
    x: CUDAMatrix, indices: CUDAMatrix, target: CUDAMatrix, mult: float = 1.0, avg: bool = False
) -> CUDAMatrix:
    """Sets target[:, k] to `mult` times the sum or mean of the columns whose index is k, or to 0 if there are none."""
    check_given(expect(indices, (1, x.shape[1])), shape_of(target)[1])
    routine, cost = summing("accumulate_columns", x.shape[1]), 1 + x.shape[1] // 16
    run(routine, _as_tall_as(x, target).shape, x, indices, target, *x.shape, mult, bool(avg), cost=cost)
    return target


def blockify(x: CUDAMatrix, blocksize: int, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Replaces each block of rows with copies of its first row."""
    if operator.index(blocksize) < 1:
        raise errors.dimension_error(f"A block cannot have {blocksize} rows.")
    out = in_place(x, target)
    run("repeat_rows", x.shape, x, out, blocksize)
    return out


def _gather(x: CUDAMatrix, indices: CUDAMatrix, target: CUDAMatrix, wraps: bool) -> CUDAMatrix:
    shape = x.shape[0], _length_of(indices)
    check_given(indices, x.shape[1])
    run("gather_columns", shape, x, indices, expect(target, shape), *x.shape, wraps)
    return target


def _length_of(indices: CUDAMatrix) -> int:
    return expect(indices, (1, shape_of(indices)[1])).shape[1]


def _as_tall_as(x: CUDAMatrix, other: CUDAMatrix) -> CUDAMatrix:
    return expect(other, (x.shape[0], shape_of(other)[1]))
