"""Groups a step's gradients into buckets, so that each is averaged while the backward pass works on the next."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer, Memory

# The number of buckets, unless that makes them too small to be worth a call, or so large that the last one is late.
BUCKETS = 8
MIN_BYTES, MAX_BYTES = 256 << 10, 24 << 20


class Exchange(Protocol):
    def average(self, buffers: Sequence[Buffer]) -> tuple[Sequence[Launch], Sequence[Launch]]:
        """Returns what to launch once the buffers are ready, and what to launch before they are read again."""


def plan(launches: Sequence[Launch], buffers: Sequence[Buffer]) -> list[list[int]]:
    """Returns buckets of indices into `buffers`, in the order in which they become ready.

    Buffers that no launch writes are left out, as they are the same in all ranks already.
    """
    written, ends = _last_positions([launch.writes for launch in launches], buffers), _ends(launches, buffers)
    indices = sorted((index for index, last in enumerate(written) if last >= 0), key=ends.__getitem__)
    target_bytes = min(max(sum(buffers[index].nbytes for index in indices) // BUCKETS, MIN_BYTES), MAX_BYTES)
    buckets, size = list[list[int]](), target_bytes
    for index in indices:
        if size >= target_bytes:
            buckets, size = [*buckets, []], 0
        buckets[-1].append(index)
        size += buffers[index].nbytes
    return buckets


def insert(
    launches: Sequence[Launch], buffers: Sequence[Buffer], buckets: Sequence[Sequence[int]], exchange: Exchange
) -> list[Launch]:
    """Inserts each bucket's all-reduce. The buckets keep their order, which may come from another rank's launches."""
    ends, result, finishing, done = _ends(launches, buffers), list[Launch](), list[Launch](), 0
    for bucket in buckets:
        end = max(done, *(ends[index] for index in bucket))
        starts, finishes = exchange.average(_joined([buffers[index] for index in bucket]))
        result += [*launches[done:end], *starts]
        finishing += finishes
        done = end
    return [*result, *launches[done:], *finishing]


def _ends(launches: Sequence[Launch], buffers: Sequence[Buffer]) -> list[int]:
    """Returns, for each buffer, the number of launches up to and including the last that touches it."""
    return [last + 1 for last in _last_positions([launch.reads + launch.writes for launch in launches], buffers)]


def _last_positions(touched: Sequence[Sequence[Buffer]], buffers: Sequence[Buffer]) -> list[int]:
    """Returns, for each buffer, the index of the last of `touched` that overlaps it, or -1. It needs no addresses."""
    by_memory: dict[Memory, list[tuple[int, int, int]]] = {}
    for position, others in enumerate(touched):
        for other in others:
            by_memory.setdefault(other.memory, []).append((position, other.offset, _end(other)))
    return [
        max(
            (at for at, start, end in by_memory.get(own.memory, ()) if start < _end(own) and own.offset < end),
            default=-1,
        )
        for own in buffers
    ]


def _joined(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Returns flat views of the buffers, with adjacent ones merged."""
    memories = list(dict.fromkeys(buffer.memory for buffer in buffers))
    joined: list[Buffer] = []
    for buffer in itertools.chain.from_iterable(
        sorted((own for own in buffers if own.memory is memory), key=lambda own: own.offset) for memory in memories
    ):
        follows = joined and joined[-1].memory is buffer.memory and _end(joined[-1]) == buffer.offset
        start = joined.pop() if follows else buffer
        joined.append(start.view(((_end(buffer) - start.offset) // buffer.dtype.itemsize,)))
    return joined


def _end(buffer: Buffer) -> int:
    return buffer.offset + buffer.nbytes
