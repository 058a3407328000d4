"""Writes cifar10.h5 from CIFAR-10 (Krizhevsky, Nair and Hinton).

SOURCE is a tar archive or a folder. It holds the official binary or Python version, or 32x32 images as
train/CLASS/FILE and test/CLASS/FILE. Without it, the binary version is downloaded and checked. The datasets are train
and test (bytes), each with its `_labels`, and the training images' pixel_mean and pixel_std.
"""

import argparse
import io
import lzma
import os
import pickle
import re
import sys
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image

from convnet.support.downloads import fetch
from convnet.support.errors import ConvnetError, concerning
from convnet.support.overwrite_guard import OverwriteGuard

HERE = Path(__file__).resolve().parent
URL, MD5 = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"
SHAPE, ROW_BYTES, CLASSES = (3, 32, 32), 3072, 10
SPLITS = ("train", "test")
BATCH_NAME = re.compile(r"(data_batch_\d|test_batch)(\.bin)?")
IMAGE_EXTENSIONS = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".webp")

Split = tuple[np.ndarray, np.ndarray]  # images and labels


class PickledValue:
    """Stands in for a NumPy array or dtype, and only keeps its pickled state."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class BatchUnpickler(pickle.Unpickler):
    """Unpickles a batch without running any code that the file names."""

    def find_class(self, module: str, name: str) -> type:
        if module.split(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return PickledValue


def read_python_batch(data: bytes) -> Split:
    try:
        batch = BatchUnpickler(io.BytesIO(data), encoding="bytes").load()
        labels = np.array(batch[b"labels"], np.int64).ravel()
        return np.frombuffer(batch[b"data"].state[-1], np.uint8).reshape(len(labels), *SHAPE), labels
    except Exception as error:  # A damaged pickle can raise anything.
        raise ConvnetError(f"this is not a batch of CIFAR-10 ({error}); fetch it again.") from None


def read_binary_batch(data: bytes) -> Split:
    if not data or len(data) % (1 + ROW_BYTES):
        raise ConvnetError("this is truncated, or is not a batch of CIFAR-10; fetch it again.")
    rows = np.frombuffer(data, np.uint8).reshape(-1, 1 + ROW_BYTES)
    return rows[:, 1:].reshape(-1, *SHAPE), rows[:, 0]


def read_image(data: bytes) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(data)) as image:
            if image.size != SHAPE[1:]:
                raise ConvnetError(f"it has {image.width}x{image.height} pixels; CIFAR-10's images have 32x32.")
            return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise ConvnetError("this image is damaged; replace it, or remove it.") from None


def is_wanted(path: PurePath) -> bool:
    is_image = path.suffix.lower() in IMAGE_EXTENSIONS and path.parent.parent.name in SPLITS
    return bool(BATCH_NAME.fullmatch(path.name)) or (is_image and not path.name.startswith("."))


def files_in(source: Path) -> Iterator[tuple[PurePath, bytes]]:
    """Yields each wanted file's path and bytes. An archive is read in one pass, and is not unpacked to disk."""
    if source.is_dir():
        for folder, _, names in os.walk(source, followlinks=True):
            yield from ((path, path.read_bytes()) for name in names if is_wanted(path := Path(folder, name)))
        return
    try:
        with tarfile.open(source, "r:*") as archive:
            for member in archive:
                if member.isfile() and is_wanted(PurePath(member.name)) and (file := archive.extractfile(member)):
                    yield PurePath(member.name), file.read()
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError):
        raise ConvnetError("this is truncated, or is not a tar archive; fetch it again.") from None


def read_splits(source: Path) -> dict[str, Split]:
    batches: dict[str, Split] = {}
    images: dict[PurePath, np.ndarray] = {}
    for path, data in files_in(source):
        with concerning(path):
            if not BATCH_NAME.fullmatch(path.name):
                images[path] = read_image(data)
                continue
            batches[path.stem] = _, labels = (read_binary_batch if path.suffix else read_python_batch)(data)
            if not np.isin(labels, range(CLASSES)).all():
                raise ConvnetError(f"its labels are not all from 0 to {CLASSES - 1}; is it CIFAR-10?")
    if not batches and not images:
        raise ConvnetError("it holds no batches of CIFAR-10, nor images as train/CLASS/FILE and test/CLASS/FILE.")
    return join_batches(batches) if batches else join_images(images)


def join_batches(batches: dict[str, Split]) -> dict[str, Split]:
    names = [f"data_batch_{number}" for number in range(1, 6)]
    if missing := [name for name in [*names, "test_batch"] if name not in batches]:
        raise ConvnetError(f"it has no {missing[0]}; fetch it again.")
    images, labels = zip(*(batches[name] for name in names), strict=True)
    return {"train": (np.concatenate(images), np.concatenate(labels)), "test": batches["test_batch"]}


def join_images(images: dict[PurePath, np.ndarray]) -> dict[str, Split]:
    """Returns the splits, with classes numbered by name. Rows are shuffled, so that any part is a fair sample."""
    classes, splits = sorted({path.parent.name for path in images}), {}
    if len(classes) > CLASSES:
        raise ConvnetError(f"train and test have {len(classes)} class names between them; CIFAR-10 has {CLASSES}.")
    for split in SPLITS:
        paths = sorted((path for path in images if path.parent.parent.name == split), key=lambda path: path.parts[-2:])
        if not paths:
            raise ConvnetError(f"it has no images as {split}/CLASS/FILE.")
        paths = [paths[row] for row in np.random.default_rng(0).permutation(len(paths))]
        splits[split] = np.stack([images[p] for p in paths]), np.array([classes.index(p.parent.name) for p in paths])
    return splits


def convert(source: Path, output: Path, overwrite: bool = False) -> None:
    guard = OverwriteGuard("cifar10/prepare.py", [output], overwrite, [source])
    with concerning(source):
        splits = read_splits(source)
    channels = splits["train"][0].swapaxes(0, 1)
    with guard.replacing_hdf5() as file:
        for name, (images, labels) in splits.items():
            file[name], file[f"{name}_labels"] = images, labels.astype(np.uint8)
        file["pixel_mean"], file["pixel_std"] = [c.mean() for c in channels], [c.std() for c in channels]
    train, test = (len(splits[name][1]) for name in SPLITS)
    print(f"Wrote {train:,} training and {test:,} test images from {source} to {output}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, nargs="?", metavar="SOURCE", help="an archive or a folder")
    parser.add_argument("--output", type=Path, default=HERE / "cifar10.h5")
    parser.add_argument("--overwrite", action="store_true", help="replace the output, whatever wrote it")
    arguments = parser.parse_args()
    try:
        convert(
            arguments.source or fetch(URL, MD5, HERE / "downloads", "give the path of a copy of CIFAR-10"),
            arguments.output,
            arguments.overwrite,
        )
    except (ConvnetError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
