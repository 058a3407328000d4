"""Puts the rows of a table with a column of ids in the order of another stream."""

import os
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from convnet.errors import ConvnetError
from convnet.tables.reader import MISSING, Table, shown


def rows_by_id(table: Table, ids: Sequence[str], lines: Sequence[int], other: str, keys: Sequence[str]) -> np.ndarray:
    """Returns the table's row for each of the `other` stream's `keys`, which are ids or paths.

    An id matches a path by any trailing part of the path, with or without the file extension. The longest match counts.
    """
    if list(keys) == list(ids):
        return np.arange(len(ids))
    rows, folder = _rows_of(table, ids, lines), os.getcwd()
    order, owners = np.empty(len(keys), np.int64), dict[int, str]()
    for at, key in enumerate(keys):
        if (row := rows.get(next(filter(rows.__contains__, _names_of(key, folder)), ""))) is None:
            raise ConvnetError(
                f"{table.path} has no row for {shown(key)} of {other}; its ids are like {shown(ids[0])}. Add the row, "
                "or remove the column of ids if both are in the same order."
            )
        if owners.setdefault(row, key) != key:
            raise table.error(
                lines[row], f"{shown(ids[row])} fits both {owners[row]} and {key}; write the path in full."
            )
        order[at] = row
    return order


def rows_by_number(
    table: Table, ids: Sequence[str], lines: Sequence[int], other: str, is_index: bool
) -> np.ndarray | None:
    """Returns the order in which the ids count up from 0 or 1, for an `other` stream whose rows have no ids.

    The index that pandas writes may instead be left over from a selection, so it reorders nothing.
    """
    numbers = [int(name) if (name := _standard(cell)).isdecimal() and len(name) < 19 else -2 for cell in ids]
    order = np.argsort(numbers, kind="stable")
    start = int(numbers[order[0]] == 1)
    is_wrong = np.array(numbers)[order] != np.arange(start, start + len(ids))
    if not is_index:
        _rows_of(table, ids, lines)
        if is_wrong.any():
            row = int(order[np.argmax(is_wrong)])
            raise table.error(
                lines[row],
                f"the id {shown(ids[row])} cannot be matched, as the rows of {other} have no ids. Number the rows from "
                "0, or remove the column of ids if both are in the same order.",
            )
        return order
    if not is_wrong.any() and (is_moved := order != np.arange(len(ids))).any():
        raise table.error(
            lines[int(np.argmax(is_moved))],
            f"its index is out of order. If it gives the row of {other}, name that column `id`; if both are in the "
            "same order, remove the column.",
        )
    return None


def _rows_of(table: Table, ids: Sequence[str], lines: Sequence[int]) -> dict[str, int]:
    rows: dict[str, int] = {}
    for row, cell in enumerate(ids):
        if MISSING.fullmatch(cell):
            raise table.error(lines[row], "its id is missing; fill it in, or remove the row.")
        if (first := rows.setdefault(_standard(cell), row)) != row:
            raise table.error(lines[row], f"the id {shown(cell)} is also on line {lines[first]}; keep one of them.")
    return rows


def _standard(name: str) -> str:
    """Spreadsheets drop the zeros of 007, and pandas may write 7 as 7.0."""
    if (number := name.removesuffix(".0")).isdecimal():
        return number.lstrip("0") or "0"
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _names_of(key: str, folder: str) -> Iterator[str]:
    """Yields the ids that may stand for a key, the longest first. `folder` is the working directory."""
    yield (name := _standard(key))
    path = os.path.normpath(os.path.join(folder, name))
    stem, start = os.path.splitext(path)[0], 0
    yield path
    yield stem
    while start := path.find(os.sep, start) + 1:
        yield path[start:]
        yield stem[start:]
    yield _standard(os.path.basename(stem))
