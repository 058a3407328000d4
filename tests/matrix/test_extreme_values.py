"""Tests norms of values whose squares overflow or underflow float32."""

import numpy as np
import pytest

import cudamat as cm
from cudamat import CUDAMatrix

SIZES = [1e-36, 1e-30, 1e-21, 1, 2e19, 1e30, 3e37]
each_size = pytest.mark.parametrize("size", SIZES)


def scaled(rng, shape, size):
    """Returns a matrix of magnitudes from half of `size` to `size`, and its values in float64."""
    values = (rng.uniform(0.5, 1, shape) * rng.choice([-1, 1], shape) * size).astype(np.float32)
    return CUDAMatrix(values), values.astype(np.float64)


def check(matrix, expected):
    np.testing.assert_allclose(matrix.asarray(), expected, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("length", [2, 9000])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("limit", [1e-25, 1, 1e25])
@pytest.mark.parametrize("constraint", [0, 1])
def test_norm_limit(rng, length, axis, limit, constraint):
    x = scaled(rng, (length, len(SIZES) + 1), np.array([*SIZES, 0]))[1]
    norms = np.linalg.norm(x, axis=0)
    expected = x * np.divide(limit, norms, out=np.ones_like(norms), where=norms > (0 if constraint else limit))
    x, expected = (x.T, expected.T) if axis else (x, expected)
    check(CUDAMatrix(x).norm_limit(limit, axis, constraint=constraint), expected)


@each_size
@pytest.mark.parametrize("shape", [(3, 2), (9000, 5)], ids=str)
def test_python_values(rng, size, shape):
    matrix, x = scaled(rng, shape, size)
    found = matrix.euclid_norm(), matrix.manhattan_norm(), cm.vdot(matrix, matrix), cm.abs(matrix).sum()
    np.testing.assert_allclose(found, [np.linalg.norm(x), abs(x).sum(), (x * x).sum(), abs(x).sum()], rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scaled_sum_may_pass_beyond_float32(rng, axis):
    for size, mult in [(1e25, 1e-30), (1e-25, 1e30)]:
        matrix, x = scaled(rng, (40, 300), size)
        check(matrix.sqsum(axis, mult=mult), mult * (x * x).sum(axis, keepdims=True))
    matrix, x = scaled(rng, (40, 300), 3e38)
    check(cm.abs(matrix).mean(axis), abs(x).mean(axis, keepdims=True))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_norm_does_not_hide_a_value_that_is_not_finite(value):
    matrix = CUDAMatrix(np.array([[value], [1e30]]))
    np.testing.assert_equal(matrix.euclid_norm(), value)
    assert not matrix.allfinite() and not matrix.norm_limit(1, 0).allfinite()


@each_size
def test_rms_prop(rng, size):
    (matrix, x), (gradient, g) = scaled(rng, (5, 7), size), scaled(rng, (5, 7), size)
    matrix.rms_prop(gradient, 0.75)
    check(matrix, np.sqrt(0.75 * x**2 + 0.25 * g**2))


@each_size
def test_normalize_backprop(size):
    gradient, v = CUDAMatrix(np.array([[1, 0]])), CUDAMatrix(np.array([[3, 4]]) * size)
    check(gradient.normalize_backprop(v), np.array([[16, -12]]) / 125 / size)


@pytest.mark.parametrize("size", [1e-30, 2e19, 1e30])
def test_capsules(size):
    x, length, ratio = CUDAMatrix(np.array([[0.6], [0.8]]) * size), cm.empty((1, 1)), cm.empty((1, 1))
    x.apply_capsule_activation(length, ratio)
    check(length, [[size]])
    check(x, np.array([[0.6], [0.8]]) * min(size / 2, 1))
    across = CUDAMatrix(np.array([[0.8], [-0.6]]))
    across.apply_capsule_derivative_of_activation(x, length, ratio)
    check(across, np.array([[0.8], [-0.6]]) * min(0.5, 1 / size))
