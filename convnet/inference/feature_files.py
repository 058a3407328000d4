"""Writes features, a row per sample, into an HDF5 file or into .npy files. See docs/features.md."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

import h5py
import numpy as np

from convnet.support import provenance
from convnet.support.atomic import remove_abandoned_partials
from convnet.support.errors import ConvnetError
from convnet.support.notices import note
from convnet.support.overwrite_guard import Inputs, OverwriteGuard

FILENAMES, SKIPPED, REASONS = "filenames", "skipped", "skipped_reasons"
SUFFIXES = (".h5", ".hdf5", ".hdf", ".npy")
LIST_SUFFIXES = (".filenames.txt", ".skipped.txt")
CHUNK_VALUES = 1 << 18

Skipped = Sequence[tuple[str, str]]  # paths, each with the reason


class FeatureFile(Protocol):
    def append(self, arrays: Sequence[np.ndarray]) -> None:
        """Writes the next rows of each layer."""

    def name_rows(self, paths: Sequence[str], skipped: Skipped) -> None:
        """Writes each row's path, and the skipped images. Call it once, after the last rows."""


def files_for(output: Path, names: Sequence[str], has_images: bool) -> list[Path]:
    """Returns the files that make up the output."""
    if not _is_npy(output):
        return [output]
    suffixes = (
        [output.suffix] if len(names) == 1 else [f".{re.sub(r'[^-+.A-Za-z0-9_]', '_', name)}.npy" for name in names]
    )
    if len(set(suffixes)) < len(suffixes):
        raise ConvnetError(f"the layers {', '.join(names)} would share a .npy file; write HDF5 instead.")
    return [output.with_name(output.stem + suffix) for suffix in [*suffixes, *LIST_SUFFIXES * has_images]]


class FeatureOutput:
    """Writes the files of an extraction. Create it before the work starts, so that a refusal comes early.

    `images` is None for rows that have no names. All .npy files of an output share one list of names, so those that an
    earlier run wrote for other layers stay only while that list still holds for them.
    """

    def __init__(
        self, path: Path, layers: Sequence[str], images: Sequence[str] | None, overwrite: bool, inputs: Inputs
    ) -> None:
        self._path, has_images = path, images is not None
        if has_images and not _is_npy(path) and (taken := {FILENAMES, SKIPPED, REASONS} & {*layers}):
            raise ConvnetError(f"layer '{taken.pop()}': the file needs that name for the images; write .npy instead.")
        paths, group = files_for(path, layers, has_images), path.name * _is_npy(path)
        self.guard = OverwriteGuard("extract", paths, overwrite, inputs, group)
        self._lists = [path.with_name(path.stem + suffix) for suffix in LIST_SUFFIXES]
        if self._left_over():
            skipped_before = {line.partition(b"\t")[0] for line in _lines_in(self._lists[1])}
            self._outdated_by([line for line in map(_line, images or ()) if line not in skipped_before])

    @contextlib.contextmanager
    def writing(self, shapes: Mapping[str, tuple[int, int]], may_skip: bool = False) -> Iterator[FeatureFile]:
        """Opens the output, which appears only if the block succeeds. `shapes` has each layer's largest shape."""
        if not _is_npy(self._path):
            with self.guard.replacing_hdf5() as file:
                yield _Hdf5File(file, shapes, may_skip)
            return
        for suffix in ("npy", *(suffix[1:] for suffix in LIST_SUFFIXES)):
            remove_abandoned_partials(self._path.parent, f"{self._path.stem}.", suffix)
        with self.guard.replacing() as files:
            yield (written := _NpyFiles(files, [width for _, width in shapes.values()]))
            outdated = self._outdated_by(map(_line, written.row_names))
        for path in outdated:
            provenance.remove(path)
            note(f"Removed {path}, which an earlier run wrote for other rows.")

    def _left_over(self) -> list[Path]:
        if not _is_npy(self._path):
            return []
        arrays = sorted(self._path.parent.glob(f"{glob.escape(self._path.stem)}.*.npy"))
        return [*filter(self.guard.is_left_over, [self._path, *arrays, *self._lists])]

    def _outdated_by(self, row_names: Iterable[bytes]) -> list[Path]:
        """Returns the earlier files that these rows would no longer match. Without --overwrite, it refuses any."""
        if not (left_over := self._left_over()) or _lines_in(self._lists[0]) == [*row_names]:
            return []
        if not self.guard.overwrite:
            raise self.guard.refusal(
                f"{left_over[0]} is part of the output {self._path}, but an earlier run wrote it for other rows, so "
                "it would be removed"
            )
        return left_over


def _is_npy(output: Path) -> bool:
    return output.suffix.lower() == ".npy"


def _line(text: str) -> bytes:
    return os.fsencode(text.replace("\n", "\\n").replace("\r", "\\r"))


def _lines_in(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.is_file() else []


class _Hdf5File:
    def __init__(self, file: h5py.File, shapes: Mapping[str, tuple[int, int]], may_skip: bool) -> None:
        self._file, self._rows, self._datasets = file, [0] * len(shapes), []
        for name, (max_rows, width) in shapes.items():
            # Only a chunked dataset can shrink after images are skipped.
            chunks = (min(max(CHUNK_VALUES // width, 1), max_rows), width) if may_skip else None
            try:
                self._datasets.append(file.create_dataset(name, (max_rows, width), np.float32, chunks=chunks))
            except (ValueError, TypeError):
                raise ConvnetError(
                    f"layer '{name}': HDF5 reads its name as a path, which is taken; extract it alone, or rename it."
                ) from None

    def append(self, arrays: Sequence[np.ndarray]) -> None:
        for dataset, first, array in zip(self._datasets, self._rows, arrays, strict=True):
            if len(array):
                dataset[first : first + len(array)] = array.reshape(len(array), -1).astype(np.float32, copy=False)
        self._rows = _add_counts(self._rows, arrays)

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
        self.row_names: Sequence[str] = ()
        self._write_headers()

    def append(self, arrays: Sequence[np.ndarray]) -> None:
        for file, array in zip(self._matrices, arrays, strict=True):
            file.write(np.ascontiguousarray(array, "<f4").ravel().data)
        self._rows = _add_counts(self._rows, arrays)
        self._write_headers()

    def name_rows(self, paths: Sequence[str], skipped: Skipped) -> None:
        self.row_names = paths
        for file, lines in zip(self._lists, (paths, map("\t".join, skipped)), strict=True):
            file.writelines(_line(line) + b"\n" for line in lines)

    def _write_headers(self) -> None:
        """Rewrites the headers. NumPy pads a header so that its first axis can grow in place."""
        for file, rows, width in zip(self._matrices, self._rows, self._widths, strict=True):
            file.seek(0)
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)


def _add_counts(rows: Sequence[int], arrays: Sequence[np.ndarray]) -> list[int]:
    return [count + len(array) for count, array in zip(rows, arrays, strict=True)]
