"""Keeps the coded data of JPEG files on the device, so that later epochs read nothing."""

import contextlib
import os
import random
import threading
from collections.abc import Sequence

from convnet.data.images.device_jpeg.native import Scan
from convnet.data.images.formats.loading import without_waiting
from cudamat.runtime.dtypes import UINT8
from cudamat.runtime.memory import Device

SAMPLED_FILES = 256
# A file takes its own size and 6% for its spans, with a margin for the sample's error, and then its largest tables.
GROWTH, TABLE_BYTES = 1.2, 15 << 10


class ScanCache:
    """Holds the `scans` of files by path. It has room for about all `paths` if they fit `budget`, and else for none."""

    def __init__(self, device: Device, paths: Sequence[str] = (), budget: int = 0) -> None:
        wanted = _estimated_bytes(paths)
        self.scans: dict[str, Scan] = {}
        self._memory = device.empty((wanted if wanted <= budget else 0,), UINT8)
        self._used, self._reserved, self._lock = 0, set[str](), threading.Lock()

    def reserve(self, paths: Sequence[str], nbytes: int) -> int | None:
        """Returns an address for the data of these files, unless it does not fit, or another thread has one of them."""
        with self._lock:
            if self._used + nbytes > self._memory.nbytes or not self._reserved.isdisjoint(paths):
                return None
            self._reserved.update(paths)
            self._used += nbytes
            return self._memory.address + self._used - nbytes


def _estimated_bytes(paths: Sequence[str]) -> int:
    sample, total = random.Random(0).sample(paths, min(len(paths), SAMPLED_FILES)), 0.0
    for path in sample:
        with contextlib.suppress(OSError, ValueError), open(path, "rb", 0, opener=without_waiting) as file:
            if file.read(2) == b"\xff\xd8":
                total += os.fstat(file.fileno()).st_size * GROWTH + TABLE_BYTES
    return int(total * len(paths) / max(len(sample), 1))
