"""Defines L2 normalization, which gives each pixel's channels unit length."""

import math
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.ops.layer_norm import Kind, Passes
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.runtime.memory import Buffer

MIN_DIVISOR = float(np.finfo(np.float32).smallest_normal)


@dataclass(eq=False, kw_only=True)
class L2Norm(Op):
    """Divides each pixel's channels by their L2 norm, or by `epsilon` if that is larger."""

    epsilon: float

    @property
    def min_divisor(self) -> float:
        """Returns the epsilon or, if that is too small to have a reciprocal, the smallest number that has one."""
        return max(self.epsilon, MIN_DIVISOR)

    def describe(self) -> str:
        return "L2 norm"

    def output_shape(self) -> Shape:
        if not 0 <= self.epsilon < math.inf:
            raise ConvnetError(f"the epsilon of l2_norm is {self.epsilon:g}; it must be finite, and 0 or more.")
        return self.x.shape

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        return Passes(Kind.UNIT_NORM, x, self.min_divisor).add_to(tape, y)

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        x = onnx.image(x, self.x.shape)
        return onnx.add("Div", x, onnx.add("Clip", onnx.add("ReduceL2", x, axes=[1]), self.min_divisor))
