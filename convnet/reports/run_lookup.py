"""Finds a run from any of its files, and reads those that still exist."""

import contextlib
import datetime
import os
import re
from collections.abc import Iterator
from pathlib import Path

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.runs import files as runs
from convnet.formats.runs.files import LOG_SUFFIXES, TIMESTAMP
from convnet.formats.runs.saved import SavedRun, folders_for
from convnet.inference.input_preprocessing import bind_to_run
from convnet.support.errors import ConvnetError, concerning
from convnet.support.hdf5 import DamagedFile
from convnet.support.overwrite_guard import is_checkpoint

RUN_SUFFIXES = (*runs.RUN_SUFFIXES, ".html")


class Run:
    """Holds the files that start with `prefix`. Any of them may be missing; if the model is, `problem` says why."""

    def __init__(self, prefix: Path, model_path: Path | None = None) -> None:
        self.prefix, self.name, self.problem = prefix, prefix.name, ""
        self.network: Network | None = None
        self.prefixes = [prefix]  # the runs that this run resumes, and then its own
        model_path = model_path or Path(f"{prefix}.pbtxt")
        try:
            model = read_config(model_path, schema.Model)
            self.name = model.name
            self.prefixes = [prefix.parent / f"{model.name}_{timestamp}" for timestamp in model.timestamp]
            if not self.prefixes or _has_file(prefix, LOG_SUFFIXES):  # Otherwise the logs may have an older name.
                self.prefixes[-1:] = [prefix]
            if model.timestamp and os.path.isfile(own_path := f"{prefix}.h5"):
                with contextlib.suppress(DamagedFile):  # Loading reports the damage, and the page keeps its network.
                    bind_to_run(model, model_path, SavedRun(Path(own_path)))
            with concerning(model_path):
                self.network = Network(model)
        except ConvnetError as error:
            self.problem = str(error)

    def newest_checkpoint(self) -> Path | None:
        """Returns the run's checkpoint or, if it has not saved yet, the checkpoint that it resumed from."""
        own_path = Path(f"{self.prefix}.h5")
        paths = [Path(f"{prefix}.h5") for prefix in reversed(self.prefixes)]
        if self.network and not self.network.model.timestamp and not _is_run_checkpoint(own_path):
            return None
        return next(filter(os.path.isfile, [own_path, *paths]), None)


def find_run(path: Path) -> Run:
    """Returns the run that a folder, a model file, a prefix or one of the run's own files refers to."""
    if path.is_dir():
        if prefixes := prefixes_in(path):
            return Run(prefixes[-1])
        raise ConvnetError(f"'{path}' holds no run; name the model's checkpoint_dir, or the model's file.")
    suffix = next((suffix for suffix in RUN_SUFFIXES if path.name.endswith(suffix)), "")
    prefix = path.parent / path.name.removesuffix(suffix)
    if suffix and not path.is_file():
        raise ConvnetError(f"there is no file '{path}' (the working directory is {Path.cwd()}).")
    if _has_file(prefix, LOG_SUFFIXES) or _is_run_checkpoint(Path(f"{prefix}.h5")):
        return Run(prefix)
    if suffix not in ("", ".pbtxt") and not _has_timestamp(prefix):
        raise ConvnetError(f"{path} belongs to no run; name a checkpoint, a log, a model or a checkpoint_dir.")
    if _has_timestamp(prefix) and _has_file(prefix, RUN_SUFFIXES):
        return Run(prefix)
    for model_path in (path, Path(f"{prefix}.pbtxt")):
        if model_path.is_file():
            return _run_of_model(model_path)
    if newest := next(_prefixes_named(path.name, [path.parent]), None):
        return Run(newest)
    raise ConvnetError(f"there is no run '{path}' (the working directory is {Path.cwd()}).")


def prefixes_in(folder: Path) -> list[Path]:
    """Returns the prefixes of a folder's runs, oldest first."""
    starts: dict[Path, str] = {}
    for path in sorted(folder.iterdir()) if os.path.isdir(folder) else ():
        for suffix in (".pbtxt", ".h5", *LOG_SUFFIXES):
            if path.name.endswith(suffix) and path.is_file():
                prefix = folder / path.name.removesuffix(suffix)
                if _has_timestamp(prefix):
                    starts[prefix] = prefix.name[-14:]
                elif suffix in LOG_SUFFIXES:
                    starts[prefix] = datetime.datetime.fromtimestamp(path.stat().st_mtime).strftime(TIMESTAMP)
    return sorted(starts, key=starts.__getitem__)


def _run_of_model(path: Path) -> Run:
    """Returns the run of the model's last timestamp, or else its newest run, or else the model alone."""
    model = read_config(path, schema.Model)
    folders = folders_for(model, path)
    if not model.timestamp:
        sources = (None, Path(os.path.realpath(path)))
        for prefix in _prefixes_named(model.name, folders):
            if SavedRun(Path(f"{prefix}.h5")).source in sources:
                return Run(prefix)
    for prefix in (folder / f"{model.name}_{timestamp}" for timestamp in model.timestamp[-1:] for folder in folders):
        if _has_file(prefix, RUN_SUFFIXES):
            return Run(prefix, None if _has_file(prefix, (".pbtxt",)) else path)
    run = Run(path.with_suffix(""), path)
    if run.problem:
        raise ConvnetError(run.problem)
    return run


def _prefixes_named(name: str, folders: list[Path]) -> Iterator[Path]:
    """Yields the prefixes of the runs with this name, folder by folder and newest first."""
    prefixes = (prefix for folder in folders for prefix in reversed(prefixes_in(folder)))
    return (prefix for prefix in prefixes if _has_timestamp(prefix) and prefix.name[:-15] == name)


def _is_run_checkpoint(path: Path) -> bool:
    """Returns whether training wrote this file.

    A data file may have the same name as a model, and so do the initial weights that `convnet import` writes.
    """
    if not is_checkpoint(path):
        return False
    with contextlib.suppress(ConvnetError):
        model = read_config(path.with_suffix(".pbtxt"), schema.Model)
        return bool(model.timestamp) or os.path.realpath(model.pretrained_model) != os.path.realpath(path)
    return True


def _has_timestamp(prefix: Path) -> bool:
    return bool(re.search(r"_\d{14}\Z", prefix.name))


def _has_file(prefix: Path, suffixes: tuple[str, ...]) -> bool:
    return any(os.path.isfile(f"{prefix}{suffix}") for suffix in suffixes)
