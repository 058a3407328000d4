"""Copies a dataset's rows to a device in the background, while the device works on earlier rows."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from convnet.data.dataset import Dataset
from convnet.data.device.rows import DeviceRows
from convnet.data.rows import FIRST_CHUNK, Chunk
from convnet.data.streams.stream import Stream
from cudamat.cpu.threads import usable_cores
from cudamat.runtime.async_uploads import PINNED_BYTES, QueuedWork, uploading
from cudamat.runtime.memory import Device

MAX_READERS = 8
MIN_DECODED_ROWS = 256  # Decoding this many rows at a time keeps every core busy.


class Loader:
    """Fills a buffer for each stream, which has `slots` slots of `slot_rows` rows. Each slot can have one load.

    Where the device decodes image files, it keeps them if the data `is_reused` and they fit.
    """

    def __init__(self, device: Device, dataset: Dataset, slots: int, slot_rows: int, is_reused: bool) -> None:
        self._device, self._dataset, self.slots, self.slot_rows = device, dataset, slots, slot_rows
        self.buffers = {
            name: device.empty((slots * slot_rows, stream.rows.width), stream.dtype)
            for name, stream in dataset.streams.items()
        }
        self._is_reused = is_reused
        self._on_device: list[str] | None = None  # the streams that the device decodes
        self._loads = ThreadPoolExecutor(slots if dataset.is_decoded else 1, "convnet-loading")
        self._readers = ThreadPoolExecutor(min(usable_cores(), MAX_READERS), "convnet-reading")

    def load(self, slot: int, rows: np.ndarray, chunk: Chunk = FIRST_CHUNK) -> Future[None]:
        """Starts to fill a slot. Work that is already queued may still read it; later work must wait for the result."""
        if self._on_device is None:  # By now the steps are compiled, and have the memory that they need.
            self._on_device = self._moved_streams(self._is_reused)
        fill = self._decode if self._dataset.is_decoded else self._read
        return self._loads.submit(fill, slot * self.slot_rows, rows, chunk, QueuedWork(self._device))

    def load_all(self) -> None:
        """Fills the one slot with all rows, which stay there."""
        self._on_device = self._moved_streams(is_reused=False)
        self.load(0, np.arange(self.slot_rows)).result()
        while self._on_device:
            self._dataset.streams[self._on_device.pop()].move_back()

    def close(self) -> None:
        for threads in (self._loads, self._readers):
            threads.shutdown(wait=False, cancel_futures=True)

    def _moved_streams(self, is_reused: bool) -> list[str]:
        where = self._device, is_reused, self._dataset.ranks.ranks_on_device
        return [name for name, stream in self._dataset.streams.items() if stream.move_to(*where)]

    def _read(self, first: int, rows: np.ndarray, chunk: Chunk, after: QueuedWork) -> None:
        def read(name: str, stream: Stream, start: int, count: int) -> None:
            with uploading(self._rows(name, first + start, count, after).buffer, after) as values:
                stream.read_into(values, rows[start : start + count])

        jobs = [
            self._readers.submit(read, name, stream, *span)
            for name, stream in self._dataset.streams.items()
            for span in _spans(len(rows), PINNED_BYTES // stream.row_bytes)
        ]
        try:
            for job in jobs:
                job.result()
        finally:
            cancel_or_wait(jobs)

    def _decode(self, first: int, rows: np.ndarray, chunk: Chunk, after: QueuedWork) -> None:
        """Decodes and uploads the rows. Random rows are decoded in one call, since their positions seed them."""
        dataset = self._dataset
        is_whole = dataset.is_random or (dataset.has_images and chunk.positions is not None)
        for start, count in _spans(len(rows), len(rows) if is_whole else MIN_DECODED_ROWS):
            uploaded = {name: self._rows(name, first + start, count, after) for name in dataset.streams}
            decoded = {name: uploaded.pop(name) for name in self._on_device or ()}
            arrays = dataset.read(rows[start : start + count], chunk, decoded)
            for out, array in zip(uploaded.values(), arrays, strict=True):
                out.write(0, array)

    def _rows(self, name: str, first: int, count: int, after: QueuedWork) -> DeviceRows:
        return DeviceRows(self.buffers[name], after).part(first, count)


def cancel_or_wait(jobs: Iterable[Future[None]]) -> None:
    """Cancels the jobs that have not started, and waits for the others, so that none writes afterwards."""
    wait([job for job in jobs if not job.cancel()])


def _spans(total: int, max_length: int) -> list[tuple[int, int]]:
    """Splits a range into (start, length) pairs."""
    max_length = max(max_length, 1)
    return [(start, min(max_length, total - start)) for start in range(0, total, max_length)]
