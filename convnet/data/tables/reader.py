"""Splits a text file into rows and cells, and finds its header row. Every table is read through this."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from convnet.data.tables.headers import IDS, LABELS, ROW_NAMES, key_of
from convnet.support.errors import ConvnetError, suggestion
from convnet.support.text import read_lines

DELIMITERS = "\t;,|"  # in order of preference; a table with none of these is split at spaces
PADDING = DELIMITERS + " "
# The first rows are a sample, which decides the delimiter, the header row and the columns.
SAMPLED_ROWS, SAMPLED_CHARACTERS = 200, 1 << 16
MIN_SAMPLED_ROWS = 4  # This many rows are sampled however long they are.
MAX_COLUMNS = 64  # columns that are searched for file names and ids
MAX_SHOWN = 80  # characters of a cell in a message
_SPREADSHEET_ERROR = r"#([¡¿]?[^\W\da-z][^\sa-z,;|!?]{1,15}+[!?]|[^\W\da-z]/[^\W\da-z]|NV|#{3,})"  # in any language
MISSING = re.compile(rf"|NA|N/A|n/a|N\.A\.|NaN|-?nan|NAN|NaT|NULL|null|<NA>|\\N|{_SPREADSHEET_ERROR}")
_COMMENT = re.compile(rf"(?!(?!##){_SPREADSHEET_ERROR}($|[\s,;|]))#")
_EMPTY_ROW = re.compile(r"""(?:[\s,;|]|""|'')*+""")
_SINGLE_QUOTED = re.compile(r"(?:^|[\s,;|])'[^']*+'(?:$|[\s,;|])")
_STATED_DELIMITER = re.compile(r'"?sep=([^"\w])"?[\s,;]*', re.IGNORECASE)  # Excel's convention

T = TypeVar("T")


class Columns(NamedTuple):
    """Holds the columns that a user has chosen, each by its header or its number from 1. An empty one is detected."""

    image: str = ""
    label: str = ""

    @classmethod
    def of(cls, source: object) -> "Columns":
        """Returns the choice that a stream's config or a command's arguments make."""
        return cls(*(getattr(source, f"{field}_column", None) or "" for field in cls._fields))

    @classmethod
    def given(cls, image: object, label: object) -> "Columns":
        """Returns a program's choice, where a column may be a number, and `label` a list of columns."""
        labels = label if isinstance(label, list | tuple) else [label or ""]
        return cls(str(image or ""), ",".join(map(str, labels)))

    @property
    def flags(self) -> list[str]:
        """Returns the command-line flags that make this choice."""
        return [word for field, choice in self._asdict().items() if choice for word in (f"--{field}-column", choice)]


DETECTED = Columns()


