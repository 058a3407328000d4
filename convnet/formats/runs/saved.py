"""Finds a model's saved runs, tells them from those of other models of that name, and checks that they still fit."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from convnet.formats import checkpoint
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.definition import definition_of, first_difference, inherit, unshared_layer
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.runs.record import RunRecord, read_record
from convnet.support.errors import ConvnetError


class SavedRun:
    """Holds a checkpoint and what is known of its run. Each fact is read when it is first needed."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint, self.model_path = checkpoint, checkpoint.parent / f"{checkpoint.stem}.pbtxt"
        self.timestamp = checkpoint.stem.rpartition("_")[2]

    @functools.cached_property
    def model(self) -> schema.Model | None:
        """Returns the model as the run trained it, unless the checkpoint was moved away from that file."""
        try:
            model = read_config(self.model_path, schema.Model)
        except ConvnetError:
            return None
        return model if model.timestamp else None

    @functools.cached_property
    def record(self) -> RunRecord | None:
        return read_record(self.checkpoint)

    @functools.cached_property
    def definition(self) -> schema.Model | None:
        if self.record:
            return self.record.network
        return definition_of(self.model) if self.model else None

    @functools.cached_property
    def position(self) -> checkpoint.Position:
        return checkpoint.position_in(self.checkpoint)

    @property
    def step(self) -> int:
        return self.position.iteration

    @property
    def last_step(self) -> int:
        """Returns the step at which the run was to end, or 0 if that is not known."""
        return self.model.max_iter if self.model else 0

    @property
    def is_finished(self) -> bool:
        """Returns true unless the run is known to be unfinished, so that a damaged one is chosen and reported."""
        with contextlib.suppress(ConvnetError):
            return not self.model or self.step >= self.last_step or self.position.stops_early(self.model.early_stopping)
        return True

    @property
    def source(self) -> Path | None:
        """Returns the model file that the run was started from, if that is recorded and the file still exists."""
        source = source_of(self.model, self.model_path) if self.model else None
        return source if source and os.path.isfile(source) else None

    def difference_from(self, model: schema.Model) -> str | None:
        """Describes the first way in which the model differs from this run's, or returns None if it fits.

        Resuming a run without a record may correct its preprocessing, so that first run's model still fits.
        """
        difference = first_difference(model, self.definition) if self.definition else None
        if difference and self.model and self.model.timestamp[1:]:
            first = SavedRun(self.checkpoint.with_name(f"{self.model.name}_{self.model.timestamp[0]}.h5"))
            if first.checkpoint.is_file() and not first.record and first.definition:
                return first_difference(model, first.definition) and difference
        return difference

    def bind(self, model: schema.Model, model_path: Path, is_whole: bool = False) -> None:
        """Refuses a model that was edited since this run, and gives any other what the run's definition adds.

        Unless it must be whole, as for resuming, the model may have other layers at its end. Code that will run the
        model calls `bind_to_run`, which also settles its preprocessing.
        """
        difference = self.difference_from(model)
        if is_whole and self.definition:
            difference = difference or unshared_layer(model, self.definition)
        if difference:
            is_separate = self.model and not os.path.samefile(model_path, self.model_path)
            remedy = f"use {self.model_path}, " if is_separate else ""
            raise ConvnetError(
                f"{model_path} has changed since {self.checkpoint} was trained: {difference}. Undo the edit, "
                f"{remedy}or train a new run; pretrained_model can start that from these weights."
            )
        if self.definition:
            inherit(model, self.definition)


def source_of(model: schema.Model, model_path: Path) -> Path | None:
    """Returns the file that a model's runs belong to: its own or, for a run's saved model, the one it came from."""
    if not _is_saved_model(model, model_path):
        return Path(os.path.realpath(model_path))
    return Path(os.path.realpath(model_path.parent / model.trained_from)) if model.trained_from else None


def folders_for(model: schema.Model, model_path: Path) -> list[Path]:
    """Returns the folders that may hold the model's runs, the likeliest first."""
    here, beside = Path(model.checkpoint_dir), model_path.parent / model.checkpoint_dir
    if _is_saved_model(model, model_path):
        return [model_path.parent, here, beside]
    return [here, model_path.parent, beside] if model.timestamp else [here, beside]


def own_checkpoint(model: schema.Model, model_path: Path) -> Path | None:
    """Returns the checkpoint of the model's last timestamp, or None if it has no timestamps."""
    if not model.timestamp:
        return None
    name, folders = f"{model.name}_{model.timestamp[-1]}.h5", folders_for(model, model_path)
    if found := next((folder / name for folder in folders if (folder / name).is_file()), None):
        return found
    raise ConvnetError(
        f"{model_path}: its last timestamp names the checkpoint {name}, which is not in "
        f"'{Path(model.checkpoint_dir)}' or beside the model. If that run stopped before it saved, remove the "
        "timestamp, or train with --resume."
    )


def checkpoints_in(folder: Path, name: str) -> dict[str, Path]:
    """Returns the checkpoints of all models called `name` by timestamp, oldest first."""
    pattern = re.compile(re.escape(name) + r"_(\d{14})\.h5")
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {match[1]: path for path in paths if (match := pattern.fullmatch(path.name))}


def runs_in(folders: Iterable[Path], name: str) -> list[SavedRun]:
    """Returns the runs of all models called `name`, newest first."""
    distinct: dict[str, Path] = {}
    for folder in folders:
        distinct.setdefault(os.path.realpath(folder), folder)
    runs = [SavedRun(path) for folder in distinct.values() for path in checkpoints_in(folder, name).values()]
    return sorted(runs, key=lambda run: run.timestamp, reverse=True)


def is_of_another_model(run: SavedRun, source: Path | None, runs: Sequence[SavedRun]) -> bool:
    """Returns whether one of `runs` is known to come from a model file other than `source`.

    A file that is gone may have been renamed to `source`, unless `source` had a run of its own by then.
    """
    if run.source or not (source and run.model and run.model.trained_from):
        return run.source not in (None, source)
    return any(other.timestamp < run.timestamp and other.source == source for other in runs)


def own_runs(runs: Sequence[SavedRun], model_path: Path) -> list[SavedRun]:
    """Returns the runs of that model file. One of unknown origin must lie within the model's folder."""
    source = Path(os.path.realpath(model_path))
    folders = os.path.abspath(model_path.parent), source.parent

    def is_within(run: SavedRun) -> bool:
        return any(Path(os.path.abspath(run.checkpoint)).is_relative_to(folder) for folder in folders)

    return [run for run in runs if not is_of_another_model(run, source, runs) and (run.source or is_within(run))]


def newest_that_fits(runs: Sequence[SavedRun], model: schema.Model) -> SavedRun:
    """Returns the newest run of this very network. If there is none it returns the newest, which `bind` refuses."""
    for run in runs:
        try:
            if not run.difference_from(model):
                return run
        except ConvnetError:  # Loading it will report the damage.
            return run
    return runs[0]


def _is_saved_model(model: schema.Model, model_path: Path) -> bool:
    return bool(model.timestamp) and model_path.stem == f"{model.name}_{model.timestamp[-1]}"
