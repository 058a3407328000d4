"""Trains each workload by its example's recipe, on real data, and prints its accuracy and loss on the test set."""

import argparse
import sys
import time
from pathlib import Path

import workloads

from convnet.data.text.config import train_on_text
from convnet.support.errors import ConvnetError

NAMES = ["lenet", "resnet20", "vgg-bn", "adder-resnet20", "char-lstm"]


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> list[workloads.Figures]:
    if name == "char-lstm" and not arguments.text:
        if arguments.workloads:
            raise ConvnetError("name a text with --text.")
        print("char-lstm is skipped, because it needs --text.", file=sys.stderr)
        return []
    model = workloads.read_model(name, arguments.precision)
    if not -(2**31) <= arguments.seed < 2**31:
        raise ConvnetError(f"--seed must be from {-(2**31)} to {2**31 - 1}.")
    model.seed = arguments.seed
    if arguments.max_iter:
        model.ClearField("max_epochs")
        model.max_iter = arguments.max_iter
    if name == "lenet":
        data = workloads.prepared("mnist", arguments.fashion_mnist, scratch)
        workloads.use_data(model.train_dataset, data, "train_full", workloads.WORKLOADS[name].batch_size)
        workloads.use_data(model.valid_dataset, data, "test", workloads.WORKLOADS[name].batch_size)
        model.train_dataset.randomize_gpu = True
    elif name == "char-lstm":
        train_on_text(model, arguments.text, has_validation=False)
        if not model.HasField("valid_dataset"):
            raise ConvnetError(f"{arguments.text} is too short to be measured on its last tenth.")
    else:
        workloads.use_data_file(model, workloads.prepared("cifar10", arguments.cifar10, scratch))
    if arguments.batch_size:
        model.train_dataset.batch_size = arguments.batch_size
    trainer = workloads.create_trainer(model, arguments)
    start_time = time.perf_counter()
    trainer.train(trainer.model.max_iter)
    (score,) = trainer.validate()
    seconds = round(time.perf_counter() - start_time, 2)
    figures = {
        "accuracy": round(score.metric, 4),
        "loss": round(score.loss, 4),
        "steps": trainer.model.max_iter,
        "seconds": seconds,
        "device": str(trainer.device),
        "precision": str(trainer.precision),
        **workloads.scaling_figures(trainer),
    }
    return [figures]


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, NAMES)
    workloads.add_precision(parser)
    parser.add_argument("--fashion-mnist", metavar="FOLDER", help="its IDX files (default: Debian's, or a download)")
    parser.add_argument("--cifar10", metavar="PATH", help="what its prepare.py reads or writes (default: a download)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="for char-lstm, whose loss is in nats per character")
    parser.add_argument("--max-iter", type=workloads.positive_int, metavar="N", help="overrides the recipe's length")
    parser.add_argument("--batch-size", type=workloads.positive_int, metavar="N", help="overrides the recipe's")
    parser.add_argument("--seed", type=int, default=1)
    workloads.report(parser, NAMES, measure)
