"""Writes mnist.h5 from the IDX files of Fashion-MNIST (Xiao, Rasul and Vollgraf) or MNIST (LeCun, Cortes and Burges).

The files come from FOLDER if it is given, else from Debian's dataset-fashion-mnist if it is installed, else from a
checked download. The datasets are train, validation, train_full (those two) and test, each with its `_labels`, as
Toronto ConvNet's examples expect. Pixels run from 0 to 1.
"""

import argparse
import gzip
import math
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.support.downloads import fetch
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard

HERE = Path(__file__).resolve().parent
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


class Download(NamedTuple):
    """Holds a dataset's URL, and the published checksums of the gzipped NAMES."""

    url: str
    md5s: tuple[str, ...]


DOWNLOADS = {
    "fashion": Download(
        "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
}


def download(source: Download, folder: Path) -> Path:
    for name, md5 in zip(NAMES, source.md5s, strict=True):
        fetch(f"{source.url}/{name}.gz", md5, folder, "give a folder that has the four IDX files")
    return folder


def read_idx(folder: Path, name: str) -> np.ndarray:
    """Returns a row per item. The file may be gzipped, and may have a dot before `idx`, as some unpackers leave it."""
    spellings = [stem + extension for stem in (name, name.replace("-idx", ".idx")) for extension in (".gz", "")]
    path = next((folder / spelling for spelling in spellings if (folder / spelling).is_file()), None)
    if path is None:
        raise ConvnetError(f"'{folder}' has no {name}.gz or {name}; give the folder that has the four IDX files.")
    data, rank = path.read_bytes(), 3 if "images" in name else 1
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ConvnetError(f"{path} is damaged ({error}); fetch it again.") from None
    shape = [int.from_bytes(data[4 * axis : 4 * axis + 4], "big") for axis in range(1, rank + 1)]
    if data[:4] != bytes([0, 0, 8, rank]) or not all(shape) or len(data) != 4 * (rank + 1) + math.prod(shape):
        raise ConvnetError(f"{path} is truncated, or is not an IDX file of bytes with {rank} axes; fetch it again.")
    return np.frombuffer(data, np.uint8, offset=4 * (rank + 1)).reshape(shape[0], -1)


def convert(folder: Path, output: Path, overwrite: bool = False) -> None:
    guard = OverwriteGuard("mnist/prepare.py", [output], overwrite)
    train, train_labels, test, test_labels = (read_idx(folder, name) for name in NAMES)
    if len(train) != len(train_labels) or len(test) != len(test_labels):
        raise ConvnetError(f"the images and labels in '{folder}' differ in number; take all four files from one set.")
    split = len(train) * 5 // 6
    with guard.replacing_hdf5() as file:
        for name, images, labels in (
            ("train", train[:split], train_labels[:split]),
            ("validation", train[split:], train_labels[split:]),
            ("train_full", train, train_labels),
            ("test", test, test_labels),
        ):
            file[name], file[f"{name}_labels"] = images / np.float32(255), labels
    print(f"Wrote {len(train):,} training and {len(test):,} test images from {folder} to {output}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", metavar="FOLDER", help="where the four IDX files are")
    parser.add_argument("--dataset", choices=DOWNLOADS, default="fashion", help="what to fetch without FOLDER")
    parser.add_argument("--output", type=Path, default=HERE / "mnist.h5")
    parser.add_argument("--overwrite", action="store_true", help="replace the output, whatever wrote it")
    arguments = parser.parse_args()
    installed = DEBIAN_FOLDER if arguments.dataset == "fashion" and DEBIAN_FOLDER.is_dir() else None
    try:
        folder = (
            arguments.folder
            or installed
            or download(DOWNLOADS[arguments.dataset], HERE / "downloads" / arguments.dataset)
        )
        convert(folder, arguments.output, arguments.overwrite)
    except (ConvnetError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
