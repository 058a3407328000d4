import numpy as np
import pytest
import reference
from engines import assert_matches, each_type, run

from cudamat.ops import rearrange
from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.ops.rearrange import Stacking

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
