"""Times `predict` on the CPU beside ONNX Runtime, and extract_features.py on one image from its launch to its exit.

The two take turns, each in a new process, so that neither's waiting threads slow the other. A time is the minimum of
the rounds' medians, and a `ratio` above 1 means that ours is faster. The `error` is the largest difference between
the outputs, over the largest output.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import workloads
from comparisons import relative_error
from PIL import Image

import convnet
from convnet import cli
from cudamat.cpu.threads import usable_cores

MIN_CALLS = 3
Forward = Callable[[np.ndarray], np.ndarray]


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def export_torchvision(name: str, path: Path) -> None:
    import torch
    import torchvision

    torch.manual_seed(0)
    is_inception, side = name in ("inception_v3", "googlenet"), 299 if name == "inception_v3" else 224
    network = torchvision.models.get_model(name, **({"init_weights": False} if is_inception else {})).eval()
    x = torch.zeros(1, 3, side, side)
    torch.onnx.export(network, (x,), path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}})


def onnx_file(model: str, scratch: Path) -> Path:
    path = scratch / "model.onnx"
    if model.endswith(".onnx"):
        return Path(model)
    if model.isidentifier() and importlib.util.find_spec("torchvision"):
        in_new_process(export_torchvision, model, path)
        return path
    source = workloads.WORKLOADS[model].model if model in workloads.WORKLOADS else model
    flags = ["--random-weights"] if str(source).endswith(".pbtxt") else []  # Timing needs no trained weights.
    with contextlib.redirect_stdout(sys.stderr):
        if status := cli.main(["export", str(source), "--output", str(path), *flags]):
            sys.exit(status)
    return path


def open_ours(path: Path, threads: int) -> Forward:
    return convnet.load(path, device="cpu", precision="float32").predict


def open_peer(path: Path, threads: int) -> Forward:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[-1]


def time_side(
    open_side: Callable[[Path, int], Forward], path: Path, threads: int, shape: tuple[int, ...], seconds: float
) -> tuple[float, np.ndarray]:
    """Returns the median milliseconds of a call, and the call's output."""
    forward, x = open_side(path, threads), np.random.default_rng(0).standard_normal(shape, np.float32)
    output = forward(x)
    times: list[float] = []
    while len(times) < MIN_CALLS or sum(times) < seconds:
        start = time.perf_counter()
        forward(x)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times), output


def compare(path: Path, threads: int, shape: tuple[int, ...], arguments: argparse.Namespace) -> workloads.Figures:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    rounds = [
        [in_new_process(time_side, side, path, threads, shape, arguments.seconds) for side in (open_ours, open_peer)]
        for _ in range(arguments.rounds)
    ]
    ours, peer = (min(ms for ms, _ in side) for side in zip(*rounds, strict=True))
    (_, output), (_, expected) = rounds[0]
    return {
        "threads": threads,
        "batch_size": shape[0],
        "ms": round(ours, 2),
        "onnxruntime_ms": round(peer, 2),
        "ratio": round(peer / ours, 2),
        "error": relative_error(output.reshape(expected.shape), expected),
    }


def time_one_image(path: Path, rounds: int, scratch: Path) -> workloads.Figures:
    image, times = scratch / "image.jpg", []
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)).save(image)
    for number in range(rounds):
        command = [workloads.ROOT / "extract_features.py", path, image, "--output", scratch / f"{number}.h5"]
        command += ["--preset", "imagenet"]
        start = time.perf_counter()
        process = subprocess.run([sys.executable, *map(str, command), "--device=cpu"], capture_output=True, text=True)
        times.append(time.perf_counter() - start)
        if process.returncode:
            sys.exit(process.stderr)
    return {"one_photo_s": round(statistics.median(times), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = "a model file, or the name of a torchvision model or, without torchvision, of a workload"
    parser.add_argument("model", nargs="?", default="resnet50", help=f"{kinds} (default: resnet50)")
    parser.add_argument("--threads", type=workloads.positive_int, nargs="+", default=sorted({1, usable_cores()}))
    parser.add_argument("--batch-size", type=workloads.positive_int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=workloads.positive_int, default=3, help="turns that each side takes")
    parser.add_argument("--seconds", type=float, default=1, help="the minimum length of a turn")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, label = onnx_file(arguments.model, Path(folder)), {"model": arguments.model}
        print(json.dumps(label | time_one_image(path, arguments.rounds, Path(folder))), flush=True)
        sample_shape = onnxruntime.InferenceSession(path).get_inputs()[0].shape[1:]
        for threads in arguments.threads:
            for batch_size in arguments.batch_size:
                print(json.dumps(label | compare(path, threads, (batch_size, *sample_shape), arguments)), flush=True)


if __name__ == "__main__":
    main()
