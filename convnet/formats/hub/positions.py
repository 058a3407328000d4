"""Resamples a transformer's position embedding to another grid of patches."""

import numpy as np


def resample(grid: np.ndarray, size: tuple[int, int], antialias: bool) -> np.ndarray:
    """Resizes (height, width, channels) as PyTorch's bicubic interpolation does, without aligning the corners."""
    for axis, count in enumerate(size):
        matrix = _cubic_matrix(grid.shape[axis], count, antialias).astype(grid.dtype)
        grid = np.moveaxis(np.tensordot(matrix, grid, (1, axis)), 0, axis)
    return grid


def _cubic_matrix(old: int, new: int, antialias: bool) -> np.ndarray:
    """Returns the weight of each old pixel in each new one.

    With antialiasing, PyTorch uses Pillow's filter, which is gentler and gives no weight to pixels beyond the border.
    """
    centers, a = (np.arange(new) + 0.5) * old / new - 0.5, -0.5 if antialias else -0.75
    taps = np.arange(old) if antialias else np.arange(-2, old + 2)
    t = np.abs(taps - centers[:, None]) / (max(old / new, 1) if antialias else 1)
    weights = np.where(t < 1, ((a + 2) * t - a - 3) * t**2 + 1, a * (t - 1) * (t - 2) ** 2 * (t < 2))
    matrix = np.zeros((old, new))
    np.add.at(matrix, taps.clip(0, old - 1), weights.T)
    return (matrix / matrix.sum(0)).T
