"""Decides which checkpoint a run resumes from, and checks what has changed since it was saved."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from convnet.compiler.optimizers import ends_with_the_run
from convnet.data.images.config import image_streams
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import merged_optimizer
from convnet.formats.pbtxt.schema import enum_name, owns_weights
from convnet.formats.pbtxt.writer import set_from
from convnet.formats.runs.record import RunRecord
from convnet.formats.runs.saved import (
    SavedRun,
    checkpoints_in,
    folders_for,
    is_of_another_model,
    newest_that_fits,
    own_checkpoint,
    runs_in,
    source_of,
)
from convnet.ir.parameters import Parameter
from convnet.support.errors import ConvnetError
from convnet.support.hdf5 import DamagedFile
from convnet.support.notices import log_progress, warn
from convnet.training.settings import TrainingSettings

DATASET_NAMES = {"train_dataset": "training", "valid_dataset": "validation"}
AUGMENTATION = ("random_resized_crop", "min_crop_area", "can_flip", *schema.SAMPLE_AUGMENTATION)


def starting_run(model: schema.Model, settings: TrainingSettings) -> SavedRun | None:
    """Returns the run to resume, and gives the model its timestamps. Returns None to start from scratch."""
    runs = _resumable(model, settings.model)
    if settings.resume and (found := [*runs]):
        run = _skip_aborted_rerun(newest_that_fits(found, model), found, model)
        if not model.timestamp and os.path.realpath(run.checkpoint.parent) != os.path.realpath(model.checkpoint_dir):
            model.checkpoint_dir = str(run.checkpoint.parent)
        return _adopt_timestamps(model, run)
    if named := own_checkpoint(model, settings.model):
        return SavedRun(named)
    if settings.resume:
        log_progress(f"{settings.model} has no checkpoint to resume: starting from scratch.")
    elif earlier := next(runs, None):
        log_progress(f"Starting from scratch; --resume would continue {earlier.checkpoint}.")
    return None


def run_before(damaged: Path, model: schema.Model, error: DamagedFile) -> SavedRun:
    """Returns the run that the damaged checkpoint's run was resumed from. No other run can replace it."""
    saved = checkpoints_in(damaged.parent, model.name)
    earlier = [stamp for stamp in model.timestamp if stamp in saved and saved[stamp] < damaged]
    if not earlier:
        remedy = "resume an older run" if min(saved.values(), default=damaged) < damaged else "start from scratch"
        raise ConvnetError(f"{error} Its run has no earlier checkpoint; to {remedy}, move this one away.") from None
    warn(f"{error} Going back to the checkpoint before it.")
    return _adopt_timestamps(model, SavedRun(saved[earlier[-1]]))


def check_data(run: SavedRun, model: schema.Model, record: RunRecord, settings: TrainingSettings) -> None:
    """Refuses data other than the run's, unless the user asks for it.

    Naming other files for a run's saved model, without --resume, is Toronto ConvNet's way to ask.
    """
    for field, data in ({} if settings.allow_changed_data else record.data).items():
        other_file = _other_file(getattr(model, field), getattr(run.model, field)) if run.model else None
        if other_file and not settings.resume:
            continue
        if run.record:
            difference = data.difference_from(run.record.data.get(field, data))
        else:
            difference = other_file and f"it was read from '{other_file}'"
        if difference:
            raise ConvnetError(
                f"the {DATASET_NAMES[field]} data has changed since {run.checkpoint} was saved: {difference}. To "
                "resume on this data, add --allow-changed-data; otherwise restore the data, or start a new run."
            )


def has_other_training_data(run: SavedRun, record: RunRecord) -> bool:
    data = record.data["train_dataset"]
    return bool(run.record and data.difference_from(run.record.data.get("train_dataset", data)))


