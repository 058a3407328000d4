"""Runs a trainer to its end. It logs, averages, validates, lowers learning rates and saves, each at its period."""

import contextlib
import math
import time
from typing import NamedTuple

import numpy as np

from convnet.compiler.outputs import Score, restore_sums, sums_of
from convnet.formats.checkpoint import Diverged, Position
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.runs.files import RunFiles
from convnet.formats.runs.record import RunRecord
from convnet.formats.runs.saved import SavedRun
from convnet.support.errors import ConvnetError
from convnet.support.notices import log_progress
from convnet.support.stopping import Stopped, StopSignals
from convnet.training.autosave import Autosave
from convnet.training.averaging import Average
from convnet.training.best import BestWeights
from convnet.training.early_stopping import EarlyStopping
from convnet.training.history import History
from convnet.training.plateau import PlateauRule
from convnet.training.progress import Progress
from convnet.training.saving import Saver
from convnet.training.trainer import Trainer
from cudamat.runtime.dtypes import FLOAT16

SYNC_SECONDS = 0.1  # between synchronizations with the device, which are all that the host does while it trains


class PreparedRun(NamedTuple):
    """Holds a run that is ready for its first step. `source` is the run that it resumes."""

    trainer: Trainer
    plateau: PlateauRule
    early_stopping: EarlyStopping
    average: Average
    position: Position
    record: RunRecord
    source: SavedRun | None


