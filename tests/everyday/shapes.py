"""Draws small images of colored squares, with the targets of every task, and builds tiny models for them."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from convnet.builder import Builder

SIDE, COLORS = 16, ["blue", "green", "red"]
CHANNELS = {"red": 0, "green": 1, "blue": 2}


class Shapes(NamedTuple):
    """Holds NHWC images. Each has a square of the color `labels`, and some have a white line along the top."""

    images: np.ndarray
    labels: list[str]
    has_line: np.ndarray
    values: np.ndarray  # the square's area in cents, and the year that the background's gray stands for
    masks: np.ndarray

    @property
    def tags(self):
        return [[label, *["line"] * line] for label, line in zip(self.labels, self.has_line.tolist(), strict=True)]

    def write(self, folder, by_class=False):
        """Saves the images, and returns their paths."""
        paths = [Path(folder, label * by_class, f"{at:03}.png") for at, label in enumerate(self.labels)]
        for path, pixels in zip(paths, self.images, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
        return [str(path) for path in paths]

    def write_masks(self, folder):
        self._replace(images=self.masks).write(f"{folder}/masks")
        return self.write(f"{folder}/images")


def draw(count, seed=0, side=SIDE):
    rng, labels = np.random.default_rng(seed), [COLORS[at % 3] for at in range(count)]
    grays, sides, has_line = rng.integers(100, size=count), rng.integers(5, 11, count), rng.random(count) < 0.5
    images = (grays[:, None, None, None] + rng.integers(10, size=(count, side, side, 3))).astype(np.uint8)
    masks = np.zeros((count, side, side), np.uint8)
    for at, label in enumerate(labels):
        top, left = rng.integers(2, side - sides[at], 2)
        square = at, slice(top, top + sides[at]), slice(left, left + sides[at])
        images[square][..., CHANNELS[label]], masks[square] = 255, 1 + COLORS.index(label)
    images[has_line, :2] = 255
    return Shapes(images, labels, has_line, np.stack([100.5 * sides**2, 1900.25 + grays / 10], axis=1), masks)


def write_table(name, header, rows):
    Path(name).write_text("".join(f"{','.join(map(str, row))}\n" for row in [header.split(","), *rows]))
    return name


def tiny(outputs=None, size=SIDE, output=None, **fields):
    """Returns a Builder without a recipe. Without `outputs`, it has no head."""
    net = Builder("tiny", **fields)
    x = net.conv("conv", net.input("input", 3, size, size), 12, 3, padding=1, batch_normalize=True, activation="relu")
    if outputs:
        net.fc("output", net.average_pool("pool", x), outputs, **output or {})
    return net


def pretrained(folder="backbone"):
    """Writes a narrow ResNet in timm's layout, and returns its name."""
    sys.path.append(str(Path(__file__).parents[1] / "importers"))
    from hub_reference import Source, resnet

    source = Source(resnet, np.random.default_rng(0))
    source.config["pretrained_cfg"] |= {"crop_pct": 0.9, "mean": [0.4, 0.5, 0.6], "std": [0.3, 0.2, 0.25]}
    return source.write(Path(folder))
