"""Finds which launches must wait for which, from the bytes they touch. The rest may run side by side."""

from collections.abc import Sequence

import numpy as np

from cudamat.runtime.launch import Launch


def dependencies(launches: Sequence[Launch]) -> list[list[int]]:
    """For each launch, the earlier ones that it waits for, latest first, less those that another already implies."""
    accesses = [
        (position, buffer.address, buffer.address + buffer.nbytes, written)
        for position, launch in enumerate(launches)
        for written, buffers in enumerate((launch.reads, launch.writes))
        for buffer in buffers
    ]
    owner, start, end, is_write = np.array(accesses, np.int64).reshape(-1, 4).T
    conflicts: list[set[int]] = [set() for _ in launches]
    for position, first, last, written in accesses:
        clash = (owner < position) & (start < last) & (first < end) & ((is_write | written) > 0)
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
