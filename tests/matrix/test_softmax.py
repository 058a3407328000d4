import numpy as np
import pytest
from matrices import SHAPES, assert_holds, pair, poisoned, row
from scipy import special

import cudamat as cm
from cudamat import CUDAMatException, CUDAMatrix


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("suffix", "axis"), [("", 0), ("_row_major", 1)])
def test_softmax_and_its_losses(rng, shape, suffix, axis):
    matrix, x = pair(rng, shape, 497, 503)
    p = special.softmax(x, axis)

    def call(name, *arguments):
        return getattr(matrix, name + suffix)(*arguments)

    assert_holds(call("apply_softmax", poisoned(shape)), p, 1e-6)
    assert call("apply_softmax") is matrix
    best = p.argmax(axis, keepdims=True)
    labels = np.where(rng.random(best.shape) < 0.5, best, rng.integers(0, shape[axis], best.shape))
    one_hot, given = np.indices(shape)[axis] == labels, CUDAMatrix(labels + 0.5)
    losses = -np.log((p * one_hot).sum(axis, keepdims=True) + 0.01)
    assert_holds(call("get_softmax_cross_entropy", given, poisoned(best.shape), 0.01), losses)
    assert_holds(call("get_softmax_correct", given, poisoned(best.shape)), labels == best)
    assert_holds(call("apply_softmax_grad", given, poisoned(shape)), p - one_hot, 1e-6)
    assert call("apply_softmax_grad", given) is matrix
    assert_holds(matrix, p - one_hot, 1e-6)
    with pytest.raises(AssertionError):
        call("apply_softmax_grad", cm.empty((2, 2)))


def test_softmax_in_slices(rng):
    matrix, x = pair(rng, (5, 12))
    assert_holds(cm.softmax(matrix, poisoned(x.shape)), special.softmax(x, 0))
    expected = special.softmax(x.reshape((20, 3), order="F"), 1).reshape(x.shape, order="F")
    assert_holds(matrix.apply_softmax_row_major(num_slices=3), expected)
    with pytest.raises(CUDAMatException, match="dimensions"):
        matrix.apply_softmax_row_major(num_slices=7)
    with pytest.raises(AssertionError):
        cm.softmax(matrix, cm.empty((12, 5)))
    matrix.set_trans(True)
    with pytest.raises(CUDAMatException, match="transposed"):
        cm.softmax(matrix)


@pytest.mark.parametrize("slices", [3, np.int64(3)])
def test_an_integer_in_the_targets_place_is_the_number_of_slices(rng, slices):
    matrix, x = pair(rng, (5, 12))
    assert matrix.apply_softmax_row_major(slices) is matrix
    assert_holds(matrix, special.softmax(x.reshape((20, 3), order="F"), 1).reshape(x.shape, order="F"))
    with pytest.raises(TypeError, match="given twice"):
        matrix.apply_softmax_row_major(slices, num_slices=3)
    with pytest.raises(CUDAMatException, match="0 slices"):
        matrix.apply_softmax_row_major(0)


def test_labels_that_are_out_of_range():
    matrix, labels = CUDAMatrix(np.full((2, 4), 0.5)), row([-1, 2, np.nan, 1e30])
    assert np.isnan(matrix.get_softmax_cross_entropy(labels, cm.empty((1, 4))).asarray()).all()
    assert_holds(matrix.get_softmax_correct(labels, poisoned((1, 4))), np.zeros((1, 4)))
    assert_holds(matrix.apply_softmax_grad(labels), np.full((2, 4), 0.5))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_choosing_the_maximum(rng, shape):
    x, (acc, a) = rng.integers(0, 9, shape), pair(rng, shape)
    matrix, one_hot = CUDAMatrix(x), np.indices(shape)[0] == x.argmax(0)
    assert_holds(matrix.choose_max(0, poisoned(shape)), one_hot)
    assert matrix.choose_max_and_accumulate(acc) is acc
    assert_holds(acc, a + one_hot)
    assert matrix.choose_max(0) is matrix
    assert_holds(matrix, one_hot)
    with pytest.raises(AssertionError):
        matrix.choose_max(1)
