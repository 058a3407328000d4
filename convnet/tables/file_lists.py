"""Tables that name files: which column has them, and which file each row means."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from convnet.errors import ConvnetError
from convnet.tables import headers
from convnet.tables.locating import Locator
from convnet.tables.reader import DETECTED, MISSING, PADDING, Columns, Row, Table, is_index_key, key_of, shown

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", "")
MAX_PATH = 1024
MAX_COLUMNS = 64  # that are searched for file names
_GAP = re.compile(r"\s*+[\t,;|]\s*+|\s++")
_EXTENSION = re.compile(r"""\.[A-Za-z]\w{1,3}["']?(?=$|[\s,;|])""")
_ONE_EXTENSION = re.compile(r"\.[A-Za-z]\w{1,3}$")


class Entry(NamedTuple):
    """A listed file. `row` has its path in one cell, even if the path holds delimiters and is not quoted."""

    path: str
    exists: bool
    row: Row


def has_extension(path: str) -> bool:
    return bool(_ONE_EXTENSION.search(path))


class FileList:
    """A table with a `column` of files. `is_wanted` tells from a name whether it is a file of the expected kind."""

    def __init__(self, path: str | Path, is_wanted: Callable[[str], bool], choice: str = "") -> None:
        if os.path.isdir(path):
            raise ConvnetError(f"'{path}' is a folder; name a text file that lists its files, a line each.")
        self._is_wanted, self.locator, self.column = is_wanted, Locator(str(path), is_wanted), 0
        self.table = Table(path, is_content=lambda line: self._leading_path(line, 0)[1])
        self.is_chosen = bool(choice)
        self._find_column(choice)
        self.table.find_header(self._is_data)
        if choice:
            self.column = self.table.column(choice)

    def entries(self, takes_all: bool = False) -> Iterator[Entry]:
        """Yields each row's file. If it `takes_all`, a list without a header may have several paths on a line."""
        table, column = self.table, self.column
        takes_all &= not (table.header or self.is_chosen)
        for row in table:
            cell = row.cell(column)
            path = self.locator.find(cell, row.line)
            has_more = len(row.cells) > 1 and not table.header and any(map(self._is_wanted, row.cells[1:]))
            if column or (path and not has_more) or (self.locator.takes_ids and table.delimiter != " "):
                yield self._entry(cell, path, row)
            else:
                yield from self._entries_in_line(row, takes_all)

    def _entry(self, cell: str, path: str | None, row: Row) -> Entry:
        if not path and MISSING.fullmatch(cell):
            raise self.table.error(row.line, "its file name is missing; fill it in, or remove the row.")
        if not (path or self._is_like_file(cell, row)):
            raise self.table.error(row.line, f"there is no file {shown(cell)}; fix the line, or remove it.")
        return Entry(path or cell, bool(path), row)

    def _entries_in_line(self, row: Row, takes_all: bool) -> Iterator[Entry]:
        """Handles a line whose paths hold delimiters without quotes, or that has delimiters of its own."""
        text, start = self.table.text(row).rstrip(PADDING), 0
        while start < len(text):
            written, exists = self._leading_path(text, start)
            cell, end = _unquoted(written), start + len(written)
            if start and (written.startswith("#") or not (exists or self._is_wanted(cell))):
                return  # the rest is a label
            gap = _GAP.match(text, end)
            start = gap.end() if gap else end
            rest = [] if takes_all else self._cells_after(gap[0] if gap else "", text[start:])
            yield self._entry(cell, self.locator.find(cell, row.line), Row(row.line, [cell, *rest]))
            if not takes_all:
                return
        if not text.strip("\"'"):
            yield self._entry("", None, row)

    def _cells_after(self, gap: str, rest: str) -> list[str]:
        if self.table.delimiter in gap and (self.table.delimiter != " " or not gap.strip()):
            return self.table.split(rest)
        return [_unquoted(rest)]

    def _leading_path(self, line: str, start: int) -> tuple[str, bool]:
        """Returns the path that the text from `start` begins with, as it is written, and whether that file exists."""
        text = line[start : start + MAX_PATH]
        ends = [match.end() for match, _ in zip(_EXTENSION.finditer(text), range(2), strict=False)]
        for end in reversed(ends):  # "a.jpg (1).jpg" may lie beside "a.jpg"
            if self.locator.matches(_unquoted(text[:end])):
                return text[:end], True
        gaps = [gap.start() for gap in _GAP.finditer(text) if gap.start()]
        for end in [len(text), *reversed(gaps)]:
            if self.locator.matches(_unquoted(text[:end])):
                return text[:end], True
        return text[: (ends or gaps or [len(text)])[0] or len(text)], False

    def _is_like_file(self, cell: str, row: Row) -> bool:
        """Returns whether a cell that names no file was meant to, unlike a title or a header."""
        if self._heads_files(row):
            return False
        if self._is_wanted(cell):
            return True
        is_as_wide = len(row.cells) == len(self.table.sample[-1].cells)
        if self.locator.takes_ids:
            return is_as_wide and bool(re.search(r"\d", cell)) and " " not in cell
        return bool(re.fullmatch(r"(?![\d/]+$)[^\s/\\]*[/\\]\S*", cell))

    def _is_header(self, row: Row) -> bool:
        cells = row.cells[:MAX_COLUMNS]
        return any(key_of(cell) in headers.IMAGES for cell in cells) and not any(map(self.locator.matches, cells))

    def _is_data(self, row: Row) -> bool:
        cell = row.cell(self.column)
        if self.column == 0 and not self.locator.matches(cell):
            cell = _unquoted(self._leading_path(self.table.text(row), 0)[0])
        if self.locator.matches(cell) or self._is_like_file(cell, row):
            return True
        at = self.table.sample.index(row)  # whatever follows a header row is data, even if it names no file
        return at > 0 and len((above := self.table.sample[at - 1]).cells) > 1 and self._heads_files(above)

    def _heads_files(self, row: Row) -> bool:
        return key_of(row.cell(self.column)) in headers.IMAGES and not self.locator.matches(row.cell(self.column))

    def _find_column(self, choice: str) -> None:
        """Tries paths, then ids, and then both in the folders beside the table."""
        table = self.table
        if not table.sample:
            return
        rows, columns = table.sample[:: max(len(table.sample) // 20, 1)], self._candidates(choice)
        leads = 0 in columns and any(self._leading_path(table.text(row), 0)[1] for row in rows)
        if found := self._best_columns(self.locator, rows, columns):
            is_plain = not (choice or any(map(self._is_header, table.sample[:-1])))
            leads = leads or (is_plain and self._is_wanted(table.sample[-1].cells[0]))
            self.column = 0 if leads and is_plain else self._choose(found[1])
        if found or leads:
            return
        self.locator.takes_ids = True
        if found := self._best_columns(self.locator, table.sample, columns):
            self.column = self._choose(found[1])
            return
        self.locator.takes_ids = False
        if not self._search_subfolders(columns):
            wanted = (at for at in columns if self._is_wanted(table.sample[-1].cell(at)))
            self.column = next(wanted, columns[0])

    def _candidates(self, choice: str) -> list[int]:
        """Returns the columns that may hold the files. The header row is not known yet, so any row may be it."""
        width = max(len(row.cells) for row in self.table.sample)
        for row in self.table.sample[:-1] if choice else ():
            if key_of(choice) in (keys := list(map(key_of, row.cells))) and not choice.isdecimal():
                return [keys.index(key_of(choice)) + (len(keys) == width - 1 and self.table.text(row)[0] == '"')]
        if re.fullmatch(r"[1-9][0-9]{0,8}", choice) and int(choice) <= width:
            return [int(choice) - 1]
        return list(range(min(width, MAX_COLUMNS)))

    def _best_columns(self, locator: Locator, rows: list[Row], columns: list[int]) -> tuple[int, list[int]] | None:
        """Returns the largest number of different files that a column names, and the columns that come near it."""
        counts = {at: sum(bool(locator.matches(cell)) for cell in {row.cell(at) for row in rows}) for at in columns}
        if locator.takes_ids:  # row numbers and labels may happen to be the names of files, such as 0.jpg
            header = next((row for row in rows[:-1] if self._is_header(row)), Row(0, []))
            keys = map(key_of, header.cells)
            counts |= {at: 0 for at, key in enumerate(keys) if len(columns) > 1 and _is_no_id(key)}
        best = max(counts.values())
        return (best, [at for at in columns if 2 * counts[at] > best]) if best else None

    def _choose(self, columns: list[int]) -> int:
        """Of several columns that name files, such as images and masks, the header decides, or else the first."""
        header = next((row for row in self.table.sample[:-1] if self._is_header(row)), Row(0, []))
        keys = {key_of(header.cell(at)): at for at in reversed(columns)}
        return next((keys[key] for key in headers.IMAGES if key in keys), columns[0])

    def _search_subfolders(self, columns: list[int]) -> bool:
        found: list[tuple[int, Locator, list[int]]] = []
        for locator in self.locator.in_subfolders():
            for locator.takes_ids in (False, True):
                if best := self._best_columns(locator, self.table.sample, columns):
                    found.append((best[0], locator, best[1]))
                    break
        stem = Path(self.table.path).stem.casefold()
        named = [each for each in found if _words(each[1].folders[0].split(os.sep)[-1]) & _words(stem)]
        found = named or [each for each in found if 2 * each[0] > max(each[0] for each in found)]
        if found[1:]:
            raise ConvnetError(
                f"{self.table.path}: both {found[0][1].folders[0]} and {found[1][1].folders[0]} have files that it "
                "names; write the folder before each name, or move the table into the right folder."
            )
        if found:
            self.locator, self.column = found[0][1], self._choose(found[0][2])
        return bool(found)


def read_paths(
    name: str | Path,
    may_be_missing: bool = False,
    columns: Columns = DETECTED,
    is_wanted: Callable[[str], bool] = has_extension,
) -> list[str]:
    """Returns the paths of a list of images or videos. Labels are ignored, and a line may have several paths."""
    files = FileList(name, is_wanted, columns.image)
    return [entry.path for entry in checked(files, list(files.entries(takes_all=True)), may_be_missing)]


def checked(files: FileList, entries: list[Entry], may_be_missing: bool) -> list[Entry]:
    """Refuses a list with missing files or, if some `may_be_missing`, a list with only missing files."""
    if not entries:
        raise ConvnetError(f"{files.table.path} names no file that exists. {files.locator.tried}")
    if not (any if may_be_missing else all)(entry.exists for entry in entries):
        path, _, row = next(entry for entry in entries if not entry.exists)
        others = ", nor does any other row name one" * may_be_missing
        raise files.table.error(row.line, f"there is no file {shown(path)}{others}. {files.locator.tried}")
    return entries


def _is_no_id(key: str) -> bool:
    return is_index_key(key) or key in headers.LABELS


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.casefold()))


def _unquoted(field: str) -> str:
    is_quoted = len(field) > 1 and field[0] == field[-1] and field[0] in "\"'"
    return field[1:-1].replace(2 * field[0], field[0]) if is_quoted else field