class TrainingLoop:
    """Trains a prepared run. It updates its state before it writes or logs, so a save after any error is exact."""

    def __init__(self, prepared: PreparedRun, files: RunFiles, progress: Progress, signals: StopSignals) -> None:
        self._trainer, self._plateau, self._early_stopping, self._average, self.position, record, source = prepared
        self._model, self._files, self._progress, self._signals = prepared.trainer.model, files, progress, signals
        self._ranks = prepared.trainer.ranks
        self._first_step, self._seconds, self._steps_per_sync = self.position.iteration, 0.0, 1
        self._autosave = Autosave(prepared.trainer.store.weights.nbytes)
        self.best = BestWeights(prepared.trainer.network, record)
        if source and self._ranks.is_first:
            self.best.continue_from(source.checkpoint.with_suffix(files.best.suffix))
        self._trainer.feed.seek(self._first_step)
        self._trainer.store.scale_learning_rates(self._plateau.lr_factor(self.position))
        self._logged_step = self._first_step - self._restore_sums()
        self._history = History(self._trainer, files, source, self._first_step)
        self._saver = Saver(self._trainer, files, record, self._average, self.best, self._history)
        self._saver.last_good = (source.checkpoint, self._first_step) if source else None
        self._page = None
        if self._model.display and self._ranks.is_first:
            from convnet.training.live_report import LiveReport

            self._page = LiveReport(self._trainer, files)
            log_progress(f"{self._page.path} follows this run.")

    @property
    def is_finished(self) -> bool:
        return self.position.is_final(self._model)

    def run(self) -> None:
        """Trains until the last step, an early stop or a signal. Unless the loss diverged, the last step is saved."""
        try:
            with contextlib.suppress(Stopped), self._ranks.together():
                self._validate_if_owed()
                self._history.finish_epoch_if_due()
                while not self.is_finished and self._should_continue():
                    self._advance()
            self._save()
        except (ConvnetError, OSError, MemoryError, SystemExit) as error:  # Rich exits when its output is closed.
            if not isinstance(error, Diverged) and self._trainer.feed.next_step > self._first_step:
                with contextlib.suppress(ConvnetError):  # The first error is the one to report.
                    self._save()
            with contextlib.suppress(ConvnetError):
                self.best.save(self._files.best)
            if isinstance(error, ConvnetError) and (last_good := self._saver.last_good):
                raise ConvnetError(f"{error} {last_good[0]} keeps step {last_good[1]}.") from None
            raise
        finally:
            if self._page:
                self._page.refresh(self.position.iteration, final=True)

    def _should_continue(self) -> bool:
        """Returns whether no rank got a signal. The ranks also agree on the next steps' number, and save if due."""
        own = self._steps_per_sync, self._signals.received, self._autosave.is_due()
        step_counts, signals, saves = zip(*self._ranks.gather(own), strict=True)
        self._steps_per_sync = min(step_counts)
        if saves[0]:
            self._save()
        return not any(signals)

    def _advance(self) -> None:
        """Trains until the next synchronization or periodic task, and does the tasks that are due."""
        trainer, model, start = self._trainer, self._model, self.position.iteration
        periods = trainer.steps_per_epoch, model.print_after, model.validate_after, model.save_after
        steps = min(self._steps_per_sync, model.max_iter - start, *(own - start % own for own in periods if own > 0))
        step, began = start + steps, time.perf_counter()
        for due in self._average.steps_due(start, step):
            trainer.train(due - trainer.feed.next_step)
            self._average.push()
        trainer.train(step - trainer.feed.next_step)
        scores, seconds = self._training_scores(), time.perf_counter() - began
        self._seconds += seconds
        self._steps_per_sync = max(1, min(4 * self._steps_per_sync, int(steps * SYNC_SECONDS / seconds)))

        def crossed(period: int) -> bool:
            return period > 0 and step // period > start // period

        is_last, validates = step == model.max_iter, trainer.can_validate and crossed(model.validate_after)
        self.position = self.position._replace(iteration=step, owes_validation=validates)
        self._check_metrics(scores, f"by step {step}")
        if crossed(model.print_after):  # A final line between periods leaves the sums for a resumed run.
            self._logged_step = step
            for accumulator in trainer.accumulators:
                accumulator.reset()
            self._history.note_reset()
        logs = crossed(model.print_after) or (is_last and model.print_after <= 0)
        self._progress.advance(step, steps, seconds, scores, logs)
        if logs:
            self._log(scores)
        self._validate_if_owed()
        if trainer.can_validate and is_last and not validates:
            self._progress.log_validation(step, self._validation_scores())
        if self.is_finished and not is_last and model.print_after <= 0:  # An early stop ends the log too.
            self._log(scores)
        self._history.finish_epoch_if_due()
        if crossed(model.save_after):
            self._save()
        if self._page and crossed(model.display_after if model.display_after > 0 else model.print_after):
            self._page.refresh(step)

    def _training_scores(self) -> list[Score]:
        """Returns the mean scores since the last line of the log, and brings the history up to date."""
        accumulators = self._trainer.accumulators
        totals = [accumulator.sums() for accumulator in accumulators]
        scores = [Score.of(sums) for sums in totals]
        if failed := [
            accumulator
            for accumulator, score in zip(accumulators, scores, strict=True)
            if not math.isfinite(score.loss)
        ]:
            first = min(failed, key=lambda accumulator: accumulator.finite_steps())
            finite_steps = first.finite_steps() // self._trainer.feed.batches_per_step
            raise Diverged(self._not_finite(first.layer, f"at step {self._logged_step + finite_steps + 1}"))
        if (loss_scale := self._trainer.store.loss_scale) and loss_scale.is_exhausted():
            step = self._trainer.feed.next_step
            raise Diverged(f"by step {step}, no loss scale made the gradients finite; {self._remedy()}")
        self._history.add_training(self._trainer.feed.next_step, totals)
        return scores

    def _validation_scores(self) -> list[Score]:
        trainer, step = self._trainer, self.position.iteration
        with self._average.averaged():
            scores = trainer.validate(self._signals.interrupting())
            when = f"in the validation at step {step}"
            for layer, score in zip(trainer.network.outputs, scores, strict=True):
                if not math.isfinite(score.loss):  # The data may be at fault, so these weights are better than none.
                    raise (Diverged if self._saver.last_good else ConvnetError)(self._not_finite(layer, when))
            self._check_metrics(scores, when)
            if self._ranks.is_first and self._model.validate_after > 0:
                self.best.offer(scores, step, trainer.store)
        self._history.add_validation(scores)
        return scores

    def _check_metrics(self, scores: list[Score], when: str) -> None:
        for layer, score in zip(self._trainer.network.outputs, scores, strict=True):
            if not math.isfinite(score.metric):
                raise ConvnetError(f"{layer.label}: its performance_metric is not finite {when}; choose another.")

    def _log(self, scores: list[Score]) -> None:
        step, store = self.position.iteration, self._trainer.store
        if not self._ranks.is_first:
            return
        self._files.log_training(step, self._seconds, [score.metric for score in scores])
        self._seconds = 0.0
        self._progress.log_training(step, scores)
        for weight in (p for p in store.parameters if p.role == "weight" and self._model.print_weights):
            filters = store.value(weight).download().reshape(weight.shape[0], -1)
            norms = np.sqrt(np.einsum("ij,ij->i", filters, filters, dtype=np.float64))
            self._progress.log_weight_norm(step, weight.name if weight.suffix else weight.owner_name, norms.mean())

    def _validate_if_owed(self) -> None:
        before = self.position._replace(owes_validation=False)
        if not (self.position.owes_validation and self._trainer.can_validate):
            self.position = before
            return
        scores = self._validation_scores()
        self._ranks.broadcast_from_first(
            lambda: self._files.log_validation(before.iteration, [score.metric for score in scores])
        )
        self.position = self._early_stopping.after_validation(self._plateau.after_validation(before, scores), scores)
        self._autosave.record_validation()
        self._progress.log_validation(before.iteration, scores)
        if self.position.reductions > before.reductions:
            factor = self._plateau.lr_factor(self.position)
            self._trainer.store.scale_learning_rates(factor)
            log_progress(f"Validation has reached a plateau: the learning rates are now {factor:g} of the model's.")

    def _restore_sums(self) -> int:
        """Restores the metric sums. Returns the steps that they cover: 0 if the outputs or the batch size changed."""
        sums, steps, feed = self.position.sums, self.position.summed_steps, self._trainer.feed
        if sums is None or self.position.batch_size not in (0, feed.combined_batch_size):
            return 0
        return steps if restore_sums(self._trainer.accumulators, sums, steps * feed.batches_per_step) else 0

    def _save(self) -> None:
        trainer, step = self._trainer, self._trainer.feed.next_step  # ahead of `position` after a failure part-way
        if self._saver.has_saved(self.position._replace(iteration=step)):
            return
        with self._autosave.saving():
            self._training_scores()  # The steps before such a failure may have diverged too.
            sums = sums_of(trainer.accumulators)
            position = self.position._replace(
                iteration=step,
                summed_steps=step - self._logged_step,
                sums=sums if step > self._logged_step and np.isfinite(sums).all() else None,
                chunking=trainer.feed.chunking,
                batch_size=trainer.feed.combined_batch_size,
            )
            self._saver.save(position)

    def _not_finite(self, layer: Layer, when: str) -> str:
        return f"{layer.label}: the loss stopped being finite {when}; {self._remedy()}"

    def _remedy(self) -> str:
        of_range = " If values exceed float16's limit of 65,504, use --precision float32."
        return "lower epsilon, or normalize the data." + of_range * (self._trainer.precision.dtype is FLOAT16)
