"""Checks the arrays that a program passes in."""

from typing import Any

import numpy as np

from convnet.errors import ConvnetError


def as_floats(x: Any, wanted: str) -> np.ndarray:
    """It may be `x` itself. `wanted` starts the message if it holds no numbers."""
    try:
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(np.float32, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise ConvnetError(f"{wanted} not {x!r:.60}.") from None


def as_finite_rows(cases: np.ndarray, width: int) -> np.ndarray:
    rows = cases.reshape(len(cases), width)
    if not (is_finite := np.isfinite(rows).all(axis=1)).all():
        raise ConvnetError(f"case {is_finite.argmin()} (from 0) of the input holds NaN or infinite values; mend it.")
    return rows
