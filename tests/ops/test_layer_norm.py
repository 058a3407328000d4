import numpy as np
import pytest
from engines import assert_matches, each_type, run

from convnet.ir.ops.layer_norm import STATISTICS, Kind, Passes
from cudamat.ops.epilogue import PLAIN, Activation, Epilogue
from cudamat.runtime.dtypes import FLOAT16, FLOAT32

EPSILON = 1e-3
# A pixel gets one thread, part of a warp, a warp, a block, and a block that cannot hold it in registers.
SHAPES = [(5, 3, 1, 1), (3, 11, 9, 3), (3, 5, 7, 99), (2, 9, 1, 512), (3, 1, 1, 2500), (3, 1, 1, 40_001)]


def centered(x, kind):
    return x - x.mean(-1, keepdims=True) if kind is Kind.LAYER_NORM else x


def normalized(x, kind=Kind.LAYER_NORM):
    """Returns each pixel with a mean square of 1, and what it was divided by."""
    std = np.sqrt(np.square(centered(x, kind)).mean(-1, keepdims=True) + EPSILON)
    return centered(x, kind) / std, std


def gradients(x, dy, scale, kind):
    """Returns the gradients of the input, the scale and the shift."""
    (z, std), dz = normalized(x, kind), dy * scale
    dx = (centered(dz, kind) - z * (dz * z).mean(-1, keepdims=True)) / std
    return dx, *(terms.sum((0, 1, 2), keepdims=True) for terms in (dy * z, dy))


def unit_norm(x, dy, epsilon):
    """Returns each pixel with a length of 1, and the input's gradient."""
    norm = np.linalg.norm(x, axis=-1, keepdims=True)
    y = x / np.maximum(norm, epsilon)
    return y, (dy - (norm >= epsilon) * y * (dy * y).sum(-1, keepdims=True)) / np.maximum(norm, epsilon)


def check_unit_norm(engine, rng, values, epsilon=EPSILON):
    x, (dy, dy_values) = engine.put(values), engine.random(rng, values.shape)
    y, dx = engine.poisoned(x.shape), engine.poisoned(x.shape, FLOAT32)
    passes = Passes(Kind.UNIT_NORM, x, epsilon, statistics=engine.poisoned((*x.shape[:3], STATISTICS), FLOAT32))
    run(passes.forward(y, PLAIN) + passes.input_gradient(dy, dx, PLAIN))
    values = x.download().astype(np.float64)
    expected_y, expected_dx = unit_norm(values, dy_values, epsilon)
    assert_matches(y, expected_y)
    divisors = np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), epsilon)
    np.testing.assert_allclose(dx.download() * divisors, expected_dx * divisors, atol=1e-5, equal_nan=False)


def check_all_passes(engine, rng, values, output_dtype=None, kind=Kind.LAYER_NORM):
    shape, vector = values.shape, (1, 1, 1, values.shape[3])
    x = engine.put(values)
    values = x.download().astype(np.float64)
    (dy, dy_values), (addend, added) = (engine.random(rng, shape) for _ in range(2))
    (scale, scales), (shift, shifts) = (engine.random(rng, vector, FLOAT32) for _ in range(2))
    y, dx = engine.poisoned(shape, output_dtype), engine.poisoned(shape)
    dscale, dshift, statistics = (engine.poisoned(s, FLOAT32) for s in (vector, vector, (*shape[:3], STATISTICS)))
    passes = Passes(kind, x, EPSILON, scale, shift, statistics)
    run(
        passes.forward(y, PLAIN)
        + passes.input_gradient(dy, dx, Epilogue(addend=addend))
        + passes.parameter_gradients(dy, dscale, dshift, 0.25)
    )
    expected_dx, expected_dscale, expected_dshift = gradients(values, dy_values, scales, kind)
    assert_matches(y, scales * normalized(values, kind)[0] + shifts)
    assert_matches(dx, expected_dx + added)
    assert_matches(dscale, 0.25 * expected_dscale)
    assert_matches(dshift, 0.25 * expected_dshift)


@each_type
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_forward_and_backward(engine, rng, shape):
    check_all_passes(engine, rng, rng.standard_normal(shape))


@each_type
@pytest.mark.parametrize("shape", SHAPES[1::2], ids=str)
def test_rms_norm(engine, rng, shape):
    check_all_passes(engine, rng, 300 * (1 + rng.standard_normal(shape)), kind=Kind.RMS_NORM)


@each_type
@pytest.mark.parametrize("shape", SHAPES[::2], ids=str)
def test_unit_norm(engine, rng, shape):
    check_unit_norm(engine, rng, 1 + rng.standard_normal(shape))


@each_type
def test_unit_norm_divides_short_pixels_by_epsilon(engine, rng):
    lengths = np.reshape([0, 0.5, 0.9, 1.1, 2], (-1, 1, 1, 1)) * EPSILON
    check_unit_norm(engine, rng, lengths * unit_norm(rng.standard_normal((5, 1, 1, 21)), 0, 0)[0])


@each_type
def test_unit_norm_takes_values_whose_squares_are_out_of_range(engine, rng):
    sizes = [1e-6, 1, 1e4] if engine.dtype is FLOAT16 else [1e-30, 1e-21, 1e-15, 1e20, 1e35]
    check_unit_norm(engine, rng, np.reshape(sizes, (-1, 1, 1, 1)) * rng.standard_normal((len(sizes), 1, 1, 21)), 1e-35)


@each_type
def test_a_large_mean_costs_no_accuracy(engine, rng):
    mean = 1e6 if engine.dtype is FLOAT32 else 100
    check_all_passes(engine, rng, mean + rng.standard_normal((3, 5, 7, 99)), FLOAT32)


@each_type
def test_inference_saves_no_statistics_and_ends_in_the_epilogue(engine, rng):
    x, values = engine.random(rng, (2, 3, 3, 21))
    (scale, scales), (shift, shifts) = (engine.random(rng, (1, 1, 1, 21), FLOAT32) for _ in range(2))
    y = engine.poisoned(x.shape)
    run(Passes(Kind.LAYER_NORM, x, EPSILON, scale, shift).forward(y, Epilogue(activation=Activation.RELU)))
    assert_matches(y, np.maximum(scales * normalized(values)[0] + shifts, 0))


@pytest.mark.parametrize("kind", [Kind.LAYER_NORM, Kind.RMS_NORM])
def test_the_reference_gradient_matches_central_differences(rng, kind):
    x, dy, scale, direction = rng.standard_normal((4, 1, 1, 1, 7))
    ahead, behind = (scale * normalized(x + step * direction, kind)[0] for step in (1e-6, -1e-6))
    slope = np.sum(gradients(x, dy, scale, kind)[0] * direction)
    assert slope == pytest.approx(np.sum(dy * (ahead - behind)) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("epsilon", [EPSILON, 10])
def test_the_reference_gradient_of_unit_norm_matches_central_differences(rng, epsilon):
    x, dy, direction = rng.standard_normal((3, 7))
    ahead, behind = (unit_norm(x + step * direction, dy, epsilon)[0] for step in (1e-6, -1e-6))
    assert unit_norm(x, dy, epsilon)[1] @ direction == pytest.approx(dy @ (ahead - behind) / 2e-6, rel=1e-6)
