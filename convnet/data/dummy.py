"""Generates the rows of a DUMMY stream, which are random but the same in every run."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convnet.data.sizes import image_size
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.support.seeds import generator_for
from cudamat.runtime.dtypes import FLOAT32, UINT8

DEFAULT_ROWS = 100_000


class DummyRows:
    """Holds labels, or else zeros and ones, which suit any input and loss. Rows are overlapping views of one array."""

    name = "the DUMMY stream"

    def __init__(self, config: schema.DataStreamConfig, layer: Layer, seed: int, count: int) -> None:
        self.count, self.width = count, layer.row.size if layer.indices else _stored_width(config, layer)
        self.row_shape, self.dtype = [self.width], FLOAT32 if layer.indices and not layer.has_masks else UINT8
        self._is_one_hot = layer.activation == "SOFTMAX_DIST"
        generator = generator_for(seed, "dummy", layer.name)
        if layer.indices:
            line = generator.integers(layer.indices.stop, size=count + self.width - 1)
            self._rows = sliding_window_view(line, self.width)
        elif self._is_one_hot:
            self._rows = generator.integers(layer.shape.size, size=(count, 1))
        else:
            self._rows = sliding_window_view(generator.integers(2, size=count + self.width, dtype=np.uint8), self.width)

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = self._rows[rows] == np.arange(self.width) if self._is_one_hot else self._rows[rows]
        return values.astype(self.dtype.storage, copy=False)


def _stored_width(config: schema.DataStreamConfig, layer: Layer) -> int:
    """Returns the values in a stored row, which exceed the layer's size if rows are cropped."""
    height, width = image_size(config, layer)
    crop = (height, width) if layer.shape[:2] == (1, 1) else layer.shape[:2]
    area = (config.gpu_image_size_y or crop[0]) * (config.gpu_image_size_x or crop[1])
    channels, remainder = divmod(layer.shape.size, max(area, 1))
    return layer.shape.size if remainder else channels * height * width
