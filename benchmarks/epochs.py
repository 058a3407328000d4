"""Times whole CIFAR-10 epochs through run_convnet.py, shuffled, shifted and mirrored, against run.py's bare step.

The time is wall-clock time between log lines, without the first epoch. `share_of_bare_rate` is 1 where
the loop and the data cost nothing.
"""

import argparse
from pathlib import Path

import h5py
import numpy as np
import run
import workloads

from convnet.data.dataset import Dataset
from convnet.data.synthetic import BYTE_MEAN, BYTE_STD
from convnet.formats.pbtxt.network import Network

NAMES = ["resnet20", "vgg-bn"]


def write_random_images(path: Path) -> None:
    """Writes as many random images as CIFAR-10 has."""
    generator = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name, rows in (("train", 50_000), ("test", 10_000)):
            file[name] = generator.integers(256, size=(rows, 3, 32, 32), dtype=np.uint8)
            file[f"{name}_labels"] = generator.integers(10, size=rows)
        file["pixel_mean"], file["pixel_std"] = np.full(3, BYTE_MEAN), np.full(3, BYTE_STD)


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> workloads.Figures:
    model, data = workloads.read_model(name, arguments.precision), scratch / "random.h5"
    if arguments.cifar10:
        data = workloads.prepared("cifar10", arguments.cifar10, scratch)
    else:
        write_random_images(data)
    workloads.use_data_file(model, data)
    if not arguments.validate:
        model.ClearField("valid_dataset")
        model.ClearField("validate_after_epochs")
    model.ClearField("print_after_epochs")
    network = Network(model)
    model.print_after = steps = Dataset(network, model.train_dataset, network.inputs).steps_per_epoch
    model.max_epochs = 1 + arguments.epochs
    times = workloads.time_log_lines(model, arguments, scratch)
    seconds, bare = (times[-1] - times[0]) / arguments.epochs, run.measure(name, arguments, scratch)
    assert isinstance(bare["ms"], float)
    return {
        "epoch_s": round(seconds, 4),
        "ms": round(1e3 * seconds / steps, 4),
        "bare_ms": bare["ms"],
        "share_of_bare_rate": round(bare["ms"] * steps / (1e3 * seconds), 3),
        "device": bare["device"],
        "precision": bare["precision"],
    }


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, NAMES)
    workloads.add_precision(parser)
    parser.add_argument(
        "--cifar10", metavar="PATH", help="what its prepare.py reads or writes (default: random images)"
    )
    parser.add_argument("--epochs", type=workloads.positive_int, default=5, help="how many to time")
    parser.add_argument("--validate", action="store_true", help="count a validation after each epoch too")
    workloads.report(parser, NAMES, measure)
