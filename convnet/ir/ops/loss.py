"""Defines the op that scores an output against its targets, and starts the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from convnet.ir.op import Op
from convnet.ir.tape import Tape
from cudamat.ops import losses
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Loss(Op):
    """Reads the scores, the targets, and the value that gets the gradient. Its output is that gradient.

    The third input is the first, or else the input of an activation whose derivative the loss's gradient includes.
    """

    scoring: losses.Scoring

    def describe(self) -> str:
        return f"loss {self.scoring.loss.name.lower()}"

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        (x, targets, receiver), totals, dx = inputs, tape.totals[self.name], tape.buffer_for(self.y)
        gradient = dx if tape.training else None
        tape.call([x, targets], [totals, gradient], lambda: losses.score(x, targets, totals, self.scoring, gradient))
        if gradient:
            tape.add_gradient(receiver, gradient)
        return [dx]
