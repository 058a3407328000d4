"""Writes digits.h5: the 1,797 handwritten 8x8 digits of E. Alpaydin and C. Kaynak (UCI) that scikit-learn ships."""

import argparse
import sys
from pathlib import Path

import h5py
import numpy as np

HELD_OUT = 360


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("digits.h5"))
    output = parser.parse_args().output
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        sys.exit("error: the digits come with scikit-learn; run `pip install '.[examples]'` in the project's folder.")
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    with h5py.File(output, "w") as file:
        for name, rows in (("train", order[HELD_OUT:]), ("test", order[:HELD_OUT])):
            file[name], file[f"{name}_labels"] = (images[rows] / 16).astype(np.float32), labels[rows].astype(np.uint8)
    print(f"Wrote {len(images) - HELD_OUT} training and {HELD_OUT} held-out digits to {output}.")


if __name__ == "__main__":
    main()
