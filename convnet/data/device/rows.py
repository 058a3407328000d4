"""Holds rows of device memory that a background thread fills."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cudamat.runtime.async_uploads import PINNED_BYTES, QueuedWork, lane_of, uploading
from cudamat.runtime.memory import Buffer


@dataclass(frozen=True)
class DeviceRows:
    """Holds a matrix that any thread may change once the work `after` has run. Each call waits for its change."""

    buffer: Buffer
    after: QueuedWork

    def __len__(self) -> int:
        return self.buffer.shape[0]

    @property
    def row_bytes(self) -> int:
        return self.buffer.pitch * self.buffer.dtype.itemsize

    def part(self, first: int, count: int) -> "DeviceRows":
        pitch = self.buffer.pitch
        return DeviceRows(self.buffer.view((count, pitch), start=first * pitch), self.after)

    def write(self, first: int, values: np.ndarray) -> None:
        """Replaces the rows from `first` on."""
        step = max(PINNED_BYTES // self.row_bytes, 1)
        for start in range(0, len(values), step):
            own = values[start : start + step]
            with uploading(self.part(first + start, len(own)).buffer, self.after) as staged:
                staged[:] = own

    def copy(self, targets: Iterable[int], sources: Iterable[int]) -> None:
        """Copies rows over others, one after another."""
        address, size = self.buffer.address, self.row_bytes
        with lane_of(self.buffer.device) as lane:
            lane.wait_for(self.after)
            for target, source in zip(targets, sources, strict=True):
                if target != source:
                    lane.copy(address + int(target) * size, address + int(source) * size, size)
            lane.finish()
