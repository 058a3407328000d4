"""Times a training step of each workload, on random images. docs/performance.md defines the figures."""

import argparse
import gc
import math
import statistics
import time
from pathlib import Path

import workloads

from convnet.errors import ConvnetError
from convnet.training.trainer import Trainer
from cudamat.runtime.devices import get_device

SAMPLE_SECONDS, SAMPLES = 0.3, 5


def seconds_per_step(trainer: Trainer, steps: int) -> float:
    began = time.perf_counter()
    trainer.train(steps)
    trainer.device.synchronize()
    return (time.perf_counter() - began) / steps


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> workloads.Figures:
    model, batch_size = workloads.bare_model(name, arguments.precision), workloads.batch_size_of(name, arguments)
    stored_bytes = workloads.add_random_data(model, batch_size, scratch)
    gc.collect()
    pool = get_device(arguments.device).pool
    pool.peak = used_before = pool.used
    began = time.perf_counter()
    trainer = workloads.start(model, arguments)
    seconds_per_step(trainer, 1)
    first_step = time.perf_counter() - began
    steps = math.ceil(SAMPLE_SECONDS / seconds_per_step(trainer, 2))
    seconds = statistics.median(seconds_per_step(trainer, steps) for _ in range(SAMPLES))
    if not math.isfinite(trainer.tallies[0].mean(1).loss):
        raise ConvnetError("the loss is not finite, so the time would mean nothing.")
    return {
        "ms": round(1e3 * seconds, 4),
        "first_step_s": round(first_step, 2),
        "peak_mib": math.ceil((pool.peak - used_before - stored_bytes) / 2**20),
        "device": str(trainer.device),
        "precision": str(trainer.precision),
    }


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, workloads.WORKLOADS, any_model=True)
    workloads.add_precision(parser)
    workloads.report(parser, workloads.WORKLOADS, measure)
