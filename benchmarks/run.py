"""Times a training or inference step of each workload on random images. See docs/performance/training.md."""

import argparse
import gc
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import workloads

from convnet.cli.arguments import ENGINE
from convnet.data.synthetic import random_images
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import unchecked_precision
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from convnet.training.profiling import run_once
from cudamat.runtime.devices import get_device
from cudamat.runtime.launch import LibraryLaunch
from cudamat.runtime.program import Program

SAMPLE_SECONDS, SAMPLES = 0.3, 5


def repeating(step: Callable[[], object]) -> Callable[[int], None]:
    def enqueue(steps: int) -> None:
        for _ in range(steps):
            step()

    return enqueue


def median_seconds(enqueue: Callable[[int], object], wait: Callable[[], None], sample_seconds: float) -> float:
    """Returns the median time of one step. `enqueue` starts a number of steps, and `wait` waits for them."""

    def mean_of(steps: int) -> float:
        wait()
        start_time = time.perf_counter()
        enqueue(steps)
        wait()
        return (time.perf_counter() - start_time) / steps

    steps = math.ceil(sample_seconds / mean_of(2))
    return statistics.median(mean_of(steps) for _ in range(SAMPLES))


def median_ms(enqueue: Callable[[int], object], wait: Callable[[], None]) -> float:
    return round(1e3 * median_seconds(enqueue, wait, SAMPLE_SECONDS), 4)


def engine_figures(model: schema.Model, program: Program) -> workloads.Figures:
    calls = sum(isinstance(launch, LibraryLaunch) for launch in program.launches)
    return {"engine": enum_name(model, "engine").lower(), "cudnn_launches": calls}


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> workloads.Figures:
    if workloads.is_inference(name) or arguments.inference:
        return measure_inference(name, arguments)
    model, batch_size = workloads.timed_model(name, arguments), workloads.batch_size_of(name, arguments)
    stored_bytes = workloads.add_random_data(model, batch_size, scratch)
    gc.collect()
    pool = get_device(arguments.device).pool
    pool.peak = used_before = pool.used
    start_time = time.perf_counter()
    trainer = workloads.create_trainer(model, arguments)
    trainer.train(1)
    trainer.device.synchronize()
    first_step = time.perf_counter() - start_time
    ms = median_ms(trainer.train, trainer.device.synchronize)
    if not math.isfinite(trainer.accumulators[0].mean().loss):
        raise ConvnetError("the loss is not finite, so the time would mean nothing.")
    return {
        "ms": ms,
        "first_step_s": round(first_step, 2),
        "peak_mib": math.ceil((pool.peak - used_before - stored_bytes) / 2**20),
        "device": str(trainer.device),
        "precision": str(trainer.precision),
        **workloads.scaling_figures(trainer),
        **engine_figures(model, trainer.program),
    }


def measure_inference(name: str, arguments: argparse.Namespace) -> workloads.Figures:
    """Times the program that `extract_features.py` runs, from image bytes on the device to the last output."""
    network = Network(workloads.timed_model(name, arguments))
    weights, batch_size = Weights(network.parameters), workloads.batch_size_of(name, arguments)
    initialize(weights, network.model)
    images = random_images(network.inputs[0], batch_size)
    gc.collect()
    device = get_device(arguments.device)
    device.pool.peak = used_before = device.pool.used
    start_time = time.perf_counter()
    inference = run_once(network, weights, arguments.device, images)
    first_step = time.perf_counter() - start_time
    return {
        "ms": median_ms(repeating(inference.program), device.synchronize),
        "first_step_s": round(first_step, 2),
        "peak_mib": math.ceil((device.pool.peak - used_before) / 2**20),
        "device": str(device),
        "precision": str(unchecked_precision(device, network.model)),
        **engine_figures(network.model, inference.program),
    }


if __name__ == "__main__":
    names = workloads.ALL_WORKLOADS
    parser = workloads.parser_for(__doc__, names, any_model=True)
    parser.add_argument("--inference", action="store_true", help="time a forward pass of any workload or model file")
    workloads.add_precision(parser)
    ENGINE.add_to(parser)
    workloads.report(parser, names, measure)
