"""Finds a run from any of its files, and reads what is left of it."""

import contextlib
import datetime
import os
import re
from collections.abc import Iterator
from pathlib import Path

from convnet.files import DamagedFile
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.runs import files as runs
from convnet.formats.runs.files import LOG_ENDINGS, TIMESTAMP
from convnet.formats.runs.saved import SavedRun, folders_for
from convnet.support.errors import ConvnetError, concerning
from convnet.support.overwrite_guard import is_checkpoint

ENDINGS = (*runs.ENDINGS, ".html")


class Run:
    """The files that start with `prefix`. Any of them may be missing; if the model is, `problem` says why."""

    def __init__(self, prefix: Path, model_path: Path | None = None) -> None:
        self.prefix, self.name, self.problem = prefix, prefix.name, ""
        self.network: Network | None = None
        self.prefixes = [prefix]  # of the runs that this one continues, and its own last
        model_path = model_path or Path(f"{prefix}.pbtxt")
        try:
            model = read_config(model_path, schema.Model)
            self.name = model.name
            self.prefixes = [prefix.parent / f"{model.name}_{stamp}" for stamp in model.timestamp]
            if not self.prefixes or _has(prefix, LOG_ENDINGS):  # or else the logs may have kept an older name
                self.prefixes[-1:] = [prefix]
            if model.timestamp and os.path.isfile(own := f"{prefix}.h5"):
                with contextlib.suppress(DamagedFile):  # loading it reports that, and the page keeps its network
                    SavedRun(Path(own)).bind(model, model_path)
            with concerning(model_path):
                self.network = Network(model)
        except ConvnetError as error:
            self.problem = str(error)

    def newest_checkpoint(self) -> Path | None:
        """A run that has not saved yet still has the one that it went on from."""
        own = Path(f"{self.prefix}.h5")
        paths = [Path(f"{prefix}.h5") for prefix in reversed(self.prefixes)]
        if self.network and not self.network.model.timestamp and not _is_of_a_run(own):
            return None
        return next(filter(os.path.isfile, [own, *paths]), None)


def find_run(path: Path) -> Run:
    if path.is_dir():
        if prefixes := prefixes_in(path):
            return Run(prefixes[-1])
        raise ConvnetError(f"'{path}' holds no run; name the model's checkpoint_dir, or the model's file.")
    ending = next((ending for ending in ENDINGS if path.name.endswith(ending)), "")
    prefix = path.parent / path.name.removesuffix(ending)
    if ending and not path.is_file():
        raise ConvnetError(f"there is no file '{path}' (the working directory is {Path.cwd()}).")
    if _has(prefix, LOG_ENDINGS) or _is_of_a_run(Path(f"{prefix}.h5")):
        return Run(prefix)
    if ending not in ("", ".pbtxt") and not _is_stamped(prefix):
        raise ConvnetError(f"{path} belongs to no run; name a checkpoint, a log, a model or a checkpoint_dir.")
    if _is_stamped(prefix) and _has(prefix, ENDINGS):
        return Run(prefix)
    for model_path in (path, Path(f"{prefix}.pbtxt")):
        if model_path.is_file():
            return _run_of_model(model_path)
    if newest := next(_prefixes_named(path.name, [path.parent]), None):
        return Run(newest)
    raise ConvnetError(f"there is no run '{path}' (the working directory is {Path.cwd()}).")


def prefixes_in(folder: Path) -> list[Path]:
    """Of the folder's runs, oldest first."""
    starts: dict[Path, str] = {}
    for path in sorted(folder.iterdir()) if os.path.isdir(folder) else ():
        for ending in (".pbtxt", ".h5", *LOG_ENDINGS):
            if path.name.endswith(ending) and path.is_file():
                prefix = folder / path.name.removesuffix(ending)
                if _is_stamped(prefix):
                    starts[prefix] = prefix.name[-14:]
                elif ending in LOG_ENDINGS:
                    starts[prefix] = datetime.datetime.fromtimestamp(path.stat().st_mtime).strftime(TIMESTAMP)
    return sorted(starts, key=starts.__getitem__)


def _run_of_model(path: Path) -> Run:
    """That of its last timestamp, or else its newest; or, if there is none, the model alone."""
    model = read_config(path, schema.Model)
    folders = folders_for(model, path)
    if not model.timestamp:
        own = (None, Path(os.path.realpath(path)))
        for prefix in _prefixes_named(model.name, folders):
            if SavedRun(Path(f"{prefix}.h5")).source in own:
                return Run(prefix)
    for prefix in (folder / f"{model.name}_{stamp}" for stamp in model.timestamp[-1:] for folder in folders):
        if _has(prefix, ENDINGS):
            return Run(prefix, None if _has(prefix, (".pbtxt",)) else path)
    run = Run(path.with_suffix(""), path)
    if run.problem:
        raise ConvnetError(run.problem)
    return run


def _prefixes_named(name: str, folders: list[Path]) -> Iterator[Path]:
    """Yields each folder's in turn, newest first."""
    prefixes = (prefix for folder in folders for prefix in reversed(prefixes_in(folder)))
    return (prefix for prefix in prefixes if _is_stamped(prefix) and prefix.name[:-15] == name)


def _is_of_a_run(path: Path) -> bool:
    """A file of data may share a model's name, and so do the weights that `convnet import` gives it to start from."""
    if not is_checkpoint(path):
        return False
    with contextlib.suppress(ConvnetError):
        model = read_config(path.with_suffix(".pbtxt"), schema.Model)
        return bool(model.timestamp) or os.path.realpath(model.pretrained_model) != os.path.realpath(path)
    return True


def _is_stamped(prefix: Path) -> bool:
    return bool(re.search(r"_\d{14}\Z", prefix.name))


def _has(prefix: Path, endings: tuple[str, ...]) -> bool:
    return any(os.path.isfile(f"{prefix}{ending}") for ending in endings)
