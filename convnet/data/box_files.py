"""Files with a line of boxes for each image."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.data.tables import MARKS, NumberLines, read_numbers
from convnet.errors import ConvnetError
from convnet.photos.decoding import Box
from convnet.text import decode, read_bytes

MOST_COORDINATE = 1e9


class Boxes(NamedTuple):
    """`corners` has each box's xmin, ymin, xmax and ymax. Image i has those from firsts[i] to firsts[i + 1]."""

    corners: np.ndarray
    firsts: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.firsts)

    def of(self, image: int) -> list[Box]:
        return self.corners[self.firsts[image] : self.firsts[image + 1]].tolist()


def read_sized_boxes(path: str) -> tuple[Boxes, np.ndarray]:
    """Lines of `width height`, and then the boxes. Also gives those sizes."""
    lines = read_numbers(path)
    lines.require(lines.counts % 4 == 2, "it needs `width height`, and then `xmin ymin xmax ymax` for each box")
    at_sizes = (np.cumsum(lines.counts) - lines.counts)[:, None] + np.arange(2)
    sizes, corners = lines.values[at_sizes], np.delete(lines.values, at_sizes.ravel()).reshape(-1, 4)
    if not (is_good := ((sizes >= 1) & (sizes <= MOST_COORDINATE)).all(axis=1)).all():
        line = int(np.argmin(is_good))
        raise ConvnetError(
            f"{lines.place(line)}: no image is {sizes[line, 0]:g} by {sizes[line, 1]:g} pixels; start the line with "
            "its `width height`."
        )
    _check(lines, corners, lines.counts // 4)
    return Boxes(corners, np.cumsum([0, *lines.counts // 4])), sizes


def read_weighted_boxes(path: str, images: int) -> Boxes:
    """Lines of `xmin ymin xmax ymax weight` groups. If they are too few, blank lines are images without boxes."""
    lines = read_numbers(path)
    lines.require(lines.counts % 5 == 0, "it needs `xmin ymin xmax ymax weight` for each box")
    corners, counts = lines.values.reshape(-1, 5)[:, :4], lines.counts // 5
    _check(lines, corners, counts)
    if len(counts) != images:
        written = decode(read_bytes(Path(path))).removesuffix("\n").split("\n")
        blank = [number for number, line in enumerate(written, 1) if not line.strip(MARKS + " \t")]
        order = np.union1d(lines.numbers, blank)
        if len(order) != images:
            raise ConvnetError(
                f"{path} has {len(counts)} lines of boxes and {len(blank)} blank ones, but there are {images} "
                "images; give each one line, which is blank if it has no boxes."
            )
        counts = np.zeros(images, np.int64)
        counts[np.searchsorted(order, lines.numbers)] = lines.counts // 5
    return Boxes(corners, np.cumsum([0, *counts]))


def _check(lines: NumberLines, corners: np.ndarray, counts: np.ndarray) -> None:
    is_good = (corners[:, :2] <= corners[:, 2:]).all(axis=1) & (np.abs(corners) <= MOST_COORDINATE).all(axis=1)
    if not is_good.all():
        box = int(np.argmin(is_good))
        place = lines.place(int(np.searchsorted(np.cumsum(counts), box, "right")))
        raise ConvnetError(
            f"{place}: '{' '.join(f'{edge:g}' for edge in corners[box])}' is no box; write `xmin ymin xmax ymax`, in "
            "pixels."
        )
