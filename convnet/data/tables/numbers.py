"""Reads tables of numbers: the rows of TXT streams, boxes, clip boundaries, priors and scores."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.data.tables import headers
from convnet.data.tables.reader import MISSING, Row, Table, most_common_width, shown
from convnet.support.errors import ConvnetError

BLOCK_CELLS = 1 << 14  # cells that are converted at a time
TRUTH_VALUES = {"True": "1", "TRUE": "1", "true": "1", "False": "0", "FALSE": "0", "false": "0"}
_NUMBER = re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)(e[-+]?\d++)?", re.ASCII | re.IGNORECASE)
_NUMBER_LIKE = re.compile(  # This also matches mistyped numbers, and formats that are refused.
    r"[-+\N{MINUS SIGN}$€£(']{0,2}([.,]?\d[\d.,'\s]*+(e[-+]?\d+|[^\sa-z_]*+|[lo]\d*+)|inf|infinity|nan|none)|[-?]",
    re.IGNORECASE,
)
_DATE_OR_TIME = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}|\d\d?(:\d\d){1,2}")
_NO_THOUSANDS = re.compile(r",(\d{1,2}|\d{4,})(?!\d)|(\d{4}|(?<!\d)0),\d|,\d+[eE]")
_HEADER_KEYS = {*headers.IDS, *headers.LABELS}
_REMEDY = "Write numbers as 1000.5, and separate them all in one way."

Words = Mapping[str, str]  # the numbers that some words stand for


class NumberLines(NamedTuple):
    """Holds the `values` of all rows, how many each row has (`counts`), and the rows' line `numbers`, from 1."""

    source: Table
    values: np.ndarray
    counts: np.ndarray
    numbers: np.ndarray

    def location(self, row: int) -> str:
        return f"{self.source.path}, line {self.numbers[row]}"

    def location_of_value(self, index: int) -> str:
        return self.location(int(np.searchsorted(np.cumsum(self.counts), index, "right")))

    def require(self, is_good: np.ndarray, wanted: str) -> None:
        """Refuses the first row that `is_good` says has the wrong number of values."""
        if not is_good.all():
            row = int(np.argmin(is_good))
            count = f"{self.counts[row]} value{'' if self.counts[row] == 1 else 's'}"
            has_commas = self.source.delimiter == "," and not self.source.header
            commas = " A comma separates values, so write 1,5 as 1.5 and 1,000 as 1000." * has_commas
            raise ConvnetError(f"{self.location(row)}: it has {count}, but {wanted}.{commas}")

    def matrix(self) -> np.ndarray:
        wanted = f"line {self.numbers[0]} has {self.counts[0]}; fill in any missing value"
        self.require(self.counts == self.counts[0], wanted)
        return self.values.reshape(len(self.counts), -1)


def read_table(path: str | Path) -> np.ndarray:
    """Returns a row of finite float64 values for each row of the file."""
    table = open_numbers(path)
    skip_numbered_header(table)
    return numbers_in(table).matrix()


def read_numbers(path: str | Path) -> NumberLines:
    """Returns the finite float64 values of a file whose rows may differ in length."""
    return numbers_in(open_numbers(path))


def open_numbers(path: str | Path, words: Words = TRUTH_VALUES, remedy: str = "") -> Table:
    """Opens a table and finds its header row. `remedy` is added to the error for a table without numbers."""
    table = Table(path)
    later = table.sample[len(table.sample) // 2 :]
    if later and all(table.text(row) in words for row in later):
        table.split_at("\t")  # It is a single column of words, which may contain spaces.
    elif table.delimiter == "\t" and not all(_has_tab_columns(table, row, later[0]) for row in later):
        table.split_at(" ")
    first_line = _first_line_of_data(table.sample, words)
    table.find_header(lambda row: row.line >= first_line)
    if not table.sample:
        raise ConvnetError(f"{path} has no line of numbers; check that it is the right file.{remedy}")
    return table


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(_standard(cell, has_decimal_commas=True)))


def skip_numbered_header(table: Table, count: int | None = None) -> None:
    """Skips the header row `0,1,2`, which pandas gives unnamed columns, or refuses it if it may also be data.

    `count` is the number of rows that the table should have, if that is known.
    """
    first, *rest = table.sample
    is_spaced = table.delimiter == " " and len(first.cells) > 1  # pandas does not write such a row.
    if table.header or is_spaced or not (rest and _counts_from_zero(first.cells)):
        return
    if (rows := len(table.row_lines())) == count:
        return
    is_extra = rows - 1 == count
    # pandas writes every value of a column of floats with a decimal mark.
    has_floats = any(all(re.search(r"[.,e]", row.cell(at)) for row in rest) for at in range(len(first.cells)))
    signs = has_floats + (len(first.cells) > 2) + is_extra
    if signs > 1:
        table.find_header(lambda row: row.line > first.line)
    elif signs:
        extra = f", as the table has one row more than the {count} of the other streams" * is_extra
        raise table.error(
            first.line,
            f"this may be the header row that pandas gives unnamed columns{extra}. If it is, remove it; if it is "
            "data, add a row of column names above it.",
        )


