"""Runs a trainer to `max_iter`: logs, validates, reduces rates and saves, each at its period."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

from convnet import checkpoint
from convnet.checkpoint import Position
from convnet.errors import ConvnetError
from convnet.outputs import Score
from convnet.runs import RunFiles
from convnet.training.plateau import PlateauRule
from convnet.training.progress import Progress
from convnet.training.trainer import Trainer

BURST_SECONDS = 0.1  # between looks at the device, which are all that the host does while it trains


class Diverged(ConvnetError):
    """The weights are no longer worth saving."""


class TrainingLoop:
    def __init__(
        self, trainer: Trainer, plateau: PlateauRule, position: Position, files: RunFiles, progress: Progress
    ) -> None:
        self._trainer, self._plateau, self._files, self._progress = trainer, plateau, files, progress
        self.position, self._first_step = position, position.iteration
        self._logged_step, self._seconds, self._burst = position.iteration, 0.0, 1
        self._saved_step: int | None = None
        trainer.feed.seek(position.iteration)
        trainer.store.optimizer.scale_rates(plateau.rate_factor(position))

    def run(self) -> int | None:
        """Returns the signal that stopped it early, if one did. Unless the loss diverged, the last step is saved."""
        last_step = self._trainer.model.max_iter
        with _noting_signals() as signals:
            try:
                while self.position.iteration < last_step:
                    self._do_what_is_due(self._train_a_burst())
                    if signals:
                        break
            except (ConvnetError, OSError, SystemExit) as error:  # Rich exits when its output is closed
                if not isinstance(error, Diverged):
                    with contextlib.suppress(ConvnetError):  # the first error is the one to report
                        self._save()
                if isinstance(error, ConvnetError) and self._saved_step:
                    raise ConvnetError(f"{error} {self._files.checkpoint} keeps step {self._saved_step}.") from None
                raise
            self._save()
        return signals[0] if self.position.iteration < last_step else None

    def _do_what_is_due(self, scores: list[Score]) -> None:
        trainer, model = self._trainer, self._trainer.model
        is_last = self.position.iteration == model.max_iter
        if self._is_due(model.print_after) or (is_last and model.print_after <= 0):
            self._log(scores)
        if trainer.can_validate and self._is_due(model.validate_after):
            self._validate()
        elif trainer.can_validate and is_last:
            self._progress.validated(model.max_iter, trainer.validate())
        if self._is_due(model.save_after):
            self._save()

    def _is_due(self, period: int) -> bool:
        return period > 0 and self.position.iteration % period == 0

    def _train_a_burst(self) -> list[Score]:
        """Up to the next thing that is due. Returns the means since the last line of the log."""
        trainer, model, start = self._trainer, self._trainer.model, self.position.iteration
        periods = [period for period in (model.print_after, model.validate_after, model.save_after) if period > 0]
        steps = min(self._burst, model.max_iter - start, *(period - start % period for period in periods))
        began = time.perf_counter()
        trainer.train(steps)
        scores = [tally.mean(start + steps - self._logged_step) for tally in trainer.tallies]
        seconds = time.perf_counter() - began
        self._check_finite(scores, f"in steps {start + 1} to {start + steps}", Diverged)
        self.position = self.position._replace(iteration=start + steps)
        self._seconds += seconds
        self._burst = max(1, min(4 * self._burst, int(steps * BURST_SECONDS / seconds)))
        self._progress.advanced(start + steps, steps, seconds, scores)
        return scores

    def _check_finite(self, scores: list[Score], when: str, error: type[ConvnetError]) -> None:
        for layer, score in zip(self._trainer.network.outputs, scores, strict=True):
            if not math.isfinite(score.loss):
                raise error(
                    f"{layer.label}: the loss stopped being finite {when}; lower epsilon, or normalise the data."
                )
            if not math.isfinite(score.metric):
                raise ConvnetError(f"{layer.label}: its performance_metric is not finite {when}; choose another.")

    def _log(self, scores: list[Score]) -> None:
        step = self.position.iteration
        self._files.log_training(step, self._seconds, [score.metric for score in scores])
        self._progress.logged(step, scores)
        self._logged_step, self._seconds = step, 0.0
        for tally in self._trainer.tallies:
            tally.reset()

    def _validate(self) -> None:
        before, scores = self.position, self._trainer.validate()
        self._check_finite(scores, f"in the validation at step {before.iteration}", ConvnetError)
        self._files.log_validation(before.iteration, [score.metric for score in scores])
        self._progress.validated(before.iteration, scores)
        self.position = self._plateau.after_validation(before, scores)
        if self.position.reductions > before.reductions:
            factor = self._plateau.rate_factor(self.position)
            self._trainer.store.optimizer.scale_rates(factor)
            self._progress.say(f"Validation has stalled: the rates are now {factor:g} of the model's.")

    def _save(self) -> None:
        step = self._trainer.feed.next_step  # ahead of `position` if a burst failed part-way
        if step not in (self._saved_step, self._first_step):
            checkpoint.save(self._files.checkpoint, self._trainer.store, self.position._replace(iteration=step))
            self._saved_step = step


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """The first signal to stop only joins the list; a second has its usual effect. One that is ignored stays so."""
    received: list[int] = []
    names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [
        number for number in signal.Signals if number.name in names and signal.getsignal(number) != signal.SIG_IGN
    ]

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    usual = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        restore()
