"""What each type of stream provides."""

from typing import NamedTuple, Protocol

import numpy as np

from cudamat.runtime.dtypes import DType


class Chunk(NamedTuple):
    """One reading of a chunk, with random numbers of its own: of all its rows, or of those at these rising `positions`."""

    number: int = 0
    positions: np.ndarray | None = None


FIRST_CHUNK = Chunk()


class Rows(Protocol):
    """They have `read(rows)`, which gives a flat array for each, or else `decode(rows, chunk)`: see `Stream.read`.

    Some also have `read_into(values, rows)`; `image_size`, where they know better than the config; `is_random`, if a
    row differs from turn to turn; `location(row)`, which says where a user finds it; `paths`, of the files that they
    decode; and `close()`.
    """

    name: str
    count: int
    width: int
    row_shape: list[int]
    dtype: DType


def location_of(rows: Rows, row: int) -> str:
    return rows.location(row) if hasattr(rows, "location") else f"row {row} (from 0) of {rows.name}"
