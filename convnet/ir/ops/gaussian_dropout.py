"""Defines the op that multiplies its input by Gaussian noise in training."""

from collections.abc import Sequence
from dataclasses import dataclass

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.tape import Tape
from cudamat.ops import noise
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class GaussianDropout(Op):
    std: float
    limit: float  # If positive, it bounds the magnitude of the result.

    is_sum_at_inference = True

    def describe(self) -> str:
        return f"gaussian dropout {self.std:g}"

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        if not tape.training:
            return inputs
        (x,), (_, key, step) = inputs, tape.dropout(self.std, self.name)
        settings = noise.GaussianDropout(self.std, self.limit, key, step)

        def apply(dy: Buffer | None) -> Buffer:
            y = tape.temporary(x.shape, (dy or x).dtype)
            return tape.emit([x, dy], y, lambda out, epilogue: noise.gaussian_dropout(x, dy, out, settings, epilogue))

        tape.record(x, y := apply(None), apply)
        return [y]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        return x
