"""Defines what each type of stream provides."""

from typing import NamedTuple, Protocol

import numpy as np

from cudamat.runtime.dtypes import DType


class Chunk(NamedTuple):
    """Identifies one read of a chunk, whose `number` seeds the random augmentation.

    `positions` lists, in ascending order, which of the chunk's rows are read. None means all of them.
    """

    number: int = 0
    positions: np.ndarray | None = None


FIRST_CHUNK = Chunk()


class Rows(Protocol):
    """Describes the rows of a stream. Each row is one sample, flattened to `width` values.

    A stored stream has `read(rows)`, and a decoded one has `decode(rows, chunk)`: see `Stream.read`. These members are
    optional: `read_into(values, rows)`; `image_size`, which overrides the config's; `is_random`, if a row differs from
    chunk to chunk; `location(row)`, which tells a user where to find a row; `paths`, of the files to decode;
    `digests()`, of decoded rows that have no files; `keep(rows)`, which drops all other decoded rows; and `close()`.
    """

    name: str
    count: int
    width: int
    row_shape: list[int]
    dtype: DType


def location_of(rows: Rows, row: int) -> str:
    return rows.location(row) if hasattr(rows, "location") else f"row {row} (from 0) of {rows.name}"
