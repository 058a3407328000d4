"""Defines the op that scores an output against its targets, and starts the backward pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.op import Op
from convnet.ir.tape import Tape
from cudamat.ops import losses
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Loss(Op):
    """Reads the scores, the targets, and the value that gets the gradient. Its output is that gradient.

    The third input is the first, or else the input of an activation whose derivative the loss's gradient includes.
    The `class_weights`, if any, apply only in training.
    """

    scoring: losses.Scoring
    class_weights: tuple[float, ...] = ()

    def describe(self) -> str:
        return f"loss {self.scoring.loss.name.lower()}"

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        (x, targets, receiver), totals, dx = inputs, tape.totals[self.name], tape.buffer_for(self.y)
        gradient = dx if tape.training else None
        weights = x.device.array(np.array(self.class_weights), FLOAT32) if gradient and self.class_weights else None
        scale = tape.store.loss_scale.scale if gradient and tape.store.loss_scale else None
        score = functools.partial(self._score, tape, x, targets, gradient, weights, scale)
        tape.call([x, targets, tape.mix], [totals, gradient], score)
        if gradient:
            tape.add_gradient(receiver, gradient)
        return [dx]

    def _score(
        self,
        tape: Tape,
        x: Buffer,
        targets: Buffer,
        gradient: Buffer | None,
        weights: Buffer | None,
        scale: Buffer | None,
    ) -> list[Launch]:
        return losses.score(x, targets, tape.totals[self.name], self.scoring, gradient, weights, tape.mix, scale)
