"""Writes rows and their journal in background threads, so that the network never waits for the disk."""

import contextlib
import io
import os
import threading
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from convnet.inference import journal
from convnet.inference.journal import Entry, Header, Position, Progress

MAX_QUEUED_BYTES, MAX_QUEUED_BATCHES = 128 << 20, 256
SYNC_SECONDS = 0.2
VALUE_BYTES = 4


class Region(NamedTuple):
    """Says where a layer's rows lie: one after another from `offset`, as `width` little-endian float32 values each."""

    file: io.FileIO
    offset: int
    width: int

    def offset_of(self, row: int) -> int:
        return self.offset + row * self.width * VALUE_BYTES


class RowWriter:
    """Appends to the `regions` and the journal, after the entry `last`, which ends at `position`. Call `close`.

    One thread writes, and another syncs, so that a slow fsync holds up no write. They need no order between them,
    because a resumed run checks the rows against the journal's checksums. `begin` is called in the writing thread
    before the first row, and returns a header if the journal needs one.
    """

    def __init__(
        self,
        regions: Sequence[Region],
        journal_file: io.FileIO,
        last: Entry,
        position: Position,
        begin: Callable[[], Header | None],
    ) -> None:
        self.last, self.rows, self._checksums = last, list(last.rows), list(last.checksums)
        self._regions, self._journal, self._position, self._begin = regions, journal_file, position, begin
        self._synced = last, position
        self.has_begun = self._has_unsynced_rows = False
        self._write_error: BaseException | None = None
        self._sync_error: OSError | None = None
        self._queued: deque[tuple[Future[None], int]] = deque()
        self._queued_bytes = 0
        self._unwritten: list[Entry] = []  # Entries wait here until there is a row, as `begin` discards earlier work.
        self._writer, self._closing = ThreadPoolExecutor(1), threading.Event()
        self._syncer = threading.Thread(target=self._sync_until_closed, daemon=True)
        self._syncer.start()

    def append(self, arrays: Sequence[np.ndarray], progress: Callable[[], Progress] | None) -> None:
        """Queues each layer's next rows. If a run can resume after them, `progress` says from where.

        The caller must not change the arrays afterwards. Only views of foreign memory, such as a device's page-locked
        buffers, are copied first.
        """
        arrays = [array if _is_numpy_memory(array) else array.copy() for array in arrays]
        size = sum(array.nbytes for array in arrays)
        while self._queued and (
            self._queued[0][0].done()
            or self._queued_bytes + size > MAX_QUEUED_BYTES
            or len(self._queued) >= MAX_QUEUED_BATCHES
        ):
            oldest, its_size = self._queued.popleft()
            oldest.result()
            self._queued_bytes -= its_size
        self.raise_any_error()
        self._queued.append((self._writer.submit(self._write, arrays, progress), size))
        self._queued_bytes += size

    def close(self) -> None:
        """Waits until the queued rows are written and synced, or that has failed. It raises no error of theirs."""
        self._writer.shutdown()
        self._closing.set()
        self._syncer.join()
        self._sync()
        if self._sync_error:  # The system's cache may show rows that never reached the disk.
            self.last, self._position = self._synced
            with contextlib.suppress(OSError):
                self._journal.truncate(self._position.length)

    def raise_any_error(self) -> None:
        if error := self._write_error or self._sync_error:
            raise error

    def _write(self, arrays: Sequence[np.ndarray], progress: Callable[[], Progress] | None) -> None:
        if self._write_error:
            return
        try:
            if not self.has_begun and any(map(len, arrays)):
                header, self.has_begun = self._begin(), True
                if header:
                    self._add_line(header)
            for layer, (region, array) in enumerate(zip(self._regions, arrays, strict=False)):
                assert array.size == len(array) * region.width
                data = np.ascontiguousarray(array, "<f4").reshape(-1).view(np.uint8).data
                write_at(region.file, region.offset_of(self.rows[layer]), data)
                self._checksums[layer] = zlib.crc32(data, self._checksums[layer])
                self.rows[layer] += len(array)
            if progress:
                self._unwritten.append(Entry(progress(), list(self.rows), list(self._checksums)))
            if self.has_begun:
                for entry in self._unwritten:
                    self._add_line(entry)
                self._unwritten.clear()
            self._has_unsynced_rows = True
        except BaseException as error:
            self._write_error = error

    def _add_line(self, item: Header | Entry) -> None:
        line, position = journal.encode(item, self._position)
        write_at(self._journal, self._position.length, line)
        self.last, self._position = item if isinstance(item, Entry) else self.last, position

    def _sync_until_closed(self) -> None:
        while not self._closing.wait(SYNC_SECONDS):
            self._sync()

    def _sync(self) -> None:
        if self._sync_error or not self._has_unsynced_rows:
            return
        self._has_unsynced_rows, written = False, (self.last, self._position)
        try:
            for file in dict.fromkeys([*(region.file for region in self._regions), self._journal]):
                os.fsync(file.fileno())
            self._synced = written
        except OSError as error:
            self._sync_error = error


def write_at(file: io.FileIO, offset: int, data: bytes | memoryview) -> None:
    """Writes all of the data, even if the system takes it in parts."""
    file.seek(offset)
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[file.write(remaining) :]


def _is_numpy_memory(array: np.ndarray) -> bool:
    return array.flags.owndata or (isinstance(array.base, np.ndarray) and _is_numpy_memory(array.base))
