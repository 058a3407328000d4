"""Reads a boundary file, which gives the number of frames in each clip."""

from pathlib import Path

import numpy as np

from convnet.data.tables.numbers import read_numbers
from convnet.support.errors import ConvnetError

MAX_FRAMES = 2**31 - 1  # the longest clip


def read_boundaries(path: str | Path) -> np.ndarray:
    """Returns the number of frames in each clip, however the numbers are spread over lines."""
    lines = read_numbers(path)
    is_good = (lines.values >= 0) & (lines.values <= MAX_FRAMES) & (lines.values == np.floor(lines.values))
    if not is_good.all():
        at = int(np.argmin(is_good))
        raise ConvnetError(f"{lines.location_of_value(at)}: {lines.values[at]:g} is no number of frames; correct it.")
    return lines.values.astype(np.int64)
