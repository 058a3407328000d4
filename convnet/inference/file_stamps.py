"""Stamps input files with their names, sizes and times of change, so that a resumed run can tell what changed."""

import contextlib
import hashlib
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from convnet.support.file_status import CHANGED, INODE, MODIFIED, SIZE, file_statuses

FILES_PER_TASK, THREADS = 8192, 4  # Several threads hide the latency of a network file system.
MAX_CLOCK_SKEW_NS = 10**9


class FileStamps(contextlib.AbstractContextManager["FileStamps"]):
    """Reads the files' metadata in background threads. No file may have been read before `started`, by default now."""

    def __init__(self, paths: Sequence[str], started: int | None = None) -> None:
        self._paths, self._started, self._threads = paths, started or time.time_ns(), ThreadPoolExecutor(THREADS)
        firsts = range(0, len(paths), FILES_PER_TASK)
        self._parts = [self._threads.submit(self._read, paths[first : first + FILES_PER_TASK]) for first in firsts]

    def stamp(self, first: int, end: int) -> str:
        """Returns a digest of the files from `first` to before `end`.

        It covers their ctime, because a rename, new permissions or `cp -p` can leave the size and the mtime alone.
        """
        statuses = self._statuses(first, end)
        digest = hashlib.sha256("\0".join(self._paths[first:end]).encode(errors="surrogatepass"))
        digest.update(statuses[:, [SIZE, MODIFIED, CHANGED]].astype("<i8").tobytes())
        return digest.hexdigest()[:32]

    def possibly_same_as(self, files: Iterable[Path]) -> list[str]:
        """Returns the paths that have the inode number of one of these files, and so may be another name for it."""
        if not (inodes := [status[INODE] for status in file_statuses([*map(str, files)]) if status[SIZE] >= 0]):
            return []
        matches = np.isin(self._statuses(0, len(self._paths))[:, INODE], inodes)
        return [self._paths[at] for at in np.flatnonzero(matches).tolist()]

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _read(self, paths: Sequence[str]) -> np.ndarray:
        statuses, now = file_statuses(paths), time.time_ns()
        # A file that changed since the start may have been read before that, so it gets a stamp that never recurs.
        is_unsettled = (statuses[:, CHANGED] >= self._started) & (statuses[:, CHANGED] <= now + MAX_CLOCK_SKEW_NS)
        statuses[is_unsettled, MODIFIED] = now
        return statuses

    def _statuses(self, first: int, end: int) -> np.ndarray:
        parts = [
            self._parts[start // FILES_PER_TASK].result()[max(first - start, 0) : end - start]
            for start in range(first - first % FILES_PER_TASK, min(end, len(self._paths)), FILES_PER_TASK)
        ]
        return np.concatenate(parts or [file_statuses([])])
