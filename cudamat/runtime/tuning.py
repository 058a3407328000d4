"""Autotunes: times the candidates for a job once, and stores the choice in the kernel cache."""

import contextvars
import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from enum import Enum

from cudamat.runtime import cache, compiler
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import KernelLaunch, Launch, LibraryLaunch
from cudamat.runtime.memory import Device, Memory
from cudamat.runtime.relocation import arena_bytes, memories_of, relocated

Candidate = list[Launch]
MAX_TIME_RATIO = 0.98  # A candidate must take under this fraction of the first one's time. A smaller gain is noise.


class Topic(Enum):
    TILES = "tiles"
    ENGINES = "engines"


class _Round:
    """Holds the state of one lowering. `guesses` counts the choices that had to be made before they were timed."""

    def __init__(self, topics: Collection[Topic]) -> None:
        self.topics, self.guesses = topics, 0
        self.undecided: dict[str, list[Candidate]] = {}


_round: contextvars.ContextVar[_Round | None] = contextvars.ContextVar("round", default=None)
_decided: dict[str, int] = {}


def tuned(device: Device, lower: Callable[[], list[Launch]], topics: Collection[Topic] = tuple(Topic)) -> list[Launch]:
    """Returns the result of `lower` when each `choose` of these topics picks the fastest candidate.

    `lower` may be called several times.
    """
    if not isinstance(device, CudaGpu):
        return lower()
    if device.is_emulated:  # cuDNN would run the real GPU's kernels, so a comparison with it would mean nothing.
        topics = set(topics) - {Topic.ENGINES}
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


def choose(job: object, count: int, candidate: Callable[[int], Candidate], topic: Topic = Topic.TILES) -> int:
    """Returns which of `count` candidates to use. Outside `tuned` it is the first. `repr(job)` identifies the job.

    A candidate without launches is infeasible. One that contains choices of its own is timed once those are made.
    """
    current = _round.get()
    if current is None or topic not in current.topics or count == 1:
        return 0
    key = hashlib.sha256(repr((job, count, compiler.library_digest(), compiler.version())).encode()).hexdigest()
    if key not in _decided and key not in current.undecided:
        if cached := cache.read(key):
            _decided[key] = int(cached)
        else:
            guesses, first = current.guesses, candidate(0)
            if current.guesses == guesses:
                _register(current, key, [first, *map(candidate, range(1, count))])
    current.guesses += key not in _decided
    return _decided.get(key, 0)


def _register(current: _Round, key: str, candidates: list[Candidate]) -> None:
    if any(candidates[1:]):
        current.undecided[key] = candidates
    else:  # This is not cached, because the other candidates may be feasible another time.
        _decided[key] = 0


def _decide(gpu: CudaGpu, jobs: dict[str, list[Candidate]], others: Sequence[Launch]) -> None:
    """Times every job's candidates. `others` are compiled in the same batch, which keeps all cores busy."""
    candidates = [candidate for job in jobs.values() for candidate in job]
    gpu.load(
        launch.kernel for candidate in (*candidates, others) for launch in candidate if isinstance(launch, KernelLaunch)
    )
    # Timing in an arena touches no weight and places no temporary.
    arena = Memory(gpu.pool, max(arena_bytes(memories_of(candidate)) for candidate in candidates))
    arena.allocate()
    gpu.clear(arena.address, arena.nbytes)
    for key, job in jobs.items():
        seconds = [_time(gpu, relocated(candidate, memories_of(candidate), arena)) for candidate in job]
        _decided[key] = seconds.index(min(seconds)) if min(seconds) < MAX_TIME_RATIO * seconds[0] else 0
        cache.write(key, str(_decided[key]).encode())
    del arena
    gpu.pool.release()


def _time(gpu: CudaGpu, candidate: Candidate) -> float:
    """Returns a candidate's seconds. It is infinite if the candidate is infeasible, or if its library call fails."""
    try:
        return gpu.time_launches(candidate) if candidate else math.inf
    except DeviceError:
        if not any(isinstance(launch, LibraryLaunch) for launch in candidate):
            raise
        return math.inf
