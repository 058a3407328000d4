"""Finds which launches must wait for which, from the bytes they touch. The rest may run side by side."""

from collections.abc import Sequence

import numpy as np

from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.ranges import ChannelRange

URGENT_SLACK = 2  # launches


def dependencies(launches: Sequence[Launch]) -> list[list[int]]:
    """For each launch, the earlier ones that it waits for, latest first, less those that another already implies."""
    accesses = [
        (position, written, *_extent(buffer))
        for position, launch in enumerate(launches)
        for written, buffers in enumerate((launch.reads, launch.writes))
        for buffer in buffers
    ]
    owner, is_write, start, end, image, left, right = np.array(accesses, np.int64).reshape(-1, 7).T
    conflicts: list[set[int]] = [set() for _ in launches]
    for position, written, first, last, own_image, own_left, own_right in accesses:
        clash = (owner < position) & (start < last) & (first < end) & ((is_write | written) > 0)
        if own_image:
            clash &= (image != own_image) | ((left < own_right) & (own_left < right))
        conflicts[position].update(owner[clash].tolist())

    waits: list[list[int]] = []
    ancestors: list[int] = []  # a bit per launch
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
    """Its first and last byte; and for a range of channels, its image's identity and its first and last channel."""
    if not isinstance(buffer, ChannelRange):
        return buffer.address, buffer.address + buffer.nbytes, 0, 0, 0
    return *_extent(buffer.whole)[:2], id(buffer.whole), buffer.first, buffer.first + buffer.pitch


class Schedule:
    """Tells the longest chain of launches, which the step waits for, from side branches such as weight gradients."""

    def __init__(self, waits: Sequence[Sequence[int]]) -> None:
        self._waits = waits
        self._before: list[int] = []  # the longest chains on each side of a launch
        for earlier in waits:
            self._before.append(max((self._before[other] + 1 for other in earlier), default=0))
        self._after, self._heirs = [0] * len(waits), [-1] * len(waits)
        for position in reversed(range(len(waits))):
            for other in waits[position]:
                if self._after[position] >= self._after[other]:
                    self._after[other], self._heirs[other] = self._after[position] + 1, position
        self._longest = max(self._before)

    def is_urgent(self, position: int) -> bool:
        return self._before[position] + self._after[position] >= self._longest - URGENT_SLACK

    def leader(self, position: int) -> int | None:
        """The launch that this one is likeliest to follow at once, if no other needs to follow that more."""
        last = max(self._waits[position], key=self._before.__getitem__, default=None)
        return last if last is not None and self._heirs[last] == position else None
