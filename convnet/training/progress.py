"""Reports a run's progress: as log lines, and to a progress bar if the caller supplies one."""

import contextlib
import datetime
import time
from collections import deque
from collections.abc import Callable, Sequence

from convnet.compiler.outputs import ACCURACIES, Score, accuracy_name
from convnet.formats.pbtxt.network import Network
from convnet.support.notices import log_progress
from convnet.training.history import total_loss
from convnet.training.trainer import Trainer
from cudamat.ops.images import ceil_div

MAX_QUIET_SECONDS = 30  # Without a bar, a line is logged at least this often.
THROUGHPUT_WINDOW = 20  # the number of recent groups of steps over which throughput is measured

UpdateBar = Callable[[int, str], None]  # takes the step and a status text
# Takes the network, the first step and the last. Its block spans the training, and may yield a progress bar.
Display = Callable[[Network, int, int], contextlib.AbstractContextManager[UpdateBar | None]]


def no_display(network: Network, first_step: int, last_step: int) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


class Progress:
    """Formats a run's epoch, scores, throughput and remaining time."""

    def __init__(self, trainer: Trainer, first_step: int, update_bar: UpdateBar | None) -> None:
        self._accumulators = accumulators = trainer.accumulators
        self._batch_size, self._update_bar = trainer.feed.combined_batch_size, update_bar
        self._first_step, self._last_step = first_step, trainer.model.max_iter
        self._steps_per_epoch, self._logs_by_epoch = trainer.steps_per_epoch, trainer.logs_by_epoch
        self._unit = (
            "sequences" if any(accumulator.layer.indexed_frames > 1 for accumulator in accumulators) else "images"
        )
        self._timings: deque[tuple[int, float]] = deque(maxlen=THROUGHPUT_WINDOW)
        self._began = self._last_line = time.monotonic()

    def advance(self, step: int, steps: int, seconds: float, scores: Sequence[Score], will_log: bool) -> None:
        """Records that the `steps` up to `step` took `seconds`. With `will_log`, the caller logs this step itself."""
        self._timings.append((steps, seconds))
        if self._update_bar:
            loss = total_loss(self._accumulators, scores)
            self._update_bar(step, f"{self._epoch(step)}  loss {loss:.4f}  {self._throughput(step)}")
        elif not will_log and time.monotonic() - self._last_line > MAX_QUIET_SECONDS:
            self.log_training(step, scores)

    def log_training(self, step: int, scores: Sequence[Score]) -> None:
        self._log(step, f"train  {self._describe(scores)}  {self._throughput(step)}")

    def log_validation(self, step: int, scores: Sequence[Score]) -> None:
        self._log(step, f"valid  {self._describe(scores)}")

    def log_weight_norm(self, step: int, edge: str, norm: float) -> None:
        self._log(step, f"edge   {edge}  mean weight norm {norm:.6g}")

    def _log(self, step: int, text: str) -> None:
        log_progress(
            f"{self._epoch(step)}  " * self._logs_by_epoch + f"step {step:>{len(str(self._last_step))}}  {text}"
        )
        self._last_line = time.monotonic()

    def _epoch(self, step: int) -> str:
        epoch, epochs = (ceil_div(own, self._steps_per_epoch) for own in (step, self._last_step))
        return f"epoch {epoch:>{len(str(epochs))}}/{epochs}"

    def _throughput(self, step: int) -> str:
        steps, seconds = map(sum, zip(*self._timings, strict=True))
        left = (time.monotonic() - self._began) * (self._last_step - step) / (step - self._first_step)
        return (
            f"{steps * self._batch_size / seconds:,.0f} {self._unit}/s  {datetime.timedelta(seconds=round(left))} left"
        )

    def _describe(self, scores: Sequence[Score]) -> str:
        parts = []
        for accumulator, score in zip(self._accumulators, scores, strict=True):
            parts += [f"{accumulator.layer.name}:"] * (len(scores) > 1) + [f"loss {score.loss:.4f}"]
            if (metric := accumulator.scoring.metric) in ACCURACIES:
                parts.append(f"{accuracy_name(accumulator.scoring)} {score.metric:.2%}")
            elif metric is not accumulator.scoring.loss:
                parts.append(f"{metric.name.lower()} {score.metric:.4f}")
        return "  ".join(parts)
