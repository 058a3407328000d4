"""Turns a file of raw rows into an HDF5 file, by writing the metadata around them. No row is moved."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import h5py
import numpy as np

from convnet.support import atomic, stopping
from convnet.support.errors import ConvnetError

FILENAMES, SKIPPED, REASONS = "filenames", "skipped", "skipped_reasons"


def row_offsets(widths: Mapping[str, int], capacities: Sequence[int]) -> list[int]:
    """Returns where HDF5 will place each layer's rows, in a file with room for that many rows of each."""
    with stopping.postponing_signals(), h5py.File(_NullFile(), "w") as file:
        return [dataset.id.get_offset() for dataset in _create(file, widths, capacities, capacities)[::2]]


def write_around_rows(
    raw: BinaryIO,
    widths: Mapping[str, int],
    rows: Sequence[int],
    capacities: Sequence[int],
    texts: Mapping[str, Sequence[str]],
    attributes: Mapping[str, Any],
) -> None:
    """Completes a file that has each layer's `rows` at its `row_offsets`, and ends after the last of them."""
    expected = row_offsets(widths, capacities)
    with stopping.postponing_signals(), atomic.writing_hdf5(raw, libver=None) as file:
        datasets = _create(file, widths, rows, capacities)
        if [dataset.id.get_offset() for dataset in datasets[::2]] != expected:
            raise ConvnetError(f"HDF5 {h5py.version.hdf5_version} misplaced the features; write .npy instead.")
        for name, lines in texts.items():
            file.create_dataset(name, data=_as_utf8(lines), dtype=h5py.string_dtype())
        for name, value in attributes.items():
            file.attrs[name] = _as_utf8([value])[0] if isinstance(value, str) else value


def _create(
    file: h5py.File, widths: Mapping[str, int], rows: Sequence[int], capacities: Sequence[int]
) -> list[h5py.Dataset]:
    """Allocates the layers without writing to them, and returns them with a spacer between each two.

    A spacer takes up the rows of skipped images, so that the next layer's offset does not depend on them. It has no
    name, so HDF5 frees it when it is closed. Keep it until then, or its space would be used again.
    """
    datasets = []
    for width, count, capacity in zip(widths.values(), rows, capacities, strict=True):
        datasets.append(_allocate(file, (count, width)))
        if len(datasets) < 2 * len(widths) - 1:
            datasets.append(_allocate(file, (capacity - count, width)))
    for name, dataset in zip(widths, datasets[::2], strict=True):
        try:
            file[name] = dataset
        except (ValueError, TypeError, OSError, KeyError):
            raise ConvnetError(
                f"layer '{name}': HDF5 reads its name as a path, which is taken; extract it alone, or rename it."
            ) from None
    return datasets


def _allocate(file: h5py.File, shape: tuple[int, int]) -> h5py.Dataset:
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    space = h5py.h5s.create_simple(shape)
    return h5py.Dataset(h5py.h5d.create(file.id, None, h5py.h5t.IEEE_F32LE, space, settings))


def _as_utf8(lines: Sequence[str]) -> np.ndarray:
    """Returns the lines as an array, with any bytes of a file's name that are not UTF-8 as escapes."""
    if not "".join(lines).isascii():
        lines = [os.fsencode(line).decode(errors="backslashreplace") for line in lines]
    return np.array(lines, h5py.string_dtype())


class _NullFile(io.RawIOBase):
    """Stays empty, whatever is written to it."""

    def seek(self, *_: int) -> int:
        return 0

    def write(self, data: Any) -> int:
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        return 0
