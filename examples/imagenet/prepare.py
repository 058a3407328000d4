"""Writes imagenet.h5 from two sets of images, each a folder with a folder for each class, or a `path label` list.

Classes are numbered in order of name or, if all are numbers, of value. An image is turned upright, resized so that its
shorter side has 256 pixels, and center-cropped to a square, which takes 192 KiB. An unreadable image is reported and
skipped.

The datasets are train and validation (bytes), each with its `_labels`; classes; pixel_mean and pixel_std, for
pixelwise_normalize; and, for normalize, the mean image with a std of ones, as AlexNet's recipe does not scale pixels.
"""

import argparse
import contextlib
import os
import sys
from pathlib import Path

import h5py
import numpy as np

from convnet.data.images.decoders import Decoders, Pending
from convnet.data.images.listing import find_labeled
from convnet.data.images.transform import ImageTransform
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from convnet.support.overwrite_guard import OverwriteGuard

HERE = Path(__file__).resolve().parent
SIDE = 256
SHAPE, CUT = (3, SIDE, SIDE), ImageTransform((SIDE, SIDE), (SIDE, SIDE), interpolation="BICUBIC")
CHUNK_SIZE = 512  # One chunk of images is decoded while the previous chunk is written.
STATISTICS_ROWS = 20_000  # The rows are shuffled, so the first ones are a fair sample.


def write_split(file: h5py.File, name: str, paths: list[str], labels: list[int]) -> int:
    """Writes the images in shuffled order, and returns how many could be read."""
    images = file.create_dataset(name, (0, *SHAPE), np.uint8, maxshape=(None, *SHAPE), chunks=(1, *SHAPE))
    order, kept = np.random.default_rng(0).permutation(len(paths)), list[int]()
    with contextlib.closing(Decoders(CUT, len(paths))) as decoders:

        def start(first: int) -> Pending:
            return decoders.submit([(paths[row], 0) for row in order[first : first + CHUNK_SIZE]])

        pending = start(0)
        for first in range(0, len(paths), CHUNK_SIZE):
            current, pending = pending, start(first + CHUNK_SIZE)
            pixels, problems = current.result()
            for position, problem in problems.items():
                warn(f"skipped {paths[order[first + position]]}: {problem}.")
            decoded = [position for position in range(len(pixels)) if position not in problems]
            images.resize(len(kept) + len(decoded), axis=0)
            images[len(kept) :] = pixels[decoded].reshape(-1, *SHAPE)
            kept += [labels[order[first + position]] for position in decoded]
            if sys.stdout.isatty():
                print(f"{name}: {first + len(pixels):,} of {len(paths):,}\033[K", end="\r", flush=True)
    file[f"{name}_labels"] = np.array(kept, np.int32)
    return len(kept)


def write_statistics(file: h5py.File) -> None:
    images, total, squares = file["train"], np.zeros(SHAPE), np.zeros(3)
    count = min(len(images), STATISTICS_ROWS)
    for row in range(count):
        image = images[row].astype(np.float64)
        total += image
        squares += np.square(image).mean(axis=(1, 2))
    file["mean"], file["std"] = (total / count).astype(np.float32), np.ones(SHAPE, np.float32)
    file["pixel_mean"] = mean = total.mean(axis=(1, 2)) / count
    file["pixel_std"] = np.sqrt(np.maximum(squares / count - mean**2, 0))


def convert(train: str, validation: str, output: Path, overwrite: bool = False) -> None:
    guard = OverwriteGuard("imagenet/prepare.py", [output], overwrite, [train, validation])
    splits = {"train": find_labeled(train), "validation": find_labeled(validation)}
    classes, counts = splits["train"].classes, []
    labels = {name: labeled.indices(classes, len(classes)) for name, labeled in splits.items()}
    with guard.replacing_hdf5() as file:
        for name, labeled in splits.items():
            counts.append(write_split(file, name, labeled.paths, labels[name]))
            if not counts[-1]:
                raise ConvnetError(f"'{labeled.origin}' holds no image that can be read.")
        file["classes"] = [name.encode() for name in classes]
        write_statistics(file)
    print(f"Wrote {counts[0]:,} training and {counts[1]:,} validation images of {len(classes):,} classes to {output}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", metavar="TRAIN")
    parser.add_argument("validation", metavar="VALIDATION")
    parser.add_argument("--output", type=Path, default=HERE / "imagenet.h5")
    parser.add_argument("--overwrite", action="store_true", help="replace the output, whatever wrote it")
    parser.add_argument("--threads", type=int, help="the cores to decode on (default: all)")
    arguments = parser.parse_args()
    if arguments.threads is not None:
        if arguments.threads < 1:
            parser.error("--threads must be 1 or more")
        os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    try:
        convert(arguments.train, arguments.validation, arguments.output, arguments.overwrite)
    except (ConvnetError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
