"""Chooses among ways to do one job by timing them, once: the choice is kept in the kernel cache."""

import contextvars
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from typing import Any

from cudamat.runtime import cache, compiler
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import KernelLaunch, Launch, LibraryLaunch
from cudamat.runtime.memory import Buffer, Device, Memory

Way = list[Launch]
ALIGNMENT = 1024
WORTHWHILE = 0.98  # of the first way's time; less of a gain is noise


class Topic(Enum):
    TILES = "tiles"
    ENGINES = "engines"


class _Round:
    """One lowering. `guesses` counts the choices in it that had to be made before their timing."""

    def __init__(self, topics: Collection[Topic]) -> None:
        self.topics, self.guesses = topics, 0
        self.undecided: dict[str, list[Way]] = {}


_round: contextvars.ContextVar[_Round | None] = contextvars.ContextVar("round", default=None)
_decided: dict[str, int] = {}


def tuned(device: Device, lower: Callable[[], list[Launch]], topics: Collection[Topic] = tuple(Topic)) -> list[Launch]:
    """What `lower` gives when each `choose` of those topics in it picks the fastest. It may be called several times."""
    if not isinstance(device, CudaGpu):
        return lower()
    while True:
        token = _round.set(current := _Round(topics))
        try:
            launches = lower()
        finally:
            _round.reset(token)
        if not current.undecided:
            return launches
        _decide(device, current.undecided, launches)


def is_timing(topic: Topic) -> bool:
    return (current := _round.get()) is not None and topic in current.topics


def choose(job: object, count: int, way: Callable[[int], Way], topic: Topic = Topic.TILES) -> int:
    """Which of `count` ways to use. Outside `tuned` it is the first. The repr of `job` tells jobs apart.

    A way without launches is not possible. One that holds choices of its own is timed once those are made.
    """
    current = _round.get()
    if current is None or topic not in current.topics or count == 1:
        return 0
    key = hashlib.sha256(repr((job, count, compiler.library_digest(), compiler.version())).encode()).hexdigest()
    if key not in _decided and key not in current.undecided:
        if kept := cache.read(key):
            _decided[key] = int(kept)
        else:
            guesses, first = current.guesses, way(0)
            if current.guesses == guesses:
                _enter(current, key, [first, *map(way, range(1, count))])
    current.guesses += key not in _decided
    return _decided.get(key, 0)


def _enter(current: _Round, key: str, ways: list[Way]) -> None:
    if any(ways[1:]):
        current.undecided[key] = ways
    else:  # not for the cache: the others may be possible another time
        _decided[key] = 0


def _decide(gpu: CudaGpu, jobs: dict[str, list[Way]], others: Sequence[Launch]) -> None:
    """`others` are compiled in the same batch, which keeps all cores busy."""
    ways = [way for job in jobs.values() for way in job]
    gpu.load(launch.kernel for way in (*ways, others) for launch in way if isinstance(launch, KernelLaunch))
    arena = Memory(gpu.pool, max(sum(map(_room, _memories(way))) for way in ways))
    arena.allocate()
    gpu.clear(arena.address, arena.nbytes)
    for key, job in jobs.items():
        seconds = [_time(gpu, _moved(way, arena)) for way in job]
        _decided[key] = seconds.index(min(seconds)) if min(seconds) < WORTHWHILE * seconds[0] else 0
        cache.write(key, str(_decided[key]).encode())
    del arena
    gpu.pool.release()


def _time(gpu: CudaGpu, way: Way) -> float:
    """A library that fails only loses its place."""
    try:
        return gpu.time_launches(way) if way else math.inf
    except DeviceError:
        if not any(isinstance(launch, LibraryLaunch) for launch in way):
            raise
        return math.inf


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
    moved: Way = []
    for launch in way:
        operands = move(launch.arguments), map(move, launch.writes)
        if isinstance(launch, KernelLaunch):
            moved.append(KernelLaunch(launch.kernel, launch.grid, launch.threads, *operands))
        elif isinstance(launch, LibraryLaunch):
            moved.append(LibraryLaunch(launch.function, *operands))
    return moved


def _move(argument: Any, arena: Memory, offsets: dict[Memory, int]) -> Any:
    """Not a closure: one that calls itself is a cycle, which would keep the arena until a garbage collection."""
    if isinstance(argument, Buffer):
        offset = offsets[argument.memory] + argument.offset
        return Buffer(argument.device, argument.shape, argument.dtype, argument.pitch, arena, offset)
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(_move(member, arena, offsets) for member in argument)
    return argument
