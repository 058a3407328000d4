"""Packs a program's temporaries into one arena, where those that are never live together share bytes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Memory

ALIGNMENT = 1024
# Sharing bytes makes one launch wait for another. The smallest buffers save too little to be worth that, and all but
# the largest are held for some more launches, which lets a side branch that reads them fall behind.
SMALLEST_SHARED, LARGEST_HELD, HELD_LAUNCHES = 256 << 10, 16 << 20, 8


class Plan(NamedTuple):
    offsets: dict[Memory, int]
    nbytes: int


def plan_memory(launches: Sequence[Launch], keep: Collection[Memory], smallest_shared: int = SMALLEST_SHARED) -> Plan:
    """Offsets for all memory that has no address yet. What is in `keep` outlives the last launch."""
    lives: dict[Memory, list[int]] = {}
    for position, launch in enumerate(launches):
        for buffer in launch.reads + launch.writes:
            if not buffer.memory.address:
                lives.setdefault(buffer.memory, [position, position])[1] = position
    for memory, life in lives.items():
        if smallest_shared and memory.nbytes <= LARGEST_HELD:
            life[1] += HELD_LAUNCHES
        if memory in keep:
            life[1] = len(launches)

    offsets: dict[Memory, int] = {}
    top = 0
    for memory in sorted(lives, key=lambda memory: -memory.nbytes):
        offset = _lowest_gap(memory, lives, offsets) if memory.nbytes >= smallest_shared else _aligned(top)
        offsets[memory], top = offset, max(top, offset + memory.nbytes)
    return Plan(offsets, top)


def _lowest_gap(memory: Memory, lives: dict[Memory, list[int]], offsets: dict[Memory, int]) -> int:
    (first, last), offset = lives[memory], 0
    rivals = [other for other in offsets if lives[other][0] <= last and first <= lives[other][1]]
    for rival in sorted(rivals, key=offsets.__getitem__):
        if offset + memory.nbytes <= offsets[rival]:
            break
        offset = max(offset, _aligned(offsets[rival] + rival.nbytes))
    return offset


def _aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT
