"""Defines the op that scores each pixel of an output against a mask, and starts the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.ops.loss import Loss
from convnet.ir.tape import Tape
from cudamat.ops.pixel_loss import score_pixels
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class PixelLoss(Loss):
    """Reads the logits, the masks, and the logits again."""

    def describe(self) -> str:
        return f"pixel {super().describe()}"

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        (x, masks, _), totals, dx = inputs, tape.totals[self.name], tape.buffer_for(self.y)
        gradient = dx if tape.training else None
        weights = x.device.array(np.array(self.class_weights), FLOAT32) if gradient and self.class_weights else None
        tape.call(
            [x, masks], [totals, gradient], lambda: score_pixels(x, masks, totals, self.scoring, gradient, weights)
        )
        if gradient:
            tape.add_gradient(x, gradient)
        return [dx]
