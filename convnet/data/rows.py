"""What each type of stream provides."""

from typing import NamedTuple, Protocol

import numpy as np

from cudamat.runtime.dtypes import DType


class Turn(NamedTuple):
    """One reading of a chunk, with random numbers of its own: of all its rows, or of those at these rising `places`."""

    number: int = 0
    places: np.ndarray | None = None


FIRST_TURN = Turn()


class Rows(Protocol):
    """They have `read(rows)`, which gives a flat array for each, or else `decode(rows, turn)`: see `Stream.read`.

    Some also have `read_into(values, rows)`; `image_size`, where they know better than the config; `is_random`, if a
    row differs from turn to turn; `place(row)`, which says where a user finds it; `paths`, of the files that they
    decode; and `close()`.
    """

    name: str
    count: int
    width: int
    row_shape: list[int]
    dtype: DType


def place_of(rows: Rows, row: int) -> str:
    return rows.place(row) if hasattr(rows, "place") else f"row {row} (from 0) of {rows.name}"
