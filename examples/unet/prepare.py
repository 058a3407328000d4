"""Writes shapes.h5: noisy images of discs and squares in random colors, with masks of the discs' visible pixels."""

import argparse
import sys
from pathlib import Path

import numpy as np

from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard

SIDE, SHAPES, NOISE = 32, 4, 0.1
COUNTS = {"train": 4000, "test": 200}
DEFAULT_OUTPUT = Path(__file__).with_name("shapes.h5")


def draw(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns images, channels first, and their masks. Only its outline tells a disc from a square."""
    images, masks = rng.uniform(-1, 0, (count, 3, 1, 1)), np.zeros((count, 1, SIDE, SIDE), bool)
    for _ in range(SHAPES):
        center_y, center_x = rng.uniform(4, SIDE - 4, (2, count, 1, 1, 1))
        radius, is_disc = rng.uniform(4, 7, (count, 1, 1, 1)), rng.random((count, 1, 1, 1)) < 0.5
        down, across = np.abs(np.arange(SIDE)[:, None] - center_y), np.abs(np.arange(SIDE) - center_x)
        inside = np.where(is_disc, np.hypot(down, across), np.maximum(down, across)) < radius
        images = np.where(inside, rng.uniform(-1, 1, (count, 3, 1, 1)), images)
        masks = np.where(inside, is_disc, masks)
    return rng.normal(images, NOISE).astype(np.float32), masks.astype(np.uint8)


def write(output: Path, overwrite: bool) -> None:
    rng = np.random.default_rng(0)
    with OverwriteGuard("unet/prepare.py", [output], overwrite).replacing_hdf5() as file:
        for name, count in COUNTS.items():
            file[name], file[f"{name}_masks"] = draw(count, rng)
    print(f"Wrote {COUNTS['train']} training and {COUNTS['test']} held-out images to {output}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT)
    parser.add_argument("--overwrite", action="store_true", help="replace the output, whatever wrote it")
    arguments = parser.parse_args()
    try:
        write(arguments.output, arguments.overwrite or arguments.output == DEFAULT_OUTPUT)
    except ConvnetError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
