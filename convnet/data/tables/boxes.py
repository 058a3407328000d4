"""Reads tables of boxes, which have a row for each image, or a row for each box with its image's id."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convnet.data.tables import headers
from convnet.data.tables.joining import Ids
from convnet.data.tables.numbers import NumberLines, numbers_in, open_numbers, value_columns
from convnet.data.tables.reader import Table, shown
from convnet.support.errors import ConvnetError

MAX_COORDINATE = 1e9
MAX_RELATIVE = 1.5  # Coordinates from 0 to 1 may overshoot the image.
CORNER_KEYS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom")
SIDE_KEYS = (".*width|w", ".*height|h")
IN_PIXELS = "write `xmin ymin xmax ymax`, in pixels"
_COORDINATE_KEY = re.compile(
    r"(?:b?box)?(c?[xy](?:min|max|c|cent(?:er|re))?\d*|cent(?:er|re)[xy]|left|top|right|bottom)"
)


class Boxes(NamedTuple):
    """Holds each box's xmin, ymin, xmax and ymax. Image i has the `corners` from firsts[i] to firsts[i + 1]."""

    corners: np.ndarray
    firsts: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.firsts)

    def of(self, image: int) -> list[tuple[float, float, float, float]]:
        return self.corners[self.firsts[image] : self.firsts[image + 1]].tolist()


