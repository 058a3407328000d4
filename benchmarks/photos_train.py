"""Measures the steady-state throughput of training ResNet-50 on JPEG files in class folders. Prints a JSON line.

Both sides take random resized crops (bilinear) and flips, and run SGD with momentum, in bfloat16 on a GPU. Ours is
run_convnet.py, timed between the lines of its log. The warm-up is long enough to use up what was decoded ahead.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import photos_files
import workloads

from convnet.data.images.config import image_dataset
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError
from cudamat.cpu.threads import usable_cores

PREPROCESSING = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
PERIODS = 2  # the timed periods, each as long as the warm-up


def our_seconds(arguments: argparse.Namespace, folder: Path) -> float:
    model = workloads.bare_model("resnet50")
    model.print_after, model.max_iter = arguments.warm_up, (1 + PERIODS) * arguments.warm_up
    set_from(model.layer[0], {"preprocessing": PREPROCESSING})
    model.train_dataset.batch_size = arguments.batch_size
    model.train_dataset.CopyFrom(image_dataset(model, model.train_dataset, folder, is_for_training=True))
    set_from(model.train_dataset.data_config[0], {"min_crop_area": 0.08, "can_flip": True})  # PyTorch does the same.
    times = workloads.time_log_lines(model, arguments, folder.parent)
    return times[-1] - times[0]


def peer_seconds(arguments: argparse.Namespace, folder: Path) -> float:
    command = [sys.executable, Path(__file__).with_name("photos_peer.py"), "train", folder]
    command += ["--device", arguments.device, "--workers", usable_cores(), "--batch-size", arguments.batch_size]
    command += [
        "--warm-up",
        arguments.warm_up,
        "--steps",
        PERIODS * arguments.warm_up,
        *["--compile"] * arguments.compile,
    ]
    process = subprocess.run([*map(str, command)], stdout=subprocess.PIPE)
    if process.returncode:
        raise ConvnetError(f"photos_peer.py ended with status {process.returncode}.")
    return float(process.stdout.split()[-1])


def measure(arguments: argparse.Namespace, scratch: Path) -> None:
    count = max(arguments.count, arguments.batch_size)
    jpegs = photos_files.make_jpegs(arguments, scratch / "originals", count)
    folder = photos_files.link_into_class_folders(jpegs, scratch / "train", count)
    images, throughputs = PERIODS * arguments.warm_up * arguments.batch_size, {}
    for side, seconds in (("ours", our_seconds), ("torch", peer_seconds)):
        if arguments.only in (side, None):
            throughputs[f"{side}_images_per_s"] = throughput = round(images / seconds(arguments, folder), 1)
            print(f"{side}: {throughput:,} images/s", file=sys.stderr, flush=True)
    if not arguments.only:
        throughputs["speedup"] = round(throughputs["ours_images_per_s"] / throughputs["torch_images_per_s"], 2)
    setting = {"batch_size": arguments.batch_size, "compiled": arguments.compile, "device": arguments.device}
    print(json.dumps({**throughputs, **photos_files.describe(jpegs), **setting}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    photos_files.add_samples(parser)
    parser.add_argument("--count", type=workloads.positive_int, default=10_000, metavar="N", help="files")
    parser.add_argument("--batch-size", type=workloads.positive_int, default=256, metavar="N")
    parser.add_argument(
        "--warm-up", type=workloads.positive_int, default=48, metavar="N", help="twice as many steps are timed"
    )
    parser.add_argument("--compile", action="store_true", help="PyTorch uses torch.compile, which takes a minute more")
    parser.add_argument("--only", choices=("ours", "torch"))
    parser.add_argument("--deterministic", action="store_true", help="as for run_convnet.py; it starts sooner")
    parser.set_defaults(no_fuse=False)
    photos_files.main(parser, measure)
