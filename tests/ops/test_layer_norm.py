import numpy as np
import pytest
from engines import assert_matches, each_type, run

from convnet.ir.ops.layer_norm import STATISTICS, Passes
from cudamat.ops.epilogue import PLAIN, Activation, Epilogue
from cudamat.runtime.dtypes import FLOAT32

EPSILON = 1e-3
# A pixel gets one thread, part of a warp, a warp, a block, and a block that cannot hold it in registers.
SHAPES = [(5, 3, 1, 1), (3, 11, 9, 3), (3, 5, 7, 99), (2, 9, 1, 512), (3, 1, 1, 2500), (3, 1, 1, 40_001)]


def normalized(x):
    """Returns each pixel with zero mean and unit variance, and its standard deviation."""
    std = np.sqrt(x.var(-1, keepdims=True) + EPSILON)
    return (x - x.mean(-1, keepdims=True)) / std, std


def gradients(x, dy, scale):
    """Returns the gradients of the input, the scale and the shift."""
    (z, std), dz = normalized(x), dy * scale
    dx = (dz - dz.mean(-1, keepdims=True) - z * (dz * z).mean(-1, keepdims=True)) / std
    return dx, *(terms.sum((0, 1, 2), keepdims=True) for terms in (dy * z, dy))


def check_all_passes(engine, rng, values, output_dtype=None):
    shape, vector = values.shape, (1, 1, 1, values.shape[3])
    x = engine.put(values)
    values = x.download().astype(np.float64)
    (dy, dy_values), (addend, added) = (engine.random(rng, shape) for _ in range(2))
    (scale, scales), (shift, shifts) = (engine.random(rng, vector, FLOAT32) for _ in range(2))
    y, dx = engine.poisoned(shape, output_dtype), engine.poisoned(shape)
    dscale, dshift, statistics = (engine.poisoned(s, FLOAT32) for s in (vector, vector, (*shape[:3], STATISTICS)))
    passes = Passes(x, scale, shift, statistics, EPSILON)
    run(
        passes.forward(y, PLAIN)
        + passes.input_gradient(dy, dx, Epilogue(addend=addend))
        + passes.parameter_gradients(dy, dscale, dshift, 0.25)
    )
    expected_dx, expected_dscale, expected_dshift = gradients(values, dy_values, scales)
    assert_matches(y, scales * normalized(values)[0] + shifts)
    assert_matches(dx, expected_dx + added)
    assert_matches(dscale, 0.25 * expected_dscale)
    assert_matches(dshift, 0.25 * expected_dshift)


@each_type
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_forward_and_backward(engine, rng, shape):
    check_all_passes(engine, rng, rng.standard_normal(shape))


@each_type
def test_a_large_mean_costs_no_accuracy(engine, rng):
    mean = 1e6 if engine.dtype is FLOAT32 else 100
    check_all_passes(engine, rng, mean + rng.standard_normal((3, 5, 7, 99)), FLOAT32)


@each_type
def test_inference_saves_no_statistics_and_ends_in_the_epilogue(engine, rng):
    x, values = engine.random(rng, (2, 3, 3, 21))
    (scale, scales), (shift, shifts) = (engine.random(rng, (1, 1, 1, 21), FLOAT32) for _ in range(2))
    y = engine.poisoned(x.shape)
    run(Passes(x, scale, shift, None, EPSILON).forward(y, Epilogue(activation=Activation.RELU)))
    assert_matches(y, np.maximum(scales * normalized(values)[0] + shifts, 0))


def test_the_reference_gradient_matches_central_differences(rng):
    x, dy, scale, direction = rng.standard_normal((4, 1, 1, 1, 7))
    ahead, behind = (scale * normalized(x + step * direction)[0] for step in (1e-6, -1e-6))
    slope = np.sum(gradients(x, dy, scale)[0] * direction)
    assert slope == pytest.approx(np.sum(dy * (ahead - behind)) / 2e-6, rel=1e-6)
