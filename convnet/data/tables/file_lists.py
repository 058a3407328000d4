"""Reads tables that name files: finds the column that has them, and the file that each row means."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from convnet.data.tables import headers
from convnet.data.tables.headers import key_of
from convnet.data.tables.locating import IsWanted, Locator, Search, default_folders
from convnet.data.tables.reader import (
    DETECTED,
    MAX_COLUMNS,
    MISSING,
    PADDING,
    Columns,
    Row,
    Table,
    column_in,
    shown,
    unquoted,
)
from convnet.support.errors import ConvnetError

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", "")
MAX_PATH = 1024
SEARCHED_ROWS = 20  # rows of the sample that are searched in each column
_GAP = re.compile(r"\s*+[\t,;|]\s*+|\s++")
_EXTENSION = re.compile(r"""\.[A-Za-z]\w{1,3}["']?(?=$|[\s,;|])""")


class _Match(NamedTuple):
    """Records that `locator` finds this many distinct `files` in the searched rows of `column`."""

    files: int
    column: int
    locator: Locator


def has_extension(path: str) -> bool:
    return bool(_EXTENSION.fullmatch(path, max(path.rfind("."), 0)))


class FileList:
    """Reads a table with a `column` of files. `choice` names that column, which is otherwise detected."""

    def __init__(self, path: str | Path, is_wanted: IsWanted, choice: str = "") -> None:
        if os.path.isdir(path):
            raise ConvnetError(f"'{path}' is a folder; name a text file that lists its files, a line each.")
        self._is_wanted, self._locator = is_wanted, Locator(default_folders(str(path)))
        self.table = table = Table(path, is_content=lambda line: self._leading_path(line)[1])
        self._header = self._header_row(choice)
        _, self.column, self._locator = self._find_files(choice)
        table.find_header(self._is_data)
        if self._header.cells[1:] and not table.header and key_of(self._header.cell(self.column)) in headers.IMAGES:
            table.header_line, table.header = self._header  # It is the header row although its width differs.
        if choice:
            self.column = table.column(choice)
        self._has_one_per_row = bool(choice or self.column or table.columns_headed(headers.IMAGES))

    def rows(self, may_be_missing: bool, takes_all: bool = False) -> Iterator[tuple[str, Row]]:
        """Yields each file and its row. If it `takes_all`, a line without columns may have several files.

        A row has its path in one cell, even if the path holds delimiters and is not quoted.
        """
        table, has_any, missing = self.table, False, None
        takes_all = takes_all and not self._has_one_per_row
        for whole in table:
            for path, row in self._files_in(whole, takes_all):
                if not path:
                    missing = missing or row
                    self._check_missing(row, may_be_missing)
                has_any = has_any or bool(path)
                yield path or row.cells[self.column], row
        if missing and not has_any:
            self._check_missing(missing, may_be_missing=False, also=", nor does any other row name one")
        if not has_any:
            raise ConvnetError(f"{table.path} names no file that exists. {_where_tried()}")

    def _files_in(self, row: Row, takes_all: bool) -> list[tuple[str | None, Row]]:
        cell = row.cell(self.column)
        path = self._find(cell, row)
        has_ids = self._locator.ids_of and self.table.delimiter != " "
        is_whole = path and (self._has_one_per_row or not any(map(self._is_wanted, row.cells[1:])))
        if is_whole or self.column or has_ids or not cell:
            return [(path, row)]
        return [(self._find(part.cells[0], part), part) for part in self._split_by_paths(row, takes_all)]

    def _find(self, cell: str, row: Row) -> str | None:
        try:
            return self._locator.find(cell)
        except ConvnetError as error:
            raise self.table.error(row.line, str(error)) from None

    def _check_missing(self, row: Row, may_be_missing: bool, also: str = "") -> None:
        if MISSING.fullmatch(cell := row.cell(self.column)):
            raise self.table.error(row.line, "its file name is missing; fill it in, or remove the row.")
        if not self._is_like_file(cell, row):
            raise self.table.error(row.line, f"there is no file {shown(cell)}; fix the line, or remove it.")
        if not may_be_missing:
            raise self.table.error(row.line, f"there is no file {shown(cell)}{also}. {_where_tried()}")

    def _split_by_paths(self, row: Row, takes_all: bool) -> Iterator[Row]:
        """Splits a line whose paths hold delimiters without quotes, or that has delimiters of its own."""
        text, start = self.table.text(row).rstrip(PADDING), 0
        while start < len(text):
            written, exists = self._leading_path(text[start : start + MAX_PATH])
            if start and not exists and (written.startswith("#") or not self._is_wanted(unquoted(written))):
                return  # The rest is a label.
            gap = _GAP.match(text, start + len(written))
            start = gap.end() if gap else start + len(written)
            if not takes_all:
                yield Row(row.line, [unquoted(written), *self._cells_after(gap[0] if gap else "", text[start:])])
                return
            yield Row(row.line, [unquoted(written)])

    def _cells_after(self, gap: str, rest: str) -> list[str]:
        is_delimiter = gap.isspace() if self.table.delimiter == " " else self.table.delimiter in gap
        return self.table.split(rest) if is_delimiter else [unquoted(rest)]

    def _leading_path(self, text: str) -> tuple[str, bool]:
        """Returns the path that the text starts with, as it is written, and whether that file exists."""
        text = text[:MAX_PATH]
        extensions = [match.end() for match in itertools.islice(_EXTENSION.finditer(text), 2)]
        for end in reversed(extensions):  # "a.jpg (1).jpg" may lie beside "a.jpg"
            if self._locator.matches(unquoted(text[:end])):
                return text[:end], True
        gaps = [gap.start() for gap in _GAP.finditer(text) if gap.start()]
        for end in [len(text), *reversed(gaps)]:
            if self._locator.matches(unquoted(text[:end])):
                return text[:end], True
        return text[: (extensions or gaps or [len(text)])[0]], False

    def _is_like_file(self, cell: str, row: Row) -> bool:
        """Returns whether a cell that names no file was meant to, unlike a title or a header."""
        if self._is_wanted(cell):
            return True
        if self._locator.ids_of:
            return len(row.cells) == len(self.table.sample[-1].cells) and bool(re.fullmatch(r"\S*\d\S*", cell))
        return bool(re.fullmatch(r"(?![\d/]+$)[^\s/\\]*[/\\]\S*", cell))  # This matches a path, but not a date.

    def _is_data(self, row: Row) -> bool:
        """Returns whether a row is data. Any row below a header row of several columns is, even if it names no file."""
        cell = row.cell(self.column)
        if self.column == 0 and not self._locator.matches(cell):
            cell = unquoted(self._leading_path(self.table.text(row))[0])
        if self._locator.matches(cell):
            return True
        return row.line > self._header.line if self._header.cells[1:] else self._is_like_file(cell, row)

    def _header_row(self, choice: str) -> Row:
        """Returns the row above all paths that has a header for images, or else an empty row.

        A title may have such a word too, so the row with the most known headers counts.
        """
        images = {*headers.IMAGES, *[key_of(choice)] * (not choice.isdecimal())} - {""}
        best, best_count = Row(0, []), 0
        for row, below in itertools.pairwise(self.table.sample):
            cells = row.cells[:MAX_COLUMNS]
            if any(self._is_wanted(cell) or self._locator.matches(cell) for cell in cells):
                break
            keys = set(map(key_of, cells))
            is_prose = self.table.delimiter == " " and len(row.cells) != len(below.cells)
            if keys & images and not is_prose and (known := len(keys & {*images, *headers.LABELS})) > best_count:
                best, best_count = row, known
        return best

    def _find_files(self, choice: str) -> _Match:
        """Tries the cells as paths, then as ids, and then as either in the folders below the table's."""
        table, plain = self.table, _Match(0, 0, self._locator)
        if not table.sample:
            return plain
        rows = table.sample[:: -max(len(table.sample) // SEARCHED_ROWS, 1)]
        chosen = column_in(self._header.cells, choice, table.width) if choice else None
        columns = list(range(min(table.width, MAX_COLUMNS))) if chosen is None else [chosen]
        starts_with_path = 0 in columns and any(self._leading_path(table.text(row))[1] for row in rows)
        if starts_with_path and not self._header.cells[1:]:
            return plain
        paths = self._best_column(self._locator, rows, columns)
        if paths.files or starts_with_path:
            return paths if paths.files else plain
        if (ids := self._best_column(Locator(self._locator.folders, self._is_wanted), rows, columns)).files:
            return ids
        if (below := self._best_column(search := Search(table.path, self._is_wanted), rows, columns)).files:
            search.narrow(row.cell(below.column) for row in table.sample)
            return below
        return plain._replace(column=next((at for at in columns if self._is_wanted(rows[0].cell(at))), paths.column))

    def _best_column(self, locator: Locator, rows: list[Row], columns: list[int]) -> _Match:
        """Returns the column that names files. Among several, such as images and masks, header or order decides."""
        keys = [key_of(name) for name in self._header.cells]
        # Row numbers and labels may happen to be the names of files, such as 0.jpg.
        if locator.ids_of and keys and columns[1:]:
            columns = [at for at in columns if self._may_hold_ids(self._header.cell(at))] or columns
        counts = {at: sum(bool(locator.matches(cell)) for cell in {row.cell(at) for row in rows}) for at in columns}
        good = [at for at in columns if 2 * counts[at] >= max(counts.values())]
        column = next((at for key in headers.IMAGES for at in good if keys[at : at + 1] == [key]), good[0])
        return _Match(counts[column], column, locator)

    @staticmethod
    def _may_hold_ids(header: str) -> bool:
        return not (headers.ROW_NAMES.fullmatch(header) or key_of(header) in headers.LABELS)


def read_paths(name: str | Path, may_be_missing: bool = False, columns: Columns = DETECTED) -> list[str]:
    """Returns the paths of a list of images or videos. Labels are ignored, and a line may have several paths."""
    return [path for path, _ in FileList(name, has_extension, columns.image).rows(may_be_missing, takes_all=True)]


def _where_tried() -> str:
    return f"Paths are tried from the working directory, {Path.cwd()}, and from the list's folder."