def read_sized_boxes(path: str, images: Sequence[str] = ()) -> tuple[Boxes, np.ndarray]:
    """Reads rows of `width height`, each followed by its boxes. Also returns those sizes. `images` are paths."""
    lines = _read(path, is_sized=True)
    lines.require(lines.counts % 4 == 2, "it needs `width height`, and then `xmin ymin xmax ymax` for each box")
    at_sizes = (np.cumsum(lines.counts) - lines.counts)[:, None] + np.arange(2)
    sizes, corners = lines.values[at_sizes], np.delete(lines.values, at_sizes.ravel()).reshape(-1, 4)
    if not (is_good := ((sizes >= 1) & (sizes <= MAX_COORDINATE)).all(axis=1)).all():
        line = int(np.argmin(is_good))
        raise ConvnetError(
            f"{lines.location(line)}: no image is {sizes[line, 0]:g} by {sizes[line, 1]:g} pixels; start the line with "
            "its `width height`."
        )
    _check(lines, corners, lines.counts // 4, (sizes > MAX_RELATIVE).any(axis=1).repeat(lines.counts // 4))
    if joined := _joined(lines.source, corners, images):
        return joined[0], sizes[joined[1]]  # The size of an image without boxes is not used.
    return Boxes(corners, np.cumsum(np.r_[0, lines.counts // 4])), sizes


def read_weighted_boxes(path: str, images: Sequence[str]) -> Boxes:
    """Reads lines of `xmin ymin xmax ymax weight` groups. If too few, blank lines are images without boxes."""
    lines = _read(path, is_sized=False)
    lines.require(lines.counts % 5 == 0, "it needs `xmin ymin xmax ymax weight` for each box")
    corners, counts = lines.values.reshape(-1, 5)[:, :4], lines.counts // 5
    _check(lines, corners, counts, np.ones(len(corners), bool))
    if joined := _joined(lines.source, corners, images):
        return joined[0]
    if len(counts) != len(images):
        blank = lines.source.empty_lines()
        order = np.union1d(lines.numbers, blank)
        if len(order) != len(images):
            raise ConvnetError(
                f"{path} has {len(counts)} lines of boxes and {len(blank)} blank ones, but there are {len(images)} "
                "images; give each one line, which is blank if it has no boxes."
            )
        counts = np.zeros(len(images), np.int64)
        counts[np.searchsorted(order, lines.numbers)] = lines.counts // 5
    return Boxes(corners, np.cumsum(np.r_[0, counts]))


def _id_columns(table: Table) -> list[int]:
    return table.columns_headed(headers.IDS) if any(map(_COORDINATE_KEY.fullmatch, table.keys)) else []


def _joined(table: Table, corners: np.ndarray, images: Sequence[str]) -> tuple[Boxes, np.ndarray] | None:
    """Returns each image's boxes and its first row, or -1, if the table has ids and so one box in each row."""
    if not (columns := _id_columns(table)):
        return None
    ids = Ids(table, columns[0])
    if not ((rows := ids.first_rows(images)) >= 0).any():
        raise table.error(
            table.header_line,
            f"its ids, such as {shown(ids.cells[0])}, name none of the images. Correct them, or remove column "
            f"{table.describe(columns[:1])} and give each image one row, in the images' order.",
        )
    order = np.argsort(ids.firsts, kind="stable")
    starts, ends = (np.searchsorted(ids.firsts[order], rows, side) for side in ("left", "right"))
    firsts = np.cumsum(np.r_[0, ends - starts])
    return Boxes(corners[order[np.arange(firsts[-1]) + np.repeat(starts - firsts[:-1], ends - starts)]], firsts), rows


def _columns(table: Table, is_sized: bool) -> list[int] | None:
    """Returns the columns that a header row gives one box's values, or None if all values are taken in order."""
    keys, values = table.keys, value_columns(table)
    found = [(match[1], at) for at, key in enumerate(keys) if (match := _COORDINATE_KEY.fullmatch(key))]
    has_ids = bool(_id_columns(table))
    if not found or (len(found) >= 8 and not has_ids):  # There is no header row, or it names several boxes.
        return None
    corners = dict(found)
    names = next((names.split() for names in CORNER_KEYS if corners.keys() == set(names.split())), [])
    sides = [at for side in SIDE_KEYS * is_sized for at, key in enumerate(keys) if re.fullmatch(side, key)]
    columns = sides + [corners[name] for name in names]
    default = values[: 4 + 2 * is_sized]
    if names and not has_ids and len(values) == 5 + is_sized and columns in (default, default[-4:]):
        return None  # A row may have more boxes, or none.
    if len(columns) != 4 + 2 * is_sized:
        sizes = " after the image's `width height`" * is_sized
        raise table.error(table.header_line, f"its boxes are given as {table.describe(values)}; {IN_PIXELS}{sizes}.")
    return columns if is_sized else [*columns, columns[0]]  # The weight is not used.


def _read(path: str, is_sized: bool) -> NumberLines:
    """Reads the table's numbers, and refuses a file in YOLO's layout."""
    table = open_numbers(path)
    lines = numbers_in(table, _columns(table, is_sized))
    starts = (np.cumsum(lines.counts) - lines.counts)[rows := np.flatnonzero(np.isin(lines.counts, (5, 6)))]
    label, center, size = np.split(lines.values[starts[:, None] + np.arange(5)], [1, 3], axis=1)
    is_yolo = np.hstack([label % 1 == 0, (center > 0) & (center < 1), (size > 0) & (size <= 1)]).all(axis=1)
    if is_yolo.any():
        raise ConvnetError(
            f"{lines.location(rows[np.argmax(is_yolo)])}: its values are from 0 to 1, as in YOLO's `class x_center "
            f"y_center width height`, so its box is under one pixel; {IN_PIXELS}."
        )
    return lines


def _check(lines: NumberLines, corners: np.ndarray, counts: np.ndarray, are_pixels: np.ndarray) -> None:
    """Refuses invalid boxes. `are_pixels` is false where the stated image size is 1 by 1, as those boxes are scaled."""
    largest = np.abs(corners).max(axis=1, initial=0)
    is_small = (largest > 0) & (largest <= MAX_RELATIVE) & are_pixels
    is_relative = is_small & ((corners % 1).any(axis=1) | (largest <= MAX_RELATIVE).all())
    is_reversed = (corners[:, :2] > corners[:, 2:]).any(axis=1)
    for is_bad, problem in (
        (is_relative, "is from 0 to 1, so it is under one pixel; multiply by the image's width and height, and"),
        (is_reversed, "is no box, as it ends before it starts. If it has a width and a height, as COCO's boxes do,"),
        (largest > MAX_COORDINATE, "is no box;"),
    ):
        if is_bad.any():
            box = int(np.argmax(is_bad))
            location = lines.location(int(np.searchsorted(np.cumsum(counts), box, "right")))
            raise ConvnetError(f"{location}: '{' '.join(f'{edge:g}' for edge in corners[box])}' {problem} {IN_PIXELS}.")
