"""Trains each workload by its recipe, on real data, and prints its accuracy on the test set."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import workloads

NAMES = ["lenet"]


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    data, batch_size = scratch / "mnist.h5", workloads.WORKLOADS[name].batch_size
    prepare = [sys.executable, str(workloads.ROOT / "examples" / "mnist" / "prepare.py"), f"--output={data}"]
    prepare += filter(None, [arguments.fashion_mnist])
    if status := subprocess.run(prepare, stdout=sys.stderr).returncode:
        sys.exit(status)
    model = workloads.read_model(name, arguments.precision)
    model.seed = arguments.seed
    workloads.use_data(model.train_dataset, data, "train_full", batch_size)
    workloads.use_data(model.valid_dataset, data, "test", batch_size)
    model.train_dataset.randomize_gpu = True
    trainer = workloads.start(model, arguments.device)
    began = time.perf_counter()
    trainer.train(model.max_iter)
    (score,) = trainer.validate()
    seconds = round(time.perf_counter() - began, 2)
    return {
        "accuracy": round(score.metric, 4),
        "seconds": seconds,
        "device": str(trainer.device),
        "precision": str(trainer.precision),
    }


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, NAMES)
    parser.add_argument("--fashion-mnist", metavar="FOLDER", help="its IDX files (default: Debian's, or a download)")
    parser.add_argument("--seed", type=int, default=1)
    workloads.report(parser, NAMES, measure)
