"""Reads Darknet's .weights, which has a header and then float32 arrays without names or shapes."""

import math
import os
import struct
from pathlib import Path

import numpy as np

from convnet.support.errors import ConvnetError
from convnet.support.text import read_bytes

MAX_VALUES = 1 << 31  # This is the limit for one array.


class WeightsFile:
    """Hands out the arrays in order. Before `load`, `take` only counts values, and gives zeros that use no memory."""

    def __init__(self, path: Path) -> None:
        self._path, header = path, read_bytes(path, 8)
        major, minor = struct.unpack("<2i", header) if len(header) == 8 else (0, 2)
        self._start = 20 if major * 10 + minor >= 2 and max(major, minor) < 1000 else 16
        self._data: bytes | None = None
        self.has_transposed_matrices, self._taken = max(major, minor) > 1000, 0

    @property
    def is_loaded(self) -> bool:
        return self._data is not None

    def take(self, *shape: int) -> np.ndarray:
        if (count := math.prod(shape)) > MAX_VALUES:
            raise ConvnetError(f"it would have {count:,} weights, which is too many; check its sizes.")
        offset, self._taken = self._start + 4 * self._taken, self._taken + count
        if self._data is None:
            return np.broadcast_to(np.float32(0), shape)
        return np.frombuffer(self._data, "<f4", count, offset).reshape(shape)

    def load(self, cfg: Path) -> None:
        """Reads the file if it holds exactly the values that were counted. `take` then starts again."""
        needed = self._start + 4 * self._taken
        if (found := os.path.getsize(self._path)) != needed:
            cause = "it is truncated, or is" if found < needed else "it is"
            raise ConvnetError(
                f"{self._path} has {found:,} bytes, but {cfg} needs {needed:,}; {cause} for another network "
                "or input size. Get the weights that go with this .cfg."
            )
        self._data, self._taken = read_bytes(self._path), 0
