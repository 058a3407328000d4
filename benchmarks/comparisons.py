"""Measures how closely our outputs agree with a reference's."""

import numpy as np


def relative_error(result: np.ndarray, reference: np.ndarray) -> float:
    """Returns the largest difference over the largest reference value, to two digits. Other shapes give infinity."""
    difference = np.abs(result - reference).max() if result.shape == reference.shape else np.inf
    return float(f"{difference / np.abs(reference).max():.2g}")


def min_cosine(x: np.ndarray, y: np.ndarray) -> float:
    """Returns the lowest cosine similarity between corresponding rows."""
    x, y = x.astype(np.float64), y.astype(np.float64)
    return float(np.min((x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)))
