"""Provides the helpers that the tests of CUDAMatrix share."""

import numpy as np

from cudamat import CUDAMatrix

SHAPES = [(1, 1), (7, 5), (1, 130), (64, 16), (301, 257)]


def pair(rng, shape, low=-3, high=3):
    """Returns a random matrix, and its values in float64."""
    values = rng.uniform(low, high, shape).astype(np.float32)
    return CUDAMatrix(values), values.astype(np.float64)


def poisoned(shape):
    return CUDAMatrix(np.full(shape, np.nan))


def row(values):
    return CUDAMatrix(np.array([values], float))


def assert_holds(matrix, expected, tolerance=1e-5):
    assert matrix.shape == np.shape(expected)
    np.testing.assert_allclose(matrix.asarray(), expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def as_images(values):
    """Returns a matrix for an array [..., C, Y, X, N], with all axes before Y merged in shape4d."""
    *_, height, width, samples = values.shape
    flat = np.reshape(values, (-1, samples))
    return CUDAMatrix(flat.T, shape=(samples, width, height, len(flat) // (width * height)))


def image_pair(rng, shape, low=-1, high=1):
    values = rng.uniform(low, high, shape).astype(np.float32)
    return as_images(values), values.astype(np.float64)


def poisoned_images(shape):
    return as_images(np.full(shape, np.nan))


def assert_images(matrix, expected, tolerance=1e-5):
    assert_holds(matrix, np.reshape(expected, (-1, expected.shape[-1])).T, tolerance)
