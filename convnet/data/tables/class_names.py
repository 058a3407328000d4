"""Reads files of class names, which have a name on each line or a table of indices and names."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from convnet.data.tables import headers
from convnet.data.tables.classes import GARBLED, is_garbled
from convnet.data.tables.headers import key_of
from convnet.data.tables.reader import MISSING, PADDING, Row, Table, shown, unquoted
from convnet.support.errors import ConvnetError

MAX_TITLE_LINES = 10
PANDAS_HEADERS = (["", "0"], ["0", "1"], ["", "0", "1"])  # the headers of unnamed columns
_INDEX = re.compile(r"\{?(\d{1,9})(\.0*)?:?", re.ASCII)  # This also matches the key of a printed dictionary.

Names = dict[int, str]  # names by line number


def given_class_names(given: Any, count: int) -> list[str]:
    """Returns the names in a program's list, in its dict of names and indices, or in a file of `count` names."""
    if isinstance(given, str | os.PathLike):
        return read_class_names(os.path.expanduser(given), count)
    if isinstance(given, Mapping):
        for indices, names in ((given.values(), given), (given, given.values())):
            if (by_index := dict(zip(map(str, indices), names, strict=True))).keys() == {*map(str, range(len(given)))}:
                return [str(by_index[str(index)]) for index in range(len(given))]
    elif isinstance(given, Iterable) and not isinstance(given, set | frozenset):
        return [str(name) for name in given]
    raise ConvnetError(
        f"class_names is {given!r:.60}; give a list of names in order, a file, or a dict of names and indices from 0."
    )


def read_class_names(path: str | Path, count: int) -> list[str]:
    """Returns the names of `count` classes, in the order of their indices if the file gives those."""
    table = Table(path)
    detected, problem = table.delimiter, None
    # Other delimiters are tried too, because commas within names can outnumber the true delimiter.
    for delimiter in dict.fromkeys([detected, *":\t;, "]):
        table.split_at(delimiter)
        for indices, names in _indexed_readings(table):
            try:
                return _in_order(table, indices, names, count)
            except ConvnetError as error:
                if delimiter == detected != " ":  # Otherwise the numbers may be part of names, as in "50 euros".
                    problem = problem or error
    if problem:
        raise problem
    table.split_at(detected)
    readings = list(_plain_readings(table))
    names = next((names for names in readings if len(names) == count), readings[0])
    return _in_order(table, list(range(len(names))), names, count)


def _indexed_readings(table: Table) -> Iterator[tuple[list[int | None], Names]]:
    """Yields the indices and the names for each column that mostly holds indices, the likeliest first."""
    header, rows = _split_header(list(table))
    headed = [header.index(key) for key in headers.CLASS_INDICES if key in header]
    # The index that pandas and R add only counts the rows, so any other column of indices comes before it.
    for column in [*headed, *([1, -1, 0] if header[:1] == [""] and header[2:] else [0, -1])]:
        indices = [_index(row, column) for row in rows]
        first = 0 if header else next((at for at, index in enumerate(indices) if index is not None), 0)
        if 2 * indices[first:].count(None) >= len(indices) - first:
            continue
        if header and column not in (*headed, 0) and max(filter(None, indices), default=0) > len(rows):
            continue  # The column has other numbers, such as each class's image count.
        names = {row.line: _name_beside(table, row, column, header) for row in rows[first:]}
        are_repeated = 2 * len(set(names.values())) <= len(names) + (table.delimiter == " ")
        # The numbers in "stage 1" and "stage 2" are not indices.
        if header or len(names) == 1 or not are_repeated:
            yield indices[first:], names


