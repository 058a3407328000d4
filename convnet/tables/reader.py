"""Splits a text file into rows and cells, and finds its header row. Every table is read through this."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from convnet.errors import ConvnetError, suggestion
from convnet.text import read_lines

DELIMITERS = "\t;,|"  # in order of preference; a table with none of these is split at spaces
PADDING = DELIMITERS + " "
SAMPLED_ROWS, SAMPLED_CHARACTERS = 200, 1 << 16  # these decide the delimiter, the header row and the columns
MAX_SHOWN = 80  # characters of a cell in a message
_SPREADSHEET_ERROR = r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|NV|WERT!|#{3,})"
MISSING = re.compile(rf"|NA|N/A|n/a|N\.A\.|NaN|-?nan|NAN|NaT|NULL|null|<NA>|\\N|{_SPREADSHEET_ERROR}")
_COMMENT = re.compile(rf"(?!(?!##){_SPREADSHEET_ERROR}($|[\s,;|]))#")
_EMPTY_ROW = re.compile(r"""(?:[\s,;|]|""|'')*+""")
_SINGLE_QUOTED = re.compile(r"(?:^|[\s,;|])'[^']*+'(?:$|[\s,;|])")

T = TypeVar("T")


class Columns(NamedTuple):
    """The columns that a user has chosen, each by its header or its number from 1. An empty one is detected."""

    image: str = ""
    label: str = ""

    @classmethod
    def of(cls, source: object) -> "Columns":
        """Returns the choice of a stream's config, or of a command's arguments."""
        return cls(*(getattr(source, f"{field}_column", None) or "" for field in cls._fields))


DETECTED = Columns()


class Row(NamedTuple):
    """`line` counts from 1. `cells` are stripped, and do not include empty cells at the end."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table:
    """A file's rows, without comments and empty rows. After `find_header`, also without titles and the header row.

    A line that starts with # is a comment unless `is_content` says otherwise. `sample` has the first rows.
    """

    def __init__(self, path: str | Path, is_content: Callable[[str], bool] = lambda line: False) -> None:
        self.path, self.lines, self._is_content = str(path), read_lines(path), is_content
        self.header: list[str] = []
        self.header_line = 0
        stated = re.fullmatch(r'"?sep=([^"\w])"?[\s,;]*', self.lines[0], re.IGNORECASE)  # Excel's convention
        self._start = int(bool(stated))
        first = _sampled(filter(self._holds_a_row, itertools.islice(self.lines, self._start, None)), len)
        is_single_quoted = any(map(_SINGLE_QUOTED.search, first)) and not any('"' in line for line in first)
        self._quote = "'" if is_single_quoted else '"'
        self.split_at(stated[1] if stated else _delimiter_of(first, self._quote))

    def split_at(self, delimiter: str) -> None:
        self.delimiter = delimiter
        self.sample = _sampled(self, lambda row: len(self.text(row)))

    def find_header(self, is_data: Callable[[Row], bool]) -> None:
        """Starts the table at its first row of data. The row before that is the header if it is as wide."""
        first = next((at for at, row in enumerate(self.sample) if is_data(row)), len(self.sample))
        above, below = self.sample[:first], self.sample[first:]
        if above and below:
            width = Counter(len(row.cells) for row in below).most_common(1)[0][0]
            padded = len(self.split(self.text(below[0]), keeps_padding=True))
            are_quoted = self.text(above[-1])[0] == self.text(below[0])[0] == '"'
            lacks_index = are_quoted and below[0].cells[0] == "1" and len(above[-1].cells) == width - 1  # as from R
            if lacks_index or width <= len(above[-1].cells) <= max(padded, *(len(row.cells) for row in below)):
                self.header, self.header_line = [""] * lacks_index + above[-1].cells, above[-1].line
        self._start = below[0].line - 1 if below else len(self.lines)
        self.sample = below

    def __iter__(self) -> Iterator[Row]:
        first = last = 0  # the lines of the row that is being read; a quoted cell may span several

        def lines() -> Iterator[str]:
            nonlocal first, last
            for last, line in enumerate(itertools.islice(self.lines, self._start, None), self._start + 1):
                if first:
                    yield "\n" + line
                elif line[:1].isalnum() or self._holds_a_row(line):
                    first = last
                    yield _squeezed(line) if self.delimiter == " " else line

        for cells in self._reader(lines()):
            if last > first:
                self._check_quotes(first, last)
            cells = list(map(str.strip, cells))
            while cells and not cells[-1]:
                cells.pop()
            if cells or self.delimiter == " ":  # pandas writes a missing value in a lone column as ""
                yield Row(first, cells or [""])
            first = 0

    def split(self, text: str, keeps_padding: bool = False) -> list[str]:
        """Returns the cells of one line, or of a part of one."""
        text = _squeezed(text) if self.delimiter == " " else text if keeps_padding else text.rstrip(PADDING)
        return [cell.strip() for cell in next(self._reader([text]))]

    def text(self, row: Row) -> str:
        """Returns the row's first line as it is written."""
        return self.lines[row.line - 1].strip()

    @property
    def width(self) -> int:
        return len(self.header) or max((len(row.cells) for row in self.sample), default=0)

    @property
    def keys(self) -> list[str]:
        return [key_of(name) for name in self.header]

    def empty_lines(self) -> list[int]:
        """Returns the numbers of the empty rows below the header."""
        rest = itertools.islice(self.lines, self.header_line, None)
        return [number for number, line in enumerate(rest, self.header_line + 1) if _EMPTY_ROW.fullmatch(line)]

    def column(self, choice: str) -> int:
        """Returns the index of the column that a user has named. The header row must have been found."""
        if choice in self.header:
            return self.header.index(choice)
        if key_of(choice) in self.keys:
            return self.keys.index(key_of(choice))
        if re.fullmatch(r"[1-9][0-9]{0,8}", choice) and int(choice) <= self.width:
            return int(choice) - 1
        remedy = suggestion(choice, filter(None, self.header)) if self.header else "It has no header row."
        raise ConvnetError(f"{self.path} has no column {shown(choice)}. {remedy} Its columns are 1 to {self.width}.")

    def column_among(self, names: Iterable[str]) -> int | None:
        """Returns the index of the column that has the first of these header keys."""
        keys = self.keys
        return next((keys.index(name) for name in names if name in keys), None)

    def describe(self, columns: Iterable[int]) -> str:
        """Returns the columns' names for a message, such as "'age', 'sex'" or "2, 3"."""
        names = [shown(self.header[at]) if self.header else str(at + 1) for at in columns]
        return ", ".join(names[:8]) + ", ..." * (len(names) > 8)

    def error(self, line: int, problem: str) -> ConvnetError:
        return ConvnetError(f"{self.path}, line {line}: {problem}")

    def _holds_a_row(self, line: str) -> bool:
        line = line.strip()
        if line.startswith(("#", '"#')):
            return not _COMMENT.match(line) or self._is_content(line)
        return line == '""' or not _EMPTY_ROW.fullmatch(line)

    def _reader(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        csv.field_size_limit(2**31 - 1)  # a cell may hold a run-length mask, or a line may be one long cell
        return csv.reader(lines, delimiter=self.delimiter, quotechar=self._quote, skipinitialspace=True, strict=strict)

    def _check_quotes(self, first: int, last: int) -> None:
        """Refuses a stray quote, which would swallow the rows after it."""
        try:
            next(self._reader(self.lines[first - 1 : last], strict=True))
        except csv.Error:
            raise self.error(first, "a quote is never closed; close it, or remove it.") from None


def key_of(name: str) -> str:
    """Returns a header's letters and digits in lower case, so that "File Name" and "file_name" are equal."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_index_key(key: str) -> bool:
    """Returns whether this is the header of the row names that pandas and R write."""
    return bool(re.fullmatch(r"|unnamed\d+|level0", key))


def shown(cell: str) -> str:
    """Returns a cell in quotes, shortened for a message."""
    return f"'{cell[:MAX_SHOWN]}{'...' * (len(cell) > MAX_SHOWN)}'"


def _sampled(rows: Iterable[T], length: Callable[[T], int]) -> list[T]:
    """Returns the first rows: fewer if they are long, but always enough to reach past a header row."""
    sample, characters = [], 0
    for row in itertools.islice(rows, SAMPLED_ROWS):
        sample.append(row)
        if (characters := characters + min(length(row), SAMPLED_CHARACTERS // 4)) >= SAMPLED_CHARACTERS:
            break
    return sample


def _squeezed(line: str) -> str:
    """Prepares a line for splitting at any white space. Spaces inside quotes stay as they are."""
    line = line.strip().rstrip(PADDING)
    return line.replace("\t", " ") if '"' in line or "'" in line else " ".join(line.split())


def _delimiter_of(lines: list[str], quote: str) -> str:
    """Returns the delimiter that splits the most lines. The later half decides, as the earlier may be titles."""
    bare = [re.sub(f"{quote}[^{quote}]*+{quote}", "x", line).strip(" ") for line in lines]
    later = [line for line in bare[len(bare) // 2 :] if re.search(r"[\s,;|]", line)]

    def score(delimiter: str) -> tuple[int, ...]:
        counts = Counter(line.count(delimiter) for line in bare if delimiter in line)
        inner = sum(delimiter in line.rstrip(PADDING) for line in later)
        return inner, sum(delimiter in line for line in later), max(counts.values(), default=0)

    best = max(DELIMITERS, key=score)
    inner, anywhere, _ = score(best)
    has_spaces = any(" " in line.rstrip(PADDING) for line in later)
    return best if 2 * (inner if has_spaces else anywhere) >= max(len(later), 1) else " "
