"""Times `predict` on the CPU beside ONNX Runtime, and extract_features.py on one image from its launch to its exit.

The two take turns, each in a new process, so that neither's waiting threads slow the other. A time is the minimum of
the rounds' medians, and a `ratio` above 1 means that ours is faster. The `error` is the largest difference between
the outputs, over the largest output. The last lines give the ratios' geometric mean and minimum for each thread count.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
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
from convnet.formats.hub.model import random_network
from convnet.formats.onnx.export import write_onnx
from convnet.support.errors import ConvnetError
from cudamat.cpu.threads import usable_cores

MIN_CALLS = 3
DEFAULT_MODELS = (
    *("efficientnet-b0", "mobilenetv3", "convnext-tiny", "timm:regnetx_016:infer:1"),
    *("resnet50", "unet", "dinov2-small-infer-1"),
)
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


def export_timm(architecture: str, path: Path) -> None:
    opened = random_network(architecture, workloads.TIMM_SIZE)
    write_onnx(path, opened, {opened.network.last_output.name: opened.network.last_output})


def onnx_file(model: str, scratch: Path) -> Path:
    path, workload = scratch / "model.onnx", workloads.find(model)
    if model.endswith(".onnx"):
        return Path(model)
    if workload and isinstance(workload.model, str):
        export_timm(workload.model, path)
        return path
    if not workload and model.isidentifier() and importlib.util.find_spec("torchvision"):
        in_new_process(export_torchvision, model, path)
        return path
    source = workload.model if workload else model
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


def compare(path: Path, threads: int, shape: tuple[int, ...], arguments: argparse.Namespace) -> dict[str, Any]:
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


def measure(model: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OMP_NUM_THREADS"] = str(max(arguments.threads))
        path = onnx_file(model, Path(folder))
        yield time_one_image(path, arguments.rounds, Path(folder))
        sample_shape = onnxruntime.InferenceSession(path).get_inputs()[0].shape[1:]
        for threads, batch_size in itertools.product(arguments.threads, arguments.batch_size):
            os.environ["OMP_NUM_THREADS"] = str(threads)
            yield compare(path, threads, (batch_size, *sample_shape), arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = "a model file, a workload (whose batch size is ignored), or the name of a torchvision model"
    described = f"{kinds} (default: {' '.join(DEFAULT_MODELS)})"
    parser.add_argument("models", nargs="*", default=DEFAULT_MODELS, metavar="MODEL", help=described)
    parser.add_argument("--threads", type=workloads.positive_int, nargs="+", default=sorted({1, usable_cores()}))
    parser.add_argument("--batch-size", type=workloads.positive_int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=workloads.positive_int, default=3, help="turns that each side takes")
    parser.add_argument("--seconds", type=float, default=1, help="the minimum length of a turn")
    arguments = parser.parse_args()
    ratios = defaultdict(list)
    for model in arguments.models:
        try:
            for figures in measure(model, arguments):
                print(json.dumps({"model": model} | figures), flush=True)
                if "ratio" in figures:
                    ratios[figures["threads"]].append(figures["ratio"])
        except ConvnetError as error:
            sys.exit(f"error: {model}: {error}")
    for threads, own in ratios.items():
        mean = round(math.prod(own) ** (1 / len(own)), 2)
        print(json.dumps({"threads": threads, "geometric_mean": mean, "minimum": min(own)}))


if __name__ == "__main__":
    main()
