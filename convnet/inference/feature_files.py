"""Writes features, a row per sample, into an HDF5 file or into .npy files. See docs/guides/features.md."""

import contextlib
import functools
import glob
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from convnet.inference import feature_hdf5
from convnet.inference.feature_hdf5 import FILENAMES, REASONS, SKIPPED
from convnet.inference.feature_record import FORMAT_VERSION, Record
from convnet.inference.saved_rows import Job, Layout, SavedRows, saving_rows
from convnet.support import atomic, provenance
from convnet.support.errors import ConvnetError
from convnet.support.notices import note
from convnet.support.overwrite_guard import Inputs, OverwriteGuard

SUFFIXES = (".h5", ".hdf5", ".hdf", ".npy")
LIST_SUFFIXES = (".filenames.txt", ".skipped.txt")
RECORD_SUFFIX = ".provenance.json"

Skipped = Sequence[tuple[str, str]]  # paths, each with the reason


def layer_files(output: Path, names: Sequence[str]) -> list[Path]:
    """Returns the files that hold the layers' rows."""
    if not _is_npy(output):
        return [output]
    suffixes = (
        [output.suffix] if len(names) == 1 else [f".{re.sub(r'[^-+.A-Za-z0-9_]', '_', name)}.npy" for name in names]
    )
    if len(set(suffixes)) < len(suffixes):
        raise ConvnetError(f"the layers {', '.join(names)} would share a .npy file; write HDF5 instead.")
    return [output.with_name(output.stem + suffix) for suffix in suffixes]


