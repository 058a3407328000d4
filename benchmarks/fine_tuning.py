"""Compares `convnet.train`'s default fine-tuning with a frozen backbone and with timm. Prints a JSON line per model.

Each side is a whole process that trains on TRAIN and scores TEST, which are folders of class folders. Ours holds out a
tenth of its images and validates after every epoch; timm's trains on them all. Ours runs twice, and the second run has
its kernels cached. `recipe_fraction` is the whole recipe's part of a step, on data that stays on the device.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import workloads

import convnet
from convnet.data.images.listing import find_labeled
from convnet.inference.opening import open_model

MODELS = [
    f"hf:timm/{name}"
    for name in (
        "resnet18.a1_in1k",
        "efficientnet_b0.ra_in1k",
        "mobilenetv3_large_100.ra_in1k",
        "convnext_tiny.fb_in1k",
    )
]
WHOLE_RECIPE = {
    **{"mixup": 0.2, "cutmix": 1.0, "color_jitter": 0.4, "trivial_augment": True, "random_erasing": 0.25, "flip": True},
    **{"ema_decay": 0.99, "class_weights": "balanced", "layer_decay": 0.9},
}
OURS = """
import json, sys, convnet
model, train, test, options = *sys.argv[1:4], json.loads(sys.argv[4])
print(convnet.train(model, train, verbose=False, **options).evaluate(test)["accuracy"])
"""
STEP_CONFIG = """
data_config { layer_name: "input" file_pattern: "rows.h5" dataset_name: "images" }
data_config { layer_name: "output" file_pattern: "rows.h5" dataset_name: "labels" }
"""
TIMED_EPOCHS, CLASSES = 4, 10


def link_subset(source: Path, per_class: int, folder: Path) -> Path:
    """Links the first images of each class into the folder."""
    images, counts = find_labeled(str(source)), dict[str, int]()
    for path, label in zip(images.paths, images.labels, strict=True):
        counts[label] = counts.get(label, 0) + 1
        if counts[label] <= per_class:
            (folder / label).mkdir(parents=True, exist_ok=True)
            (folder / label / f"{counts[label]}{Path(path).suffix}").symlink_to(Path(path).resolve())
    return folder


def timed(*command: object) -> tuple[float, float]:
    """Returns the accuracy that a Python process prints last, and the seconds that it took."""
    began = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True)
    if process.returncode:
        raise convnet.ConvnetError(f"a run ended with status {process.returncode}.")
    return round(float(process.stdout.split()[-1]), 4), round(time.perf_counter() - began, 2)


def step_ms(model: str, arguments: argparse.Namespace, folder: Path, recipe: dict[str, Any]) -> float:
    """Returns the mean step of the fastest epoch, on random images."""
    shape = open_model(model, input_size=arguments.input_size).network.inputs[0].shape.channels_first
    rows, rng = arguments.steps * arguments.batch_size, np.random.default_rng(0)
    folder.mkdir()
    with h5py.File(folder / "rows.h5", "w") as file:
        file["images"], file["labels"] = (
            rng.integers(256, size=(rows, *shape), dtype=np.uint8),
            np.arange(rows) % CLASSES,
        )
    (config := folder / "data.pbtxt").write_text(STEP_CONFIG)
    settings = {name: getattr(arguments, name) for name in ("batch_size", "input_size", "device")}
    settings |= {"task": "classification", "epochs": TIMED_EPOCHS, "hold_out": 0, "verbose": False}
    history = convnet.train(model, config, output=folder / "run", **settings, **recipe).history
    return 1000 * min(epoch["seconds"] for epoch in history) / arguments.steps


def measure(model: str, arguments: argparse.Namespace, train: Path, scratch: Path) -> dict[str, object]:
    options = {name: getattr(arguments, name) for name in ("epochs", "batch_size", "input_size", "device")}

    def ours(name: str, **more: object) -> tuple[float, float]:
        return timed(
            "-c", OURS, model, train, arguments.test, json.dumps(options | more | {"output": str(scratch / name)})
        )

    result: dict[str, object] = {"model": model, **options}
    if "ours" in arguments.parts:
        result["ours_first_s"] = ours("first")[1]
        result["ours_accuracy"], result["ours_s"] = accuracy, seconds = ours("second")
    if "frozen" in arguments.parts:
        result["frozen_accuracy"], result["frozen_s"] = ours("frozen", freeze=True)
    if "timm" in arguments.parts:
        flags = [word for name, value in options.items() if value for word in (f"--{name.replace('_', '-')}", value)]
        peer = timed(Path(__file__).with_name("fine_tuning_peer.py"), model, train, arguments.test, *flags)
        result["timm_accuracy"], result["timm_s"] = peer
        if "ours" in arguments.parts:
            result |= {"points_over_timm": round(100 * (accuracy - peer[0]), 2), "speedup": round(peer[1] / seconds, 2)}
    if "recipe" in arguments.parts:
        plain, whole = (
            step_ms(model, arguments, scratch / name, own) for name, own in (("plain", {}), ("whole", WHOLE_RECIPE))
        )
        result |= {
            "step_ms": round(plain, 3),
            "recipe_step_ms": round(whole, 3),
            "recipe_fraction": round(1 - plain / whole, 3),
        }
    return result


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["ours", "frozen", "timm", "recipe"]
    parser.add_argument("train", type=Path, metavar="TRAIN")
    parser.add_argument("test", type=Path, metavar="TEST")
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="hf:NAME")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--input-size", type=workloads.positive_int, metavar="N", help="default: the model's own")
    for flag, default in (("--per-class", 500), ("--epochs", 5), ("--batch-size", 64), ("--steps", 50)):
        parser.add_argument(flag, type=workloads.positive_int, default=default, metavar="N", help=f"default: {default}")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            train = link_subset(arguments.train, arguments.per_class, Path(scratch, "train"))
            for model in arguments.models:
                open_model(model)  # Any download must not be timed.
                with tempfile.TemporaryDirectory(dir=scratch) as own:
                    print(json.dumps(measure(model, arguments, train, Path(own))), flush=True)
    except convnet.ConvnetError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