class Row(NamedTuple):
    """Holds a row's `line` number, from 1, and its stripped `cells`, without any empty cells at the end."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table:
    """Yields a file's rows, without comments and empty rows. `find_header` also removes titles and the header row.

    A line that starts with # is a comment, unless `is_content` says otherwise. `sample` has the first rows.
    """

    def __init__(self, path: str | Path, is_content: Callable[[str], bool] = lambda line: False) -> None:
        self.path, self.lines, self._is_content = str(path), read_lines(path), is_content
        self.header: list[str] = []
        self.header_line = 0
        stated = _STATED_DELIMITER.fullmatch(self.lines[0])
        self._first_line = 2 if stated else 1
        first = _sampled((line for _, line in self._numbered() if self._holds_a_row(line)), len)
        is_single_quoted = any(map(_SINGLE_QUOTED.search, first)) and not any('"' in line for line in first)
        self.quote = "'" if is_single_quoted else '"'
        self.split_at(stated[1] if stated else _delimiter_of(first, self.quote))

    def split_at(self, delimiter: str) -> None:
        self.delimiter = delimiter
        self.sample = _sampled(self, lambda row: len(self.lines[row.line - 1]))

    def find_header(self, is_data: Callable[[Row], bool]) -> None:
        """Starts the table at its first row of data. The row before that is the header row if it is as wide."""
        first = next((at for at, row in enumerate(self.sample) if is_data(row)), len(self.sample))
        above, self.sample = self.sample[:first], self.sample[first:]
        self._first_line = self.sample[0].line if self.sample else len(self.lines) + 1
        if not (above and self.sample):
            return
        names, width = above[-1].cells, most_common_width(self.sample)
        if len(names) == width - 1 and self._has_row_names(above[-1]):
            names = ["", *names]
        padded = next(self._reader([self.text(self.sample[0])]))
        if width <= len(names) <= max(len(padded), self.width):
            self.header, self.header_line = names, above[-1].line

    def __iter__(self) -> Iterator[Row]:
        first = last = 0  # the lines of the row that is being read; a quoted cell may span several
        is_spaced = self.delimiter == " "

        def lines() -> Iterator[str]:
            nonlocal first, last
            for last, line in self._numbered():
                if first:
                    yield "\n" + line
                elif line[:1].isalnum() or self._holds_a_row(line):
                    first = last
                    yield _squeezed(line) if is_spaced else line

        for cells in self._reader(lines()):
            if last > first:
                self._check_quotes(first, last)
            cells = [*map(str.strip, cells)]
            while not cells[-1] and len(cells) > 1:
                cells.pop()
            yield Row(first, cells)
            first = 0

    def row_lines(self) -> list[int]:
        """Returns the numbers of the lines that hold rows."""
        return [number for number, line in self._numbered() if line[:1].isalnum() or self._holds_a_row(line)]

    def empty_lines(self) -> list[int]:
        """Returns the numbers of the empty rows below the header row."""
        rest = enumerate(self.lines[self.header_line :], self.header_line + 1)
        return [number for number, line in rest if _EMPTY_ROW.fullmatch(line)]

    def split(self, text: str) -> list[str]:
        """Returns the cells of a part of a line."""
        return [cell.strip() for cell in next(self._reader([_squeezed(text) if self.delimiter == " " else text]))]

    def text(self, row: Row) -> str:
        """Returns the row's first line as it is written."""
        return self.lines[row.line - 1].strip()

    @property
    def width(self) -> int:
        return len(self.header) or max((len(row.cells) for row in self.sample), default=0)

    @property
    def keys(self) -> list[str]:
        return [key_of(name) for name in self.header]

    def is_index(self, column: int) -> bool:
        """Returns whether the header marks this column as the row names that pandas and R write."""
        return column < len(self.header) and bool(ROW_NAMES.fullmatch(self.header[column]))

    def column(self, choice: str) -> int:
        """Returns the index of the column that a user has named."""
        if (column := column_in(self.header, choice, self.width)) is None:
            remedy = suggestion(choice, filter(None, self.header)) if self.header else "It has no header row."
            numbers = f"Its columns are numbered from 1 to {self.width}."
            raise ConvnetError(f"{self.path} has no column {shown(choice)}. {remedy} {numbers}")
        return column

    def columns_headed(self, wanted: Iterable[str]) -> list[int]:
        """Returns the columns that have these header keys, in the order of the keys."""
        keys = self.keys
        return [keys.index(key) for key in wanted if key in keys]

    def describe(self, columns: Iterable[int]) -> str:
        """Returns the columns' names for a message, such as "'age', 'sex'" or "2, 3"."""
        names = [shown(self.header[at]) if at < len(self.header) else str(at + 1) for at in columns]
        return ", ".join(names[:8]) + ", ..." * (len(names) > 8)

    def error(self, line: int, problem: str) -> ConvnetError:
        return ConvnetError(f"{self.path}, line {line}: {problem}")

    def _has_row_names(self, header: Row) -> bool:
        """Returns whether a row that lacks one cell is the header of R's write.table, which omits the row names."""
        names = [row.cells[0] for row in self.sample]
        if all(self.text(row).startswith(f'"{at}"') for at, row in enumerate(self.sample, 1)):
            return len(names) > 1
        is_known = not {"v1", *IDS, *LABELS}.isdisjoint(map(key_of, header.cells))  # Otherwise it may be a title.
        is_header = is_known and header.cells[1:] and (self.delimiter != " " or self.text(header).endswith('"'))
        return bool(is_header) and all(map(str.isdecimal, names)) and len(set(names)) == len(names) > 2

    def _numbered(self) -> Iterator[tuple[int, str]]:
        return itertools.islice(enumerate(self.lines, 1), self._first_line - 1, None)

    def _holds_a_row(self, line: str) -> bool:
        line = line.strip()
        if line.startswith("#"):
            return not _COMMENT.match(line) or self._is_content(line)
        # pandas writes a missing value in a lone column as "".
        return line == '""' or not _EMPTY_ROW.fullmatch(line)

    def _reader(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        csv.field_size_limit(2**31 - 1)  # A cell may hold a run-length mask, or a line may be one long cell.
        return csv.reader(lines, delimiter=self.delimiter, quotechar=self.quote, skipinitialspace=True, strict=strict)

    def _check_quotes(self, first: int, last: int) -> None:
        """Refuses a stray quote, which would swallow the rows after it."""
        try:
            next(self._reader(self.lines[first - 1 : last], strict=True))
        except csv.Error:
            raise self.error(first, "a quote is never closed; close it, or remove it.") from None


def column_in(header: list[str], choice: str, width: int) -> int | None:
    """Returns the index of the column that has this header, or else this number from 1."""
    if choice in header:
        return header.index(choice)
    if key_of(choice) in (keys := [key_of(name) or None for name in header]):
        return keys.index(key_of(choice))
    return int(choice) - 1 if re.fullmatch(r"[1-9][0-9]{0,8}", choice) and int(choice) <= width else None


def most_common_width(rows: Iterable[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def unquoted(field: str) -> str:
    is_quoted = len(field) > 1 and field[0] == field[-1] and field[0] in "\"'"
    return field[1:-1].replace(2 * field[0], field[0]) if is_quoted else field


def shown(cell: str) -> str:
    """Returns a cell in quotes, shortened for a message."""
    return f"'{cell[:MAX_SHOWN]}{'...' * (len(cell) > MAX_SHOWN)}'"


def _sampled(rows: Iterable[T], length: Callable[[T], int]) -> list[T]:
    """Returns the first rows, and fewer of them if they are long."""
    sample, characters = [], 0
    for row in itertools.islice(rows, SAMPLED_ROWS):
        sample.append(row)
        characters += min(length(row), SAMPLED_CHARACTERS // MIN_SAMPLED_ROWS)
        if characters >= SAMPLED_CHARACTERS:
            break
    return sample


def _squeezed(line: str) -> str:
    """Prepares a line for splitting at any white space. Spaces inside quotes stay as they are."""
    line = line.strip().rstrip(PADDING)
    if line.isprintable():  # Its only white space is spaces, and `csv` skips runs of those.
        return line
    return line.replace("\t", " ") if '"' in line or "'" in line else " ".join(line.split())


def _delimiter_of(lines: list[str], quote: str) -> str:
    """Returns the delimiter that splits the most lines. The later half decides, as the earlier may be titles."""
    bare = [re.sub(f"{quote}[^{quote}]*+{quote}", "x", line).strip(" ") for line in lines]
    separated = [line for line in bare if re.search(r"[\s,;|]", line)]
    later = [line for line in bare[len(bare) // 2 :] if line in separated] or separated[len(separated) // 2 :]

    def score(delimiter: str) -> tuple[int, int, int]:
        """Counts the lines that it splits, those that have it at all, and those that have it equally often."""
        counts = Counter(line.count(delimiter) for line in separated if delimiter in line)
        splits = sum(delimiter in line.rstrip(PADDING) for line in later)
        return splits, sum(delimiter in line for line in later), max(counts.values(), default=0)

    best = max(DELIMITERS, key=score)
    splits, present, _ = score(best)
    has_spaces = any(" " in line.rstrip(PADDING) for line in later)
    return best if 2 * (splits if has_spaces else present) >= max(len(later), 1) else " "
