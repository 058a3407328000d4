"""Darknet's .weights: a header, and then float32 arrays without names or shapes."""

import math
import struct
from pathlib import Path

import numpy as np

from convnet.errors import ConvnetError
from convnet.text import read_bytes

MOST_VALUES = 1 << 31  # in one array


class WeightsFile:
    """Past its end it gives zeros, so that `check_length` can say how long it should be."""

    def __init__(self, path: Path) -> None:
        self._path, self._data = path, read_bytes(path)
        major, minor = struct.unpack("<2i", self._data[:8]) if self._data[7:8] else (0, 2)
        self._position = 20 if major * 10 + minor >= 2 and max(major, minor) < 1000 else 16
        self.has_transposed_matrices = max(major, minor) > 1000

    def take(self, *shape: int) -> np.ndarray:
        if (count := math.prod(shape)) > MOST_VALUES:
            raise ConvnetError(f"it would have {count:,} weights, which is too many; check its sizes.")
        start, self._position = self._position, self._position + 4 * count
        if self._position > len(self._data):
            return np.broadcast_to(np.float32(0), shape)
        return np.frombuffer(self._data, "<f4", count, start).reshape(shape)

    def check_length(self, cfg: Path) -> None:
        if (found := len(self._data)) != self._position:
            cause = "it is cut short, or is" if found < self._position else "it is"
            raise ConvnetError(
                f"{self._path} has {found:,} bytes, but {cfg} needs {self._position:,}; {cause} for another network "
                "or input size. Get the weights that go with this .cfg."
            )
