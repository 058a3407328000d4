"""Reads the tags or the values in a table of images, and tells which task a table is for. See docs/guides/tables.md."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from convnet.data.tables import headers
from convnet.data.tables.classes import GARBLED, check_letter_case, is_garbled, number_in, standard_labels, tag_lists
from convnet.data.tables.file_lists import FileList
from convnet.data.tables.labels import MARKS, may_be_labels
from convnet.data.tables.numbers import is_number, numbers_of
from convnet.data.tables.reader import MISSING, Row, column_in, most_common_width, shown, unquoted
from convnet.data.targets import Targets, from_tags, look_like_indices, unclear_task
from convnet.support.errors import ConvnetError
from convnet.support.tasks import CLASSIFICATION, MULTILABEL, REGRESSION

MAX_REPEATED_FRACTION = 0.02  # If more of the rows give an image a second label, the table may have a row for each tag.
TAG_SEPARATORS = re.compile(r"[|;,]")
AMBIGUOUS_HEADERS = ("target", "targets", "groundtruth")  # These head classes and values alike.
# This also matches numbers that are refused, such as "1 200" and "5 kg", whose column must not be taken for text.
NUMBER_LIKE = re.compile(r"[-+\N{MINUS SIGN}$€£(]{0,2}\s?[.,]?\d[\d.,'\s]*(e[-+]?\d+|[^\d\s]{0,3})", re.IGNORECASE)
NEVER_TARGETS = re.compile(r"split|subset|usage|k?fold|isvalid|id|index|idx")


class TargetTable:
    """Holds a table's rows, and their `paths`. `choice` names the columns of targets, separated by commas.

    `known` are the names of the model's outputs. A table that has all of those as headers needs no choice.
    """

    def __init__(self, files: FileList, choice: str = "", known: Sequence[str] = ()) -> None:
        self._table = table = files.table
        listed = list(files.rows(may_be_missing=True))
        self.paths, self._rows = [path for path, _ in listed], [row for _, row in listed]
        self._known, self._width = known, max(len(table.header) or most_common_width(self._rows), 2)
        self._others = [at for at in range(self._width) if at != files.column]
        self._cells: dict[int, list[str]] = {}
        if choice:
            is_one = column_in(table.header, choice, table.width) is not None
            self._chosen = [table.column(name.strip()) for name in ([choice] if is_one else choice.split(","))]
            if files.column in self._chosen:
                raise ConvnetError(
                    f"{table.path}: column {table.describe([files.column])} has the images, not targets."
                )
        else:
            by_name = [table.header.index(name) for name in known if name in table.header]
            self._chosen = by_name if len(by_name) == len(known) else []

    def task(self) -> str:
        """Returns the task, or raises an error that asks for it."""
        table, columns = self._table, self._candidates()
        numeric = [at for at in columns if self._is_numeric(at)]
        if numeric[1:] or any(map(self._has_fractions, numeric)):
            self._refuse_empty(columns)
        if not table.header and table.delimiter in " ," and len({len(row.cells) for row in self._rows}) > 1:
            if tag_lists(labels := list({" ".join(row.cells[1:]) for row in self._rows}), labels):
                raise self._unclear("its rows have several words, which may be tags", CLASSIFICATION, MULTILABEL)
            return CLASSIFICATION
        if len(marked := self._marked(columns)) > 1:
            is_one_hot = all([_as_mark(row.cell(at)) for at in marked].count(1) == 1 for row in self._rows)
            if any(at not in marked and self._has_fractions(at) for at in numeric):
                raise self._unclear("it has both columns of 0 and 1, and real values", MULTILABEL, REGRESSION)
            return CLASSIFICATION if is_one_hot else MULTILABEL
        if any(map(self._has_fractions, numeric)):
            if numeric != columns:
                raise self._unclear("it has both text and real values", CLASSIFICATION, REGRESSION)
            return REGRESSION
        if numeric and numeric == columns and not self._are_class_numbers(columns):
            reason = f"the whole numbers in column {table.describe(columns)} may be classes or amounts"
            raise self._unclear(reason, CLASSIFICATION, REGRESSION)
        return self._task_of_labels(columns[0]) if len(columns) == 1 else CLASSIFICATION

    def values(self) -> Targets:
        """Returns a regression's targets."""
        table, columns = self._table, self._candidates()
        self._refuse_empty(columns)
        if not self._chosen:
            columns = [at for at in columns if self._is_numeric(at)] or columns
            unused = [at for at in self._others if at not in columns and self._is_numeric(at) and self._may_hold(at)]
            if not columns or (unused and not table.columns_headed(headers.LABELS)):
                raise self._which_columns("the values to predict", sorted(columns + unused) or self._others)
        self._refuse_extra_cells()
        values = numbers_of(table, self._rows, columns)
        return Targets(f"'{table.path}'", REGRESSION, self._names_of(columns), values)

    def tags(self) -> Targets:
        """Returns the tags, from a column of 0 and 1 for each, or from lists. An image's rows are merged into one."""
        table, columns = self._table, self._candidates()
        marked = columns if self._chosen and columns[1:] else self._marked(columns)
        if marked:
            self._refuse_empty(columns)
        if marked[1:] and (others := [at for at in columns if at not in marked and self._is_numeric(at)]):
            raise self._which_columns("the tags, as some have other numbers than 0 and 1", others + marked)
        if marked[1:] or (marked and marked == columns and len(self._known) <= 1):
            self._refuse_extra_cells()
            values = np.array([[self._mark(row, at) for at in marked] for row in self._rows], np.float32)
            return Targets(f"'{table.path}'", MULTILABEL, self._names_of(marked), values)
        if len(columns) != 1 and table.header:
            raise self._which_columns("the tags", columns or self._others)
        by_path: dict[str, list[str]] = {}
        for path, tags in zip(self.paths, self._tag_lists(columns[0]), strict=True):
            by_path.setdefault(path, []).extend(tags)
        self.paths = list(by_path)
        return from_tags(f"'{table.path}'", list(by_path.values()))

    def _candidates(self) -> list[int]:
        """Returns the columns that were chosen, or else those that their headers allow to be targets."""
        table = self._table
        if self._chosen or not table.header:
            return self._chosen or self._others
        named = [at for at in self._others if at < len(table.header) and self._may_hold(at)]
        headed = [at for at in table.columns_headed(headers.LABELS) if at in named]
        if headed and not (headed[0] in (marked := self._marked(named)) and marked[2:]):  # A tag may be called "label".
            return headed[:1]
        # A column of 0 and 1 is a tag, even if it has a header such as "date" or "license".
        tags = [at for at in self._marked(named) if len(set(self._filled(at))) > 1]
        return [at for at in named if at in tags or may_be_labels(table, at, is_alone=False)] or named

    def _may_hold(self, column: int) -> bool:
        if column >= len(self._table.header):
            return not self._table.header
        header = self._table.header[column]
        is_id = headers.ENDS_IN_ID.search(header) and not self._is_headed_as_labels(column)
        return not (self._table.is_index(column) or is_id or NEVER_TARGETS.fullmatch(headers.key_of(header)))

    def _is_headed_as_labels(self, column: int) -> bool:
        return column in self._table.columns_headed(headers.LABELS)

    def _filled(self, column: int) -> list[str]:
        if column not in self._cells:
            cells = [row.cell(column) for row in self._rows]
            missing = set(filter(MISSING.fullmatch, set(cells)))
            self._cells[column] = [cell for cell in cells if cell not in missing]
        return self._cells[column]

    def _is_numeric(self, column: int) -> bool:
        """Returns whether most of the column's cells are numbers, so that a typo is reported and not taken for text."""
        counts = Counter(self._filled(column))
        return 2 * sum(count for cell, count in counts.items() if NUMBER_LIKE.fullmatch(cell)) > counts.total()

    def _has_fractions(self, column: int) -> bool:
        """Returns whether some number is not whole. `1,2` may be two tags, so commas count if all cells have one."""
        cells = self._filled(column)
        fractions = [cell for cell in set(cells) if is_number(cell) and re.search(r"[.,]\d*[1-9]|[eE]-", cell)]
        return any("," not in cell for cell in fractions) or (bool(fractions) and all("," in cell for cell in cells))

    def _marked(self, columns: Sequence[int]) -> list[int]:
        """Returns the columns of 0 and 1. A few other values are taken for typos, which are then reported."""
        cells = {at: self._filled(at) for at in columns}
        others = {at: sum(_as_mark(cell) is None for cell in own) for at, own in cells.items()}
        return [at for at in columns if cells[at] and others[at] <= (len(cells[at]) > 10) + len(cells[at]) // 100]

    def _are_class_numbers(self, columns: Sequence[int]) -> bool:
        if columns[1:]:
            return False
        cells, key = self._filled(columns[0]), "".join(self._table.keys[columns[0] :][:1])
        if self._is_headed_as_labels(columns[0]) and key not in AMBIGUOUS_HEADERS:
            return not any("," in cell for cell in cells) or key.endswith("s")
        numbers = np.array([float(number) for cell in cells if (number := number_in(cell)) is not None] or [0.5])
        return bool(np.isin(numbers, (0, 1)).all()) or (key in ("", *AMBIGUOUS_HEADERS) and look_like_indices(numbers))

    def _task_of_labels(self, column: int) -> str:
        labels = list(dict.fromkeys(self._filled(column)))
        pairs = set(zip(self.paths, (row.cell(column) for row in self._rows), strict=True))
        if len(pairs) - len(set(self.paths)) > max(MAX_REPEATED_FRACTION * len(set(self.paths)), 1):
            raise self._unclear("images have several rows with different labels", MULTILABEL)
        is_headed = self._table.keys[column:][:1] == ["tags"]
        if is_headed and any(re.search(r"[\s|;,]", label) for label in labels):
            return MULTILABEL
        if not (lists := tag_lists(labels, labels)):
            return CLASSIFICATION
        if any(re.search(r"[|;]|^\[.*\]$", label) for label in lists):
            return MULTILABEL
        raise self._unclear(f"the label {shown(lists[0])} may be one class or several", CLASSIFICATION, MULTILABEL)

    def _tag_lists(self, column: int) -> list[list[str]]:
        """Splits each cell at |, ; and commas or, if no cell has any and each image has one row, at spaces."""
        is_last = column >= len(self._table.header) - 1 and not (self._chosen and not self._table.header)
        if not is_last:
            self._refuse_extra_cells()
        cells = [",".join(row.cells[column:]) if is_last else row.cell(column) for row in self._rows]
        has_phrases = any(map(TAG_SEPARATORS.search, cells)) or len(set(self.paths)) < len(self.paths)
        has_phrases = has_phrases or any(" " in name for name in self._known)
        lists, lines = [], dict[str, int]()
        for row, cell in zip(self._rows, cells, strict=True):
            text = cell[1:-1] if re.fullmatch(r"\[.*\]|\{.*\}", cell) else cell
            parts = TAG_SEPARATORS.split(text) if has_phrases else re.findall(r"'[^']*'|\S+", text)
            lists.append(tags := [tag for part in parts if (tag := unquoted(part.strip()))])
            for tag in tags:
                lines.setdefault(tag, row.line)
        for tag, line in lines.items():
            if tag not in self._known and MISSING.fullmatch(tag):
                raise self._table.error(line, f"{shown(tag)} marks a missing value; for no tags, leave the cell empty.")
            if is_garbled(tag):
                raise self._table.error(line, f"it has the tag {shown(tag)}, {GARBLED}")
        standard = standard_labels(lines) | {tag: tag for tag in self._known}
        places = {standard[tag]: f"{self._table.path}, line {line}: it" for tag, line in lines.items()}
        check_letter_case(list(places), self._known, places.__getitem__)
        return [[standard[tag] for tag in tags] for tags in lists]

    def _mark(self, row: Row, column: int) -> int:
        if (mark := _as_mark(row.cell(column))) is None:
            found = shown(row.cell(column)) if row.cell(column) else "empty"
            raise self._table.error(row.line, f"column {self._table.describe([column])} is {found}; write 0 or 1.")
        return mark

    def _names_of(self, columns: Sequence[int]) -> list[str]:
        names = [self._table.header[at] for at in columns if at < len(self._table.header)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise self._table.error(self._table.header_line, f"two columns are headed {shown(twice[0])}; rename one.")
        if garbled := list(filter(is_garbled, names)):
            raise self._table.error(self._table.header_line, f"it has the header {shown(garbled[0])}, {GARBLED}")
        return names

    def _refuse_empty(self, columns: Sequence[int]) -> None:
        if empty := [at for at in columns if at < len(self._table.header) and not self._filled(at)]:
            raise self._which_columns(f"the targets, as {self._table.describe(empty)} is empty", columns)

    def _refuse_extra_cells(self) -> None:
        if row := next((row for row in self._rows if len(row.cells) > self._width), None):
            problem = f"it has {len(row.cells)} cells, but the table has {self._width} columns"
            raise self._table.error(row.line, f"{problem}; write 1,5 as 1.5, and quote any text that has a delimiter.")

    def _unclear(self, reason: str, *tasks: str) -> ConvnetError:
        return unclear_task(self._table.path, reason, *tasks)

    def _which_columns(self, content: str, columns: Sequence[int]) -> ConvnetError:
        return self._table.error(
            self._table.header_line or self._rows[0].line,
            f"it is not clear which columns hold {content}; name them with --label-column, separated by commas. The "
            f"columns in question are {self._table.describe(columns)}.",
        )


@functools.lru_cache(64)
def _as_mark(cell: str) -> int | None:
    """Returns the 0 or 1 that a cell stands for, in any spelling."""
    number = number_in(cell)
    return int(number) if number is not None and number in (0, 1) else MARKS.get(cell.lower())
