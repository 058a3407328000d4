"""Saves a run: its checkpoint, its averaged and its best weights, and its unfinished epoch."""

import itertools
from pathlib import Path

from convnet.formats import checkpoint
from convnet.formats.checkpoint import Position
from convnet.formats.runs.files import RunFiles
from convnet.formats.runs.record import RunRecord
from convnet.training.averaging import Average
from convnet.training.best import BestWeights
from convnet.training.history import History
from convnet.training.trainer import Trainer


class Saver:
    """Writes a run's files in rank 0. All ranks call `save`.

    `last_good` is the newest checkpoint that can be resumed, with its step.
    """

    def __init__(
        self,
        trainer: Trainer,
        files: RunFiles,
        record: RunRecord,
        average: Average,
        best: BestWeights,
        history: History,
    ) -> None:
        self._store, self._in_first_rank = trainer.store, trainer.ranks.broadcast_from_first
        self._files, self._record, self._average, self._best, self._history = files, record, average, best, history
        self._saved: tuple[int, bool] | None = None
        self.last_good: tuple[Path, int] | None = None

    def has_saved(self, position: Position) -> bool:
        return self._saved == (position.iteration, position.owes_validation)

    def save(self, position: Position) -> None:
        """Writes the checkpoint last, since a run that finds it finished writes no more. It is tried in any case."""
        try:
            self._history.save()
            self._in_first_rank(lambda: self._save_average_and_best(position))
        finally:
            self._in_first_rank(lambda: self._save_checkpoint(position))
            self._saved = position.iteration, position.owes_validation
            self.last_good = self._files.checkpoint, position.iteration

    def _save_average_and_best(self, position: Position) -> None:
        self._average.save(self._files.average, position, self._record.datasets())
        self._best.save(self._files.best)

    def _save_checkpoint(self, position: Position) -> None:
        self._files.sync_history()
        more = itertools.chain(self._average.state(), self._record.datasets())
        checkpoint.save(self._files.checkpoint, self._store, position, more)
