"""Implements softmax and its losses.

A sample is a column, with labels (1, n). In the `_row_major` forms a sample is a row, with labels (m, 1).
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import numpy as np

from cudamat.matrix import errors, float_indices, functions
from cudamat.matrix.operands import assert_shape, count_of, expect, in_place, refuse_transposed, run

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix


def softmax(mat: CUDAMatrix, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Computes each column's softmax."""
    refuse_transposed(mat)
    rows, out = mat.shape[0], _output(mat, target)
    run("softmax", mat.shape, mat, out, (rows, rows, 1), cost=32)
    return out


def apply_softmax(x: CUDAMatrix, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Computes each column's softmax.

    Here and in the softmax losses a sample is a column, and labels are (1, n). In the `_row_major` forms a sample is a
    row, and labels are (m, 1).
    """
    return softmax(x, target)


def apply_softmax_row_major(
    x: CUDAMatrix, target: CUDAMatrix | int | None = None, num_slices: int | None = None
) -> CUDAMatrix:
    """Computes each row's softmax. With `num_slices`, the elements are read as a matrix with that many columns.

    An integer in the target's place is `num_slices`, as in an older fork.
    """
    if isinstance(target, int | np.integer):
        if num_slices is not None:
            raise TypeError(f"num_slices was given twice, as {target} and as {num_slices!r}; give only one.")
        num_slices, target = int(target), None
    refuse_transposed(x)
    (samples, classes), out = x.shape, _output(x, target)
    if num_slices is not None:
        classes = operator.index(num_slices)
        if classes < 1 or count_of(x) % classes:
            raise errors.dimension_error(f"A matrix of shape {x.shape} cannot be split into {classes} slices.")
        samples = count_of(x) // classes
    run("softmax", (classes, samples), x, out, (classes, 1, samples), cost=32)
    return out


def apply_softmax_grad(x: CUDAMatrix, labels: CUDAMatrix, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Computes x - onehot(labels)."""
    return _gradient(x, labels, target, by_rows=False)


def apply_softmax_grad_row_major(x: CUDAMatrix, labels: CUDAMatrix, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Works like `apply_softmax_grad`, with a row for each sample."""
    return _gradient(x, labels, target, by_rows=True)


def get_softmax_cross_entropy(x: CUDAMatrix, labels: CUDAMatrix, target: CUDAMatrix, tiny: float = 1e-10) -> CUDAMatrix:
    """Computes -ln(x[label] + tiny) for each sample, and NaN for a label that is out of range."""
    return _cross_entropy(x, labels, target, tiny, by_rows=False)


def get_softmax_cross_entropy_row_major(
    x: CUDAMatrix, labels: CUDAMatrix, target: CUDAMatrix, tiny: float = 1e-10
) -> CUDAMatrix:
    """Works like `get_softmax_cross_entropy`, with a row for each sample."""
    return _cross_entropy(x, labels, target, tiny, by_rows=True)


def get_softmax_correct(x: CUDAMatrix, labels: CUDAMatrix, target: CUDAMatrix) -> CUDAMatrix:
    """Writes 1 for each sample whose `argmax` is its label, and 0 for the others."""
    return _correct(x, labels, target, by_rows=False)


def get_softmax_correct_row_major(x: CUDAMatrix, labels: CUDAMatrix, target: CUDAMatrix) -> CUDAMatrix:
    """Works like `get_softmax_correct`, with a row for each sample."""
    return _correct(x, labels, target, by_rows=True)


def choose_max(x: CUDAMatrix, axis: int, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Writes 1 at each column's `argmax`, and 0 elsewhere. The axis must be 0, and may have any length."""
    if axis != 0:
        raise AssertionError(f"choose_max works along axis 0, not {axis!r}.")
    out = in_place(x, target)
    run("mark_rows", x.shape, functions.int64_argmax(x, 0), out, 0)
    return out


def choose_max_and_accumulate(x: CUDAMatrix, acc: CUDAMatrix) -> CUDAMatrix:
    """Adds 1 to `acc` at each column's `argmax`."""
    run("mark_rows", x.shape, functions.int64_argmax(x, 0), expect(acc, x.shape), 1)
    return acc


def _output(x: CUDAMatrix, target: CUDAMatrix | None) -> CUDAMatrix:
    out = x if target is None else target
    assert_shape(out, x.shape)
    return out


def _check(x: CUDAMatrix, by_rows: bool, labels: CUDAMatrix, *per_sample: CUDAMatrix) -> None:
    refuse_transposed(x)
    for vector in (labels, *per_sample):
        assert_shape(vector, (x.shape[0], 1) if by_rows else (1, x.shape[1]))
    float_indices.check_given(labels, x.shape[by_rows])


def _gradient(x: CUDAMatrix, labels: CUDAMatrix, target: CUDAMatrix | None, by_rows: bool) -> CUDAMatrix:
    _check(x, by_rows, labels)
    out = _output(x, target)
    run("subtract_one_hot", x.shape, x, labels, out, by_rows)
    return out


def _cross_entropy(x: CUDAMatrix, labels: CUDAMatrix, target: CUDAMatrix, tiny: float, by_rows: bool) -> CUDAMatrix:
    _check(x, by_rows, labels, target)
    rows, columns = x.shape
    run(
        "cross_entropy_of_labels",
        labels.shape,
        x,
        labels,
        target,
        (columns, 1, rows) if by_rows else (rows, rows, 1),
        tiny,
    )
    return target


def _correct(x: CUDAMatrix, labels: CUDAMatrix, target: CUDAMatrix, by_rows: bool) -> CUDAMatrix:
    _check(x, by_rows, labels, target)
    run("match_labels", labels.shape, functions.int64_argmax(x, int(by_rows)), labels, target)
    return target
