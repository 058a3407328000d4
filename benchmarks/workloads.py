"""The benchmarks' networks and data, and the command line that the scripts share."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from google.protobuf import text_format

from convnet.cli import PRECISIONS
from convnet.config import schema
from convnet.config.reader import read_config
from convnet.config.schema import Config
from convnet.errors import ConvnetError
from convnet.initialization import initialize
from convnet.network import Network
from convnet.options import Options
from convnet.training.trainer import Trainer
from cudamat.runtime.devices import get_device
from cudamat.runtime.errors import CUDAMatException

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
DATA_BYTES = 128 << 20  # more than a GPU's cache holds
TIMED_OPTIMIZER = schema.Optimizer(epsilon=1e-3, final_momentum=0.9, l2_decay=5e-4, momentum_form="STANDARD")

Figures = dict[str, object]


class Workload(NamedTuple):
    model: Path
    batch_size: int


WORKLOADS = {
    "lenet": Workload(EXAMPLES / "mnist" / "lenet.pbtxt", 100),
    "resnet20": Workload(EXAMPLES / "cifar10" / "resnet20.pbtxt", 256),
    "vgg-bn": Workload(EXAMPLES / "cifar10" / "vgg-bn.pbtxt", 128),
    "alexnet": Workload(ROOT / "benchmarks" / "alexnet.pbtxt", 128),
    "resnet50": Workload(EXAMPLES / "imagenet" / "resnet50.pbtxt", 256),
}


def read_model(name: str, precision: str | None = None) -> Config:
    """With its own recipe."""
    model = read_config(WORKLOADS[name].model, schema.Model)
    if precision:
        model.precision = schema.Model.Precision.Value(precision.upper())
    return model


def timed_model(name: str, precision: str | None = None) -> Config:
    """The network alone, with one optimizer for every parameter."""
    own = read_model(name, precision)
    model = schema.Model(name=own.name, seed=own.seed, precision=own.precision, layer=own.layer, edge=own.edge)
    model.default_weight_optimizer.CopyFrom(TIMED_OPTIMIZER)
    model.default_bias_optimizer.CopyFrom(TIMED_OPTIMIZER)
    return model


def use_data(dataset: Config, path: Path, name: str, batch_size: int) -> None:
    """Points a DatasetConfig at the datasets `name` and `name_labels`."""
    dataset.batch_size = batch_size
    dataset.data_config.add(layer_name="input", file_pattern=str(path), dataset_name=name)
    dataset.data_config.add(layer_name="output", file_pattern=str(path), dataset_name=f"{name}_labels")


def use_file(model: Config, path: Path) -> None:
    """Makes the model's own datasets read that file."""
    for stream in (*model.train_dataset.data_config, *model.valid_dataset.data_config):
        stream.file_pattern = str(path)
        if stream.mean_file:
            stream.mean_file = str(path)


def write_random_images(model: Config, path: Path, rows: Mapping[str, int]) -> None:
    """So many rows in each dataset, with their labels and statistics."""
    network, generator = Network(model), np.random.default_rng(0)
    shape, classes = network.inputs[0].shape, network.outputs[0].shape.size
    with h5py.File(path, "w") as file:
        for name, count in rows.items():
            file[name] = generator.integers(256, size=(count, shape.size), dtype=np.uint8)
            file[f"{name}_labels"] = generator.integers(classes, size=count)
        file["pixel_mean"], file["pixel_std"] = np.full(shape.channels, 127.5), np.full(shape.channels, 73.9)


def add_random_data(model: Config, batch_size: int, path: Path) -> int:
    """Bytes that each step shuffles and normalises, as it would photos. Returns the size of all but one batch."""
    row_bytes = Network(model).inputs[0].shape.size
    rows = max(DATA_BYTES // (row_bytes * batch_size), 2) * batch_size
    write_random_images(model, path, {"train": rows})
    use_data(model.train_dataset, path, "train", batch_size)
    model.train_dataset.randomize_gpu = True
    images = model.train_dataset.data_config[0]
    images.pixelwise_normalize, images.mean_file = True, str(path)
    return (rows - batch_size) * row_bytes


def prepared(example: str, source: str | None, scratch: Path) -> Path:
    """The file that an example's prepare.py makes of `source`, unless it is such a file already."""
    if source and h5py.is_hdf5(source):
        return Path(source).resolve()
    path = scratch / f"{example}.h5"
    command = [sys.executable, str(EXAMPLES / example / "prepare.py"), f"--output={path}", *filter(None, [source])]
    if not path.exists() and (status := subprocess.run(command, stdout=sys.stderr).returncode):
        sys.exit(status)
    return path


def start(model: Config, arguments: argparse.Namespace) -> Trainer:
    options = Options(fuse=not arguments.no_fuse, deterministic=arguments.deterministic)
    trainer = Trainer(model, get_device(arguments.device), options=options)
    initialize(trainer.store, model.seed)
    return trainer


def times_of_log_lines(model: Config, arguments: argparse.Namespace, folder: Path, **variables: str) -> list[float]:
    """Trains through run_convnet.py. Returns the seconds from its launch to each line of its training log."""
    path = folder / "model.pbtxt"
    path.write_text(text_format.MessageToString(model))
    command = [sys.executable, str(ROOT / "run_convnet.py"), str(path)]
    command += ["--deterministic"] * arguments.deterministic + ["--no-fuse"] * arguments.no_fuse
    command += ["--device", arguments.device] if arguments.device else []
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "TTY_COMPATIBLE": "0"} | variables
    began, period, times = time.perf_counter(), model.print_after, []
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for words in map(str.split, process.stdout or ()):
            # A slow run also prints lines between those of the log.
            if words[:1] == ["step"] and words[2] == "train" and int(words[1]) % period == 0:
                times.append(time.perf_counter() - began)
    if process.returncode:
        raise ConvnetError(f"run_convnet.py ended with status {process.returncode}.")
    return times


def parser_for(description: str | None, names: Collection[str], runs_ours: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    if runs_ours:
        parser.add_argument("--precision", choices=PRECISIONS, help="default: bfloat16")
        parser.add_argument("--deterministic", action="store_true", help="as for run_convnet.py")
        parser.add_argument("--no-fuse", action="store_true", help="likewise")
    return parser


def positive(text: str) -> int:
    """An argument's type."""
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def report(
    parser: argparse.ArgumentParser,
    names: Collection[str],
    measure: Callable[[str, argparse.Namespace, Path], Figures | Iterable[Figures]],
) -> None:
    """Prints a JSON line for each result of each chosen workload. `measure` gets a scratch folder, which they share."""
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.workloads if name not in names]:
        parser.error(f"there is no workload '{unknown[0]}'; choose from {', '.join(names)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads or names:
            try:
                results = measure(name, arguments, Path(scratch))
                for figures in [results] if isinstance(results, dict) else results:
                    print(json.dumps({"workload": name, **figures}), flush=True)
            except (ConvnetError, CUDAMatException, MemoryError) as error:
                sys.exit(f"error: {name}: {error}")
