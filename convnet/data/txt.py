"""The rows of a TXT stream: a line of numbers each."""

import numpy as np

from convnet.config.schema import Config
from convnet.data.sizes import frames_per_row
from convnet.data.tables import read_numbers
from convnet.layer import Layer
from cudamat.runtime.dtypes import FLOAT32


class TxtRows:
    dtype = FLOAT32

    def __init__(self, config: Config, layer: Layer) -> None:
        lines = read_numbers(config.file_pattern, np.float32)
        if lines.has_commas and layer.row.size in (1, frames_per_row(config)):
            lines.require(lines.counts == 1, f"{layer.label} takes one from each line")
        self._table = lines.table()
        self.name, self.place = f"'{config.file_pattern}'", lines.place
        self.count, self.width = self._table.shape
        self.row_shape = [self.width]

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._table[rows]
