"""Lets a command replace only its own earlier output, unless the user gives --overwrite."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import h5py

from convnet.support import atomic, provenance
from convnet.support.errors import ConvnetError
from convnet.support.hdf5 import open_hdf5, translating_hdf5_errors

Inputs = Iterable[str | Path | None]


class OverwriteGuard:
    """Checks and writes a command's output files. Create it before the work starts, so that a refusal comes early.

    An existing file is replaced if it is empty, if `command` wrote it and it has not changed since, or with
    `overwrite`. One of the `inputs` is never replaced. `group` names an output that consists of several files, and
    `option` is what the user types for `overwrite`.
    """

    def __init__(
        self,
        command: str,
        paths: Sequence[Path],
        overwrite: bool,
        inputs: Inputs = (),
        group: str = "",
        option: str = "--overwrite",
    ) -> None:
        self.paths, self.overwrite = list(paths), overwrite
        self._command, self._group, self._option = command, group, option
        self._inputs: list[str | Path | None] = []
        self.add_inputs(inputs)
        self._check()

    def add_inputs(self, inputs: Inputs) -> None:
        """Refuses an output that is one of these inputs under any name. They may be added after the work starts."""
        self._inputs += (added := list(inputs))
        if output := _first_input_among(self.paths, added):
            raise ConvnetError(f"the output {output} is also an input, and would be lost; name another file.")

    @contextlib.contextmanager
    def replacing(self, begun: Sequence[Path] = ()) -> Iterator[list[BinaryIO]]:
        """Works as `atomic.replacing` on the guard's paths, and records that the command wrote them."""

        def before_rename(partials: Sequence[Path]) -> None:
            self._check()  # A file may have appeared or changed during the work.
            for partial, path in zip(partials, self.paths, strict=True):
                provenance.record(partial, path, self._command, self._group)

        with atomic.replacing(*self.paths, before_rename=before_rename, begun=begun) as files:
            yield files

    @contextlib.contextmanager
    def replacing_hdf5(self) -> Iterator[h5py.File]:
        with self.replacing() as (raw,), atomic.writing_hdf5(raw) as file:
            yield file

    def foreign_files(self) -> list[Path]:
        """Returns the existing files that will be replaced although the command has no record of writing them."""
        return [path for path in self.paths if path.exists() and not provenance.read(path)]

    def is_left_over(self, path: Path) -> bool:
        """Returns whether an earlier run wrote a file as part of this output, and this run will not replace it."""
        record = provenance.read(path) if path.is_file() and path not in self.paths else None
        if not record or record.name != path.name:  # The user renamed it in order to keep it.
            return False
        return not self._reason_to_keep(path) and not _first_input_among([path], self._inputs)

    def refusal(self, problem: str) -> ConvnetError:
        """Returns the error for a refused output, with the remedy appended."""
        return ConvnetError(f"{problem}; name another file, or add {self._option}.")

    def _check(self) -> None:
        for path in self.paths:
            atomic.check_is_file(path)
            if not self.overwrite and path.exists() and path.stat().st_size and (reason := self._reason_to_keep(path)):
                raise self.refusal(f"the output {path} {reason}, and would be lost")

    def _reason_to_keep(self, path: Path) -> str:
        """Returns why an existing file is not this command's to replace, or an empty string if it is."""
        if not (record := provenance.read(path)):
            if is_checkpoint(path):
                return "is a checkpoint"
            return f"holds something else, as there is no record that `{self._command}` wrote it"
        if record.command != self._command:
            return f"was written by `{record.command}`"
        if record.fingerprint != provenance.fingerprint(path):
            return f"has changed since `{self._command}` wrote it"
        if not path.stat().st_mode & stat.S_IWUSR:
            return "is read-only"
        if record.name == path.name and record.group != self._group:
            return f"is part of the output {record.group or record.name}"
        return ""


def _first_input_among(outputs: Iterable[Path], inputs: Inputs) -> Path | None:
    existing = {_file_identity(output): output for output in outputs if output.is_file()}
    if not existing:  # There may be millions of inputs.
        return None
    identities = (_file_identity(os.path.expanduser(path)) for path in inputs if path)
    return next((existing[identity] for identity in identities if identity and identity in existing), None)


def _file_identity(path: str | Path) -> tuple[int, int] | None:
    """Returns what `samefile` compares, if the file exists."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def is_checkpoint(path: Path) -> bool:
    """Returns whether a file is a readable HDF5 checkpoint."""
    try:
        with translating_hdf5_errors(path), open_hdf5(path) as file:
            return "__current_iter__" in file.attrs
    except ConvnetError:
        return False
