"""Lays out CIFAR-10 (Krizhevsky, Nair and Hinton) as train/CLASS/N.png and test/CLASS/N.png, to fine-tune on.

SOURCE is as for ../cifar10/prepare.py; without it, the binary version is downloaded and checked.
"""

import argparse
import os
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from convnet.support.downloads import fetch
from convnet.support.errors import ConvnetError, concerning

HERE = Path(__file__).resolve().parent
CIFAR10 = runpy.run_path(str(HERE.parent / "cifar10" / "prepare.py"))  # `import prepare` would find this file.
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def write_split(folder: Path, split: tuple[np.ndarray, np.ndarray], per_class: int) -> int:
    """Writes up to `per_class` images of each class, and returns how many it wrote."""
    (images, labels), count = split, 0
    for label in np.unique(labels):
        (class_folder := folder / CLASSES[label]).mkdir(parents=True)
        for number, image in enumerate(images[labels == label][:per_class]):
            Image.fromarray(image.transpose(1, 2, 0)).save(class_folder / f"{number:04}.png")
            count += 1
    return count


def convert(source: Path | None, output: Path, per_class: dict[str, int]) -> None:
    for split in per_class:
        if os.path.lexists(output / split):
            raise ConvnetError(f"'{output / split}' exists already; remove it, or choose another --output.")
    downloads = CIFAR10["HERE"] / "downloads"
    source = source or fetch(CIFAR10["URL"], CIFAR10["MD5"], downloads, "give the path of a copy of CIFAR-10")
    with concerning(source):
        splits = CIFAR10["read_splits"](source)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial", dir=output) as partial:
        train, test = (write_split(Path(partial, split), splits[split], limit) for split, limit in per_class.items())
        for split in per_class:
            Path(partial, split).rename(output / split)
    print(f"Wrote {train:,} images to {output / 'train'} and {test:,} to {output / 'test'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, nargs="?", metavar="SOURCE", help="an archive or a folder")
    parser.add_argument("--output", type=Path, default=HERE, metavar="FOLDER")
    parser.add_argument("--per-class", type=int, default=500, metavar="N", help="to train on (default: 500 of 5,000)")
    parser.add_argument("--test-per-class", type=int, default=1000, metavar="N", help="default: all 1,000")
    arguments = parser.parse_args()
    per_class = {"train": arguments.per_class, "test": arguments.test_per_class}
    if min(per_class.values()) < 1:
        parser.error("a class needs 1 image or more")
    try:
        convert(arguments.source, arguments.output, per_class)
    except (ConvnetError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
