"""Compares our import of ONNX files with ONNX Runtime: given files, or exports of torchvision's networks.

A JSON line for each file has the `error` of our import, the `export_error` of ONNX Runtime on what `convnet export`
makes of that, and the `round_trip_error` of importing the export. An error is the largest difference over the largest
value, in the worst output. `signal` is the same measure between two samples' outputs, and `copies` counts the layers
that only move data. In float32, a file agrees if its errors are within 1e-4; in other precisions, if each sample's
output has a `cosine` of 0.999 with ONNX Runtime's.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from comparisons import min_cosine, relative_error
from PIL import Image

import convnet
from convnet.inference.exporting import export_model
from convnet.inference.opening import ModelSource

TOLERANCE, MIN_COSINE = 1e-4, 0.999
BATCHES = 3  # This many samples are compared or, if the file fixes its batch size, this many batches.
EXPORTERS = ("legacy", "dynamo")
FAMILIES = ("inception_v3", "googlenet", "resnet", "vgg", "alexnet", "squeezenet", "densenet", "mobilenet_v2")
COPIES = ("GATHER", "PAD", "RESHAPE", "SLICE", "TRANSPOSE")


def open_session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = int(os.environ["OMP_NUM_THREADS"]), 3
    # Its rewrites can change results: version 1.30 merges a Pad of zeros into a MaxPool, which pads with -inf.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def runtime_outputs(session: Any, x: np.ndarray) -> list[np.ndarray]:
    (source,) = session.get_inputs()
    if not is_fixed(batch := source.shape[0]):
        return session.run(None, {source.name: x})
    outputs = zip(*(session.run(None, {source.name: part}) for part in np.split(x, BATCHES)), strict=True)
    return [np.concatenate(parts, [*parts[0].shape, batch].index(batch) % parts[0].ndim) for parts in outputs]


def is_fixed(size: Any) -> bool:
    return isinstance(size, int) and size > 0


def input_shape(session: Any, dynamic_size: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, int] | None]:
    """Returns the shape of the samples and, if the file leaves it open, their height and width."""
    batch, *shape = session.get_inputs()[0].shape
    count = BATCHES * (batch if is_fixed(batch) else 1)
    if all(map(is_fixed, shape)):
        return (count, *shape), None
    first = 0 if shape[2] in (1, 3) else 1
    for axis, side in enumerate(dynamic_size, first):
        shape[axis] = shape[axis] if is_fixed(shape[axis]) else side
    return (count, *shape), (shape[first], shape[first + 1])


def noise(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tiles(path: Path, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns NCHW samples from -1 to 1, which are strips of one image, from top to bottom."""
    count, _, height, width = shape
    pixels = np.asarray(Image.open(path).convert("RGB").resize((width, count * height)), np.float32)
    return pixels.reshape(count, height, width, 3).transpose(0, 3, 1, 2).copy() / 127.5 - 1


def measure_file(path: Path, samples: Callable[..., np.ndarray], arguments: argparse.Namespace) -> dict[str, Any]:
    session = open_session(path)
    shape, size = input_shape(session, arguments.dynamic_size)
    x, names = samples(shape, 1), [output.name for output in session.get_outputs()]
    references = runtime_outputs(session, x)
    options = {"device": arguments.device, "precision": arguments.precision}

    def error_of(results: Any) -> float:
        return float(np.max([relative_error(*pair) for pair in zip(results, references, strict=True)]))

    start_time = time.perf_counter()
    network = convnet.load(path, input_size=size, **options)
    seconds = time.perf_counter() - start_time
    results = list(network.features(x, names).values())
    errors, source = {"error": error_of(results)}, ModelSource(str(path), input_size=size)
    opened = source.open()
    if arguments.precision == "float32":
        with tempfile.TemporaryDirectory() as folder:
            export_model(source, ours := Path(folder, "exported.onnx"), ",".join(names))
            x = np.moveaxis(x, 3, 1) if opened.channels_last else x
            session = open_session(ours)
            errors["export_error"] = error_of(runtime_outputs(session, x))
            names = [output.name for output in session.get_outputs()]
            errors["round_trip_error"] = error_of(convnet.load(ours, **options).features(x, names).values())
    cosine = np.min(
        [min_cosine(*(y.reshape(len(x), -1) for y in pair)) for pair in zip(results, references, strict=True)]
    )
    is_exact = all(error <= TOLERANCE for error in errors.values())
    return errors | {
        "cosine": round(float(cosine), 6),
        "signal": relative_error(references[-1][1], references[-1][0]),
        "copies": Counter(edge.kind.lower() for edge in opened.network.edges if edge.kind in COPIES),
        "load_s": round(seconds, 2),
        "agrees": is_exact if arguments.precision == "float32" else bool(cosine >= MIN_COSINE),
    }


def measure(job: dict[str, str], arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        if "file" in job:
            samples = functools.partial(tiles, arguments.image) if arguments.image else noise
            return measure_file(Path(job["file"]), samples, arguments)
        import torchvision_exports  # Only this needs PyTorch.

        path = Path(folder, f"{job['family']}.onnx")
        torchvision_exports.export(job["family"], path, job["exporter"], arguments.fixed_batch)
        return measure_file(path, torchvision_exports.random_images, arguments)


def jobs_for(name: str, exporters: Sequence[str]) -> list[dict[str, str]]:
    if (path := Path(name)).is_dir():
        return [{"file": str(own)} for own in sorted(path.glob("*.onnx"))]
    return [{"file": name}] if path.is_file() else [{"family": name, "exporter": own} for own in exporters]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    described = "an ONNX file, a folder of them, or a family of torchvision_exports.py; by default its first eight"
    parser.add_argument("models", nargs="*", default=FAMILIES, metavar="MODEL", help=described)
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--precision", default="float32", help="as for `convnet extract`; by default float32")
    parser.add_argument(
        "--dynamic-size",
        nargs=2,
        type=int,
        default=(64, 160),
        metavar=("HEIGHT", "WIDTH"),
        help="for files that leave them open",
    )
    parser.add_argument("--image", type=Path, help="the samples for an NCHW file; by default they are noise")
    parser.add_argument("--exporter", choices=EXPORTERS, help="for a family; by default both")
    parser.add_argument("--fixed-batch", action="store_true", help="export a family with the batch size built in")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes work at once")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // arguments.jobs, 1)))
    exporters = [arguments.exporter] if arguments.exporter else EXPORTERS
    if not (jobs := [job for name in arguments.models for job in jobs_for(name, exporters)]):
        parser.error("those folders hold no .onnx file")
    all_agree = True
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for job, future in [(job, pool.submit(measure, job, arguments)) for job in jobs]:
            figures = {"failure": repr(future.exception()), "agrees": False} if future.exception() else future.result()
            print(json.dumps(job | figures), flush=True)
            all_agree &= bool(figures["agrees"])
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
