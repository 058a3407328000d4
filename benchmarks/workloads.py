"""Defines the benchmarks' networks and data, and the command line that the scripts share."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import h5py
from google.protobuf import text_format

from convnet.cli.arguments import PRECISIONS
from convnet.compiler.options import Options
from convnet.data.synthetic import random_dataset
from convnet.formats.hub.model import random_network
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.writer import set_from
from convnet.inference.opening import select_engines
from convnet.support.errors import ConvnetError
from convnet.training.trainer import Trainer
from cudamat.runtime.devices import get_device
from cudamat.runtime.errors import CUDAMatException

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
DATA_BYTES = 128 << 20  # This is more than a GPU's cache holds.
FLOAT_BYTES = 4  # Targets and indices are float32 on the device.
TIMED_OPTIMIZER = schema.Optimizer(epsilon=1e-3, final_momentum=0.9, l2_decay=5e-4, momentum_form="STANDARD")

Figures = dict[str, object]


class Workload(NamedTuple):
    model: Path | str  # A file, or the name of one of timm's architectures.
    batch_size: int
    is_inference: bool = False


WORKLOADS = {
    "lenet": Workload(EXAMPLES / "mnist" / "lenet.pbtxt", 100),
    "resnet20": Workload(EXAMPLES / "cifar10" / "resnet20.pbtxt", 256),
    "vgg-bn": Workload(EXAMPLES / "cifar10" / "vgg-bn.pbtxt", 128),
    "alexnet": Workload(ROOT / "benchmarks" / "alexnet.pbtxt", 128),
    "resnet50": Workload(EXAMPLES / "imagenet" / "resnet50.pbtxt", 256),
    "adder-resnet20": Workload(EXAMPLES / "cifar10" / "adder-resnet20.pbtxt", 256),
    "char-lstm": Workload(EXAMPLES / "text" / "char-lstm.pbtxt", 64),
}
INFERENCE_WORKLOADS = {
    "inception-infer-1": Workload(EXAMPLES / "imagenet" / "inception-v3.pbtxt", 1, True),
    "resnet50-infer-1": Workload(EXAMPLES / "imagenet" / "resnet50.pbtxt", 1, True),
    "resnet50-infer-256": Workload(EXAMPLES / "imagenet" / "resnet50.pbtxt", 256, True),
}
CONVNETS = {
    "efficientnet-b0": "efficientnet_b0",
    "mobilenetv3": "mobilenetv3_large_100",
    "convnext-tiny": "convnext_tiny",
}
TIMM_WORKLOADS = {name: Workload(architecture, 128) for name, architecture in CONVNETS.items()} | {
    f"{name}-infer-{batch_size}": Workload(architecture, batch_size, True)
    for name, architecture in (CONVNETS | {"dinov2-small": "vit_small_patch14_dinov2"}).items()
    for batch_size in (1, 256)
}
UNET = Workload(ROOT / "benchmarks" / "unet.pbtxt", 32)
ALL_WORKLOADS = WORKLOADS | INFERENCE_WORKLOADS | {"unet": UNET} | TIMM_WORKLOADS
TIMM_SIZE = (224, 224)


def find(name: str) -> Workload | None:
    """Returns the workload of that name, which may be timm:NAME:train:BATCH or timm:NAME:infer:BATCH."""
    if match := re.fullmatch(r"timm:([^:]+):(train|infer):([1-9]\d*)", name):
        return Workload(match[1], int(match[3]), match[2] == "infer")
    return ALL_WORKLOADS.get(name)


def is_inference(name: str) -> bool:
    return bool((workload := find(name)) and workload.is_inference)


def timm_model(architecture: str, is_for_training: bool) -> schema.Model:
    """Returns the network as it is imported, in bfloat16. For training it gets a softmax and its loss."""
    model = random_network(architecture, TIMM_SIZE).network.model
    set_from(model, {"precision": "bfloat16"})
    if is_for_training:
        set_from(model.layer[-1], {"activation": "softmax"})
    return model


def read_model(name: str, precision: str | None = None) -> schema.Model:
    """Returns a workload's model, or a model file's, with its own training recipe."""
    source = workload.model if (workload := find(name)) else Path(name)
    model = (
        read_config(source, schema.Model) if isinstance(source, Path) else timm_model(source, not is_inference(name))
    )
    if precision:
        set_from(model, {"precision": precision})
    return model


def bare_model(name: str, precision: str | None = None, optimizer: schema.Optimizer = TIMED_OPTIMIZER) -> schema.Model:
    """Returns the network without its recipe, with one optimizer for every parameter."""
    full = read_model(name, precision)
    model = schema.Model(name=full.name, seed=full.seed, precision=full.precision, layer=full.layer, edge=full.edge)
    model.patch_size, model.engine = full.patch_size, full.engine
    for _, message, field, _ in list(schema.set_fields(model)):
        if field.name.endswith("_optimizer"):
            message.ClearField(field.name)
    model.default_weight_optimizer.CopyFrom(optimizer)
    model.default_bias_optimizer.CopyFrom(optimizer)
    return model


def timed_model(name: str, arguments: argparse.Namespace) -> schema.Model:
    """Returns the bare model, with the command line's precision and engine."""
    model = bare_model(name, arguments.precision)
    select_engines(model, name, arguments.engine, arguments.device)
    return model


def batch_size_of(name: str, arguments: argparse.Namespace) -> int:
    if workload := find(name):
        return arguments.batch_size or workload.batch_size
    if not arguments.batch_size:
        raise ConvnetError("a model file needs --batch-size.")
    return arguments.batch_size


