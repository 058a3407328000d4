"""Joins consecutive CPU convolutions into chains, whose inner results never leave the cache.

A chain gives the same bits as its launches. Its loop is `cpu/conv/conv_chain.cpp`.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from cudamat.cpu import loops, threads
from cudamat.ops.conv_packed import Method, Stage
from cudamat.ops.images import Window
from cudamat.runtime.launch import HostLaunch, Launch
from cudamat.runtime.memory import Buffer, Memory

MIN_RESULT_BYTES = 16 << 10  # Above this many bytes for each thread, a chain is faster.
MAX_FILTER_BYTES = 512 << 10  # Every step of a chain reads all of its filters, so they must stay in that cache too.
MIN_IMAGE_PIXELS = 48  # A step lies within one image, and a shorter one would not repay reading the filters.
MAX_OVERLAP = 0.3  # Each thread may recompute this fraction of its lines, where its range meets the next one.


def chain_convolutions(launches: Sequence[Launch], keep: Collection[Buffer]) -> list[Launch]:
    """Returns the launches with each run that gains by it joined. `keep` has the buffers that are read afterwards."""
    uses = Counter(buffer.memory for buffers in (keep, *(launch.reads for launch in launches)) for buffer in buffers)
    runs: list[list[Launch]] = []
    for launch in launches:
        if runs and _can_join(runs[-1], launch, uses) and _gains(_stages_of([*runs[-1], launch])):
            runs[-1].append(launch)
        else:
            runs.append([launch])
    return [chain(run) if run[1:] else run[0] for run in runs]


def chain(launches: Sequence[Launch]) -> Launch:
    """Joins packed convolutions, of which each reads the result of the one before."""
    stages = _stages_of(launches)
    inner: dict[Buffer, Any] = {stage.y: stage.y.shape for stage in stages[:-1]}
    shaped = [stage._replace(x=inner.get(stage.x, stage.x), y=inner.get(stage.y, stage.y)) for stage in stages]
    joined = HostLaunch(loops.PackedConvolutions("conv_chain"), shaped, [stages[-1].y, stages[-1].line_sums])
    joined.label, joined.flops = launches[-1].label, sum(launch.flops for launch in launches)
    return joined


def _stage_of(launch: Launch) -> Stage | None:
    is_packed = isinstance(launch, HostLaunch) and isinstance(launch.function, loops.PackedConvolutions)
    return launch.arguments[0] if is_packed and len(launch.arguments) == 1 else None


def _stages_of(launches: Sequence[Launch]) -> list[Stage]:
    return [stage for stage in map(_stage_of, launches) if stage]


def _can_join(run: Sequence[Launch], launch: Launch, uses: Counter[Memory]) -> bool:
    """Returns whether only `launch` needs the result of `run`, and overwrites nothing that `run` still has to read."""
    earlier, stage = _stage_of(run[-1]), _stage_of(launch)
    if not earlier or not stage or stage.x is not earlier.y or stage.x.memory.address:
        return False
    # Winograd's tiles span two lines. Sums need every line once, but a chain skips some inner lines and repeats others.
    if Method.WINOGRAD in (earlier.method, stage.method) or earlier.line_sums:
        return False
    is_in_place = any(buffer.memory is stage.y.memory for member in run for buffer in member.reads)
    return uses[stage.x.memory] == 2 and not is_in_place  # A buffer's writer counts as one of its readers.


def _gains(stages: Sequence[Stage]) -> bool:
    """Returns whether the last stage should join the chain of the others."""
    last, cores = stages[-1], threads.usable_cores()
    filter_bytes = sum(4 * stage.packed.length for stage in stages)
    if 4 * last.x.length < MIN_RESULT_BYTES * cores or filter_bytes > MAX_FILTER_BYTES:
        return False
    if math.prod(last.y.shape[1:3]) < MIN_IMAGE_PIXELS:
        return False
    overlap = sum(_shared_lines(stage.window) / stage.x.shape[1] for stage in stages[1:])  # It is in images.
    lines = math.prod(last.y.shape[:2])
    return lines >= 4 * cores and overlap * cores <= MAX_OVERLAP * last.y.shape[0]


def _shared_lines(window: Window) -> int:
    """Returns how many lines of the source two neighboring lines of the result both read."""
    return max((window.size[0] - 1) * window.dilation[0] + 1 - window.stride[0], 0)
