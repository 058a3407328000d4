"""Writes features, a row per case, into an HDF5 file or into .npy files. See docs/features.md."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

import h5py
import numpy as np

from convnet.errors import ConvnetError
from convnet.files import replacing, replacing_hdf5

FILENAMES, SKIPPED, REASONS = "filenames", "skipped", "skipped_reasons"
SUFFIXES = (".h5", ".hdf5", ".hdf", ".npy")
CHUNK_VALUES = 1 << 18

Skipped = Sequence[tuple[str, str]]  # paths, each with the reason


class FeatureFile(Protocol):
    def append(self, arrays: Sequence[np.ndarray]) -> None:
        """The next rows of each layer."""

    def name_rows(self, paths: Sequence[str], skipped: Skipped) -> None:
        """Once, after the last of them."""


def files_for(output: Path, names: Sequence[str], has_photos: bool) -> list[Path]:
    """All that `writing` replaces."""
    if output.suffix.lower() != ".npy":
        return [output]
    endings = (
        [output.suffix] if len(names) == 1 else [f".{re.sub(r'[^-+.A-Za-z0-9_]', '_', name)}.npy" for name in names]
    )
    if len(set(endings)) < len(endings):
        raise ConvnetError(f"the layers {', '.join(names)} would share a .npy file; write HDF5 instead.")
    return [
        output.with_name(output.stem + ending) for ending in endings + [".filenames.txt", ".skipped.txt"] * has_photos
    ]


def left_from_earlier(output: Path, names: Sequence[str]) -> list[Path]:
    """Other .npy files that share this output's list of filenames."""
    if output.suffix.lower() != ".npy":
        return []
    siblings = output.parent.glob(f"{glob.escape(output.stem)}.*.npy")
    found = [path for path in siblings if not path.with_suffix(".filenames.txt").exists()]
    return sorted({*found, *[output] * output.exists()} - {*files_for(output, names, False)})


@contextlib.contextmanager
def writing(
    output: Path, shapes: Mapping[str, tuple[int, int]], has_photos: bool, may_skip: bool = False
) -> Iterator[FeatureFile]:
    """`shapes` has the most rows and the width, by the layers' names. The files appear only if the block ends well."""
    if output.suffix.lower() == ".npy":
        with replacing(*files_for(output, list(shapes), has_photos)) as files:
            yield _NpyFiles(files, [width for _, width in shapes.values()])
        return
    if has_photos and (taken := {FILENAMES, SKIPPED, REASONS} & shapes.keys()):
        raise ConvnetError(f"layer '{taken.pop()}': the file needs that name for the photos; write .npy instead.")
    with replacing_hdf5(output) as file:
        yield _Hdf5File(file, shapes, may_skip)


class _Hdf5File:
    def __init__(self, file: h5py.File, shapes: Mapping[str, tuple[int, int]], may_skip: bool) -> None:
        self._file, self._rows, self._datasets = file, [0] * len(shapes), []
        for name, (most_rows, width) in shapes.items():
            chunks = (min(max(CHUNK_VALUES // width, 1), most_rows), width) if may_skip else None  # so it can shrink
            try:
                self._datasets.append(file.create_dataset(name, (most_rows, width), np.float32, chunks=chunks))
            except (ValueError, TypeError):
                raise ConvnetError(
                    f"layer '{name}': HDF5 reads its name as a path, which is taken; extract it alone, or rename it."
                ) from None

    def append(self, arrays: Sequence[np.ndarray]) -> None:
        for dataset, first, array in zip(self._datasets, self._rows, arrays, strict=True):
            if len(array):
                dataset[first : first + len(array)] = array.reshape(len(array), -1).astype(np.float32, copy=False)
        self._rows = _counted_on(self._rows, arrays)

    def name_rows(self, paths: Sequence[str], skipped: Skipped) -> None:
        texts = {FILENAMES: paths}
        if skipped:
            texts |= {SKIPPED: [path for path, _ in skipped], REASONS: [reason for _, reason in skipped]}
            for dataset, rows in zip(self._datasets, self._rows, strict=True):
                dataset.resize(rows, axis=0)
        for name, lines in texts.items():
            escaped = [os.fsencode(line).decode(errors="backslashreplace").encode() for line in lines]
            self._file.create_dataset(name, data=escaped, dtype=h5py.string_dtype())


class _NpyFiles:
    def __init__(self, files: Sequence[BinaryIO], widths: Sequence[int]) -> None:
        self._matrices, self._lists, self._widths = files[: len(widths)], files[len(widths) :], widths
        self._rows = [0] * len(widths)
        self._write_headers()

    def append(self, arrays: Sequence[np.ndarray]) -> None:
        for file, array in zip(self._matrices, arrays, strict=True):
            file.write(np.ascontiguousarray(array, "<f4").ravel().data)
        self._rows = _counted_on(self._rows, arrays)
        self._write_headers()

    def name_rows(self, paths: Sequence[str], skipped: Skipped) -> None:
        for file, lines in zip(self._lists, (paths, map("\t".join, skipped)), strict=True):
            file.writelines(os.fsencode(line.replace("\n", "\\n").replace("\r", "\\r")) + b"\n" for line in lines)

    def _write_headers(self) -> None:
        """NumPy pads a header so that its first axis can grow in place."""
        for file, rows, width in zip(self._matrices, self._rows, self._widths, strict=True):
            file.seek(0)
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)


def _counted_on(rows: Sequence[int], arrays: Sequence[np.ndarray]) -> list[int]:
    return [count + len(array) for count, array in zip(rows, arrays, strict=True)]
