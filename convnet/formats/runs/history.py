"""Reads and writes a run's history, which is a line of JSON for each epoch. See docs/reference/files.md."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from convnet.support.errors import ConvnetError

HISTORY_SUFFIX = "_history.jsonl"
SUMS = "sums"  # Only the line of an unfinished epoch has this key. A resumed run continues from its value.

Epoch = dict[str, Any]


def history_of(run: str | os.PathLike[str]) -> list[Epoch]:
    """Returns a dict for each epoch of the run whose saved model or checkpoint is `run`, and of the runs it resumed.

    The last epoch may be unfinished. The list is empty for a file that has no history beside it.
    """
    return [{key: value for key, value in epoch.items() if key != SUMS} for epoch in read_epochs(Path(run))]


def read_epochs(run: Path, last_step: int | None = None) -> list[Epoch]:
    """Returns each epoch's latest line up to `last_step`. A damaged line, as a power cut leaves, is skipped."""
    path = run.parent / f"{run.stem}{HISTORY_SUFFIX}"
    try:
        lines = path.read_bytes().splitlines() if path.is_file() else []
    except OSError as error:
        raise ConvnetError(f"cannot read {path}: {error.strerror}.") from None
    epochs = filter(None, map(_parse, lines))
    return list({epoch["epoch"]: epoch for epoch in epochs if last_step is None or epoch["step"] <= last_step}.values())


def as_lines(epochs: Iterable[Epoch]) -> str:
    return "".join(f"{json.dumps(epoch)}\n" for epoch in epochs)


def _parse(line: bytes) -> Epoch | None:
    try:
        epoch = json.loads(line)
        has_counts = all(isinstance(epoch[key], int) for key in ("epoch", "step"))
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    has_numbers = all(isinstance(value, int | float) for key, value in epoch.items() if key != SUMS)
    return epoch if has_counts and has_numbers else None
