"""Times a process from its launch to the end of its first step, with an empty kernel cache and with a warm one.

Training runs run_convnet.py. Inference calls `convnet.load` with random weights, and predicts one batch of bytes.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads
from google.protobuf import text_format

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError

PREDICTING = """
import sys, convnet, numpy
path, device, *shape = sys.argv[1:]
network = convnet.load(path, device=device or None, random_weights=True, preprocessing={"preset": "unit"})
network.predict(numpy.zeros([*map(int, shape)], numpy.uint8))
print(flush=True)
"""


def time_training(model: schema.Model, arguments: argparse.Namespace, folder: Path) -> float:
    return workloads.time_log_lines(model, arguments, folder, CUDAMAT_CACHE_DIR=f"{folder}/cache")[0]


def time_inference(batch_size: int, model: schema.Model, arguments: argparse.Namespace, folder: Path) -> float:
    (path := folder / "model.pbtxt").write_text(text_format.MessageToString(model))
    shape = map(str, (batch_size, *Network(model).inputs[0].shape))
    command = [sys.executable, "-c", PREDICTING, str(path), arguments.device or "", *shape]
    environment, start_time = os.environ | {"CUDAMAT_CACHE_DIR": f"{folder}/cache"}, time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        if not (process.stdout and process.stdout.readline()):
            raise ConvnetError(f"the prediction ended with status {process.wait()}.")
        return time.perf_counter() - start_time


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> workloads.Figures:
    model, batch_size = workloads.bare_model(name, arguments.precision), workloads.batch_size_of(name, arguments)
    model.max_iter = model.print_after = 1
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        if not workloads.is_inference(name):
            workloads.add_random_data(model, batch_size, Path(folder))
        seconds = functools.partial(time_inference, batch_size) if workloads.is_inference(name) else time_training
        empty, *warm = (seconds(model, arguments, Path(folder)) for _ in range(1 + arguments.repeats))
    return {"empty_cache_s": round(empty, 2), "warm_cache_s": round(statistics.median(warm), 2)}


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, workloads.ALL_WORKLOADS, any_model=True)
    workloads.add_precision(parser)
    parser.add_argument("--repeats", type=workloads.positive_int, default=3, help="warm runs to take the median of")
    workloads.report(parser, workloads.ALL_WORKLOADS, measure)
