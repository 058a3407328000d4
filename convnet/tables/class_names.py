"""Files of class names: a name on each line, or a table of indices and names."""

import re
from collections.abc import Iterator
from pathlib import Path

from convnet.errors import ConvnetError
from convnet.tables import headers
from convnet.tables.reader import MISSING, PADDING, Row, Table, key_of, shown

_INDEX = re.compile(r"\{?(\d{1,9})(\.0*)?:?", re.ASCII)
_HEADER_KEYS = {*headers.CLASS_NAMES, *headers.LABELS, *headers.IDS}


def read_class_names(path: str | Path, count: int) -> list[str]:
    """Returns the names of `count` classes, in the order of their indices if the file gives those."""
    table = Table(path)
    detected, problem = table.delimiter, None
    for delimiter in dict.fromkeys([detected, *":\t;, "]):  # commas within names can outnumber the true delimiter
        table.split_at(delimiter)
        try:
            if names := _indexed_names(table, count):
                return names
        except ConvnetError as error:
            problem = problem or (error if delimiter == detected != " " else None)
    if problem:
        raise problem
    table.split_at(detected)
    readings = list(_plain_readings(table))
    if (rows := next((rows for rows in readings if len(rows) == count), None)) is None:
        raise _wrong_count(table, len(readings[0]), count)
    return [_checked(table, row, row.cells[0]) for row in rows]


def _is_header(row: Row) -> bool:
    return any(key_of(cell) in _HEADER_KEYS for cell in row.cells) and not any(map(_INDEX.fullmatch, row.cells))


def _indexed_names(table: Table, count: int) -> list[str] | None:
    """Returns None unless the first or the last column holds indices."""
    rows = list(table)
    for column in (0, -1):
        first = next((at for at, row in enumerate(rows) if _index(row, column) is not None), len(rows))
        above, body = rows[:first], rows[first:]
        if body[:1] and body[0].cells == ["", "0"]:  # the header of an unnamed pandas Series
            body = body[1:]
        header = list(map(key_of, above[-1].cells)) if above and _is_header(above[-1]) else []
        if not any(row.cells[1:] for row in body) or any(_index(row, column, 1) is None for row in body):
            continue
        names = {row.line: _name(table, row, column, header) for row in body}
        if not header and len(body) > 1 and 2 * len(set(names.values())) <= len(body) + (table.delimiter == " "):
            continue  # the numbers are part of names such as "class 1"
        return _in_order(table, [(_index(row, column, 1) or 0, row, names[row.line]) for row in body], count)
    return None


def _index(row: Row, column: int, min_cells: int = 2) -> int | None:
    match = len(row.cells) >= min_cells and _INDEX.fullmatch(row.cells[column])
    return int(match[1]) if match else None


def _name(table: Table, row: Row, column: int, header: list[str]) -> str:
    if len(header) > 2:
        others = [at for at in range(len(header)) if at != column % len(header) and not _INDEX.fullmatch(row.cell(at))]
        named = (at for key in headers.CLASS_NAMES for at in others if header[at] == key)
        return row.cell(next(named, others[0] if others else 1))
    cells = row.cells[:-1] if column else row.cells[1:]
    if cells[1:]:  # the name holds the delimiter
        text = table.text(row).rstrip(PADDING)
        cells = [text.rpartition(table.delimiter)[0] if column else text.split(table.delimiter.strip() or None, 1)[1]]
    name = "".join(cells).strip()
    return _unquoted(name.rstrip(",}")) if table.text(row).lstrip("{0123456789")[:1] == ":" else name


def _in_order(table: Table, entries: list[tuple[int, Row, str]], count: int) -> list[str]:
    """The indices count from 0 or, if that is the only way that they fit, from 1."""
    if len(entries) != count:
        raise _wrong_count(table, len(entries), count)
    start, names = int(sorted(index for index, _, _ in entries) == list(range(1, count + 1))), dict[int, str]()
    for index, row, name in entries:
        if index - start in names or index - start >= count:
            problem = "is given twice" if index - start in names else "is too large"
            raise table.error(row.line, f"the index {index} {problem}; number the classes from 0 to {count - 1}.")
        names[index - start] = _checked(table, row, name)
    return [names[index] for index in range(count)]


def _plain_readings(table: Table) -> Iterator[list[Row]]:
    """Yields the ways to read a name from each line, the likeliest first. The number of classes picks among them."""
    rows = list(table)
    at = next((at for at, row in enumerate(rows[:10]) if _is_header_of_names(table, row, rows[-1])), None)
    if at is not None:
        header, rows = list(map(key_of, rows[at].cells)), rows[at + 1 :]
        if len(header) > 1 and table.delimiter != " ":
            column = next((header.index(key) for key in headers.CLASS_NAMES if key in header), 0)
            yield [Row(row.line, [row.cell(column)]) for row in rows]
            return
    whole = [Row(row.line, [_whole_name(table, row)]) for row in rows]
    yield whole
    if at is None or at > 0:  # names may look like comments, delimiters or a header
        lines = ((number, line.strip()) for number, line in enumerate(table.lines, 1))
        yield [Row(number, [_unquoted(line)]) for number, line in lines if line]
    if blanks := [line for line in table.empty_lines() if whole and whole[0].line < line < 10]:
        yield [row for row in whole if row.line > blanks[0]]  # a title


def _is_header_of_names(table: Table, row: Row, last: Row) -> bool:
    if key_of(table.text(row)) in headers.CLASS_NAMES:
        return True
    is_table = table.delimiter != " " and len(row.cells) == len(last.cells) > 1
    return is_table and row.line <= 4 and any(key_of(cell) in headers.CLASS_NAMES[:7] for cell in row.cells)


def _whole_name(table: Table, row: Row) -> str:
    cells = [cell for cell in row.cells if cell]
    return cells[0] if len(cells) == 1 else table.text(row).rstrip(PADDING) * bool(cells)


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "\"'" else name


def _checked(table: Table, row: Row, name: str) -> str:
    if MISSING.fullmatch(name):
        raise table.error(row.line, f"its name is missing{f' ({shown(name)})' * bool(name)}; fill it in.")
    return name


def _wrong_count(table: Table, found: int, count: int) -> ConvnetError:
    return ConvnetError(f"{table.path} has {found:,} names, but there are {count:,} classes; give a line for each.")
