"""Copies launches so that they work in an arena, in place of some of their own memory."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from cudamat.runtime.launch import KernelLaunch, Launch, LibraryLaunch
from cudamat.runtime.memory import Buffer, Memory
from cudamat.runtime.memory_plan import aligned


def memories_of(launches: Sequence[Launch]) -> list[Memory]:
    return list(dict.fromkeys(buffer.memory for launch in launches for buffer in launch.reads))


def arena_bytes(memories: Sequence[Memory]) -> int:
    return sum(aligned(memory.nbytes) for memory in memories)


def relocated(launches: Sequence[Launch], memories: Sequence[Memory], arena: Memory) -> list[Launch]:
    """Returns copies of a GPU's launches, in which `memories` lie one after another in the arena."""
    starts = itertools.accumulate((aligned(memory.nbytes) for memory in memories), initial=0)
    relocate = functools.partial(_relocate, arena=arena, offsets=dict(zip(memories, starts, strict=False)))
    copies: list[Launch] = []
    for launch in launches:
        operands = relocate(launch.arguments), map(relocate, launch.writes)
        if isinstance(launch, KernelLaunch):
            copies.append(KernelLaunch(launch.kernel, launch.grid, launch.threads, *operands))
        elif isinstance(launch, LibraryLaunch):
            copies.append(LibraryLaunch(launch.function, *operands))
    return copies


def _relocate(argument: Any, arena: Memory, offsets: dict[Memory, int]) -> Any:
    """Relocates an argument. A recursive closure would be a reference cycle, and keep the arena until a collection."""
    if isinstance(argument, Buffer) and argument.memory in offsets:
        offset = offsets[argument.memory] + argument.offset
        return Buffer(argument.device, argument.shape, argument.dtype, argument.pitch, arena, offset)
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(_relocate(member, arena, offsets) for member in argument)
    return argument
