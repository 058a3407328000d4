"""Tables of numbers: the rows of TXT streams, boxes, clip boundaries, priors and scores."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.errors import ConvnetError
from convnet.tables.reader import MISSING, Row, Table, is_index_key, shown

BLOCK_CELLS = 1 << 14  # converted at a time
TRUTH_VALUES = {"True": "1", "TRUE": "1", "true": "1", "False": "0", "FALSE": "0", "false": "0"}
_NUMBER = re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)(e[-+]?\d++)?", re.ASCII | re.IGNORECASE)
_NUMBER_LIKE = re.compile(
    r"[-+\N{MINUS SIGN}$€£(']{0,2}([.,]?\d[\d.,'\s]*+(e[-+]?\d+|[^\sa-z_]*+|[lo]\d*+)|inf|infinity|nan|none|true|false)"
    r"|[-?]",
    re.IGNORECASE,
)
_NO_THOUSANDS = re.compile(r",(\d{1,2}|\d{4,})(?!\d)|(\d{4}|(?<!\d)0),\d")
_REMEDY = "Write numbers as 1000.5, and separate them all in one way."


class NumberLines(NamedTuple):
    """`values` are those of all rows, which have `counts` each. `numbers` are the rows' lines, from 1."""

    source: Table
    values: np.ndarray
    counts: np.ndarray
    numbers: np.ndarray

    def place(self, row: int) -> str:
        return f"{self.source.path}, line {self.numbers[row]}"

    def place_of_value(self, index: int) -> str:
        return self.place(int(np.searchsorted(np.cumsum(self.counts), index, "right")))

    def require(self, is_good: np.ndarray, wanted: str) -> None:
        """Refuses the first row that `is_good` says has the wrong number of values."""
        if not is_good.all():
            row = int(np.argmin(is_good))
            count = f"{self.counts[row]} value{'' if self.counts[row] == 1 else 's'}"
            has_commas = self.source.delimiter == "," and not self.source.header
            commas = " A comma separates values, so write 1,5 as 1.5 and 1,000 as 1000." * has_commas
            raise ConvnetError(f"{self.place(row)}: it has {count}, but {wanted}.{commas}")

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


def open_numbers(path: str | Path, words: Mapping[str, str] = TRUTH_VALUES) -> Table:
    """Opens a table and finds its header row. `words` stand for numbers."""
    table = Table(path)
    rows = table.sample[len(table.sample) // 2 :]
    if table.delimiter == "\t" and not all(_has_tab_columns(table, row, rows[0]) for row in rows):
        table.split_at(" ")

    def is_value(cell: str) -> bool:
        return cell in words or bool(_NUMBER_LIKE.fullmatch(cell) or (cell and MISSING.fullmatch(cell)))

    last = table.sample[-1].cells if table.sample else []
    numeric = [at for at, cell in enumerate(last) if is_value(cell)]

    def is_data(row: Row) -> bool:
        """A row that is mostly values is data, so that a typo in the first row is reported."""
        if row.cells[0] == "" and row.cells[1:] and _counts_from_zero(row.cells[1:]):
            return False
        if len(row.cells) == len(last) > len(numeric) > 0:  # it also has columns of text
            return 2 * sum(is_value(row.cells[at]) for at in numeric) >= len(numeric) + (len(numeric) > 2)
        values = sum(map(is_value, filter(None, row.cells)))
        is_wide = len(row.cells) == len(last)
        return 2 * values > sum(map(bool, row.cells)) or row.cells == [""] or (is_wide and is_value(row.cells[0]))

    table.find_header(is_data)
    if not table.sample:
        raise ConvnetError(f"{path} has no line of numbers; check that it is the right file.")
    return table


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(_standard(cell, has_decimal_commas=True)))


def skip_numbered_header(table: Table, count: int | None = None) -> None:
    """Skips the header row `0,1,2`, which pandas gives unnamed columns, if it is not a row of data.

    `count` is the number of rows that the table should have, if that is known.
    """
    first, *rest = table.sample
    is_delimited = table.delimiter != " " or len(first.cells) == 1
    if table.header or not (rest and is_delimited and _counts_from_zero(first.cells)):
        return
    has_fractions = all(any(mark in cell for cell in row.cells for mark in ".,") for row in rest)
    if count is not None:
        is_header = sum(1 for _ in table) == count + 1
    elif len(first.cells) > 2 and has_fractions:
        is_header = True
    elif is_header := len(first.cells) > 2 or (has_fractions and len(first.cells) == 2):
        raise table.error(
            first.line,
            "this may be data, or the header row that pandas gives unnamed columns. If it is a header, remove it; if "
            "it is data, add a row of column names above it.",
        )
    if is_header:
        table.find_header(lambda row: row.line > first.line)