def value_columns(table: Table) -> list[int]:
    """Returns all columns except the index of pandas and R, and any empty columns on the left."""
    if table.header:
        first = next((at for at in range(table.width) if not table.is_index(at)), 0)
    else:
        first = min(next((at for at, cell in enumerate(row.cells) if cell), 0) for row in table.sample)
    return list(range(first, table.width))


def numbers_in(
    table: Table,
    columns: Sequence[int] | None = None,
    dtype: type[np.floating] = np.float64,
    words: Words = TRUTH_VALUES,
    remedy: str = "",
) -> NumberLines:
    """Converts those `columns` of every row. By default it takes all values, and rows may differ in length.

    `remedy` is added to the error for a cell that is no number.
    """
    return _finite(_all_at_once(table, columns, dtype) or _cell_by_cell(table, table, columns, dtype, words, remedy))


def numbers_of(table: Table, rows: Sequence[Row], columns: Sequence[int]) -> np.ndarray:
    """Returns a float32 matrix of those columns, for rows that were taken from the table already."""
    return _finite(_cell_by_cell(table, rows, columns, np.float32, TRUTH_VALUES, "")).matrix()


def _finite(result: NumberLines) -> NumberLines:
    if not (is_finite := np.isfinite(result.values)).all():
        location = result.location_of_value(int(np.argmin(is_finite)))
        raise ConvnetError(f"{location}: a value is NaN, infinite or too large for {result.values.dtype}; correct it.")
    return result


