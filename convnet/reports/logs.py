"""Reads the logs of a run and of the runs that it resumed."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.formats.runs.files import LOG_SUFFIXES
from convnet.formats.runs.history import Epoch, history_of
from convnet.support.errors import ConvnetError
from convnet.support.text import decode, read_bytes, sniff

BLOCK_LINES = 4096  # A damaged line slows only its own block.


class Logs(NamedTuple):
    """Holds a run's logs. A `train` row is the step, the seconds and each output's metric; `valid` has no seconds."""

    train: np.ndarray
    valid: np.ndarray
    problems: list[str]
    history: list[Epoch]

    @property
    def outputs(self) -> int:
        return self.valid.shape[1] - 1

    @property
    def last_step(self) -> int:
        return int(max(self.train[:, 0].max(initial=0), self.valid[:, 0].max(initial=0)))


def read_logs(prefixes: Sequence[Path], outputs: int | None = None) -> Logs:
    """Joins the runs' logs, dropping the steps that a later run repeated.

    If the number of `outputs` is not given, it is inferred from the logs.
    """
    outputs = outputs or _count_outputs(prefixes[-1])
    problems: list[str] = []
    parts, end = [], np.inf
    for prefix in reversed(prefixes):
        pair = [
            _read(Path(f"{prefix}{suffix}"), outputs + extra, problems)
            for suffix, extra in zip(LOG_SUFFIXES, (2, 1), strict=True)
        ]
        parts.append([rows[rows[:, 0] < end] for rows in pair])
        end = min(rows[:, 0].min(initial=end) for rows in pair)
    train, valid = (np.concatenate(tables) for tables in zip(*reversed(parts), strict=True))
    try:
        history = history_of(f"{prefixes[-1]}.pbtxt")
    except ConvnetError as error:
        history, problems = [], [*problems, str(error)]
    return Logs(train, valid, problems, history)


def _count_outputs(prefix: Path) -> int:
    for suffix, extra in zip(LOG_SUFFIXES, (2, 1), strict=True):
        with contextlib.suppress(ConvnetError):
            lines = sniff(f"{prefix}{suffix}").split("\n")
            if widths := Counter(width for line in lines if (width := len(line.split())) > extra):
                return widths.most_common(1)[0][0] - extra
    return 1


def _read(path: Path, width: int, problems: list[str]) -> np.ndarray:
    try:
        text = decode(read_bytes(path), path) if os.path.isfile(path) else ""
    except ConvnetError as error:
        problems.append(str(error))
        text = ""
    lines = [line for line in text.split("\n") if line.strip()]
    blocks = (_parse(lines[first : first + BLOCK_LINES], width) for first in range(0, len(lines), BLOCK_LINES))
    rows = np.concatenate([np.empty((0, width)), *blocks])
    rows = rows[(rows[:, 0] >= 0) & (rows[:, 0] < 2**63)]
    if len(rows) < len(lines):
        problems.append(
            f"{path.name}: left out {len(lines) - len(rows):,} of its {len(lines):,} lines, as each needs {width} "
            "numbers with spaces between."
        )
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _parse(lines: list[str], width: int) -> np.ndarray:
    with contextlib.suppress(ValueError):
        if (rows := np.loadtxt(lines, ndmin=2, comments=None)).shape[1] == width:
            return rows
    valid_rows = []
    for line in lines:
        with contextlib.suppress(ValueError):
            if len(row := [*map(float, line.split())]) == width:
                valid_rows.append(row)
    return np.reshape(valid_rows, (-1, width))
