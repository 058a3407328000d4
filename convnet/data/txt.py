"""The rows of a TXT stream: a row of a table of numbers each, joined by id to the other streams."""

import os
from collections.abc import Sequence

import numpy as np

from convnet.config.schema import Config
from convnet.data.rows import Rows
from convnet.data.sizes import frames_per_row
from convnet.errors import ConvnetError
from convnet.layer import Layer
from convnet.tables import headers
from convnet.tables.joining import rows_by_id, rows_by_number
from convnet.tables.numbers import (
    TRUTH_VALUES,
    is_number,
    numbers_in,
    open_numbers,
    skip_numbered_header,
    value_columns,
)
from convnet.tables.reader import Table, is_index_key
from cudamat.runtime.dtypes import FLOAT32


class TxtRows:
    """`others` are the rows of the streams opened before. If the table has a column of ids, it follows their order."""

    dtype = FLOAT32

    def __init__(self, config: Config, layer: Layer, others: Sequence[Rows] = ()) -> None:
        names = layer.config.class_name if layer.has_labels else ()
        words = TRUTH_VALUES | {name: str(index) for index, name in enumerate(names) if not is_number(name)}
        table = open_numbers(config.file_pattern, words)
        skip_numbered_header(table, others[0].count if others and not config.is_sequence else None)
        takes_one = layer.row.size in (1, frames_per_row(config))
        id_column = _id_column(table, config, layer)
        columns = _value_columns(table, config, layer, id_column, takes_one)
        lines = numbers_in(table, columns, np.float32, words)
        if takes_one and table.delimiter == "," and not table.header:
            wanted = "takes one from each line; if the others are ids, add the header row `id,label`"
            lines.require(lines.counts == 1, f"{layer.label} {wanted}")
        self._table, self._lines, self._path = lines.matrix(), lines.numbers, table.path
        self.ids: list[str] | None = None
        if id_column is not None:
            self._join(table, id_column, layer, others)
        self.name = f"'{config.file_pattern}'"
        self.count, self.width = self._table.shape
        self.row_shape = [self.width]

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._table[rows]

    def place(self, row: int) -> str:
        return f"{self._path}, line {self._lines[row]}"

    def _join(self, table: Table, column: int, layer: Layer, others: Sequence[Rows]) -> None:
        ids, lines = [row.cell(column) for row in table], self._lines.tolist()
        is_index = bool(table.header) and is_index_key(table.keys[column])
        keyed = [(other.name, keys) for other in others if (keys := _keys_of(other))]
        if keyed and not (is_index and set(ids) != set(keyed[0][1])):
            order = rows_by_id(table, ids, lines, *keyed[0])
        elif others and not layer.is_input:
            order = rows_by_number(table, ids, lines, others[0].name, is_index)
        else:
            order = None
        if order is None:
            self.ids = ids
        else:
            self._table, self._lines = self._table[order], self._lines[order]


def _keys_of(rows: Rows) -> Sequence[str] | None:
    """Returns what identifies each of a stream's rows: its id, or its file if each file gives one row."""
    keys = getattr(rows, "ids", None) or getattr(rows, "paths", None)
    return keys if keys and len(keys) == rows.count else None


def _id_column(table: Table, config: Config, layer: Layer) -> int | None:
    if config.image_column:
        return table.column(config.image_column)
    values = value_columns(table)
    if len(values) > 1 and (column := table.column_among(headers.IDS)) is not None:
        is_value = len(values) == layer.row.size and is_number(table.sample[0].cell(column))
        return None if is_value else column
    if len(values) > 1 and all(_is_file_name(row.cell(values[0])) for row in table.sample):
        return values[0]
    return 0 if table.header and values[0] else None


def _is_file_name(cell: str) -> bool:
    return not is_number(cell) and os.path.splitext(cell)[1][1:2].isalpha()


def _value_columns(
    table: Table, config: Config, layer: Layer, id_column: int | None, takes_one: bool
) -> list[int] | None:
    """Returns the columns that feed the layer, or None for all. One table may hold both the inputs and the labels."""
    every = value_columns(table)
    values = [at for at in every if at != id_column]
    if config.label_column and not layer.is_input:
        return [table.column(config.label_column)]
    if layer.is_input and len(values) > layer.row.size:
        label = table.column(config.label_column) if config.label_column else headers.label_column(table)
        values = [at for at in values if at != label]
    elif takes_one and table.header and values[1:] and not layer.is_input:
        if (label := headers.label_column(table)) is None and (label := table.column_among(["y"])) is None:
            raise table.error(
                table.header_line,
                f"{layer.label} takes one value from each row; set label_column to one of {table.describe(values)}.",
            )
        values = [label]
    if not values:
        raise ConvnetError(f"{table.path} has only a column of ids; add the values for {layer.label}.")
    return values if table.header or values != every else None
