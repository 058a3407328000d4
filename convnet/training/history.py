"""Keeps a run's history: each epoch's mean scores, its last validation, its learning rate and its duration."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np

from convnet.compiler.outputs import MetricAccumulator, Score
from convnet.formats.runs.files import RunFiles
from convnet.formats.runs.history import SUMS, Epoch, read_epochs
from convnet.formats.runs.saved import SavedRun
from convnet.training.trainer import Trainer
from cudamat.ops.images import ceil_div
from cudamat.ops.losses import Loss

ACCURACY_NAMES = {Loss.CLASSIFICATION_MULTINOMIAL: "accuracy", Loss.CLASSIFICATION_BINARY: "accuracy"}
DIGITS = 6  # as in the logs


class History:
    """Follows the trainer's metric accumulators from `step` on, and writes a line for each epoch.

    It starts with the history that the run `source` had at that step. Every rank keeps one, and calls the same methods.
    """

    def __init__(self, trainer: Trainer, files: RunFiles, source: SavedRun | None, step: int) -> None:
        self._trainer, self._files, self._step = trainer, files, step
        self._seen = [accumulator.sums() for accumulator in trainer.accumulators]
        earlier = trainer.ranks.broadcast_from_first(lambda: read_epochs(source.checkpoint, step) if source else [])
        finished = [epoch for epoch in earlier if SUMS not in epoch]
        self._last_number = finished[-1]["epoch"] if finished else 0
        self._sums: list[np.ndarray]  # each output's, over the epoch so far
        self._validation: dict[str, float]
        self._lr: float | None  # It is stored only for a resumed epoch, until that has its next step.
        self._start_epoch()
        if earlier and SUMS in earlier[-1] and earlier[-1]["step"] == step:
            self._continue_epoch(earlier[-1])
        self._write(finished)

    def add_training(self, step: int, totals: Sequence[np.ndarray]) -> None:
        """Takes the accumulators' sums after `step`."""
        if step > self._step:
            self._sums = [own + (now - seen) for own, now, seen in zip(self._sums, totals, self._seen, strict=True)]
            self._step, self._seen, self._has_steps, self._lr = step, list(totals), True, None

    def add_validation(self, scores: Sequence[Score]) -> None:
        self._validation = {f"valid_{name}": value for name, value in self._named(scores).items()}

    def note_reset(self) -> None:
        """Records that the accumulators have been set to zero."""
        self._seen = [np.zeros_like(seen) for seen in self._seen]

    def finish_epoch_if_due(self) -> None:
        """Writes the epoch if its last step has been trained. Call it after that step's validation."""
        if self._has_steps and self._step % self._trainer.steps_per_epoch == 0:
            self._write([epoch := self._epoch()])
            self._last_number = epoch["epoch"]
            self._start_epoch()

    def save(self) -> None:
        """Writes the unfinished epoch, for a run that resumes from a checkpoint of this step."""
        if self._has_steps and all(np.isfinite(sums).all() for sums in self._sums):
            self._write([self._epoch() | {SUMS: [sums.tolist() for sums in self._sums]}])

    def _start_epoch(self) -> None:
        self._sums, self._has_steps = [np.zeros_like(seen) for seen in self._seen], False
        self._validation, self._lr, self._began = {}, None, time.monotonic()

    def _continue_epoch(self, epoch: Epoch) -> None:
        with contextlib.suppress(ValueError, TypeError, KeyError):  # The outputs' metrics may have been edited.
            pairs = zip(epoch[SUMS], self._seen, strict=True)
            sums = [np.array(own, np.float64).reshape(seen.shape) for own, seen in pairs]
            self._sums, self._lr, self._began = sums, epoch["lr"], self._began - epoch["seconds"]
            self._validation = {key: value for key, value in epoch.items() if key.startswith("valid_")}
            self._has_steps = True

    def _epoch(self) -> Epoch:
        lr = self._trainer.store.optimizer.learning_rates().max() if self._lr is None else self._lr
        values = self._named([Score.of(sums) for sums in self._sums]) | self._validation
        values |= {"lr": lr, "seconds": time.monotonic() - self._began}
        # The numbers keep rising even if a resumed run has longer epochs.
        number = max(ceil_div(self._step, self._trainer.steps_per_epoch), self._last_number + 1)
        return {"epoch": number, "step": self._step} | {key: float(f"{x:.{DIGITS}g}") for key, x in values.items()}

    def _named(self, scores: Sequence[Score]) -> dict[str, float]:
        """Returns the scores by name. Several outputs' names start with their layers', and `loss` is their total."""
        accumulators = self._trainer.accumulators
        named = {"loss": total_loss(accumulators, scores)}
        for accumulator, score in zip(accumulators, scores, strict=True):
            prefix = f"{accumulator.layer.name}_" * (len(scores) > 1)
            named[f"{prefix}loss"] = score.loss
            if name := _metric_name(accumulator):
                named[prefix + name] = score.metric
        return named

    def _write(self, epochs: Sequence[Epoch]) -> None:
        if epochs:
            self._trainer.ranks.broadcast_from_first(lambda: self._files.log_epochs(epochs))


def total_loss(accumulators: Sequence[MetricAccumulator], scores: Sequence[Score]) -> float:
    """Returns the sum of the outputs' losses, each times its loss_function_weight."""
    pairs = zip(accumulators, scores, strict=True)
    return sum(score.loss * accumulator.layer.config.loss_function_weight for accumulator, score in pairs)


def _metric_name(accumulator: MetricAccumulator) -> str | None:
    """Returns None for a metric that is the loss itself."""
    scoring = accumulator.scoring
    if scoring.metric is Loss.CLASSIFICATION_MULTINOMIAL and scoring.top_k > 1:
        return f"top{scoring.top_k}_accuracy"
    return None if scoring.metric is scoring.loss else ACCURACY_NAMES.get(scoring.metric, scoring.metric.name.lower())