def use_data(dataset: schema.DatasetConfig, path: Path, name: str, batch_size: int) -> None:
    """Points a DatasetConfig at the datasets `name` and `name_labels`."""
    dataset.batch_size = batch_size
    dataset.data_config.add(layer_name="input", file_pattern=str(path), dataset_name=name)
    dataset.data_config.add(layer_name="output", file_pattern=str(path), dataset_name=f"{name}_labels")


def use_data_file(model: schema.Model, path: Path) -> None:
    """Points the model's own datasets at a file."""
    for stream in (*model.train_dataset.data_config, *model.valid_dataset.data_config):
        stream.file_pattern = str(path)
        if stream.mean_file:
            stream.mean_file = str(path)


def add_random_data(model: schema.Model, batch_size: int, scratch: Path) -> int:
    """Gives the model random bytes to train on, which each step shuffles and normalizes as it would images.

    Returns the size in bytes of all but one batch.
    """
    network = Network(model)
    stored = [layer for layer in network.inputs + network.outputs if not layer.config.tied_data]
    row_bytes = [layer.row.size * (1 if layer.is_input and not layer.indices else FLOAT_BYTES) for layer in stored]
    batch_bytes = batch_size * sum(row_bytes)
    batches = max(DATA_BYTES // batch_bytes, 2)
    model.train_dataset.CopyFrom(random_dataset(network, batch_size, batches, Path(tempfile.mkdtemp(dir=scratch))))
    return (batches - 1) * batch_bytes


def prepared(example: str, source: str | None, scratch: Path) -> Path:
    """Returns the HDF5 file that an example's prepare.py makes from `source`, or `source` if it is HDF5 already."""
    if source and h5py.is_hdf5(source):
        return Path(source).resolve()
    path = scratch / f"{example}.h5"
    command = [sys.executable, str(EXAMPLES / example / "prepare.py"), f"--output={path}", *filter(None, [source])]
    if not path.exists() and (status := subprocess.run(command, stdout=sys.stderr).returncode):
        sys.exit(status)
    return path


def create_trainer(model: schema.Model, arguments: argparse.Namespace) -> Trainer:
    options = Options(fuse=not arguments.no_fuse, deterministic=arguments.deterministic)
    trainer = Trainer(model, get_device(arguments.device), options=options)
    initialize(trainer.store, model)
    return trainer


def scaling_figures(trainer: Trainer) -> Figures:
    """Returns the state of loss scaling, if there is any. A skipped step has no update, and so takes less time."""
    if not (loss_scale := trainer.store.loss_scale):
        return {}
    return {"loss_scale": float(loss_scale.scale.download()[0]), "skipped_steps": trainer.skipped_steps()}


def training_command(model: schema.Model, arguments: argparse.Namespace, folder: Path) -> list[str]:
    """Writes the model into `folder`, and returns the run_convnet.py command that trains it."""
    (path := folder / "model.pbtxt").write_text(text_format.MessageToString(model))
    return [sys.executable, str(ROOT / "run_convnet.py"), str(path), *compile_flags(arguments)]


def time_log_lines(model: schema.Model, arguments: argparse.Namespace, folder: Path, **variables: str) -> list[float]:
    """Trains through run_convnet.py. Returns the seconds from its launch to each line of its training log."""
    command = training_command(model, arguments, folder)
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "TTY_COMPATIBLE": "0"} | variables
    start_time, period, times = time.perf_counter(), model.print_after, []
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for words in map(str.split, process.stdout or ()):
            # A slow run also prints lines between those of the log.
            if words[:1] == ["step"] and words[2] == "train" and int(words[1]) % period == 0:
                times.append(time.perf_counter() - start_time)
    if process.returncode:
        raise ConvnetError(f"run_convnet.py ended with status {process.returncode}.")
    return times


def parser_for(description: str | None, names: Collection[str], any_model: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    choices = f"any of {', '.join(names)} (default: all){', timm:NAME:train|infer:BATCH, or a file' * any_model}"
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=choices)
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--deterministic", action="store_true", help="as for run_convnet.py")
    parser.add_argument("--no-fuse", action="store_true", help="as for run_convnet.py")
    if any_model:
        parser.add_argument("--batch-size", type=positive_int, metavar="N", help="overrides the workload's")
    parser.set_defaults(any_model=any_model, batch_size=None, precision=None, engine=None, inference=False)
    return parser


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=PRECISIONS, help="default: the model's, which is bfloat16 in a workload")


def compile_flags(arguments: argparse.Namespace) -> list[str]:
    """Returns the flags that make a subprocess compile the network in the same way."""
    flags = ["--deterministic"] * arguments.deterministic + ["--no-fuse"] * arguments.no_fuse
    return flags + (["--device", arguments.device] if arguments.device else [])


def positive_int(text: str) -> int:
    """Parses a command-line argument that must be a positive integer."""
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive integer")
    return int(text)


def report(
    parser: argparse.ArgumentParser,
    names: Collection[str],
    measure: Callable[[str, argparse.Namespace, Path], Figures | Iterable[Figures]],
) -> None:
    """Prints a JSON line for each result of each chosen workload. All `measure` calls share one scratch folder."""
    arguments = parser.parse_intermixed_args()
    others = [name for name in arguments.workloads if arguments.any_model and (Path(name).is_file() or find(name))]
    if unknown := [name for name in arguments.workloads if name not in (*names, *others)]:
        parser.error(f"there is no workload '{unknown[0]}'; choose from {', '.join(names)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads or names:
            try:
                results = measure(name, arguments, Path(scratch))
                for figures in [results] if isinstance(results, dict) else results:
                    print(json.dumps({"workload": name, **figures}), flush=True)
            except (ConvnetError, CUDAMatException, MemoryError) as error:
                sys.exit(f"error: {name}: {error}")
