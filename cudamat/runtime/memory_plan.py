"""Packs a program's temporaries into one arena, where those with disjoint lifetimes share bytes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Memory

ALIGNMENT = 1024
# Sharing bytes makes one launch wait for another. The smallest buffers save too little to be worth that. All but the
# largest stay live for some extra launches, so that a side branch that reads them can fall behind.
MIN_SHARED_BYTES, MAX_EXTENDED_BYTES, EXTRA_LAUNCHES = 256 << 10, 16 << 20, 8


class Plan(NamedTuple):
    offsets: dict[Memory, int]
    nbytes: int


def plan_memory(launches: Sequence[Launch], keep: Collection[Memory], smallest_shared: int = MIN_SHARED_BYTES) -> Plan:
    """Returns offsets for all memory that has no address yet. Memory in `keep` outlives the last launch."""
    lifetimes: dict[Memory, list[int]] = {}
    for position, launch in enumerate(launches):
        for buffer in launch.reads + launch.writes:
            if not buffer.memory.address:
                lifetimes.setdefault(buffer.memory, [position, position])[1] = position
    for memory, lifetime in lifetimes.items():
        if smallest_shared and memory.nbytes <= MAX_EXTENDED_BYTES:
            lifetime[1] += EXTRA_LAUNCHES
        if memory in keep:
            lifetime[1] = len(launches)

    offsets: dict[Memory, int] = {}
    top = 0
    for memory in sorted(lifetimes, key=lambda memory: -memory.nbytes):
        offset = _lowest_gap(memory, lifetimes, offsets) if memory.nbytes >= smallest_shared else aligned(top)
        offsets[memory], top = offset, max(top, offset + memory.nbytes)
    return Plan(offsets, top)


def _lowest_gap(memory: Memory, lifetimes: dict[Memory, list[int]], offsets: dict[Memory, int]) -> int:
    (first, last), offset = lifetimes[memory], 0
    conflicts = [other for other in offsets if lifetimes[other][0] <= last and first <= lifetimes[other][1]]
    for conflict in sorted(conflicts, key=offsets.__getitem__):
        if offset + memory.nbytes <= offsets[conflict]:
            break
        offset = max(offset, aligned(offsets[conflict] + conflict.nbytes))
    return offset


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT
