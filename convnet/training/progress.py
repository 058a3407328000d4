"""What a run shows: a progress bar on a terminal, and plain lines everywhere."""

import datetime
import time
from collections import deque
from collections.abc import Sequence

import rich.progress
from rich.console import Console

from convnet.compiler.outputs import ACCURACIES, Score, Tally
from cudamat.ops.losses import Loss

QUIET_SECONDS = 30  # off a terminal, a line appears at least this often
RATE_BURSTS = 20


class Progress:
    """Use it in a `with` statement."""

    def __init__(
        self, console: Console, tallies: Sequence[Tally], batch_size: int, first_step: int, last_step: int
    ) -> None:
        self._console, self._tallies, self._batch_size = console, tallies, batch_size
        self._first_step, self._last_step = first_step, last_step
        self._unit = "sequences" if any(tally.layer.indexed_frames > 1 for tally in tallies) else "images"
        self._bursts: deque[tuple[int, float]] = deque(maxlen=RATE_BURSTS)
        self._began = self._last_line = time.monotonic()
        self._has_bar = console.is_terminal and not console.is_dumb_terminal
        self._bar = rich.progress.Progress(
            rich.progress.MofNCompleteColumn(),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
        )
        self._task = self._bar.add_task("", total=last_step, completed=first_step)

    def __enter__(self) -> "Progress":
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)
        self._last_line = time.monotonic()

    def advanced(self, step: int, steps: int, seconds: float, scores: Sequence[Score]) -> None:
        self._bursts.append((steps, seconds))
        if self._has_bar:
            loss = sum(
                score.loss * tally.layer.config.loss_function_weight
                for tally, score in zip(self._tallies, scores, strict=True)
            )
            self._bar.update(self._task, completed=step, description=f"loss {loss:.4f}  {self._pace(step)}")
        elif time.monotonic() - self._last_line > QUIET_SECONDS:
            self.logged(step, scores)

    def logged(self, step: int, scores: Sequence[Score]) -> None:
        self.say(f"{self._heading(step)}  train  {self._describe(scores)}  {self._pace(step)}")

    def validated(self, step: int, scores: Sequence[Score]) -> None:
        self.say(f"{self._heading(step)}  valid  {self._describe(scores)}")

    def weighed(self, step: int, edge: str, norm: float) -> None:
        self.say(f"{self._heading(step)}  edge   {edge}  mean weight norm {norm:.6g}")

    def _heading(self, step: int) -> str:
        return f"step {step:>{len(str(self._last_step))}}"

    def _pace(self, step: int) -> str:
        steps, seconds = map(sum, zip(*self._bursts, strict=True))
        left = (time.monotonic() - self._began) * (self._last_step - step) / (step - self._first_step)
        return (
            f"{steps * self._batch_size / seconds:,.0f} {self._unit}/s  {datetime.timedelta(seconds=round(left))} left"
        )

    def _describe(self, scores: Sequence[Score]) -> str:
        parts = []
        for tally, score in zip(self._tallies, scores, strict=True):
            parts += [f"{tally.layer.name}:"] * (len(scores) > 1) + [f"loss {score.loss:.4f}"]
            if (metric := tally.scoring.metric) in ACCURACIES:
                ranks = metric is Loss.CLASSIFICATION_MULTINOMIAL and tally.scoring.top_k > 1
                parts += [f"top-{tally.scoring.top_k} " * ranks + f"accuracy {score.metric:.2%}"]
            elif metric is not tally.scoring.loss:
                parts.append(f"{metric.name.lower()} {score.metric:.4f}")
        return "  ".join(parts)
