"""Tests group norm and global response norm, which share their kernels."""

import functools

import numpy as np
import pytest
from engines import assert_matches, each_type, run

from cudamat.ops.epilogue import PLAIN, Activation, Epilogue
from cudamat.ops.frame_norm import Kind, Passes
from cudamat.runtime.dtypes import FLOAT32

EPSILON = 1e-3
PIXELS = (1, 2)
# The cases have one value in a group, padding channels, groups that straddle vectors, frames that are summed in parts,
# more channels than a block spans, and groups that take part of a warp or a whole block.
GROUP_CASES = [
    ((2, 1, 1, 3), 3),
    ((1, 37, 41, 3), 3),
    ((3, 5, 7, 30), 6),
    ((2, 19, 15, 144), 4),
    ((2, 3, 1, 1300), 1),
]
RESPONSE_SHAPES = [(2, 1, 1, 3), (3, 5, 7, 30), (1, 37, 41, 5), (2, 3, 1, 1300)]


def group_norm(x, dy, scale, shift, groups):
    """Returns y, dx, and the terms of the scale's gradient."""

    def mean(values):
        means = values.reshape(len(x), -1, groups, x.shape[3] // groups).mean((1, 3))
        return np.repeat(means, x.shape[3] // groups, axis=1)[:, None, None]

    std = np.sqrt(mean((x - mean(x)) ** 2) + EPSILON)
    z, dz = (x - mean(x)) / std, scale * dy
    return scale * z + shift, (dz - mean(dz) - z * mean(dz * z)) / std, dy * z


def global_response_norm(x, dy, scale, shift):
    """Returns y, dx, and the terms of the scale's gradient."""
    norm = np.sqrt(np.square(x).sum(PIXELS, keepdims=True))
    divisor = norm.mean(3, keepdims=True) + EPSILON
    dresponse = (dy * scale * x).sum(PIXELS, keepdims=True)
    dnorm = dresponse / divisor - (dresponse * norm).mean(3, keepdims=True) / divisor**2
    dx = dy + dy * scale * norm / divisor + dnorm * x / np.where(norm > 0, norm, 1)
    return x + shift + scale * x * norm / divisor, dx, dy * x * norm / divisor


def check_all_passes(engine, rng, values, groups=None, output_dtype=None):
    """Checks a group norm or, without `groups`, a global response norm."""
    shape, vector = values.shape, (1, 1, 1, values.shape[3])
    x = engine.put(values)
    values = x.download().astype(np.float64)
    (dy, dy_values), (addend, added) = (engine.random(rng, shape) for _ in range(2))
    (scale, scales), (shift, shifts) = (engine.random(rng, vector, FLOAT32) for _ in range(2))
    y, dx = engine.poisoned(shape, output_dtype), engine.poisoned(shape)
    dscale, dshift = (engine.poisoned(vector, FLOAT32) for _ in range(2))
    passes = Passes(Kind.GROUP_NORM if groups else Kind.GLOBAL_RESPONSE_NORM, x, groups or 1, EPSILON, scale, shift)
    passes.parts = [engine.poisoned(part.shape, FLOAT32) for part in passes.parts]
    run(
        passes.measure()
        + passes.forward(y, PLAIN)
        + passes.measure_gradient(dy)
        + passes.parameter_gradients(dscale, dshift, 0.25)
        + passes.input_gradient(dy, dx, Epilogue(addend=addend))
    )
    reference = functools.partial(group_norm, groups=groups) if groups else global_response_norm
    expected_y, expected_dx, terms = reference(values, dy_values, scales, shifts)
    assert_matches(y, expected_y)
    assert_matches(dx, expected_dx + added)
    assert_matches(dscale, 0.25 * terms.sum((0, *PIXELS), keepdims=True))
    assert_matches(dshift, 0.25 * dy_values.sum((0, *PIXELS), keepdims=True))


def random_frames(rng, shape):
    """Returns frames in which each channel has a mean and a spread of its own."""
    means, spreads = rng.standard_normal((2, shape[0], 1, 1, shape[3]))
    return means + np.exp(spreads / 2) * rng.standard_normal(shape)


@each_type
@pytest.mark.parametrize(("shape", "groups"), GROUP_CASES, ids=str)
def test_group_norm(engine, rng, shape, groups):
    check_all_passes(engine, rng, random_frames(rng, shape), groups)


@each_type
@pytest.mark.parametrize("shape", RESPONSE_SHAPES, ids=str)
def test_global_response_norm(engine, rng, shape):
    check_all_passes(engine, rng, random_frames(rng, shape))


@each_type
def test_a_large_mean_costs_no_accuracy(engine, rng):
    mean = 1e6 if engine.dtype is FLOAT32 else 100
    check_all_passes(engine, rng, mean + random_frames(rng, (3, 5, 7, 30)), 6, FLOAT32)


@each_type
def test_a_corner_far_from_a_large_mean_costs_no_accuracy(engine, rng):
    values = 1000 + 4 * rng.standard_normal((1, 150, 150, 3))
    values[:, 0, 0] = 0
    check_all_passes(engine, rng, values, 3, FLOAT32)


@each_type
@pytest.mark.parametrize("groups", [6, None])
def test_squares_beyond_float16_do_not_overflow(engine, rng, groups):
    check_all_passes(engine, rng, 3000 * rng.standard_normal((3, 5, 7, 30)), groups, FLOAT32)


@each_type
@pytest.mark.parametrize("groups", [6, None])
def test_channels_and_frames_of_zeros_have_finite_gradients(engine, rng, groups):
    values = random_frames(rng, (3, 5, 7, 30))
    values[0], values[1, :, :, 3:12] = 0, 0
    check_all_passes(engine, rng, values, groups)


@each_type
def test_nan_stays_in_its_group_and_the_epilogue_follows(engine, rng):
    shape, vector = (3, 5, 7, 30), (1, 1, 1, 30)
    values = rng.standard_normal(shape)
    values[1, 2, 3, 7] = np.nan
    x, y = engine.put(values), engine.poisoned(shape, FLOAT32)
    (scale, scales), (shift, shifts) = (engine.random(rng, vector, FLOAT32) for _ in range(2))
    passes = Passes(Kind.GROUP_NORM, x, 6, EPSILON, scale, shift)
    run(passes.measure() + passes.forward(y, Epilogue(activation=Activation.TANH)))
    expected = np.tanh(group_norm(x.download().astype(np.float64), 0 * values, scales, shifts, 6)[0])
    assert np.isnan(expected).sum() == 5 * 7 * 5
    np.testing.assert_allclose(y.download(), expected, atol=1e-5)


@pytest.mark.parametrize("reference", [functools.partial(group_norm, groups=2), global_response_norm])
def test_the_reference_gradients_match_central_differences(rng, reference):
    (x, dy, direction), (scale, scale_direction) = rng.standard_normal((3, 2, 3, 2, 6)), rng.standard_normal((2, 6))
    ahead, behind = (reference(x + h * direction, dy, scale + h * scale_direction, 0)[0] for h in (1e-6, -1e-6))
    _, dx, terms = reference(x, dy, scale, 0)
    slope = np.sum(dx * direction + terms * scale_direction)
    assert slope == pytest.approx(np.sum(dy * (ahead - behind)) / 2e-6, rel=1e-6)
