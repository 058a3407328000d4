"""Tests the joint backward pass of a 1x1 convolution and its batch norm against the two separate ones in float64."""

import numpy as np
import pytest
import reference
from engines import ENGINES, ROUNDING, assert_matches, run

from cudamat.ops import conv_batch_norm
from cudamat.ops.conv_batch_norm import POINTWISE, Factors, Gradients
from cudamat.ops.conv_gemm import Mode, Pass
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import Window, images, pitch_of
from cudamat.runtime.dtypes import BFLOAT16, FLOAT32
from cudamat.runtime.gpu import DescribedGpu

AXES = 0, 1, 2
LAYERS = [((5, 9, 7, 16), 96), ((3, 13, 11, 21), 77), ((40, 1, 1, 3), 10), ((2, 30, 17, 256), 520)]


def rounded(engine, values):
    return engine.dtype.decode(engine.dtype.encode(values)).astype(float)


def rms(values):
    return np.sqrt(np.mean(values**2))


def partial_sums(engine, dy):
    """Returns a row of `ChannelSums` for each sample. The sums of products, which must not be used, are NaN."""
    parts = np.full((len(dy), pitch_of(engine.device, dy.shape[3]), 2), np.nan)
    parts[:, :, 0] = np.pad(dy.sum((1, 2)), [(0, 0), (0, parts.shape[1] - dy.shape[3])])
    return engine.device.array(parts.reshape(len(dy), -1), FLOAT32)


@pytest.mark.parametrize("engine", [e for e in ENGINES if e.dtype.itemsize == 2], indirect=True, ids=str)
@pytest.mark.parametrize(("shape", "count"), LAYERS, ids=str)
@pytest.mark.parametrize("mean", [0, 6])
def test_gradients(engine, rng, shape, count, mean):
    check_gradients(engine, rng, shape, count, mean)


@pytest.mark.parametrize("engine", [e for e in ENGINES if e.dtype is BFLOAT16], indirect=True, ids=str)
def test_sums_over_a_real_batch_stay_accurate(engine, rng):
    check_gradients(engine, rng, (256, 56, 56, 8), 16, mean=6, noise=1e-3)


def check_gradients(engine, rng, shape, count, mean, noise=2e-4):
    x_values = rounded(engine, rng.standard_normal(shape) + mean * rng.uniform(-1, 1, shape[3]))
    filters, filter_values = engine.random(rng, (count, 1, 1, shape[3]))
    z, gamma = reference.conv(x_values, filter_values, POINTWISE), rng.uniform(-2, 2, count)
    std, normalized = np.sqrt(z.var(AXES) + 1e-3), reference.standardise(z, 1e-3)
    # This gradient has a mean and is correlated with z, so that both of batch norm's corrections are large.
    dy_values = rounded(engine, rng.standard_normal(z.shape) + rng.uniform(-1, 1, count) * (normalized + 1))
    rows = np.stack([gamma / std, np.zeros(count), z.mean(AXES), 1 / std])
    x, dy, table = engine.put(x_values), engine.put(dy_values), engine.put(rows[None, None], FLOAT32)
    out = Gradients(*(engine.poisoned(s, FLOAT32) for s in (filters.shape, *[(1, 1, 1, count)] * 2)), 0.25, 0.5)
    factors = Factors(*(engine.poisoned(like.shape, like.dtype) for like in Factors.like(filters)))
    dx, parts = engine.poisoned(shape), partial_sums(engine, dy_values) if mean else None
    run(
        conv_batch_norm.parameter_gradients(x, filters, dy, table, out, factors, parts)
        + conv_batch_norm.input_gradient(x, dy, factors, dx, Epilogue(bias=factors.bias))
    )
    dz = gamma / std * (dy_values - dy_values.mean(AXES) - normalized * (dy_values * normalized).mean(AXES))
    expected_dx, expected_dw = reference.conv_gradients(x_values, filter_values, dz, POINTWISE)
    assert_matches(out.gamma, 0.5 * (dy_values * normalized).sum(AXES, keepdims=True), noise)
    assert_matches(out.beta, 0.5 * dy_values.sum(AXES, keepdims=True))
    # Errors are in proportion to the gradients before the corrections, which cancel most of them.
    dx_size, dw_size = map(rms, reference.conv_gradients(x_values, filter_values, gamma / std * dy_values, POINTWISE))
    assert_matches(out.filters, 0.25 * expected_dw, slack=0.25 * dw_size * (5e-4 if mean else 5e-5))
    rounding = ROUNDING[engine.dtype] * dx_size
    assert rms(dx.download() - expected_dx) < (2 if mean else 1) * rounding
    assert_matches(dx, expected_dx, slack=16 * rounding)


@pytest.mark.parametrize(
    ("side", "channels", "count", "window", "dtype", "expected"),
    [
        (56, 64, 256, POINTWISE, BFLOAT16, True),
        (7, 64, 256, POINTWISE, BFLOAT16, False),
        (56, 256, 64, POINTWISE, BFLOAT16, False),
        (56, 264, 1024, POINTWISE, BFLOAT16, False),
        (56, 64, 256, POINTWISE, FLOAT32, False),
        (56, 64, 256, Window((1, 1), padding=(1, 1)), BFLOAT16, False),
        (56, 16, 1024, Window((1, 1), (2, 2)), BFLOAT16, False),
    ],
)
def test_only_large_widening_pointwise_convolutions_use_it(side, channels, count, window, dtype, expected):
    shapes = (128, side, side, channels), (count, 1, 1, channels), (128, *window.positions(side, side), count)
    gpu = DescribedGpu("sm_80")
    job = Pass(Mode.FORWARD, *(images(gpu, shape, dtype) for shape in shapes), window, PLAIN, False)
    assert conv_batch_norm.is_faster(job) == expected
