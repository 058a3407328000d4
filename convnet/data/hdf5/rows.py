"""Reads the rows of an HDF5 dataset."""

import math
import os
import sys

import h5py
import numpy as np

from convnet.data.hdf5.sources import check_sources
from convnet.data.reading import read_rows
from convnet.formats.pbtxt import schema
from convnet.support.errors import ConvnetError
from convnet.support.hdf5 import numeric_dataset, open_hdf5, read_floats
from cudamat.runtime.dtypes import FLOAT32, UINT8

MAX_ROWS = 2**31 - 1
MAX_CHUNKS_PER_READ = 1024  # HDF5 allocates several kilobytes for each chunk of a read, however small the chunk.
CLIPS_SUFFIX = "_frames_per_video"  # the suffix of the dataset in which video2hdf5 stores each video's length


class Hdf5Rows:
    """Reads uint8 as it is, which takes a quarter of the memory, and every other type as float32."""

    def __init__(self, config: schema.DataStreamConfig) -> None:
        file = open_hdf5(config.file_pattern, allow_external=True)
        self._dataset = numeric_dataset(file, config.dataset_name)
        self.name = f"'{config.dataset_name}' in {config.file_pattern}"
        if not self._dataset.shape or 0 in self._dataset.shape:
            raise ConvnetError(f"{self.name} has shape {self._dataset.shape}; it needs a row for each sample.")
        self.count, *self.row_shape = self._dataset.shape
        if self.count > MAX_ROWS:
            raise ConvnetError(f"{self.name} has {self.count:,} rows, over the limit of {MAX_ROWS:,}; split it.")
        self._sources = check_sources(self._dataset)
        if config.is_sequence and (clips := config.dataset_name + CLIPS_SUFFIX) in file:
            self.clips = read_floats(file, clips, np.int64, max_size=self.count)
        self.width, self._stored_type = math.prod(self.row_shape), self._dataset.dtype
        self.dtype = UINT8 if self._stored_type == np.uint8 else FLOAT32
        self._block_rows, self._blocks = _plain_blocks(self._dataset)
        self._rows_per_read = _rows_per_read(self._dataset)
        self._descriptor = self._dataset.file.id.get_vfd_handle() if self._block_rows else -1
        # Without this advice, the system's read-ahead wastes the disk on the rows after each run.
        if self._block_rows and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows, flattened."""
        self.read_into(values := np.empty((len(rows), self.width), self.dtype.storage), rows)
        return values

    def read_into(self, values: np.ndarray, rows: np.ndarray) -> None:
        stored = values if values.dtype == self._stored_type else np.empty(values.shape, self._stored_type)
        (self._read_directly if self._block_rows else self._read_through_library)(stored, rows)
        if stored is not values:
            with np.errstate(over="ignore", invalid="ignore"):
                values[:] = stored

    def _read_directly(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Reads without the HDF5 library, which serves one thread at a time and is slow for short reads."""
        blocks, within = np.divmod(rows.astype(np.int64), self._block_rows)
        offsets = self._blocks[blocks] + within * (self.width * values.itemsize)
        if not read_rows(self._descriptor, offsets, values.view(np.uint8)):
            raise ConvnetError(f"{self.name} is damaged: it ends too soon, or its disk fails.")

    def _read_through_library(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Reads runs of adjacent rows in file order, so that a compressed chunk is inflated once for all its rows."""
        order = np.argsort(rows, kind="stable")
        is_start = (np.diff(rows[order]) != 1) | (rows[order[1:]] % self._rows_per_read == 0)
        starts = [0, *(np.flatnonzero(is_start) + 1).tolist()]
        try:
            for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
                first = rows[order[start]]
                values[order[start:end]] = self._dataset[first : first + end - start].reshape(end - start, -1)
        except OSError as error:
            raise ConvnetError(f"{self.name} is damaged: {error}") from None


def _rows_per_read(dataset: h5py.Dataset) -> int:
    """Returns the rows in about MAX_CHUNKS_PER_READ chunks."""
    chunks = dataset.chunks or dataset.shape
    across = math.prod(-(-extent // step) for extent, step in zip(dataset.shape[1:], chunks[1:], strict=True))
    return min(chunks[0] * max(MAX_CHUNKS_PER_READ // across, 1), len(dataset))


def _plain_blocks(dataset: h5py.Dataset) -> tuple[int, np.ndarray]:
    """Returns the rows per block and the blocks' file offsets, if whole rows are stored in NumPy's layout.

    For any other layout, it returns 0 rows per block.
    """
    none, layout, file = (0, np.empty(0, np.int64)), dataset.id.get_create_plist(), dataset.file
    is_plain_file = file.driver == "sec2" and not file.userblock_size and sys.platform != "win32"
    if not is_plain_file or layout.get_nfilters() or dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype):
        return none
    if not dataset.chunks:
        offset = dataset.id.get_offset()
        return none if offset is None else (len(dataset), np.array([offset], np.int64))
    if dataset.chunks[1:] != dataset.shape[1:]:
        return none
    offsets: dict[int, int] = {}
    dataset.id.chunk_iter(lambda chunk: offsets.update({chunk.chunk_offset[0]: chunk.byte_offset}))
    firsts = range(0, len(dataset), dataset.chunks[0])
    if len(offsets) != len(firsts) or not all(first in offsets for first in firsts):  # Some were never written.
        return none
    return dataset.chunks[0], np.array([offsets[first] for first in firsts], np.int64)
