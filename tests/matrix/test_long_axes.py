"""Tests axes of over 2^24 elements, beyond which float32 neither holds every index nor counts by one."""

import numpy as np
import pytest
from matrices import row
from scipy import sparse

import cudamat as cm
from cudamat import CUDAMatException, CUDAMatrix, cudamat_conv_gemm

EXACT = 2**24
LENGTH, ODD = EXACT + 4, EXACT + 1

# Each takes a (1, LENGTH) matrix and one index.
INDEXED = {
    "select_columns": lambda x, index: x.select_columns(index, cm.empty((1, 1))),
    "expand": lambda x, index: x.expand(index, cm.empty((1, 1))),
    "expand_and_add": lambda x, index: cm.empty((1, 1)).expand_and_add(x, index),
    "set_selected_columns": lambda x, index: x.set_selected_columns(index, row([5])),
    "swap_columns from": lambda x, index: x.swap_columns(index, row([0]), row([5])),
    "swap_columns to": lambda x, index: row([5]).swap_columns(row([0]), index, x),
    "shuffle_columns": lambda x, index: x.shuffle_columns(cm.empty(x.shape).add_col_vec(index)),
    "accumulate_columns": lambda x, index: row([5]).accumulate_columns(index, x),
    "softmax_grad": lambda x, index: x.reshape((-1, 1)).apply_softmax_grad(index),
    "softmax_grad_row_major": lambda x, index: x.apply_softmax_grad_row_major(index),
    "cross_entropy": lambda x, index: x.get_softmax_cross_entropy_row_major(index, cm.empty((1, 1))),
    "correct": lambda x, index: x.get_softmax_correct_row_major(index, cm.empty((1, 1))),
    "extract_patches": lambda x, index: cm.extract_patches(
        x.reshape((-1, 1)), cm.empty((1, 1)), index, row([0]), row([0]), LENGTH, 1, 1, 1
    ),
}


def peaked(at, shape=(LENGTH, 1), value=1):
    matrix = cm.empty(shape)
    matrix.write_value(*np.unravel_index(at, shape), value)
    return matrix


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_that_may_have_been_rounded_is_an_error(name):
    with pytest.raises(CUDAMatException, match="16,777,216 may have been rounded"):
        INDEXED[name](cm.empty((1, LENGTH)), row([ODD]))


def test_exact_indices_reach_both_ends_of_a_long_axis():
    x = peaked(EXACT - 1, (1, LENGTH), 3)
    x.write_value(0, LENGTH - 1, 7)
    picked = x.select_columns(row([EXACT - 1, -1, 0, 1e20]), cm.empty((1, 4)))
    np.testing.assert_array_equal(picked.asarray(), [[3, 7, 0, np.nan]])
    with pytest.raises(CUDAMatException, match="rounded"):
        x.select_columns(row([-ODD]), cm.empty((1, 1)))
    with pytest.raises(CUDAMatException, match="exact"), cm.capture():
        x.select_columns(picked, picked)


@pytest.mark.parametrize(("name", "value", "axis"), [("argmax", 1, 0), ("argmin", -1, 1)])
def test_an_extremes_index_is_exact_or_an_error(name, value, axis):
    shape = (1, LENGTH) if axis else (LENGTH, 1)
    assert getattr(peaked(ODD + 1, shape, value), name)(axis).asarray().item() == ODD + 1
    with pytest.raises(CUDAMatException, match="16,777,217, which float32 cannot hold"):
        getattr(peaked(ODD, shape, value), name)(axis)


def test_the_maximum_is_marked_at_any_index():
    assert np.flatnonzero(peaked(ODD).choose_max(0).asarray()).tolist() == [ODD]
    counts = peaked(ODD).choose_max_and_accumulate(peaked(ODD))
    assert (counts.read_value(ODD, 0), counts.sum()) == (2, 2)


def test_long_sums_keep_counting():
    length = 4097 * 4097
    ones = cm.empty((length, 1)).assign(1)
    assert ones.sum() == ones.manhattan_norm() == cm.vdot(ones, ones) == length
    assert ones.euclid_norm() == 4097 and ones.mean(0).asarray().item() == pytest.approx(1, 1e-6)


def test_long_sums_do_not_drift():
    side, length = 512, 512 * 512
    tenths, mean = CUDAMatrix(np.full((1, length), 0.1), shape=(1, side, side, 1)), cm.empty((1, 1))
    tenths.accumulate_columns(cm.empty((1, length)), mean, avg=True)
    assert mean.asarray().item() == pytest.approx(0.1, 1e-5)
    cudamat_conv_gemm.AvgPool(tenths, mean.assign(0), cm.GetConvDesc(1, 1, side, side, 1, 1, 0, 0))
    assert mean.asarray().item() == pytest.approx(0.1, 1e-5)
    averaging = cm.SparseCUDAMatrix(sparse.csr_matrix(np.full((1, length), 1 / length)))
    assert cm.sparse_dot(averaging, tenths.reshape((length, 1))).asarray().item() == pytest.approx(0.1, 1e-5)
    tenths.write_value(0, 0, 1)
    assert tenths.apply_softmax().sum() == pytest.approx(1, 1e-5)
