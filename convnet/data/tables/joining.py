"""Puts the rows of a table with a column of ids in the order of another stream."""

import os
from collections.abc import Sequence

import numpy as np

from convnet.data.tables.locating import ids_of_path, standard_id
from convnet.data.tables.reader import MISSING, Table, shown
from convnet.support.errors import ConvnetError


class Ids:
    """Holds the `cells` of a table's id column. `firsts` has, for each row, the first row with the same id."""

    def __init__(self, table: Table, column: int) -> None:
        self._table, self._lines, self.cells = table, list[int](), list[str]()
        for row in table:
            self._lines.append(row.line)
            self.cells.append(row.cell(column))
        self._rows: dict[str, int] = {}
        self.firsts = np.array([self._rows.setdefault(standard_id(cell), at) for at, cell in enumerate(self.cells)])

    def first_rows(self, keys: Sequence[str]) -> np.ndarray:
        """Returns for each of the `keys`, which are ids or paths, the first row whose id fits it, or else -1.

        An id fits a path by any trailing part of the path, with or without the file extension. The longest fit counts.
        """
        self._refuse_missing()
        depths, folder = sorted({name.count("/") + 1 for name in self._rows}, reverse=True), os.getcwd()

        def row_of(key: str) -> int:
            for depth in depths:
                for path in (key,) if depth == 1 else (key, os.path.normpath(os.path.join(folder, key))):
                    for name in ids_of_path(path, depth):
                        if (row := self._rows.get(name)) is not None:
                            return row
            return -1

        order, owners = np.fromiter(map(row_of, keys), np.int64, len(keys)), dict[int, str]()
        for at in np.flatnonzero((order >= 0) & (np.bincount(order + 1)[order + 1] > 1)).tolist():
            if (owner := owners.setdefault(order[at], keys[at])) != keys[at]:
                raise self._error(order[at], f"fits both {owner} and {keys[at]}; write the path in full.")
        return order

    def by_key(self, other: str, keys: Sequence[str]) -> np.ndarray:
        """Returns the table's one row for each of the `other` stream's `keys`."""
        if keys == self.cells:
            return np.arange(len(keys))
        order = self.first_rows(keys)
        self._refuse_repeats()
        if order.min() < 0:
            raise ConvnetError(
                f"{self._table.path} has no row for {shown(keys[int(order.argmin())])} of {other}; its ids are like "
                f"{shown(self.cells[0])}. Add the row, or remove the column of ids if both are in the same order."
            )
        return order

    def by_number(self, other: str, is_index: bool) -> np.ndarray | None:
        """Returns the order in which the ids count up from 0 or 1, for an `other` stream whose rows have no ids.

        The index that pandas writes may instead be left over from a selection, so it reorders nothing.
        """
        names = map(standard_id, self.cells)
        numbers = np.array([int(name) if name.isdecimal() and len(name) < 19 else -2 for name in names])
        order, rows = np.argsort(numbers, kind="stable"), np.arange(len(numbers))
        is_wrong = numbers[order] != rows + (numbers.min() == 1)
        if is_index:
            if not is_wrong.any() and (order != rows).any():
                raise self._table.error(
                    self._lines[np.argmax(order != rows)],
                    f"its index is out of order. If it gives the row of {other}, name that column `id`; if both are in "
                    "the same order, remove the column.",
                )
            return None
        self._refuse_missing()
        self._refuse_repeats()
        if is_wrong.any():
            raise self._error(
                order[is_wrong.argmax()],
                f"cannot be matched, as the rows of {other} have no ids. Number the rows from 0, or remove the column "
                "of ids if both are in the same order.",
            )
        return order

    def _refuse_missing(self) -> None:
        if mark := next(filter(None, map(MISSING.fullmatch, self.cells)), None):
            line = self._lines[self.cells.index(mark[0])]
            raise self._table.error(line, "its id is missing; fill it in, or remove the row.")

    def _refuse_repeats(self) -> None:
        if len(self._rows) < len(self.cells):
            row = int(np.argmax(self.firsts != np.arange(len(self.cells))))
            raise self._error(row, f"is also on line {self._lines[self.firsts[row]]}; keep one of them.")

    def _error(self, row: int, problem: str) -> ConvnetError:
        return self._table.error(self._lines[row], f"the id {shown(self.cells[row])} {problem}")