def _first_line_of_data(sample: list[Row], words: Words) -> float:
    """Returns the line below a known header row, or else the first that is mostly values: a typo is no title."""

    def is_value(cell: str) -> bool:
        return cell in words or bool(_NUMBER_LIKE.fullmatch(cell) or (cell and MISSING.fullmatch(cell)))

    later = sample[len(sample) // 2 :][-20:]
    width = most_common_width(later) if later else 0
    numeric = [at for at in range(width) if 2 * sum(is_value(row.cell(at)) for row in later) > len(later)]
    wide = next((row for row in sample if len(row.cells) >= width), None)
    if wide and numeric[1:] and all(cell and not is_value(cell) for cell in wide.cells):
        # Above a header row, even a date is a title.
        sample = [row for row in sample if row.line >= wide.line]
    for line, cells in sample:
        keys = [headers.key_of(cell) for cell in cells[:3] + cells[-1:] if cell not in words]
        is_named = len(cells) == width and not _HEADER_KEYS.isdisjoint(keys)
        if _counts_from_zero(cells[1:]) and (is_named or not cells[0]):  # pandas' header for unnamed columns
            return line + 1
        if is_named and (keys[0] in headers.IDS or any(not is_value(cells[at]) for at in numeric)):
            return line + 1
        if len(cells) == width > len(numeric) > 0:  # The table also has columns of text.
            is_data = 2 * sum(is_value(cells[at]) for at in numeric) >= len(numeric) + (len(numeric) > 2)
        else:
            filled = [cell for cell in cells if cell and not (cells[1:] and _DATE_OR_TIME.fullmatch(cell))]
            is_data = 2 * sum(map(is_value, filled)) > len(filled) or (len(cells) == width and is_value(cells[0]))
        if is_data or not any(cells):
            return line
    return math.inf


def _all_at_once(table: Table, columns: Sequence[int] | None, dtype: type[np.floating]) -> NumberLines | None:
    """Converts plain numbers several times as fast as `_cell_by_cell`. Returns None for any other table."""
    numbers, wanted = table.row_lines(), value_columns(table) if columns is None else columns
    lines = [table.lines[number - 1] for number in numbers]
    with contextlib.suppress(ValueError):
        matrix = np.loadtxt(lines, dtype, None, table.delimiter.strip(" ") or None, ndmin=2, quotechar=table.quote)
        if matrix.shape == (len(numbers), table.width):
            values = matrix if list(wanted) == list(range(table.width)) else matrix[:, wanted]
            return NumberLines(table, values.ravel(), np.full(len(numbers), len(wanted)), np.array(numbers))
    if columns is None and table.delimiter == " " and not wanted[0]:  # Rows of boxes differ in length.
        with contextlib.suppress(ValueError):
            values = np.loadtxt(itertools.chain.from_iterable(map(str.split, lines)), dtype, None, ndmin=1)
            return NumberLines(table, values, np.array([len(line.split()) for line in lines]), np.array(numbers))
    return None


def _cell_by_cell(
    table: Table,
    source: Iterable[Row],
    columns: Sequence[int] | None,
    dtype: type[np.floating],
    words: Words,
    remedy: str,
) -> NumberLines:
    values, counts, numbers = [], list[int](), list[int]()
    has_decimal_commas = _has_decimal_commas(table, source, columns)
    for lines, rows in _blocks(table, source, columns):
        numbers += lines
        counts += map(len, rows)
        cells = list(itertools.chain.from_iterable(rows))
        text = _standard(";".join(map(words.get, cells, cells)), has_decimal_commas)
        try:
            if not text or "\n" in text or text.count(";") >= len(cells):
                raise ValueError
            values.append(np.loadtxt([text], dtype, None, ";", ndmin=1))
        except ValueError:
            cells_and_lines = ((cell, line) for line, row in zip(lines, rows, strict=True) for cell in row)
            bad = (each for each in cells_and_lines if each[0] not in words)
            cell, line = next(each for each in bad if not _NUMBER.fullmatch(_standard(each[0], has_decimal_commas)))
            raise table.error(line, _mistake(cell, table.lines[line - 1], remedy)) from None
    return NumberLines(table, np.concatenate(values), np.array(counts), np.array(numbers))


def _blocks(
    table: Table, source: Iterable[Row], columns: Sequence[int] | None
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Yields the lines and the wanted cells of a block of rows at a time."""
    lines, rows, size, width, skipped = [], [], 0, table.width, value_columns(table)[0]
    for line, cells in source:
        if columns is not None:
            if len(cells) > width:
                raise table.error(line, f"it has {len(cells)} cells, but the table has {width} columns. {_REMEDY}")
            cells = [cells[at] if at < len(cells) else "" for at in columns]
        elif skipped and (table.header or not any(cells[:skipped])):
            cells = cells[skipped:] or [""]
        lines.append(line)
        rows.append(cells)
        if (size := size + len(cells)) >= BLOCK_CELLS:
            yield lines, rows
            lines, rows, size = [], [], 0
    if rows:
        yield lines, rows


def _has_decimal_commas(table: Table, source: Iterable[Row], columns: Sequence[int] | None) -> bool:
    """Returns whether commas mark decimals: they separate no cells, and not all of them can mark thousands."""
    if table.delimiter in ", " or not any("," in line for line in table.lines):
        return False
    has_points = any("." in line for line in table.lines)
    is_proven = False
    for _, rows in _blocks(table, source, columns):
        text = ";".join(itertools.chain.from_iterable(rows))
        if "." in text:
            return False
        is_proven = is_proven or bool(_NO_THOUSANDS.search(text))
        if is_proven and not has_points:
            break
    return is_proven


def _has_tab_columns(table: Table, row: Row, other: Row) -> bool:
    """Returns whether tabs separate cells as a spreadsheet's do. Otherwise they are white space, like spaces."""
    tabs, others = (table.lines[each.line - 1].count("\t") for each in (row, other))
    has_spaced_numbers = any(" " in cell and all(map(_NUMBER.fullmatch, cell.split())) for cell in row.cells)
    return not has_spaced_numbers and (tabs == others or all(row.cells))


def _counts_from_zero(cells: list[str]) -> bool:
    return bool(cells) and all(cell == str(at) for at, cell in enumerate(cells))


def _standard(text: str, has_decimal_commas: bool) -> str:
    text = text.replace("\N{MINUS SIGN}", "-")
    return text.replace(",", ".") if has_decimal_commas else text


def _mistake(cell: str, line: str, remedy: str) -> str:
    if MISSING.fullmatch(cell):
        mark = f" ({shown(cell)} is not a number)" * bool(cell)
        return f"a value is missing{mark}; fill it in, or remove that sample from every stream."
    written = line if re.search(r"\d[\s;]+\S", cell) else cell  # The line has two kinds of delimiter.
    if word := next((word for word in re.split(r"[\s;]", written) if re.search(r"\d,\d", word)), None):
        return f"the comma in {shown(word)} may mark decimals, thousands or the next value. {_REMEDY}"
    return f"{shown(cell)} is not a number. {_REMEDY}{remedy}"
