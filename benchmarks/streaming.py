"""Compares training on HDF5 data that is resident on the device with streaming the same data, at two sizes.

The data is written in TMPDIR, which chooses the disk that is measured. By default, alexnet's file takes 14.1 GiB.
"""

import argparse
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import workloads

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError

EPOCHS, CHUNK_BATCHES, RUN_LENGTH, GROWTH = 3, 20, 8, 10
READERS, READ_BYTES = 8, 8 << 20


def write_data(path: Path, network: Network, rows: int, side: int) -> None:
    rng, channels = np.random.default_rng(0), network.inputs[0].shape.channels
    block = rng.integers(256, size=(min(rows, 1000), channels * side * side), dtype=np.uint8)
    with h5py.File(path, "w") as file:
        images = file.create_dataset("train", (rows, block.shape[1]), np.uint8)
        for first in range(0, rows, len(block)):
            images[first : first + len(block)] = block[: rows - first]
        file["train_labels"] = rng.integers(network.outputs[0].shape.size, size=rows)
        file.update(pixel_mean=np.full(channels, 128.0), pixel_std=np.full(channels, 74.0))
        file.update(U=np.eye(channels), S=np.ones(channels))


def drop_from_page_cache(path: Path) -> None:
    """Asks the operating system to drop the file from its page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_seconds(path: Path) -> float:
    """Returns the time to read the whole file on several threads, each of which reads its own part."""
    size, start_time = path.stat().st_size, time.perf_counter()

    def read(part: int) -> None:
        buffer = bytearray(READ_BYTES)
        with open(path, "rb", buffering=0) as file:
            file.seek(size * part // READERS)
            while file.tell() < size * (part + 1) // READERS:
                file.readinto(buffer)

    with ThreadPoolExecutor(READERS) as threads:
        list(threads.map(read, range(READERS)))
    return time.perf_counter() - start_time


def train(model: schema.Model, arguments: argparse.Namespace, folder: Path) -> workloads.Figures:
    """Trains through run_convnet.py. The throughput excludes the first chunk, whose load cannot overlap compute."""
    command = workloads.training_command(model, arguments, folder)
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise ConvnetError("run_convnet.py failed.")
    steps, seconds = np.loadtxt(max(folder.glob("*_train.log"), key=os.path.getmtime), ndmin=2).T[:2]
    for checkpoint in folder.glob(f"{model.name}_*.h5"):
        checkpoint.unlink()
    throughput = (steps[-1] - steps[0]) * model.train_dataset.batch_size / seconds[1:].sum()
    return {"seconds": round(seconds.sum(), 2), "images_per_s": round(throughput), "host_mib": usage.ru_maxrss >> 10}


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> Iterator[workloads.Figures]:
    model, batch_size, path = workloads.bare_model(name), workloads.batch_size_of(name, arguments), scratch / "data.h5"
    network, data = Network(model), model.train_dataset
    side = network.inputs[0].shape.height * 8 // 7
    workloads.use_data(data, path, "train", batch_size)  # The rest follows Toronto ConvNet's ImageNet example.
    images, labels = data.data_config
    images.layer_name, labels.layer_name = network.inputs[0].name, network.outputs[0].name
    images.image_size, images.mean_file, images.pca_noise_stddev = side, str(path), 0.1
    images.pixelwise_normalize = images.can_translate = images.can_flip = data.randomize_cpu = data.randomize_gpu = True
    data.random_access_chunk_size, model.print_after = RUN_LENGTH, CHUNK_BATCHES
    chunk_size = CHUNK_BATCHES * batch_size

    for chunks in (arguments.chunks, GROWTH * arguments.chunks):
        write_data(path, network, rows := chunks * chunk_size, side)
        figures = {"rows": rows, "file_mib": path.stat().st_size >> 20}
        data.chunk_size, model.max_iter = chunk_size, EPOCHS * chunks * CHUNK_BATCHES
        if chunks == arguments.chunks:
            train(model, arguments, scratch)  # This fills the kernel cache, as compiling takes extra memory.
        yield figures | {"mode": "streamed", **train(model, arguments, scratch)}
    data.chunk_size = 0
    yield figures | {"mode": "resident", **train(model, arguments, scratch)}
    drop_from_page_cache(path)
    yield figures | {"mode": "disk alone, uncached", "images_per_s": round(rows / read_seconds(path))}
    drop_from_page_cache(path)
    data.chunk_size, model.max_iter = chunk_size, chunks * CHUNK_BATCHES
    yield figures | {"mode": "streamed, one epoch, uncached", **train(model, arguments, scratch)}


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, ["alexnet"], any_model=True)
    parser.add_argument("--chunks", type=workloads.positive_int, default=3, help="20-batch chunks in the smaller file")
    workloads.report(parser, ["alexnet"], measure)
