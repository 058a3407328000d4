"""Judges whether a layer's rows in float16 agree with the same rows in float32.

Each test bounds an error, which is the norm of a row's difference over the norm of what the row has to tell.
"""

import math

import numpy as np

MIN_COSINE = 0.999
MAX_ERROR = math.sqrt(1 - MIN_COSINE**2)  # It implies that cosine, and also bounds a change of length.
MAX_DETAIL_ERROR = 0.15  # It applies to what a cosine barely sees: small values, and the differences between samples.
SMALL_QUANTILE = 0.1  # Values are compared by their logarithms from this quantile of a row's magnitudes up.
MIN_SPREAD_ROWS = 3  # Two samples may be nearly the same by chance.


def lowest_cosine(half: np.ndarray, full: np.ndarray) -> float:
    """Returns the lowest cosine similarity of a row. Two rows of zeros have the cosine 1."""
    half, full = half.astype(np.float64), full.astype(np.float64)
    lengths = _norms(half) * _norms(full)
    are_equal = (half == full).all(axis=1).astype(np.float64)
    return float(np.divide((half * full).sum(axis=1), lengths, out=are_equal, where=lengths > 0).min())


def row_problem(half: np.ndarray, full: np.ndarray) -> str | None:
    """Describes how the first row that is not accurate enough differs, if there is one."""
    for own, reference in zip(half, full, strict=True):
        own, reference = own.astype(np.float64), reference.astype(np.float64)
        if not _norms(own - reference) <= MAX_ERROR * _norms(reference):
            if (cosine := lowest_cosine(own[None], reference[None])) < MIN_COSINE:
                return f"has a cosine of only {math.floor(cosine * 1e4) / 1e4:.4f} with float32"
            return f"differs from float32 by {_norms(own - reference) / _norms(reference):.0%}"
        if reference.min() < reference.max() and not _keeps_details(own, reference):
            return "loses its small values or their differences"
    return None


def spread_problem(half: np.ndarray, full: np.ndarray) -> str | None:
    """Describes the problem if an error is large beside the rows' distances from their mean, as under an offset."""
    half, full = half.astype(np.float64), full.astype(np.float64)
    spread = np.sqrt(np.mean(_norms(full - full.mean(axis=0)) ** 2))
    if len(full) >= MIN_SPREAD_ROWS and spread > 0 and _norms(half - full).max() > MAX_DETAIL_ERROR * spread:
        return "loses the differences between samples"
    return None


def _keeps_details(own: np.ndarray, reference: np.ndarray) -> bool:
    """Compares a row on a logarithmic scale and about its mean, where neither large values nor an offset dominate."""
    small = np.quantile(np.abs(reference[reference != 0]), SMALL_QUANTILE)
    own, reference = np.arcsinh(own / small), np.arcsinh(reference / small)
    return bool(_norms(own - reference) <= MAX_DETAIL_ERROR * _norms(reference - reference.mean()))


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(rows).sum(axis=-1))
