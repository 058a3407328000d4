"""Finds the dependencies between launches from the bytes that they access.

Independent launches may run concurrently.
"""

from collections.abc import Sequence

import numpy as np

from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.ranges import ChannelRange

CRITICAL_SLACK = 2  # A chain that is at most this many launches shorter than the longest also counts as critical.


def dependencies(launches: Sequence[Launch]) -> list[list[int]]:
    """Returns, for each launch, the earlier launches that it waits for, latest first, without transitive ones."""
    accesses = [
        (position, written, *_extent(buffer))
        for position, launch in enumerate(launches)
        for written, buffers in enumerate((launch.reads, launch.writes))
        for buffer in buffers
    ]
    owner, is_write, start, end, image, left, right = np.array(accesses, np.int64).reshape(-1, 7).T
    conflicts: list[set[int]] = [set() for _ in launches]
    for position, written, first, last, own_image, own_left, own_right in accesses:
        overlaps = (owner < position) & (start < last) & (first < end) & ((is_write | written) > 0)
        if own_image:
            overlaps &= (image != own_image) | ((left < own_right) & (own_left < right))
        conflicts[position].update(owner[overlaps].tolist())

    waits: list[list[int]] = []
    ancestors: list[int] = []  # A bit set for each launch.
    for earlier in conflicts:
        direct, implied = [], 0
        for position in sorted(earlier, reverse=True):
            if not implied >> position & 1:
                direct.append(position)
                implied |= ancestors[position] | 1 << position
        waits.append(direct)
        ancestors.append(implied)
    return waits


def _extent(buffer: Buffer) -> tuple[int, int, int, int, int]:
    """Returns a buffer's byte range and, for a `ChannelRange`, its image's identity and its range of channels."""
    if not isinstance(buffer, ChannelRange):
        return buffer.address, buffer.address + buffer.nbytes, 0, 0, 0
    return *_extent(buffer.whole)[:2], id(buffer.whole), buffer.first, buffer.first + buffer.pitch


class CriticalPath:
    """Tells the critical path, which is the longest chain of launches, from side branches such as weight gradients."""

    def __init__(self, waits: Sequence[Sequence[int]]) -> None:
        self._waits = waits
        # The length of the longest chain before each launch; `_after` has the one after it.
        self._before: list[int] = []
        for earlier in waits:
            self._before.append(max((self._before[other] + 1 for other in earlier), default=0))
        self._after, self._successors = [0] * len(waits), [-1] * len(waits)
        for position in reversed(range(len(waits))):
            for other in waits[position]:
                if self._after[position] >= self._after[other]:
                    self._after[other], self._successors[other] = self._after[position] + 1, position
        self._longest = max(self._before)

    def is_critical(self, position: int) -> bool:
        return self._before[position] + self._after[position] >= self._longest - CRITICAL_SLACK

    def predecessor(self, position: int) -> int | None:
        """Returns the launch that this one most likely follows at once, unless that has a more critical successor."""
        last = max(self._waits[position], key=self._before.__getitem__, default=None)
        return last if last is not None and self._successors[last] == position else None
