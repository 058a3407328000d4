"""Decides which checkpoint a .pbtxt model runs with, when it is not being trained."""

import os
from pathlib import Path

from convnet.formats.pbtxt import schema
from convnet.formats.runs.saved import (
    SavedRun,
    folders_for,
    newest_that_fits,
    own_checkpoint,
    own_runs,
    runs_in,
    source_of,
)
from convnet.support.errors import ConvnetError
from convnet.support.notices import note
from convnet.support.terminal import shell_command


def choose_run(model: schema.Model, path: Path, weights: Path | None) -> SavedRun | None:
    """Returns the run that `weights` names, or else the model's own. Returns None if the model was never trained."""
    if weights and not weights.is_dir():
        return SavedRun(weights)
    if not weights and (named := own_checkpoint(model, path)):
        return SavedRun(named)
    if weights:
        runs = _runs_in_folder(model, path, weights)
    elif not (runs := own_runs(runs_in(folders_for(model, path), model.name), path)):
        return None
    run = newest_that_fits(sorted(runs, key=lambda run: not run.is_finished), model)
    if run.difference_from(model):
        return run
    if not run.is_finished:
        progress = f"{run.checkpoint} is at step {run.step:,} of {run.last_step:,}"
        if not weights:
            raise ConvnetError(
                f"{path} has no finished run: {progress}. Finish it with `convnet train --resume`, or use it as it is "
                f"with --weights {shell_command([run.checkpoint])}."
            )
        note(f"Using an unfinished run: {progress}.")
    elif run is not runs[0] and not runs[0].is_finished:
        note(f"Using {run.checkpoint}, because the newer {runs[0].checkpoint} is unfinished.")
    else:
        note(f"Using {run.checkpoint}.")
    return run


def newest_run_in(folder: Path) -> SavedRun | None:
    """Returns the newest finished run in a folder that holds one model's runs, or else its newest unfinished one."""
    names = sorted({path.stem.rpartition("_")[0] for path in folder.glob("*_*.h5")})
    runs = [run for name in names for run in runs_in([folder], name) if run.model]
    if not runs:
        below = max(folder.glob("*/*_*.h5"), key=lambda path: path.stem.rpartition("_")[2], default=None)
        if below:
            raise ConvnetError(f"'{folder}' holds the folders of runs; name one, such as {below.parent}.")
        return None
    if len({(run.model.name, run.source) for run in runs if run.model}) > 1:
        raise ConvnetError(f"'{folder}' holds the runs of several models; name one, such as {runs[0].model_path}.")
    if not (run := min(runs, key=lambda run: not run.is_finished)).is_finished:
        note(f"Using an unfinished run: {run.checkpoint} is at step {run.step:,} of {run.last_step:,}.")
    return run


def best_of(run: SavedRun) -> SavedRun:
    """Returns the run with the weights that validated best or, without validation, any averaged ones."""
    paths = (run.checkpoint.with_suffix(suffix) for suffix in (".h5best", ".h5polyak"))
    return next((SavedRun(path) for path in paths if path.is_file()), run)


def refuse_random_weights(model: schema.Model, path: Path, subject: str) -> ConvnetError:
    """Returns the error for a model that has no run, and in which `subject` starts untrained."""
    remedy = "Train it first or, if it was trained in another folder, name its runs with --weights."
    if others := runs_in(folders_for(model, path), model.name):
        origin = f"is of {others[0].source}" if others[0].source else "may be another project's"
        remedy = f"The run {others[0].checkpoint} {origin}; to use it, name it with --weights."
    return ConvnetError(
        f"{path} has no finished run, so {subject} would have random weights. {remedy} For random weights, give "
        "--random-weights (in Python, random_weights=True)."
    )


def _runs_in_folder(model: schema.Model, path: Path, folder: Path) -> list[SavedRun]:
    """Returns the model file's own runs, or else those that it can only have been meant to use."""
    if not (runs := runs_in([folder], model.name)):
        raise ConvnetError(
            f"'{folder}' has no checkpoint named {model.name}_<timestamp>.h5; train first, or name a file."
        )
    source = source_of(model, path)
    if source and any(run.source == source for run in runs):
        return own_runs(runs, source)
    if unclaimed := [run for run in runs if not run.source]:
        return unclaimed
    # A copy of a model may borrow its runs. In its own checkpoint_dir, though, another folder's model is unrelated.
    other, *more = {run.source for run in runs if run.source}
    is_own_folder = os.path.realpath(folder) in map(os.path.realpath, folders_for(model, path))
    if more or (is_own_folder and source and other.parent != source.parent):
        raise ConvnetError(
            f"'{folder}' has no run of {path}: {runs[0].checkpoint} is of {runs[0].source}. Train this model first, "
            "or give --weights the checkpoint itself."
        )
    return runs
