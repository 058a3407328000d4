"""Tests that float32 convolution on tensor cores is as accurate as with multiply-adds, over float32's whole range."""

import numpy as np
import pytest
import reference
from engines import Engine, run

from cudamat.ops import conv
from cudamat.ops.images import Window
from cudamat.runtime.chips import Tier
from cudamat.runtime.dtypes import FLOAT32

pytestmark = pytest.mark.parametrize("engine", [Engine("cuda", FLOAT32, "wgmma")], indirect=True, ids=str)
LAYERS = {
    "shallow": ((1, 4, 8, 32), 32, Window((1, 1))),
    "stem": ((4, 20, 20, 3), 48, Window((3, 3), (1, 1), (1, 1))),
    "deep": ((8, 14, 14, 256), 136, Window((3, 3), (1, 1), (1, 1))),
}


def normal(scale):
    return lambda rng, shape: scale * rng.standard_normal(shape)


def positive(rng, shape):
    return rng.uniform(0.5, 1, shape)


def sparse(rng, shape):
    return rng.standard_normal(shape) * (rng.random(shape) < 0.03)


def any_magnitude(rng, shape):
    return rng.standard_normal(shape) * 10 ** rng.uniform(-15, 15, shape)


def nearly_largest(rng, shape):
    return rng.choice([-1, 1], shape) * rng.uniform(0.99, 1, shape) * np.finfo(np.float32).max


# How to draw the two operands of each pass.
VALUES = {
    "normal": (normal(1), normal(1)),
    "positive": (positive, positive),
    "sparse": (sparse, normal(1)),
    "any magnitude": (any_magnitude, any_magnitude),
    "large": (normal(1e18), normal(1e17)),
    "small": (normal(1e-19), normal(1e-18)),
    "subnormal results": (normal(1e-21), normal(1e-20)),
    "tiny by huge": (normal(1e-36), normal(1e30)),
    "huge by subnormal": (normal(1e32), normal(1e-41)),
    "largest by small": (nearly_largest, normal(1e-6)),
}


def passes(engine, tier, window, firsts, seconds):
    """Returns the three passes' results on a tier. The pairs of operands are (x, w), (dy, w) and (dy, x)."""
    engine.device.forced_tier = tier
    (x, dy), (filters, other_x) = (map(engine.put, pair) for pair in (firsts, seconds))
    y, dx, dw = (engine.poisoned(like.shape) for like in (dy, x, filters))
    launches = [
        *conv.forward(x, filters, y, window),
        *conv.input_gradient(dy, filters, dx, window),
        *conv.weight_gradient(other_x, dy, dw, window),
    ]
    kernel = "conv_fma" if tier is Tier.FMA else "conv_bf16x6"
    assert sum(launch.kernel.name == kernel for launch in launches) == 3
    run(launches)
    return [out.download().astype(float) for out in (y, dx, dw)]


def operands(rng, layer, first, second):
    shape, count, window = LAYERS[layer]
    shapes = shape, (shape[0], *window.positions(*shape[1:3]), count), (count, *window.size, shape[3]), shape
    drawn = [draw(rng, own) for draw, own in zip((first, first, second, second), shapes, strict=True)]
    x, dy, filters, other_x = (values.astype(np.float32).astype(float) for values in drawn)
    return window, (x, dy), (filters, other_x)


def in_float64(window, firsts, seconds):
    (x, dy), (filters, other_x) = firsts, seconds
    return reference.conv(x, filters, window), *reference.conv_gradients(other_x, filters, dy, window)


def errors(engine, rng, layer, values):
    """Returns each pass's error on tensor cores and with multiply-adds, relative to the sums of absolute terms."""
    job = window, firsts, seconds = operands(rng, layer, *VALUES[values])
    scales = in_float64(window, map(np.abs, firsts), map(np.abs, seconds))
    by_tier = [passes(engine, tier, *job) for tier in (Tier.WGMMA, Tier.FMA)]
    return [
        [((result - exact)[scale > 0] / scale[scale > 0]) for result in results]
        for exact, scale, *results in zip(in_float64(*job), scales, *by_tier, strict=True)
    ]


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_error_is_at_most_twice_that_of_multiply_adds(engine, rng, layer, values):
    for split, plain in errors(engine, rng, layer, values):
        assert np.linalg.norm(split) <= 2 * np.linalg.norm(plain)
        assert np.abs(split).max() <= 2 * np.abs(plain).max()


def test_a_filter_of_one_copies_every_bit(engine, rng):
    bits = rng.integers(0, 0x7F800000, (3, 9, 9, 64), np.uint32) | rng.integers(0, 2, (3, 9, 9, 64), np.uint32) << 31
    x, y = bits.view(np.float32), engine.poisoned(bits.shape)
    run(conv.forward(engine.put(x), engine.put(np.eye(64).reshape(64, 1, 1, 64)), y, Window((1, 1))))
    np.testing.assert_array_equal(y.download(), x)


def test_infinities_and_nans_reach_the_same_outputs_as_with_multiply_adds(engine, rng):
    job = _, (x, dy), _ = operands(rng, "deep", normal(1), positive)
    x[0, 3, 3, 7], x[1, 9, 2, 100], x[2, 0, 0, 0] = np.inf, -np.inf, np.nan
    dy[3, 5, 5, 1], dy[4, 5, 5, 9] = np.inf, np.nan
    for split, plain in zip(passes(engine, Tier.WGMMA, *job), passes(engine, Tier.FMA, *job), strict=True):
        assert np.isinf(plain).any()
        np.testing.assert_allclose(split, plain, atol=1e-3)
