import numpy as np
import pytest
import reference
from engines import assert_matches, each_type, run

from cudamat.ops import rearrange
from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.ops.rearrange import Stacking
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError

STACKINGS = {
    "overlapping": (3, Stacking(5, 3)),
    "ragged and padded": (8, Stacking(6, 3, 2, 1)),
    "with gaps": (12, Stacking(7, 2, 3)),
    "whole": (1, Stacking(4, 4)),
}


@each_type
@pytest.mark.parametrize("case", STACKINGS)
def test_frames_are_stacked_and_summed_back(engine, rng, case):
    channels, stacking = STACKINGS[case]
    frames, size, stride, padding = stacking
    starts = range(-padding, frames + padding - size + 1, stride)
    picks = np.array([[np.arange(frames) == start + tap for tap in range(size)] for start in starts], float)
    x, x_values = engine.random(rng, (2 * frames, 3, 2, channels))
    dy, dy_values = engine.random(rng, (2 * len(starts), 3, 2, size * channels))
    y, dx = engine.poisoned(dy.shape), engine.poisoned(x.shape)
    run(rearrange.stack_frames(x, y, stacking, Epilogue(addend=dy)) + rearrange.unstack_frames(dy, dx, stacking))
    stacks = np.einsum("skt,nthwc->nshwkc", picks, x_values.reshape(2, frames, 3, 2, channels))
    assert_matches(y, stacks.reshape(dy.shape) + dy_values)
    sums = np.einsum("skt,nshwkc->nthwc", picks, dy_values.reshape(stacks.shape))
    assert_matches(dx, sums.reshape(x.shape))


@each_type
@pytest.mark.parametrize(("channels", "factor"), [(3, 3), (16, 2)])
def test_pixels_are_repeated(engine, rng, channels, factor):
    x, values = engine.random(rng, (2, 3, 5, channels))
    y = engine.poisoned((2, 3 * factor, 5 * factor, channels))
    run(rearrange.repeat_pixels(x, y, factor, Epilogue(activation=Activation.RELU)))
    assert_matches(y, np.maximum(values, 0).repeat(factor, 1).repeat(factor, 2))


@each_type
@pytest.mark.parametrize("shape", [(3, 1, 1, 60), (3, 5, 2, 6)], ids=str)
def test_reshaping_keeps_the_order_of_files(engine, rng, shape):
    (x, values), y = engine.random(rng, (3, 3, 4, 5)), engine.poisoned(shape)
    run(rearrange.reshape(x, y))
    assert_matches(y, reference.unflat(reference.flat(values), shape))


# The source's shape, and the indices of channels, rows and columns.
GATHERS = {
    "crop": ((3, 7, 9, 16), range(16), range(1, 6, 2), range(8, 0, -3)),
    "aligned channels": ((2, 3, 5, 40), range(8, 32), range(3), range(5)),
    "unaligned channels": ((2, 3, 5, 21), range(3, 19), range(3), range(5)),
    "reversed channels": ((2, 3, 5, 3), [2, 1, 0], range(3), range(5)),
    "padded": ((3, 2, 3, 8), [*[-1] * 8, *range(8), *[-1] * 8], [-1, 0, -1, 1], [0, 1, 2, -1]),
    "one channel padded": ((3, 2, 3, 7), [-1, *range(7)], range(2), range(3)),
    "reflected": ((2, 3, 4, 8), range(8), [2, 1, 0, 1, 2, 1], [1, 0, 1, 2, 3, 2, 1]),
    "broadcast": ((5, 1, 1, 12), range(12), [0] * 5, [0] * 3),
    "repeated channels": ((2, 3, 2, 8), [*range(8), *range(8), 5, 5], [2, -1, 0], range(2)),
    "only padding": ((2, 1, 1, 4), [-1] * 8, [-1], [-1]),
}


@each_type
@pytest.mark.parametrize("name", GATHERS)
def test_a_gather_copies_and_its_gradient_sums(engine, rng, name):
    shape, *indices = GATHERS[name]
    indices = [np.array(own) for own in indices]
    picks = [own[:, None] == np.arange(shape[axis]) for own, axis in zip(indices, (3, 1, 2), strict=True)]
    x, x_values = engine.random(rng, shape)
    copies = np.einsum("kc,ph,qw,nhwc->npqk", *picks, x_values, optimize=True)
    is_copied = np.einsum("k,p,q->pqk", *(own >= 0 for own in indices))
    dy, dy_values = engine.random(rng, copies.shape)
    y, dx = engine.poisoned(dy.shape), engine.poisoned(shape)
    run(
        rearrange.gather(x, y, indices, Epilogue(addend=dy), fill=-1.5)
        + rearrange.gather_backward(dy, dx, indices, Epilogue(addend=x))
    )
    assert_matches(y, np.where(is_copied, copies, -1.5) + dy_values)
    assert_matches(dx, np.einsum("kc,ph,qw,npqk->nhwc", *picks, dy_values, optimize=True) + x_values)


@each_type
def test_a_gather_can_fill_with_an_infinity(engine, rng):
    (x, values), y = engine.random(rng, (2, 1, 1, 3)), engine.poisoned((2, 1, 2, 3))
    indices = [np.arange(3), np.arange(1), np.array([0, -1])]
    run(rearrange.gather(x, y, indices, Epilogue(activation=Activation.RELU), fill=-np.inf))
    assert_matches(y, np.concatenate([np.maximum(values, 0), np.zeros_like(values)], 2))
    with pytest.raises(ShapeError, match="outside"):
        rearrange.gather(x, y, [*indices[:2], np.array([0, 1])])


@each_type
@pytest.mark.parametrize(
    ("source", "shape", "order", "result"),
    [
        pytest.param((3, 4, 5, 16), (16, 4, 5), (0, 2, 1), (3, 5, 4, 16), id="rows and columns"),
        pytest.param((3, 4, 5, 6), (6, 4, 5), (1, 2, 0), (3, 5, 6, 4), id="channels last"),
        pytest.param((2, 3, 5, 24), (2, 12, 15), (1, 0, 2), (2, 3, 5, 24), id="channel shuffle"),
        pytest.param((2, 3, 5, 32), (2, 2, 8, 3, 5), (2, 3, 0, 4, 1), (2, 6, 10, 8), id="depth to space"),
        pytest.param((2, 7, 10, 6), (10, 42), (1, 0), (2, 4, 21, 5), id="across all axes"),
    ],
)
def test_axes_are_permuted(engine, rng, source, shape, order, result):
    (x, values), y = engine.random(rng, source), engine.poisoned(result)
    run(rearrange.permute(x, y, shape, order, Epilogue(scale=2)))
    permuted = np.array([sample.reshape(shape).transpose(order).ravel() for sample in reference.flat(values)])
    assert_matches(y, 2 * reference.unflat(permuted, result))


@each_type
@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (1, 1, 1, 24), (1, 3, 5, 13), (1, 3, 5, 16)], ids=str)
def test_images_are_multiplied_by_factors(engine, rng, shape):
    (factors, factor_values), (bias, bias_values) = (engine.random(rng, shape, FLOAT32) for _ in range(2))
    x, values = engine.random(rng, (3, 3, 5, shape[3]))
    y = engine.poisoned(x.shape)
    run(rearrange.multiply(x, factors, y, Epilogue(bias=bias)))
    assert_matches(y, values * factor_values + bias_values)
