"""The benchmarks' networks, and the command line that both scripts share."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from convnet.cli import PRECISIONS
from convnet.config import schema
from convnet.config.reader import read_config
from convnet.config.schema import Config
from convnet.errors import ConvnetError
from convnet.initialization import initialize
from convnet.training.trainer import Trainer
from cudamat.runtime.devices import get_device
from cudamat.runtime.errors import CUDAMatException

ROOT = Path(__file__).resolve().parent.parent


class Workload(NamedTuple):
    model: Path
    batch_size: int


WORKLOADS = {
    "lenet": Workload(ROOT / "examples" / "mnist" / "lenet.pbtxt", 100),
    "alexnet": Workload(ROOT / "benchmarks" / "alexnet.pbtxt", 128),
}


def read_model(name: str, precision: str | None = None) -> Config:
    model = read_config(WORKLOADS[name].model, schema.Model)
    if precision:
        model.precision = schema.Model.Precision.Value(precision.upper())
    return model


def use_data(dataset: Config, path: Path, name: str, batch_size: int) -> None:
    """Points a DatasetConfig at the datasets `name` and `name_labels`."""
    dataset.batch_size = batch_size
    dataset.data_config.add(layer_name="input", file_pattern=str(path), dataset_name=name)
    dataset.data_config.add(layer_name="output", file_pattern=str(path), dataset_name=f"{name}_labels")


def start(model: Config, device: str | None) -> Trainer:
    trainer = Trainer(model, get_device(device))
    initialize(trainer.store, model.seed)
    return trainer


def parser_for(description: str | None, names: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: bfloat16")
    return parser


def report(
    parser: argparse.ArgumentParser,
    names: Collection[str],
    measure: Callable[[str, argparse.Namespace, Path], dict[str, object]],
) -> None:
    """Prints a JSON line for each chosen workload. `measure` gets a scratch folder."""
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in names]:
        parser.error(f"there is no workload '{unknown[0]}'; choose from {', '.join(names)}")
    for name in arguments.workloads or names:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                print(json.dumps({"workload": name, **measure(name, arguments, Path(scratch))}), flush=True)
        except (ConvnetError, CUDAMatException) as error:
            sys.exit(f"error: {name}: {error}")
