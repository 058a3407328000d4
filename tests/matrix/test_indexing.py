import numpy as np
import pytest
from matrices import SHAPES, assert_holds, pair, poisoned, row
from scipy import signal

import cudamat as cm
from cudamat import CUDAMatException, CUDAMatrix

each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
OUT_OF_RANGE = [3, -4, 1e20, -np.inf, np.nan]  # These are out of range for three columns.


@each_shape
def test_gathering_columns(rng, shape):
    (matrix, x), (rows, columns) = pair(rng, shape), shape
    indices = rng.integers(-columns, columns, 11)
    assert_holds(matrix.select_columns(row(indices + 0.5 * np.sign(indices)), poisoned((rows, 11))), x[:, indices])
    assert_holds(matrix.expand(row(indices % columns), poisoned((rows, 11))), x[:, indices])
    other, y = pair(rng, (rows, 11))
    assert_holds(other.expand_and_add(matrix, row(indices % columns), mult=2), y + 2 * x[:, indices])
    order = rng.permutation(columns)
    assert_holds(matrix.select_columns(row(order), matrix), x[:, order])


@each_shape
def test_writing_columns(rng, shape):
    (matrix, x), (rows, columns) = pair(rng, shape), shape
    some = rng.permutation(columns)[: (columns + 1) // 2]
    (other, y), theirs = pair(rng, (rows, len(some))), rng.permutation(len(some))
    assert matrix.swap_columns(row(some), row(theirs), other) is other
    x[:, some], y[:, theirs] = y[:, theirs], x[:, some]
    assert_holds(other, y)
    assert_holds(matrix, x)
    x[:, some] = y
    assert_holds(matrix.set_selected_columns(row(some - columns * (some % 2)), other), x)
    order = rng.permutation(columns)
    assert matrix.shuffle_columns(row(order)) is None
    for one, another in zip(order[::2], order[1::2], strict=False):
        x[:, [one, another]] = x[:, [another, one]]
    assert_holds(matrix, x)


@each_shape
def test_accumulating_columns(rng, shape):
    matrix, x = pair(rng, shape)
    indices = rng.integers(-1, 8, shape[1]) * 80
    chosen = indices[:, None] == np.arange(520)
    assert_holds(matrix.accumulate_columns(row(indices), poisoned((shape[0], 520)), 2), 2 * x @ chosen, 3e-5)
    means = x @ chosen / np.maximum(chosen.sum(0), 1)
    assert_holds(matrix.accumulate_columns(row(indices), poisoned(means.shape), avg=True), means)


def test_indices_that_are_out_of_range(rng):
    (surroundings, x), bad = pair(rng, (4, 13)), row(OUT_OF_RANGE)
    matrix, other = surroundings.slice(5, 8), cm.empty((4, 5))
    for result in (matrix.select_columns(bad, other.copy()), other.copy().expand_and_add(matrix, bad)):
        assert np.isnan(result.asarray()).all()
    assert np.isnan(matrix.expand(row([-1]), cm.empty((4, 1))).asarray()).all()
    matrix.set_selected_columns(bad, other).swap_columns(bad, row(range(5)), other)
    other.swap_columns(row(range(5)), bad, matrix)
    matrix.shuffle_columns(row([0, 3, 1]))
    assert_holds(surroundings, x)


@each_shape
def test_where_and_blockify(rng, shape):
    (a, x), (b, y), condition = pair(rng, shape), pair(rng, shape), rng.choice([0, -2, np.nan], shape)
    matrix = CUDAMatrix(condition)
    assert_holds(cm.where(matrix, a, b, poisoned(shape)), np.where(condition, x, y))
    assert cm.where(matrix, a, b) is matrix
    assert_holds(matrix, np.where(condition, x, y))
    assert_holds(a.blockify(3), x[np.arange(shape[0]) // 3 * 3])


def test_extracting_patches(rng):
    samples, channels, height, width = 37, 3, 6, 9
    images, x = pair(rng, (channels * height * width, samples))
    lefts, tops, flips = rng.integers(0, 5, samples), rng.integers(0, 3, samples), rng.random(samples)
    expected = np.array([
        (image[:, :, ::-1] if flip > 0.5 else image)[:, top : top + 4, left : left + 5].ravel()
        for image, left, top, flip in zip(x.T.reshape(-1, channels, height, width), lefts, tops, flips, strict=True)
    ])  # fmt: skip
    for extract, result in [(cm.extract_patches, expected), (cm.extract_patches_col, expected.T)]:
        patches = poisoned(result.shape)
        assert extract(images, patches, row(lefts), row(tops), row(flips), width, height, 5, 4) is None
        assert_holds(patches, result)
    cm.extract_patches_col(images, patches, row(lefts), row(tops + 1e12), row(flips), width, height, 5, 4)
    assert np.isnan(patches.asarray()).all()


def test_translations_and_tiles(rng):
    images, x = pair(rng, (7 * 7 * 3, 5))
    across, down = rng.integers(-1, 3, (2, 5))
    crops = [x[:, j].reshape(7, 7, 3)[1 + across[j] :, 1 + down[j] :][:4, :4].ravel() for j in range(5)]
    assert_holds(images.generate_translations(7, 4, row(across), row(down)), np.transpose(crops))
    assert np.isnan(images.generate_translations(7, 4, row([-9] * 5), row(down)).asarray()).all()
    (squares, y), tiles = pair(rng, (36, 5)), poisoned((36, 5))
    assert cm.capsulify(squares, tiles, 6, 2) is None
    assert_holds(tiles, y.reshape(3, 2, 3, 2, 5).transpose(0, 2, 1, 3, 4).reshape(36, 5))


@pytest.mark.parametrize(("shape", "sides"), [((1, 1), (1, 1)), ((7, 5), (7, 3)), ((40, 33), (3, 9))])
def test_correlate(rng, shape, sides):
    (matrix, x), (kernel, k) = pair(rng, shape), pair(rng, sides)
    assert_holds(cm.correlate(matrix, kernel), signal.correlate2d(x, k, "same"), 3e-5)
    assert_holds(cm.correlate(matrix, kernel, matrix), signal.correlate2d(x, k, "same"), 3e-5)


def test_shapes_that_do_not_fit():
    matrix, two, four = cm.empty((4, 4)), row([0, 1]), row(range(4))
    for mistake in [
        lambda: matrix.select_columns(two, matrix),
        lambda: matrix.select_columns(cm.empty((4, 1)), matrix),
        lambda: matrix.set_selected_columns(two, matrix),
        lambda: matrix.swap_columns(two, two, cm.empty((3, 4))),
        lambda: matrix.shuffle_columns(two),
        lambda: matrix.expand_and_add(cm.empty((3, 4)), four),
        lambda: matrix.accumulate_columns(two, matrix),
        lambda: matrix.blockify(0),
        lambda: matrix.generate_translations(2, 1, two, two),
        lambda: cm.where(matrix, matrix, four),
        lambda: cm.capsulify(cm.empty((9, 1)), cm.empty((9, 1)), 3, 2),
        lambda: cm.correlate(matrix, cm.empty((2, 3))),
        lambda: cm.correlate(matrix, cm.empty((5, 3))),
        lambda: cm.extract_patches(matrix, matrix, four, four, four, 3, 1, 1, 1),
    ]:
        with pytest.raises(CUDAMatException, match="dimensions"):
            mistake()
    with pytest.raises(AssertionError):
        matrix.swap_columns(two, four, matrix)
