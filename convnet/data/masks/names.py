"""Finds and reads the file that names a data set's classes, and may give their colors."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.data.masks.reading import WHITE, code_of
from convnet.data.masks.survey import Values
from convnet.data.tables.class_names import read_class_names
from convnet.support.text import read_lines

FILES = (
    *("classes.txt", "class_names.txt", "labelmap.txt", "labels.txt", "label_colors.txt"),
    *("classes.csv", "class_dict.csv", "_classes.csv"),
)
MAX_LEVELS_UP = 2  # The file may lie with the masks, beside their folder, or beside the folder of their split.
_RGB = r"(?P<r>\d{1,3})[\s,;]+(?P<g>\d{1,3})[\s,;]+(?P<b>\d{1,3})"
_COLORED_LINES = [
    re.compile(rf"(\d+[\s,;:]+)?(?P<name>[^\d\s].*?)[\s,;:]+{_RGB}(:.*)?"),
    re.compile(rf"{_RGB}[\s,;:]+(?P<name>[^\d\s].*)"),
]
_INDEXED_LINE = re.compile(r"(\d+)\s*[\s,;:]\s*(\S.*)")


class Legend(NamedTuple):
    """Holds the class `names` of a file and, if it gives them, the `codes` by which masks show each class."""

    path: str
    names: list[str]
    codes: list[int]
    lists_ignored: bool = False  # It has a line for 255 beside those of two or more classes.


def legend_of(values: Values) -> Legend | None:
    """Returns the classes of the nearest file of names, if there is one."""
    if not values.near:
        return None
    near = Path(os.path.abspath(values.near))
    folders = [near, *near.parents[:MAX_LEVELS_UP], Path(values.origin).parent][: None if _is_table(values) else -1]
    paths = (folder / name for folder in folders for name in FILES)
    path = next((path for path in paths if path.is_file() and path != Path(os.path.abspath(values.origin))), None)
    return _read(str(path)) if path else None


def _is_table(values: Values) -> bool:
    return os.path.isfile(values.origin)


def _read(path: str) -> Legend:
    lines = [line.strip() for line in read_lines(path) if line.strip() and not line.startswith("#")]
    for pattern in _COLORED_LINES:
        if colored := _rows(pattern, lines):
            colors = np.array([[int(row[band]) for row in colored] for band in "rgb"])
            return Legend(path, [row["name"].strip('"') for row in colored], code_of(*colors).tolist())
    if indexed := _rows(_INDEXED_LINE, lines):
        names = {int(row[1]): row[2].strip('"') for row in indexed}
        lists_ignored = WHITE in names and len(names) > 2
        if lists_ignored and sorted(names)[:-1] == list(range(len(names) - 1)):
            del names[WHITE]  # It only names the ignored pixels.
        elif sorted(names) == list(range(len(indexed))):
            return Legend(path, read_class_names(path, len(names)), [])
        if len(names) >= len(indexed) - 1:
            return Legend(path, [names[code] for code in sorted(names)], sorted(names), lists_ignored)
    has_header = path.endswith(".csv") and bool(re.search(r"name|class|label", lines[0] if lines else "", re.I))
    return Legend(path, read_class_names(path, len(lines) - has_header), [])


def _rows(pattern: re.Pattern[str], lines: list[str]) -> list[re.Match[str]]:
    """Returns the lines' matches, if all match but for a header row."""
    matches = [pattern.fullmatch(line) for line in lines]
    return [match for match in matches if match] if matches[1:] and all(matches[1:]) else []
