"""Times a training step of each workload, on random images. docs/performance.md defines the figures."""

import argparse
import gc
import math
import statistics
import time
from pathlib import Path

import h5py
import numpy as np
import workloads

from convnet.config.schema import Config
from convnet.errors import ConvnetError
from convnet.network import Network
from convnet.training.trainer import Trainer
from cudamat.runtime.devices import get_device

DATA_BYTES = 128 << 20  # more than a GPU's cache holds
SAMPLE_SECONDS, SAMPLES = 0.3, 5


def add_random_data(model: Config, batch_size: int, path: Path) -> int:
    """Bytes that each step shuffles and normalises, as it would photos. Returns the size of all but one batch."""
    network, generator = Network(model), np.random.default_rng(0)
    shape, classes = network.inputs[0].shape, network.outputs[0].shape.size
    rows = max(DATA_BYTES // (shape.size * batch_size), 2) * batch_size
    with h5py.File(path, "w") as file:
        file["train"] = generator.integers(256, size=(rows, shape.size), dtype=np.uint8)
        file["train_labels"] = generator.integers(classes, size=rows)
        file["pixel_mean"], file["pixel_std"] = np.full(shape.channels, 127.5), np.full(shape.channels, 73.9)
    workloads.use_data(model.train_dataset, path, "train", batch_size)
    model.train_dataset.randomize_gpu = True
    images = model.train_dataset.data_config[0]
    images.pixelwise_normalize, images.mean_file = True, str(path)
    return (rows - batch_size) * shape.size


def seconds_per_step(trainer: Trainer, steps: int) -> float:
    began = time.perf_counter()
    trainer.train(steps)
    trainer.device.synchronize()
    return (time.perf_counter() - began) / steps


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    model = workloads.read_model(name, arguments.precision)
    stored_bytes = add_random_data(model, workloads.WORKLOADS[name].batch_size, scratch / "data.h5")
    gc.collect()
    pool = get_device(arguments.device).pool
    pool.peak = used_before = pool.used
    began = time.perf_counter()
    trainer = workloads.start(model, arguments.device)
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
    workloads.report(workloads.parser_for(__doc__, workloads.WORKLOADS), workloads.WORKLOADS, measure)
