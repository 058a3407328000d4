"""Defines the clip op, which limits each value to a range."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.launching import image_launch
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Clip(Op):
    """Computes min(max(x, `min`), `max`). The gradient passes only where x lies strictly between the bounds."""

    min: float = -math.inf
    max: float = math.inf

    def describe(self) -> str:
        return f"clip {self.min:g} to {self.max:g}"

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        tape.emit([x], y, functools.partial(self.launches, x, None))
        return lambda dy: tape.emit([x, dy], tape.temporary(x.shape), functools.partial(self.launches, x, dy))

    def launches(self, x: Buffer, dy: Buffer | None, out: Buffer, epilogue: Epilogue) -> list[Launch]:
        """Returns the launches of the forward pass or, given `dy`, of the backward pass."""
        low, high = np.array([self.min, self.max], np.float32).view(np.uint32).tolist()
        constants = {"LOW_BITS": low, "HIGH_BITS": high, "BACKWARD": dy is not None, "Gradient": (dy or x).dtype}
        return [image_launch("clip", [x, dy], out, epilogue, constants)]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        return onnx.add("Clip", x, self.min, self.max)
