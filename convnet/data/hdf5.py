"""The rows of an HDF5 dataset."""

import math

import numpy as np

from convnet.config.schema import Config
from convnet.errors import ConvnetError
from convnet.files import numeric_dataset, open_hdf5
from cudamat.runtime.dtypes import FLOAT32, UINT8


class Hdf5Rows:
    """Bytes stay bytes, a quarter of the memory. Every other type becomes float32."""

    def __init__(self, config: Config) -> None:
        self._dataset = numeric_dataset(open_hdf5(config.file_pattern), config.dataset_name)
        self.name = f"'{config.dataset_name}' in {config.file_pattern}"
        if not self._dataset.shape or not self._dataset.size:
            raise ConvnetError(f"{self.name} has shape {self._dataset.shape}; it needs a row for each case.")
        self.count, *self.row_shape = self._dataset.shape
        self.width = math.prod(self.row_shape)
        self.dtype = UINT8 if self._dataset.dtype == np.uint8 else FLOAT32

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Those rows, flat, with one read for each run of neighbours."""
        starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()]
        try:
            with np.errstate(over="ignore"):
                if len(starts) == 1:  # spares a copy
                    return self._run(rows).astype(self.dtype.storage, copy=False)
                result = np.empty((len(rows), self.width), self.dtype.storage)
                for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
                    result[start:end] = self._run(rows[start:end])
        except OSError as error:
            raise ConvnetError(f"{self.name} is damaged: {error}") from None
        return result

    def _run(self, rows: np.ndarray) -> np.ndarray:
        return self._dataset[rows[0] : rows[-1] + 1].reshape(len(rows), -1)