def _split_header(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Returns the keys of a header row of several columns, if there is one, and the rows below it."""
    for at, row in enumerate(rows[:-1][:MAX_TITLE_LINES]):
        keys = [key_of(cell) for cell in row.cells]
        is_unnamed = row.cells in PANDAS_HEADERS and not all(map(str.isdecimal, rows[-1].cells))
        if not is_unnamed and any(map(_INDEX.fullmatch, row.cells)) and len(keys) == len(rows[-1].cells):
            break
        is_full = len(keys) == len(rows[-1].cells) > 1 and all(len(other.cells) > 1 for other in rows[at:][:20])
        heads_index = not keys[0] and rows[at + 1].cells[0].isdecimal()
        if is_full and (is_unnamed or heads_index or set(keys) & {*headers.CLASS_NAMES, *headers.CLASS_INDICES}):
            return keys, rows[at + 1 :]
    return [], rows


def _index(row: Row, column: int) -> int | None:
    match = _INDEX.fullmatch(row.cell(column)) if row.cells[1:] else None
    return int(match[1]) if match else None


def _name_beside(table: Table, row: Row, column: int, header: list[str]) -> str:
    """Returns the name in a row whose `column` has the index."""
    if header[2:]:
        return _headed_name(row, header)
    text, cells = table.text(row).rstrip(PADDING), row.cells[:-1] if column else row.cells[1:]
    if table.delimiter != " ":  # Other columns of numbers are not part of the name.
        cells = [cell for cell in cells if not _INDEX.fullmatch(cell)] or cells
    if cells[1:]:  # The name contains the delimiter.
        cells = [text.rpartition(table.delimiter)[0] if column else text.split(table.delimiter.strip() or None, 1)[1]]
    name = "".join(cells).strip()
    return unquoted(name.rstrip(",}")) if re.match(r"\{?\d+:", text) else name.removesuffix(":")


def _headed_name(row: Row, header: list[str]) -> str:
    words = [at for at in range(len(header)) if not _INDEX.fullmatch(row.cell(at))]
    named = (at for key in headers.CLASS_NAMES for at in words if header[at] == key)
    return row.cell(next(named, words[0] if words else len(header) - 1))


def _plain_readings(table: Table) -> Iterator[Names]:
    """Yields the ways to read a name from each line, the likeliest first. The number of classes picks among them."""
    header, rows = _split_header(list(table))
    if header and table.delimiter != " ":
        yield {row.line: _headed_name(row, header) for row in rows}
        return
    names = {row.line: _whole_name(table, row) for row in table}
    top = [line for line in list(names)[:MAX_TITLE_LINES] if key_of(names[line]) in headers.CLASS_NAMES]
    if top and (top[0] == min(names) or top[0] - 1 not in names):
        yield {line: name for line, name in names.items() if line > top[0]}  # the lines below a header
    yield names
    if not top or top[0] > 1:  # A name may look like a comment or a delimiter.
        yield {number: unquoted(line.strip()) for number, line in enumerate(table.lines, 1) if line.strip()}
    # These are the headers that pandas and R give a single unnamed column.
    if [name for name in names.values() if len(name) == 1] in (["0"], ["x"]):
        top = top or [line for line in list(names)[:1] if len(names[line]) == 1]
    for end in [*top, *(line for line in table.empty_lines() if line < MAX_TITLE_LINES)]:
        yield {line: name for line, name in names.items() if line > end}  # the lines below a title


def _whole_name(table: Table, row: Row) -> str:
    cells = [cell for cell in row.cells if cell]
    return table.text(row).rstrip(PADDING) if cells[1:] else "".join(cells)


def _in_order(table: Table, indices: list[int | None], names: Names, count: int) -> list[str]:
    """Returns the names sorted by index. Indices count from 0, or from 1 if that is the only way that they fit."""
    if len(names) != count:
        found = f"{len(names):,} names, but there are {count:,} classes"
        raise ConvnetError(f"{table.path} has {found}; give a line for each.")
    start, ordered = int(set(indices) == set(range(1, count + 1))), dict[int, str]()
    for index, (line, name) in zip(indices, names.items(), strict=True):
        if index is None:
            raise table.error(line, "its index or its name is missing; fill it in.")
        if index in ordered or index - start >= count:
            problem = "is given twice" if index in ordered else "is too large"
            raise table.error(line, f"the index {index} {problem}; number the classes from 0 to {count - 1}.")
        if MISSING.fullmatch(name):
            mark = f" ({shown(name)} marks a missing value)" * bool(name)
            raise table.error(line, f"its name is missing{mark}; fill it in.")
        if is_garbled(name):
            raise table.error(line, f"it has the name {shown(name)}, {GARBLED}")
        ordered[index] = " ".join(name.split())
    return [ordered[index] for index in sorted(ordered)]
