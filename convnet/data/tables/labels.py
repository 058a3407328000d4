"""Finds the column of a table of images that has their labels."""

import itertools
from collections.abc import Collection, Sequence

from convnet.data.folders import split_of
from convnet.data.tables import headers
from convnet.data.tables.classes import number_in
from convnet.data.tables.file_lists import FileList
from convnet.data.tables.reader import Row, Table, most_common_width, shown
from convnet.support.errors import ConvnetError

MIN_ONE_HOT_ROWS = 10  # After this many one-hot rows, a row that is not one-hot is a mistake.
MARKS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_KNOWN_KEYS = {*headers.IMAGES, *headers.LABELS}


def labels_of(files: FileList, rows: Sequence[Row], choice: str = "") -> list[str]:
    """Returns each row's label as it is written. `choice` names their column, which is otherwise detected."""
    table = files.table
    width = len(table.header) or most_common_width(rows)
    others = [at for at in range(max(width, 2)) if at != files.column]
    if choice:
        if (column := table.column(choice)) == files.column:
            raise ConvnetError(f"{table.path}: column {table.describe([column])} has the images, not their labels.")
    elif names := _one_hot_labels(table, rows, others):
        return names
    elif _are_words_of_one_label(files, rows):
        column, rows = 1, [Row(line, [cells[0], " ".join(cells[1:])]) for line, cells in rows]
    else:
        column = _detected_column(table, rows, others)
    width = max(width, column + 1)
    if (table.header or not choice) and (row := next((row for row in rows if len(row.cells) > width), None)):
        rest = shown(table.delimiter.join(row.cells[column:]))
        raise table.error(row.line, f"{rest} is more than one column; quote it, or remove the extra cell.")
    labels = [row.cell(column) for row in rows]
    if not choice and _are_splits(set(labels)):
        raise _which_column(table, rows, "its labels are the splits of a data set, not classes", [column])
    if not choice and table.keys[column:][:1] == ["tags"] and any(" " in label for label in labels):
        raise _which_column(table, rows, "its labels are lists of tags, but an image has one class", [column])
    return labels


def _one_hot_labels(table: Table, rows: Sequence[Row], others: list[int]) -> list[str] | None:
    """Returns the header of each row's 1, if the table has a column of 0 and 1 for each class, as Roboflow's have."""
    if not table.header or table.columns_headed(headers.LABELS):
        return None
    columns = [at for at in others if at < len(table.header) and may_be_labels(table, at, is_alone=False)]
    marked: list[str] = []
    for row in rows:
        marks = [MARKS.get(row.cell(at).lower()) for at in columns]
        if len(columns) < 2 or marks.count(1) != 1 or None in marks:
            if len(marked) < MIN_ONE_HOT_ROWS:
                return None
            raise table.error(
                row.line,
                f"an image has one class, so exactly one of the columns {table.describe(columns)} must be 1, and the "
                "others 0. For several classes at once, train with --task multilabel.",
            )
        marked.append(table.header[columns[marks.index(1)]])
    return marked


def may_be_labels(table: Table, column: int, is_alone: bool) -> bool:
    key = headers.key_of(table.header[column])
    is_metadata = headers.METADATA.fullmatch(key) and not is_alone
    return not (table.is_index(column) or headers.NEVER_LABELS.fullmatch(key) or is_metadata)


def _are_words_of_one_label(files: FileList, rows: Sequence[Row]) -> bool:
    """Returns whether all that follows the path is the label, as in `rex.jpg big dog`, and not several columns."""
    table = files.table
    is_prose = any(first + second in _KNOWN_KEYS for first, second in itertools.pairwise(table.keys))  # "file name"
    has_columns = table.header[2:] and table.columns_headed(headers.LABELS) and not is_prose
    if table.delimiter != " " or files.column or has_columns:
        return False
    rests = {tuple(row.cells[1:]) for row in rows}
    if len(widths := set(map(len, rests))) > 1 or widths.pop() < 2:
        return True
    words = [set(column) for column in zip(*rests, strict=True)]
    are_numbers = [all(number_in(word) is not None for word in column) for column in words]
    varying = [at for at, column in enumerate(words) if len(column) > 1]
    are_independent = len(varying) > 1 and len(rests) >= sum(len(words[at]) for at in varying)
    has_measurement = len(rests) > 2 and any(are_numbers[at] and len(words[at]) == len(rows) for at in varying)
    return not (all(are_numbers) or are_independent or has_measurement)


def _detected_column(table: Table, rows: Sequence[Row], others: list[int]) -> int:
    """Narrows the `others` down by their headers, and then to the one whose content could be classes."""
    keys = table.keys
    likely = [at for at in table.columns_headed(headers.LABELS) if at in others]
    if likely and keys[likely[0]] in ("label", "labels"):
        return likely[0]
    if not likely and not keys[others[-1] :]:
        likely = others
    elif not likely:
        likely = [at for at in others if may_be_labels(table, at, is_alone=not others[1:])]
    if not likely:
        raise _which_column(table, rows, "no column is headed as labels", others)
    if not likely[1:]:
        return likely[0]
    contents = {at: {row.cell(at) for row in rows} for at in likely}
    likely = [at for at in likely if contents[at] != {""}] or likely[:1]
    if likely[1:]:
        likely = [at for at in likely if 1 < len(contents[at]) < len(rows) and not _are_splits(contents[at])]
    # A class's number and its name are two columns that group the rows alike.
    groups = len({tuple(map(row.cell, likely)) for row in rows})
    if not likely or any(len(contents[at]) != groups for at in likely):
        raise _which_column(table, rows, "more than one column could hold the labels", likely or others)
    return likely[0]


def _are_splits(cells: Collection[str]) -> bool:
    return all(map(split_of, cells)) and len(set(map(split_of, cells))) > 1


def _which_column(table: Table, rows: Sequence[Row], problem: str, columns: list[int]) -> ConvnetError:
    remedy = ", or quote a label that has spaces" * (table.delimiter == " ")
    return table.error(
        table.header_line or rows[0].line,
        f"{problem}; name the labels' column with --label-column, or with label_column in a data config{remedy}. "
        f"The columns in question are {table.describe(columns)}.",
    )
