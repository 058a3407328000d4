"""Writes digits.h5: the 1,797 handwritten 8x8 digits of E. Alpaydin and C. Kaynak (UCI) that scikit-learn ships."""

import argparse
import sys
from pathlib import Path

import numpy as np

from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard

HELD_OUT = 360
DEFAULT_OUTPUT = Path(__file__).with_name("digits.h5")


def convert(output: Path, overwrite: bool) -> None:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        sys.exit("error: the digits come with scikit-learn; run `pip install '.[examples]'` in the project's folder.")
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    with OverwriteGuard("digits/prepare.py", [output], overwrite).replacing_hdf5() as file:
        for name, rows in (("train", order[HELD_OUT:]), ("test", order[:HELD_OUT])):
            file[name], file[f"{name}_labels"] = (images[rows] / 16).astype(np.float32), labels[rows].astype(np.uint8)
    print(f"Wrote {len(images) - HELD_OUT} training and {HELD_OUT} held-out digits to {output}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT)
    parser.add_argument("--overwrite", action="store_true", help="replace the output, whatever wrote it")
    arguments = parser.parse_args()
    try:
        convert(arguments.output, arguments.overwrite or arguments.output == DEFAULT_OUTPUT)
    except ConvnetError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
