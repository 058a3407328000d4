"""Reads the logs of a run and of all the runs that it resumed. `prefix` is `<checkpoint_dir>/<name>`."""

import os
from pathlib import Path

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.reports.logs import read_logs
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn

__all__ = ["ReadTrainLog", "ReadValLog"]


def ReadTrainLog(prefix: str | os.PathLike[str], timestamp: str | int) -> np.ndarray:
    """Returns a row for each line of a run's training logs: the step, the seconds, and each output's metric.

    `prefix` is `<checkpoint_dir>/<name>`. The logs of all of the run's timestamps are joined.
    """
    return _stacked(prefix, timestamp, "train")


def ReadValLog(prefix: str | os.PathLike[str], timestamp: str | int) -> np.ndarray:
    """Works like `ReadTrainLog`, for the validation logs. A row has the step and each output's metric."""
    return _stacked(prefix, timestamp, "valid")


def _stacked(prefix: str | os.PathLike[str], timestamp: str | int, kind: str) -> np.ndarray:
    stem = os.path.expanduser(prefix)
    stamps = read_config(f"{stem}_{timestamp}.pbtxt", schema.Model).timestamp or [timestamp]
    runs = [read_logs([Path(f"{stem}_{stamp}")]) for stamp in stamps]  # Separate reads keep repeated steps.
    for problem in (problem for logs in runs for problem in logs.problems):
        warn(problem)
    tables = [table for logs in runs if len(table := getattr(logs, kind))] or [getattr(runs[-1], kind)]
    if len({table.shape[1] for table in tables}) > 1:
        raise ConvnetError(f"the runs of {stem}_{timestamp} logged different outputs; read their logs one by one.")
    return np.concatenate(tables)
