"""Makes JPEG files like ImageNet's, for the benchmarks that start from image files."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from convnet.data.images.listing import find_images
from convnet.support.errors import ConvnetError
from cudamat.cpu.threads import usable_cores

QUALITY = 94
NOISE_STD = 5  # An enlarged image is smooth, and would decode too quickly. In 4:4:4 a file has 100 kB, as in ImageNet.
MAX_DISTINCT = 1000


def add_samples(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "samples",
        metavar="SAMPLES",
        help="a folder of images. Each is saved once as a JPEG, and the files timed are links to those",
    )
    parser.add_argument("--side", type=int, default=500, help="the longer side; 4000 gives about 12 megapixels")
    parser.add_argument("--subsampling", choices=("4:2:0", "4:2:2", "4:4:4"), default="4:2:0")
    parser.add_argument("--device", default="cuda", help="cpu, cuda (the default) or cuda:N")


def main(parser: argparse.ArgumentParser, measure: Callable[[argparse.Namespace, Path], None]) -> None:
    """Parses the command line, and calls `measure` with a scratch folder."""
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            measure(arguments, Path(scratch))
    except (ConvnetError, OSError) as error:
        sys.exit(f"error: {error}")


def make_jpegs(arguments: argparse.Namespace, folder: Path, count: int) -> list[Path]:
    def convert(number: int, path: str) -> Path:
        with Image.open(path) as image:
            size = [max(round(side * arguments.side / max(image.size)), 1) for side in image.size]
            pixels = np.asarray(image.convert("RGB").resize(size, Image.Resampling.LANCZOS))
        noisy = pixels + np.random.default_rng(number).normal(0, NOISE_STD, (*pixels.shape[:2], 1))
        saved, options = folder / f"{number}.jpg", {"quality": QUALITY, "subsampling": arguments.subsampling}
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(saved, **options)
        return saved

    folder.mkdir()
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(threads.map(convert, range(min(count, MAX_DISTINCT)), find_images([arguments.samples])))


def link_into_class_folders(jpegs: list[Path], folder: Path, count: int) -> Path:
    """Makes `count` hard links or, failing that, copies. Each JPEG file is a class with a numbered folder."""
    for number in range(count):
        label = number % len(jpegs)
        path = folder / f"{label:03}" / f"{number:07}.jpg"
        if number == label:
            path.parent.mkdir(parents=True)
        try:
            os.link(jpegs[label], path)
        except OSError:
            shutil.copyfile(jpegs[label], path)
    return folder


def describe(jpegs: list[Path]) -> dict[str, object]:
    mean_bytes = np.mean([path.stat().st_size for path in jpegs])
    return {"distinct_photos": len(jpegs), "mean_kb": round(mean_bytes / 1000), "cores": usable_cores()}
