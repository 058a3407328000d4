"""Splits a dataset into the rows to train on and those that are held out for validation."""

import contextlib
import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from convnet.data.images.box_rows import BoxRows
from convnet.data.rows import Rows, location_of
from convnet.data.streams.stream import Stream
from convnet.formats.pbtxt import schema
from convnet.support.errors import ConvnetError
from convnet.support.seeds import generator_for

COMPARED_BYTES = 4096  # from the middle of each file
MAX_COMPARED_ROW_BYTES = 1 << 32  # Larger arrays are not searched for duplicates, which would delay the start.
BLOCK_BYTES = 1 << 24


class KeptRows:
    """Presents some of a stream's rows. It has the optional members that those have, except `read_into`."""

    def __init__(self, rows: Rows, kept: np.ndarray) -> None:
        self._rows, self._kept, self.count = rows, kept, len(kept)
        self.name, self.width, self.row_shape, self.dtype = rows.name, rows.width, rows.row_shape, rows.dtype

    def __getattr__(self, name: str) -> Any:
        if name == "read_into" or name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._rows, name)
        if name in ("read", "decode"):
            return lambda rows, *chunk: member(self._kept[rows], *chunk)
        return [member[row] for row in self._kept] if name == "paths" else member

    def location(self, row: int) -> str:
        return location_of(self._rows, self._kept[row])


def keep_part(
    inputs: Sequence[Stream], targets: Sequence[Stream], count: int, config: schema.DatasetConfig, seed: int
) -> int:
    """Leaves the streams with the config's part of their first `count` rows, and returns how many rows that is."""
    fraction = config.hold_out
    if not 0 < fraction < 1:
        raise ConvnetError(f"hold_out is {fraction:g}; it must be at least 0, and below 1.")
    for stream in (*inputs, *targets):
        shares_files = hasattr(stream.rows, "paths") and len(stream.rows.paths) != stream.rows.count
        if stream.config.is_sequence or shares_files or isinstance(stream.rows, BoxRows):
            raise ConvnetError(
                f"no part of {stream.rows.name} can be held out; give validation data, or --hold-out 0 to do without."
            )
    held = held_out(_identities(inputs[0].rows, count), _strata(targets, count, fraction), fraction, seed)
    if not held.any():
        raise ConvnetError(
            f"its {count} samples are too few, or too alike, to hold any out for validation; add more, give validation "
            "data, or give --hold-out 0 to do without."
        )
    kept = np.flatnonzero(held == config.is_held_out)
    for stream in (*inputs, *targets):
        if hasattr(stream.rows, "keep"):
            stream.rows.keep(kept)
        else:
            stream.rows = KeptRows(stream.rows, kept)
    return len(kept)


def held_out(identities: Sequence[Hashable], strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Returns whether each row is held out. Rows of one identity stay together, and each stratum keeps some.

    Rounding is carried from stratum to stratum, so that many small ones still give up the fraction in all.
    """
    first_rows: dict[Hashable, int] = {}
    leaders = np.array([first_rows.setdefault(identity, row) for row, identity in enumerate(identities)])
    shuffled = generator_for(seed, "hold out").permutation(np.unique(leaders))
    ordered = shuffled[np.argsort(strata[shuffled], kind="stable")]
    is_held, owed = np.zeros(len(leaders), bool), 0.0
    for members in np.split(ordered, np.flatnonzero(np.diff(strata[ordered])) + 1):
        owed += fraction * len(members)
        is_large = 2 * fraction * len(members) >= 1 or not is_held.any()
        taken = min(max(round(owed), int(is_large)), len(members) - 1)
        is_held[members[:taken]], owed = True, owed - taken
    return is_held[leaders]


def _strata(targets: Sequence[Stream], count: int, fraction: float) -> np.ndarray:
    """Returns each row's class, its rarest tag, or the quantile of its first value. Masks are all one stratum."""
    stream = targets[0] if targets else None
    if stream is None or hasattr(stream.rows, "decode") or count * stream.row_bytes > 16 * BLOCK_BYTES:
        return np.zeros(count, np.int64)
    values = stream.read(np.arange(count))[0]
    if stream.indices:
        return values[:, 0].astype(np.int64) if stream.rows.width == 1 else np.zeros(count, np.int64)
    if np.isin(values, (0, 1)).all():
        return np.where(values.any(axis=1), np.where(values > 0, values.sum(axis=0), np.inf).argmin(axis=1), -1)
    quantiles = max(int(min(fraction, 1 - fraction) * count), 1)
    return np.argsort(np.argsort(values[:, 0], kind="stable")) * quantiles // count


def _identities(rows: Rows, count: int) -> Sequence[Hashable]:
    """Returns a value for each row, which copies of one file or one image share."""
    if hasattr(rows, "digests"):
        return rows.digests()[:count]
    if hasattr(rows, "paths"):
        return file_identities(rows.paths[:count])
    if count * (row_bytes := rows.width * rows.dtype.itemsize) > MAX_COMPARED_ROW_BYTES:
        return range(count)
    blocks = np.array_split(np.arange(count), min(count * row_bytes // BLOCK_BYTES + 1, count))
    return [hashlib.sha256(row.tobytes()).digest() for block in blocks for row in rows.read(block)]  # type: ignore[attr-defined]


def file_identities(paths: Sequence[str]) -> list[Hashable]:
    """Compares files by size, then by a part of their bytes, and only then by all, so that few are read in full."""
    identities: list[Hashable] = [_size(path) for path in paths]
    for is_whole in (False, True):
        counts = Counter(identities)
        for row, (path, identity) in enumerate(zip(paths, identities, strict=True)):
            if counts[identity] > 1 and not isinstance(identity, bytes | str):
                identities[row] = _compared(path, is_whole)
    return identities


def _size(path: str) -> Hashable:
    with contextlib.suppress(OSError):  # Decoding reports the file, or skips it on request.
        return os.stat(path).st_size if os.path.isfile(path) else path
    return path


def _compared(path: str, is_whole: bool) -> Hashable:
    """Returns a digest of the whole file, or a pair of its size and a digest of its middle."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        if is_whole or (size := os.fstat(file.fileno()).st_size) <= COMPARED_BYTES:
            return hashlib.sha256(file.read()).digest()
        file.seek((size - COMPARED_BYTES) // 2)
        return size, hashlib.sha256(file.read(COMPARED_BYTES)).digest()
    return path
