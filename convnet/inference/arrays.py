"""Checks the arrays that a program passes in, and arranges those that it gets back."""

import contextlib
from typing import Any

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError


def as_numbers(x: Any, wanted: str) -> np.ndarray:
    """Returns an array of real numbers, which may be `x` itself. `wanted` starts the message of any error."""
    with contextlib.suppress(TypeError, ValueError):
        if np.can_cast((values := np.asarray(x)).dtype, np.float32, "same_kind"):
            return values
    raise ConvnetError(f"{wanted} not {x!r:.60}.")


def as_floats(x: Any, wanted: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return as_numbers(x, wanted).astype(np.float32, copy=False)


def as_finite_rows(samples: np.ndarray, width: int) -> np.ndarray:
    rows = samples.reshape(len(samples), width)
    if not (is_finite := np.isfinite(rows).all(axis=1)).all():
        raise ConvnetError(f"sample {is_finite.argmin()} (from 0) of the input holds NaN or infinite values; fix it.")
    return rows


def as_indices(x: Any, layer: Layer) -> np.ndarray:
    taken = f"{layer.label} is one_hot, and takes an (N, {layer.frames}) array of indices"
    rows = as_floats(x, f"{taken};")
    if rows.shape[1:] != (layer.frames,):
        raise ConvnetError(f"the input has the shape {rows.shape}, but {taken}; -1 can fill a short sequence.")
    if (is_bad := ~np.isin(rows, np.arange(-1, layer.classes))).any():
        sample, frame = np.argwhere(is_bad)[0]
        held = f"sample {sample} (from 0) of the input holds {rows[sample, frame]:g}"
        raise ConvnetError(f"{held}, but {taken} from -1 to {layer.classes - 1}.")
    return rows


def with_batch_at(samples: np.ndarray, axis: int, outer: int) -> np.ndarray:
    """Merges the first axis of `samples` into a sample's `axis`, which then has the shape (outer, batch, the rest)."""
    count, *shape = samples.shape if samples.ndim > 1 else (len(samples), 1)
    before, extent, after = shape[:axis], shape[axis], shape[axis + 1 :]
    split = samples.reshape(count, *before, outer, extent // outer, *after)
    return np.moveaxis(split, 0, axis + 1).reshape(*before, count * extent, *after)