def keep_augmentation(model: schema.Model, trained: schema.Model) -> None:
    """Gives a bare folder or list of images the augmentation of the run that is resumed, in place of the default."""
    earlier = {stream.layer_name: stream for stream in image_streams(trained.train_dataset)}
    for stream in image_streams(model.train_dataset):
        if old := earlier.get(stream.layer_name):
            _copy_fields(old, stream, AUGMENTATION)
            _copy_fields(trained.train_dataset, model.train_dataset, schema.MIXING_FIELDS)


def _copy_fields(old: Any, new: Any, fields: Sequence[str]) -> None:
    set_from(new, {field: getattr(old, field) if old.HasField(field) else None for field in fields})


def warn_if_batch_size_changes(before: int, now: int, batches: int) -> None:
    """Takes the samples of a step, and the batches that all ranks together now take in one."""
    if before not in (0, now):
        remedy = f"; --batch-size {before // batches} keeps them" * (before % batches == 0)
        warn(
            f"a step took {before} samples and now takes {now}, so epochs and the position in the data change{remedy}."
        )


def warn_if_schedule_moves(model: schema.Model, parameters: Iterable[Parameter], end: int) -> None:
    optimizers = (merged_optimizer(model, p.owner, p.role) for p in parameters if p.learns)
    if end != model.max_iter and (moved := next(filter(ends_with_the_run, optimizers), None)):
        warn(
            f"the {enum_name(moved, 'epsilon_decay')} was to end at step {end}, and now ends at step "
            f"{model.max_iter}, so the learning rate jumps."
        )


def _resumable(model: schema.Model, path: Path) -> Iterator[SavedRun]:
    """Yields the runs that are not known to be another model file's, newest first.

    For a model with timestamps, those are the runs that started as it did.
    """
    source, runs = source_of(model, path), runs_in(folders_for(model, path), model.name)
    if model.timestamp:
        return (run for run in runs if not run.model or run.model.timestamp[0] == model.timestamp[0])
    return (run for run in runs if not is_of_another_model(run, source, runs))


def _skip_aborted_rerun(newest: SavedRun, runs: Sequence[SavedRun], model: schema.Model) -> SavedRun:
    """Returns `newest`, unless it is an aborted rerun of a finished run, which the user now wants to extend.

    A rerun has that run's settings, or else tried other learning rates, which the model no longer has.
    """
    with contextlib.suppress(DamagedFile):  # Loading it will report the damage.
        if not newest.is_finished and not _has_same_length(newest, model):
            for run in (run for run in runs if run.is_finished and run.step > newest.step):
                is_undone = _learning_rates(run.model) == _learning_rates(model) != _learning_rates(newest.model)
                if is_undone or _recipe(run) == _recipe(newest):
                    return run
    return newest


def _has_same_length(run: SavedRun, model: schema.Model) -> bool:
    data = run.record and run.record.data.get("train_dataset")
    if model.max_epochs > 0:
        return not data or run.last_step == round(model.max_epochs * data.steps_per_epoch)
    return run.last_step == model.max_iter


def _learning_rates(model: schema.Model | None) -> list[float]:
    return (
        [merged_optimizer(model, edge, "weight").epsilon for edge in model.edge if owns_weights(edge)] if model else []
    )


def _recipe(run: SavedRun) -> object:
    """Returns all that decides a run's weights, except its length."""
    if model := copy.deepcopy(run.model):
        schema.clear(model, "timestamp", "max_iter")
    return model, run.record and run.record.data


def _other_file(dataset: schema.DatasetConfig, trained: schema.DatasetConfig) -> str | None:
    """Returns a file that the run read, that still exists, and that `dataset` does not read."""
    own = {os.path.realpath(stream.file_pattern) for stream in dataset.data_config}
    earlier = (stream.file_pattern for stream in trained.data_config)
    return next((path for path in earlier if os.path.exists(path) and os.path.realpath(path) not in own), None)


def _adopt_timestamps(model: schema.Model, run: SavedRun) -> SavedRun:
    """Gives the model the run's timestamps. Those before the last say which logs belong together."""
    model.timestamp[:] = run.model.timestamp if run.model else [run.timestamp]
    return run