def value_columns(table: Table) -> list[int]:
    """Returns all columns except the index of pandas and R, and any empty columns on the left."""
    if table.header:
        keys = table.keys
        first = next((at for at, key in enumerate(keys) if not is_index_key(key)), 0)
    else:
        first = min(next((at for at, cell in enumerate(row.cells) if cell), 0) for row in table.sample)
    return list(range(first, table.width))


def numbers_in(
    table: Table,
    columns: Sequence[int] | None = None,
    dtype: type[np.floating] = np.float64,
    words: Mapping[str, str] = TRUTH_VALUES,
) -> NumberLines:
    """Converts those `columns` of every row. By default it takes all values, and rows may differ in length."""
    values, counts, numbers = [], list[int](), list[int]()
    has_decimal_commas = _has_decimal_commas(table, columns)
    for block in _blocks(table, columns):
        counts += [len(cells) for _, cells in block]
        numbers += [line for line, _ in block]
        cells = list(itertools.chain.from_iterable(cells for _, cells in block))
        try:
            values.append(_converted([words.get(cell, cell) for cell in cells], dtype, has_decimal_commas))
        except ValueError:
            raise _mistake(table, block, words, has_decimal_commas) from None
    result = NumberLines(table, np.concatenate(values), np.array(counts), np.array(numbers))
    if not (is_finite := np.isfinite(result.values)).all():
        place = result.place_of_value(int(np.argmin(is_finite)))
        raise ConvnetError(f"{place}: a value is NaN, infinite or too large for {np.dtype(dtype)}; correct it.")
    return result


def _counts_from_zero(cells: list[str]) -> bool:
    return all(cell == str(at) for at, cell in enumerate(cells))


def _has_tab_columns(table: Table, row: Row, other: Row) -> bool:
    """Returns whether tabs separate cells as a spreadsheet's do. Otherwise they are white space, like spaces."""
    tabs, others = (table.lines[each.line - 1].count("\t") for each in (row, other))
    is_spaced = all(" " in cell and all(map(_NUMBER.fullmatch, cell.split())) for cell in row.cells if " " in cell)
    return not (is_spaced and any(" " in cell for cell in row.cells)) and (tabs == others or all(row.cells))


def _blocks(table: Table, columns: Sequence[int] | None) -> Iterator[list[tuple[int, list[str]]]]:
    """Yields the line and the wanted cells of each row, a block of rows at a time."""
    block, size, width, skipped = [], 0, table.width, value_columns(table)[0]
    for line, cells in table:
        if columns is not None:
            if len(cells) > width:
                raise table.error(line, f"it has {len(cells)} cells, but the table has {width} columns. {_REMEDY}")
            cells += [""] * (width - len(cells))
            cells = [cells[at] for at in columns]
        elif skipped:
            cells = cells[skipped if table.header or not any(cells[:skipped]) else 0 :] or [""]
        block.append((line, cells))
        if (size := size + len(cells)) >= BLOCK_CELLS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _has_decimal_commas(table: Table, columns: Sequence[int] | None) -> bool:
    """Returns whether commas mark decimals: they separate no cells, and not all of them can mark thousands."""
    if table.delimiter in ", " or not any("," in line for line in table.lines):
        return False
    is_proven = False
    for block in _blocks(table, columns):
        text = ";".join(itertools.chain.from_iterable(cells for _, cells in block))
        if "." in text:
            return False
        is_proven = is_proven or bool(_NO_THOUSANDS.search(text))
    return is_proven


def _standard(text: str, has_decimal_commas: bool) -> str:
    return text.replace("\N{MINUS SIGN}", "-").replace(",", "." if has_decimal_commas else ",")


def _converted(cells: list[str], dtype: type[np.floating], has_decimal_commas: bool) -> np.ndarray:
    text = _standard(";".join(cells), has_decimal_commas)
    if not text or "\n" in text or text.count(";") >= len(cells):
        raise ValueError
    return np.loadtxt([text], dtype, None, ";", ndmin=1)


def _mistake(
    table: Table, block: list[tuple[int, list[str]]], words: Mapping[str, str], has_decimal_commas: bool
) -> ConvnetError:
    line, cell = next(
        (line, cell)
        for line, cells in block
        for cell in cells
        if cell not in words and not _NUMBER.fullmatch(_standard(cell, has_decimal_commas))
    )
    if MISSING.fullmatch(cell):
        mark = f" ({shown(cell)} is not a number)" * bool(cell)
        return table.error(line, f"a value is missing{mark}; fill it in, or remove that sample from every stream.")
    written = table.lines[line - 1] if table.delimiter == "," and re.search(r"\d[\s;]+\S", cell) else cell
    if word := next((word for word in re.split(r"[\s;]", written) if re.search(r"\d,\d", word)), None):
        return table.error(
            line, f"the comma in {shown(word)} may mark decimals, thousands or the next value. {_REMEDY}"
        )
    return table.error(line, f"{shown(cell)} is not a number. {_REMEDY}")
