"""The logs of a run and of all the runs that it resumed, as arrays. `prefix` is `<checkpoint_dir>/<name>`."""

import os
from pathlib import Path

import numpy as np

from convnet.config import schema
from convnet.config.reader import read_config
from convnet.errors import ConvnetError
from convnet.text import numbered_lines

__all__ = ["ReadTrainLog", "ReadValLog"]


def ReadTrainLog(prefix: str | os.PathLike[str], timestamp: str | int) -> np.ndarray:
    """A row for each line: the step, the seconds, and each output's metric."""
    return _stacked(prefix, timestamp, "train", 2)


def ReadValLog(prefix: str | os.PathLike[str], timestamp: str | int) -> np.ndarray:
    """A row for each line: the step, and each output's metric."""
    return _stacked(prefix, timestamp, "valid", 1)


def _stacked(prefix: str | os.PathLike[str], timestamp: str | int, kind: str, leading: int) -> np.ndarray:
    stem = os.path.expanduser(prefix)
    model = read_config(f"{stem}_{timestamp}.pbtxt", schema.Model)
    rows: list[list[float]] = []
    for stamp in model.timestamp or [timestamp]:
        path = Path(f"{stem}_{stamp}_{kind}.log")
        lines = numbered_lines(path) if path.exists() else []
        for number, line in lines:
            try:
                row = [float(word) for word in line.split()]
            except ValueError:
                row = []
            if len(row) > leading and len(row) == len(rows[0] if rows else row):
                rows.append(row)
            elif number != lines[-1][0] or len(row) > len(rows[0] if rows else row):  # a kill may cut the last short
                raise ConvnetError(f"{path}, line {number}: this is not a row of numbers like the others; correct it.")
    outputs = {edge.dest for edge in model.edge} - {edge.source for edge in model.edge}
    return np.array(rows) if rows else np.empty((0, leading + len(outputs)))
