"""Chooses among ways to do one job by timing them, once: the choice is kept in the kernel cache."""

import contextvars
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from cudamat.runtime import cache, compiler
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer, Device, Memory

Way = list[Launch]
ALIGNMENT = 1024
WORTHWHILE = 0.98  # of the first way's time; less of a gain is noise

_undecided: contextvars.ContextVar[dict[str, list[Way]] | None] = contextvars.ContextVar("undecided", default=None)
_decided: dict[str, int] = {}


def tuned(device: Device, lower: Callable[[], list[Launch]]) -> list[Launch]:
    """What `lower` gives when each `choose` in it picks the fastest. It may be called twice."""
    if not isinstance(device, CudaGpu):
        return lower()
    undecided: dict[str, list[Way]] = {}
    token = _undecided.set(undecided)
    try:
        launches = lower()
        if not undecided:
            return launches
        _decide(device, undecided, launches)
        return lower()
    finally:
        _undecided.reset(token)


def choose(job: object, count: int, way: Callable[[int], Way]) -> int:
    """Which of `count` ways to use. Outside `tuned` it is the first. The repr of `job` tells jobs apart."""
    undecided = _undecided.get()
    if undecided is None or count == 1:
        return 0
    key = hashlib.sha256(repr((job, count, compiler.library_digest(), compiler.version())).encode()).hexdigest()
    if key not in _decided and key not in undecided:
        if kept := cache.read(key):
            _decided[key] = int(kept)
        else:
            undecided[key] = [way(number) for number in range(count)]
    return _decided.get(key, 0)


def _decide(gpu: CudaGpu, jobs: dict[str, list[Way]], others: Sequence[Launch]) -> None:
    """`others` are compiled in the same batch, which keeps all cores busy."""
    ways = [way for job in jobs.values() for way in job]
    gpu.load(launch.kernel for way in (*ways, others) for launch in way if isinstance(launch, KernelLaunch))
    arena = Memory(gpu.pool, max(sum(map(_room, _memories(way))) for way in ways))
    arena.allocate()
    gpu.clear(arena.address, arena.nbytes)
    for key, job in jobs.items():
        seconds = [gpu.time_launches(_moved(way, arena)) for way in job]
        _decided[key] = seconds.index(min(seconds)) if min(seconds) < WORTHWHILE * seconds[0] else 0
        cache.write(key, str(_decided[key]).encode())
    del arena
    gpu.pool.release()


def _room(memory: Memory) -> int:
    return -(-memory.nbytes // ALIGNMENT) * ALIGNMENT


def _memories(way: Way) -> list[Memory]:
    return list(dict.fromkeys(buffer.memory for launch in way for buffer in launch.reads))


def _moved(way: Way, arena: Memory) -> Way:
    """The same launches on the arena, so that timing them touches no weight and places no temporary."""
    offsets, end = {}, 0
    for memory in _memories(way):
        offsets[memory], end = end, end + _room(memory)
    move = functools.partial(_move, arena=arena, offsets=offsets)
    return [
        KernelLaunch(launch.kernel, launch.grid, launch.threads, move(launch.arguments), map(move, launch.writes))
        for launch in way
        if isinstance(launch, KernelLaunch)
    ]


def _move(argument: Any, arena: Memory, offsets: dict[Memory, int]) -> Any:
    """Not a closure: one that calls itself is a cycle, which would keep the arena until a garbage collection."""
    if isinstance(argument, Buffer):
        offset = offsets[argument.memory] + argument.offset
        return Buffer(argument.device, argument.shape, argument.dtype, argument.pitch, arena, offset)
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(_move(member, arena, offsets) for member in argument)
    return argument
