import numpy as np
import pytest
from engines import assert_matches, each_type, run
from numpy.lib.stride_tricks import sliding_window_view

from cudamat.ops import adder
from cudamat.ops.epilogue import Activation, ActivationBackward, Epilogue
from cudamat.ops.images import Window
from cudamat.runtime.dtypes import FLOAT32

SAME = Window((3, 3), (1, 1), (1, 1))
CASES = {  # x's shape, the number of filters, and the window.
    "one of everything": ((1, 1, 1, 1), 1, Window((1, 1))),
    "on the tile": ((8, 4, 4, 16), 16, SAME),
    "K=27": ((8, 4, 4, 3), 16, SAME),
    "F=10": ((8, 4, 4, 16), 10, SAME),
    "one case": ((1, 5, 3, 16), 16, SAME),
    "a short batch, K=36": ((5, 7, 6, 4), 12, SAME),
    "K=24": ((3, 5, 5, 24), 24, Window((1, 1))),
    "stride 2": ((3, 9, 8, 16), 32, Window((3, 3), (2, 2), (1, 1))),
    "a projection": ((3, 8, 7, 5), 33, Window((1, 1), (2, 2))),
    "padding beyond the window": ((2, 4, 5, 2), 3, Window((2, 3), (3, 2), (3, 1), (0, 4))),
    "deep": ((2, 3, 4, 72), 70, SAME),
    "many rows": ((131, 32, 32, 2), 3, Window((1, 2))),
}


def reference(x, filters, dy, window):
    """Returns the result and both surrogate gradients, computed from every difference."""
    (top, left), (bottom, right), (down, across) = window.padding, window.padding_after, window.stride
    padded = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)])
    patches = sliding_window_view(padded, window.size, (1, 2))[:, ::down, ::across].transpose(0, 1, 2, 4, 5, 3)
    gaps = patches[:, :, :, None] - filters
    to_patches, dx = np.einsum("npqf,npqfrsc->rsnpqc", dy, np.clip(-gaps, -1, 1)), np.zeros(padded.shape)
    for r, s in np.ndindex(window.size):
        dx[:, r::down, s::across][:, : dy.shape[1], : dy.shape[2]] += to_patches[r, s]
    dx = dx[:, top : top + x.shape[1], left : left + x.shape[2]]
    return -abs(gaps).sum((4, 5, 6)), dx, np.einsum("npqf,npqfrsc->frsc", dy, gaps)


def check(engine, rng, case, offset=0.0, gradient=1.0):
    shape, count, window = CASES[case]
    x_values = engine.dtype.decode(engine.dtype.encode(offset + rng.standard_normal(shape))).astype(float)
    filter_values = np.float32(offset + rng.standard_normal((count, *window.size, shape[3]))).astype(float)
    dy_values = gradient * engine.random(rng, (shape[0], *window.positions(*shape[1:3]), count))[1]
    x, filters, dy = engine.put(x_values), engine.put(filter_values, FLOAT32), engine.put(dy_values)
    y, dx, dw = engine.poisoned(dy.shape, FLOAT32), engine.poisoned(shape), engine.poisoned(filters.shape, FLOAT32)
    run(
        adder.forward(x, filters, y, window)
        + adder.input_gradient(x, dy, filters, dx, window)
        + adder.weight_gradient(x, dy, filters, dw, window, 0.5)
    )
    for buffer, expected, scale in zip(
        (y, dx, dw), reference(x_values, filter_values, dy_values, window), (1, 1, 0.5), strict=True
    ):
        assert_matches(buffer, scale * expected, noise=2e-5 if engine.dtype is FLOAT32 or not offset else 3e-4)


@each_type
@pytest.mark.parametrize("case", CASES)
def test_all_three_passes(engine, rng, case):
    check(engine, rng, case)


def test_the_weight_gradient_on_each_tier(engine, rng):
    check(engine, rng, "stride 2")


@each_type
def test_a_gradient_of_zeros_gives_zeros(engine, rng):
    check(engine, rng, "K=27", gradient=0.0)


@each_type
@pytest.mark.parametrize("case", ["K=24", "K=27"])
def test_values_far_from_zero_do_not_cancel(engine, rng, case):
    check(engine, rng, case, offset=3000.0 if engine.dtype is FLOAT32 else 50.0)


@each_type
def test_both_passes_end_in_an_epilogue(engine, rng):
    shape, count, window = CASES["stride 2"]
    (x, x_values), (filters, filter_values) = engine.random(rng, shape), engine.random(rng, (count, 3, 3, 16), FLOAT32)
    (dy, dy_values), (bias, bias_values) = (
        engine.random(rng, (3, 5, 4, count)),
        engine.random(rng, (1, 1, 1, count), FLOAT32),
    )
    y, dx = engine.poisoned(dy.shape), engine.poisoned(shape)
    run(
        adder.forward(x, filters, y, window, Epilogue(bias=bias))
        + adder.input_gradient(
            x, dy, filters, dx, window, Epilogue(addend=x, backward=ActivationBackward(Activation.RELU, x))
        )
    )
    expected_y, expected_dx, _ = reference(x_values, filter_values, dy_values, window)
    assert_matches(y, expected_y + bias_values)
    assert_matches(dx, (expected_dx + x_values) * (x_values > 0))
