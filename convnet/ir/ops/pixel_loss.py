"""Defines the op that scores each pixel of an output against a mask, and starts the backward pass."""

from dataclasses import dataclass

from convnet.ir.ops.loss import Loss
from convnet.ir.tape import Tape
from cudamat.ops.pixel_loss import score_pixels
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class PixelLoss(Loss):
    """Reads the logits, the masks, and the logits again."""

    def describe(self) -> str:
        return f"pixel {super().describe()}"

    def _score(
        self,
        tape: Tape,
        x: Buffer,
        targets: Buffer,
        gradient: Buffer | None,
        weights: Buffer | None,
        scale: Buffer | None,
    ) -> list[Launch]:
        return score_pixels(x, targets, tape.totals[self.name], self.scoring, gradient, weights, scale)
