"""JPEG files like ImageNet's, for the benchmarks that start from photos."""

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

from convnet.data.images.listing import find_photos
from convnet.support.errors import ConvnetError
from cudamat.cpu.threads import usable_cores

LONGER_SIDE, QUALITY = 500, 96
GRAIN = 5  # an enlarged photo is smooth, and so unduly quick to decode; ImageNet's files have about 110 kB
MOST_DISTINCT = 1000


def add_samples(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "samples",
        metavar="SAMPLES",
        help=f"a folder of photos. Each is saved once, {LONGER_SIDE} pixels long; the files timed are links to those",
    )
    parser.add_argument("--device", default="cuda", help="cpu, cuda (the default) or cuda:N")


def main(parser: argparse.ArgumentParser, measure: Callable[[argparse.Namespace, Path], None]) -> None:
    """`measure` gets a scratch folder."""
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            measure(arguments, Path(scratch))
    except (ConvnetError, OSError) as error:
        sys.exit(f"error: {error}")


def make_originals(samples: str, folder: Path, count: int) -> list[Path]:
    def convert(number: int, path: str) -> Path:
        with Image.open(path) as photo:
            size = [max(round(side * LONGER_SIDE / max(photo.size)), 1) for side in photo.size]
            pixels = np.asarray(photo.convert("RGB").resize(size, Image.Resampling.LANCZOS))
        grainy = pixels + np.random.default_rng(number).normal(0, GRAIN, (*pixels.shape[:2], 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(saved := folder / f"{number}.jpg", quality=QUALITY)
        return saved

    folder.mkdir()
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(threads.map(convert, range(min(count, MOST_DISTINCT)), find_photos([samples])))


def lay_out(originals: list[Path], folder: Path, count: int) -> Path:
    """So many hard links or, failing that, copies. Each original is a class, with a numbered folder."""
    for number in range(count):
        label = number % len(originals)
        path = folder / f"{label:03}" / f"{number:07}.jpg"
        if number == label:
            path.parent.mkdir(parents=True)
        try:
            os.link(originals[label], path)
        except OSError:
            shutil.copyfile(originals[label], path)
    return folder


def describe(originals: list[Path]) -> dict[str, object]:
    mean_bytes = np.mean([path.stat().st_size for path in originals])
    return {"distinct_photos": len(originals), "mean_kb": round(mean_bytes / 1000), "cores": usable_cores()}
