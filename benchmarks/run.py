"""Times a training step of each workload, on random images. docs/performance.md defines the figures."""

import argparse
import gc
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import workloads

from convnet.errors import ConvnetError
from cudamat.runtime.devices import get_device

SAMPLE_SECONDS, SAMPLES = 0.3, 5


def repeating(step: Callable[[], object]) -> Callable[[int], None]:
    def queue(steps: int) -> None:
        for _ in range(steps):
            step()

    return queue


def median_seconds(queue: Callable[[int], object], wait: Callable[[], None], sample_seconds: float) -> float:
    """Of one step, for us and for the peer. `queue` starts so many steps, and `wait` lets them finish."""

    def mean_of(steps: int) -> float:
        wait()
        began = time.perf_counter()
        queue(steps)
        wait()
        return (time.perf_counter() - began) / steps

    steps = math.ceil(sample_seconds / mean_of(2))
    return statistics.median(mean_of(steps) for _ in range(SAMPLES))


def median_ms(queue: Callable[[int], object], wait: Callable[[], None]) -> float:
    return round(1e3 * median_seconds(queue, wait, SAMPLE_SECONDS), 4)


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> workloads.Figures:
    model, batch_size = workloads.bare_model(name, arguments.precision), workloads.batch_size_of(name, arguments)
    stored_bytes = workloads.add_random_data(model, batch_size, scratch)
    gc.collect()
    pool = get_device(arguments.device).pool
    pool.peak = used_before = pool.used
    began = time.perf_counter()
    trainer = workloads.start(model, arguments)
    trainer.train(1)
    trainer.device.synchronize()
    first_step = time.perf_counter() - began
    ms = median_ms(trainer.train, trainer.device.synchronize)
    if not math.isfinite(trainer.tallies[0].mean(1).loss):
        raise ConvnetError("the loss is not finite, so the time would mean nothing.")
    return {
        "ms": ms,
        "first_step_s": round(first_step, 2),
        "peak_mib": math.ceil((pool.peak - used_before - stored_bytes) / 2**20),
        "device": str(trainer.device),
        "precision": str(trainer.precision),
    }


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, workloads.WORKLOADS, any_model=True)
    workloads.add_precision(parser)
    workloads.report(parser, workloads.WORKLOADS, measure)