class FeatureOutput:
    """Writes the files of an extraction. Create it before the work starts, so that a refusal comes early.

    `images` is None for rows that have no names. All .npy files of an output share one list of names, so those that an
    earlier run wrote for other layers stay only while that list still holds for them.
    """

    def __init__(
        self, path: Path, widths: Mapping[str, int], images: Sequence[str] | None, overwrite: bool, inputs: Inputs
    ) -> None:
        self._path, self._widths, self._has_images = path, widths, images is not None
        if self._has_images and not _is_npy(path) and (taken := {FILENAMES, SKIPPED, REASONS} & {*widths}):
            raise ConvnetError(f"layer '{taken.pop()}': the file needs that name for the images; write .npy instead.")
        self._layer_files = layer_files(path, list(widths))
        *self._lists, self._records = (path.with_name(path.stem + own) for own in (*LIST_SUFFIXES, RECORD_SUFFIX))
        beside = [*self._lists * self._has_images, self._records] * _is_npy(path)
        self.guard = OverwriteGuard("extract", self._layer_files + beside, overwrite, inputs, path.name * _is_npy(path))
        if self.left_over():
            skipped_before = {line.partition(b"\t")[0] for line in _lines_in(self._lists[1])}
            self._outdated_by([line for line in _text(images or ()).splitlines() if line not in skipped_before])

    @contextlib.contextmanager
    def saving(self, job: Job, capacities: Sequence[int]) -> Iterator[SavedRows]:
        """Yields the rows of the unfinished output, with room for so many of each layer. End it with `publish`."""
        widths = list(self._widths.values())
        if _is_npy(self._path):
            layout = Layout(range(len(widths)), widths, lambda _: [len(_npy_header(0, width)) for width in widths])
        else:
            layout = Layout([0] * len(widths), widths, functools.partial(feature_hdf5.row_offsets, self._widths))
        with atomic.reporting_errors(self._path), saving_rows(self._path, job, layout, capacities) as saved:
            for path in self.guard.paths if _is_npy(self._path) else ():
                atomic.check_can_replace(path)
            yield saved

    def publish(self, saved: SavedRows, record: Record, names: Sequence[str] = (), skipped: Skipped = ()) -> None:
        """Completes the files around the saved rows, and gives them their names. `names` has each row's image."""
        begun = saved.finish()
        (self._publish_npy if _is_npy(self._path) else self._publish_hdf5)(begun, saved, record, names, skipped)

    def left_over(self) -> list[Path]:
        """Returns the files of this output that an earlier run wrote, and that this run does not write."""
        if not _is_npy(self._path):
            return []
        arrays = sorted(self._path.parent.glob(f"{glob.escape(self._path.stem)}.*.npy"))
        return [*filter(self.guard.is_left_over, [self._path, *arrays, *self._lists])]

    def _publish_hdf5(
        self, begun: Sequence[Path], saved: SavedRows, record: Record, names: Sequence[str], skipped: Skipped
    ) -> None:
        texts = {FILENAMES: names} if self._has_images else {}
        if skipped:
            texts |= {SKIPPED: [path for path, _ in skipped], REASONS: [reason for _, reason in skipped]}
        attributes = {name: json.dumps(own) if isinstance(own, list | dict) else own for name, own in record.items()}
        with self.guard.replacing(begun) as (raw,):
            feature_hdf5.write_around_rows(raw, self._widths, saved.writer.rows, saved.capacities, texts, attributes)

    def _publish_npy(
        self, begun: Sequence[Path], saved: SavedRows, record: Record, names: Sequence[str], skipped: Skipped
    ) -> None:
        for suffix in (".npy", *LIST_SUFFIXES, RECORD_SUFFIX):
            atomic.remove_abandoned_partials(self._path.parent, f"{self._path.stem}.", suffix[1:])
        lists = [_text(names), _text(["\t".join(pair) for pair in skipped])]
        outdated = self._outdated_by(lists[0].splitlines()) if self.left_over() else []
        with self.guard.replacing(begun) as files:
            headers = map(_npy_header, saved.writer.rows, self._widths.values())
            for file, data in zip(files[:-1], [*headers, *lists * self._has_images], strict=True):
                file.write(data)
            self._write_records(files[-1], record, outdated)
        for path in outdated:
            provenance.remove(path)
            note(f"Removed {path}, which an earlier run wrote for other rows.")

    def _write_records(self, file: BinaryIO, record: Record, outdated: Sequence[Path]) -> None:
        """Writes this run's record for each of its layers, and keeps the records of earlier files that stay."""
        records = {name: own for name, own in self._earlier_records() if self._path.with_name(name) not in outdated}
        for layer, path in zip(self._widths, self._layer_files, strict=True):
            records[path.name] = record | {"layers": [layer]}
        file.write(json.dumps({"format_version": FORMAT_VERSION, "files": records}, indent=2).encode() + b"\n")
        if not self._records.exists():
            with contextlib.suppress(OSError):  # The record of private features is private too.
                shutil.copymode(self._layer_files[0], file.name)

    def _earlier_records(self) -> Iterator[tuple[str, Record]]:
        """Yields the records of the files that are still as this output's earlier runs wrote them."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            earlier = json.loads(self._records.read_bytes())
            for name, record in earlier["files"].items() if earlier["format_version"] == FORMAT_VERSION else ():
                origin = provenance.read(path := self._path.with_name(name))
                is_own = origin and path.is_file() and (origin.name, origin.group) == (name, self._path.name)
                if origin and is_own and origin.fingerprint == provenance.fingerprint(path):
                    yield name, record
                elif path.is_file() and path not in self._layer_files:
                    note(f"{path} was changed or copied since it was written, so {self._records} no longer lists it.")

    def _outdated_by(self, row_names: Iterable[bytes]) -> list[Path]:
        """Returns the earlier files that these rows would no longer match. Without --overwrite, it refuses any."""
        if not (left_over := self.left_over()) or _lines_in(self._lists[0]) == [*row_names]:
            return []
        if not self.guard.overwrite:
            raise self.guard.refusal(
                f"{left_over[0]} is part of the output {self._path}, but an earlier run wrote it for other rows, so "
                "it would be removed"
            )
        return left_over


def _is_npy(output: Path) -> bool:
    return output.suffix.lower() == ".npy"


def _npy_header(rows: int, width: int) -> bytes:
    """Returns a matrix's header. NumPy pads it, so that its length does not depend on the number of rows."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
    return header.getvalue()


def _text(lines: Sequence[str]) -> bytes:
    """Returns the lines, with any line breaks inside them escaped."""
    text = "\n".join([*lines, ""])
    if text.count("\n") > len(lines):
        text = "".join(line.replace("\n", "\\n") + "\n" for line in lines)
    return os.fsencode(text.replace("\r", "\\r"))


def _lines_in(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.is_file() else []
