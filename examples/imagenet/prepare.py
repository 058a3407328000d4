"""Writes imagenet.h5 from two folders of photos, each with a folder for each class.

Classes are numbered in order of name. A photo is turned upright, scaled so that its shorter side has 256 pixels, and
cut to its central square, which takes 192 KiB. A file that cannot be read is reported and left out.

The datasets are train and validation (bytes), each with its `_labels`; classes; pixel_mean and pixel_std, for
pixelwise_normalize; and, for normalize, the mean image with a std of ones, as AlexNet's recipe does not scale pixels.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from convnet.errors import ConvnetError
from convnet.files import replacing_hdf5

try:
    from PIL import Image, ImageOps
except ImportError:
    sys.exit("error: reading photos needs Pillow: pip install '.[examples]' in the project's folder.")

HERE = Path(__file__).resolve().parent
SIDE = 256
SHAPE = (3, SIDE, SIDE)
SLAB = 512  # photos in memory at a time
STATISTICS_ROWS = 20_000  # the rows are shuffled, so the first ones are a fair sample


def class_folders(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise ConvnetError(f"there is no folder '{folder}'.")
    found = {path.name: path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")}
    if not found:
        raise ConvnetError(f"'{folder}' has no folders; put the photos of each class in a folder of their own.")
    return found


def list_photos(folder: Path, classes: list[str]) -> list[tuple[Path, int]]:
    """With their labels, shuffled."""
    labels, photos = {name: label for label, name in enumerate(classes)}, []
    for name, class_folder in class_folders(folder).items():
        if name not in labels:
            raise ConvnetError(f"'{class_folder}' is not among the training classes; rename it, or remove it.")
        paths = sorted(path for path in class_folder.rglob("*") if not (path.name.startswith(".") or path.is_dir()))
        photos += [(path, labels[name]) for path in paths]
    return [photos[row] for row in np.random.default_rng(0).permutation(len(photos))]


def read_photo(path: Path) -> np.ndarray | None:
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * SIDE, 2 * SIDE))  # a large JPEG then decodes at a fraction of its size
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # converting would clip it
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            square = ImageOps.fit(image.convert("RGB"), (SIDE, SIDE), Image.Resampling.BICUBIC)
    except Exception as error:  # a damaged file can make a decoder raise anything
        sys.stderr.write(f"warning: left out {path}: {error}\n")
        return None
    return np.asarray(square).transpose(2, 0, 1)


def write_split(file: h5py.File, name: str, photos: list[tuple[Path, int]], threads: int) -> int:
    """Returns how many could be read."""
    images = file.create_dataset(name, (0, *SHAPE), np.uint8, maxshape=(None, *SHAPE), chunks=(1, *SHAPE))
    labels: list[int] = []
    with ThreadPoolExecutor(threads) as pool:  # Pillow decodes and resizes without the interpreter's lock
        for first in range(0, len(photos), SLAB):
            paths, slab_labels = zip(*photos[first : first + SLAB], strict=True)
            for image, label in zip(pool.map(read_photo, paths), slab_labels, strict=True):
                if image is not None:
                    images.resize(len(labels) + 1, axis=0)
                    images[len(labels)] = image
                    labels.append(label)
            if sys.stdout.isatty():
                print(f"{name}: {first + len(paths):,} of {len(photos):,}\033[K", end="\r", flush=True)
    file[f"{name}_labels"] = np.array(labels, np.int32)
    return len(labels)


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


def convert(train: Path, validation: Path, output: Path, threads: int) -> None:
    classes, counts = list(class_folders(train)), []
    splits = [(name, at, list_photos(at, classes)) for name, at in (("train", train), ("validation", validation))]
    with replacing_hdf5(output) as file:
        for name, folder, photos in splits:
            counts.append(write_split(file, name, photos, threads))
            if not counts[-1]:
                raise ConvnetError(f"the class folders in '{folder}' hold no photo that can be read.")
        file["classes"] = [os.fsencode(name) for name in classes]
        write_statistics(file)
    print(f"Wrote {counts[0]:,} training and {counts[1]:,} validation photos of {len(classes):,} classes to {output}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, metavar="TRAIN_FOLDER")
    parser.add_argument("validation", type=Path, metavar="VALIDATION_FOLDER")
    parser.add_argument("--output", type=Path, default=HERE / "imagenet.h5")
    parser.add_argument("--threads", type=int, default=os.cpu_count() or 1, help="default: one for each core")
    arguments = parser.parse_args()
    if arguments.threads < 1:
        parser.error("--threads must be 1 or more")
    try:
        convert(arguments.train, arguments.validation, arguments.output, arguments.threads)
    except (ConvnetError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
