"""Reads the rows of a TXT stream from a table of numbers, joined by id to the other streams."""

from collections.abc import Sequence

import numpy as np

from convnet.data.rows import Rows
from convnet.data.sizes import frames_per_row
from convnet.data.tables import headers
from convnet.data.tables.joining import Ids
from convnet.data.tables.locating import ids_of_path
from convnet.data.tables.numbers import (
    TRUTH_VALUES,
    Words,
    is_number,
    numbers_in,
    open_numbers,
    skip_numbered_header,
    value_columns,
)
from convnet.data.tables.reader import MAX_COLUMNS, Table
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError
from cudamat.runtime.dtypes import FLOAT32


class TxtRows:
    """Holds a table in memory. If it has ids, its rows follow the order of `others`, the streams opened before."""

    dtype = FLOAT32

    def __init__(self, config: schema.DataStreamConfig, layer: Layer, others: Sequence[Rows] = ()) -> None:
        names = layer.config.class_name if layer.has_labels else ()
        words = TRUTH_VALUES | {name: str(index) for index, name in enumerate(names) if not is_number(name)}
        remedy = f" If it has class names, list them as the class_name fields of {layer.label}." * layer.has_labels
        table = open_numbers(config.file_pattern, words, remedy)
        skip_numbered_header(table, others[0].count if others and not config.is_sequence else None)
        width = max(layer.row.size // frames_per_row(config), 1)  # the values that the layer takes from each row
        keyed = next(((other.name, keys) for other in others if (keys := _keys_of(other))), None)
        id_column = _id_column(table, config, width, words, keyed[1] if keyed else ())
        columns = _value_columns(table, config, layer, id_column, width, words)
        lines = numbers_in(table, columns, np.float32, words, remedy)
        if width == 1 and table.delimiter == "," and not table.header:
            wanted = "takes one from each line; if the others are ids, add the header row `id,label`"
            lines.require(lines.counts == 1, f"{layer.label} {wanted}")
        self._table, self._lines, self._path = lines.matrix(), lines.numbers, table.path
        self.ids: list[str] | None = None
        if id_column is not None:
            ids, order = Ids(table, id_column), None
            is_index = table.is_index(id_column) and all(map(is_number, ids.cells))
            if keyed and not (is_index and set(ids.cells) != set(keyed[1])):
                order = ids.by_key(*keyed)
            elif others and not layer.is_input:
                order = ids.by_number(others[0].name, is_index)
            if order is None:
                self.ids = ids.cells
            else:
                self._table, self._lines = self._table[order], self._lines[order]
        self.name = f"'{config.file_pattern}'"
        self.count, self.width = self._table.shape
        self.row_shape = [self.width]

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._table[rows]

    def location(self, row: int) -> str:
        return f"{self._path}, line {self._lines[row]}"


def _keys_of(rows: Rows) -> Sequence[str] | None:
    """Returns what identifies each of a stream's rows: its id, or its file if each file gives one row."""
    keys = getattr(rows, "ids", None) or getattr(rows, "paths", None)
    return keys if keys and len(keys) == rows.count else None


def _id_column(
    table: Table, config: schema.DataStreamConfig, width: int, words: Words, keys: Sequence[str]
) -> int | None:
    """Returns the column that is chosen or looks like ids, or else the index. `keys` are those of another stream."""
    if config.image_column:
        return table.column(config.image_column)
    values, found = value_columns(table), table.columns_headed(headers.IDS)
    index = 0 if table.header and values[0] else None
    if len(values) <= width:  # Every column of numbers is needed.
        return next((at for at in found if values[1:] and not is_number(table.sample[0].cell(at))), index)
    labels = [table.column(config.label_column)] if config.label_column else table.columns_headed(headers.LABELS)[:1]
    cells = {at: {row.cell(at) for row in table.sample} for at in [*found, *values[:MAX_COLUMNS], values[-1]]}
    varied = [at for at in cells if at not in labels and 2 * len(cells[at]) > len(table.sample)]
    likely = [at for at in varied if all(_is_text(cell, words) for cell in cells[at])]
    if table.header and values[0] in varied and headers.ENDS_IN_ID.search(table.header[values[0]]):
        likely.append(values[0])
    found += [at for at in (values[0], values[-1]) if at in likely and len(cells[at]) == len(table.sample) > 1]
    # A column that names the other stream's rows comes first.
    if keys and len({*found, *likely}) > len(found[:1]):
        names = {name for key in keys for name in ids_of_path(key, 1)}
        found[:0] = [at for at in found + likely if any(ids_of_path(cell, 1)[0] in names for cell in cells[at])]
    return found[0] if found else index


def _is_text(cell: str, words: Words) -> bool:
    return cell not in words and not is_number(cell)


def _value_columns(
    table: Table, config: schema.DataStreamConfig, layer: Layer, id_column: int | None, width: int, words: Words
) -> list[int] | None:
    """Returns the columns that feed the layer, or None for all. One table may hold both the inputs and the labels."""
    every = value_columns(table)
    values = [at for at in every if at != id_column]
    if table.header and len(values) > width and not layer.has_labels:  # Columns of notes are ignored.
        values = [at for at in values if not all(_is_text(row.cell(at), words) for row in table.sample)] or values
    labels = [table.column(config.label_column)] if config.label_column else table.columns_headed(headers.LABELS)[:1]
    if layer.is_input:
        values = [at for at in values if at not in labels] if len(values) > width else values
    elif config.label_column or (width == 1 and table.header and values[1:]):
        if not (labels := labels or table.columns_headed(["y"])):
            problem = f"{layer.label} takes one value from each row; set label_column to one of"
            raise table.error(table.header_line, f"{problem} {table.describe(values)}.")
        values = labels
    if not values:
        raise ConvnetError(f"{table.path} has only a column of ids; add the values for {layer.label}.")
    return values if table.header or values != every else None
