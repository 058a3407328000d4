"""Defines what the norms with a weight and a bias for each channel have in common."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.parameters import Draw, Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops import frame_norm
from cudamat.ops.boxes import ReceptiveField
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class AffineNorm(Op):
    """Is the base of the norms that have an epsilon, and a float32 weight and bias for each channel."""

    field_name: ClassVar[str]  # Errors name the op by its field in the schema.
    initial_weight: ClassVar[float] = 1
    non_finite = NonFinite.KEEPS

    epsilon: float

    def output_shape(self) -> Shape:
        if not 0 < self.epsilon < math.inf:
            raise ConvnetError(f"the epsilon of {self.field_name} is {self.epsilon:g}; it must be positive and finite.")
        return self.x.shape

    def declare_parameters(self) -> list[Parameter]:
        shape, draw = (1, 1, 1, self.x.shape.channels), Draw(is_normal=False, spread=0, center=self.initial_weight)
        return [Parameter("weight", shape, is_scale=True, is_float32=True, default_draw=draw), Parameter("bias", shape)]

    def onnx_parameters(self, onnx: OnnxWriter, *ones: int) -> list[Tensor]:
        """Returns the weight and the bias, each of the shape (channels, *ones)."""
        return [onnx.shared(p, onnx.array(p).reshape(-1, *ones)) for p in self.parameters.values()]

    def onnx_affine(self, onnx: OnnxWriter, image: Tensor) -> Tensor:
        """Multiplies an image by the weight, and adds the bias."""
        weight, bias = self.onnx_parameters(onnx, 1, 1)
        return onnx.add("Add", onnx.add("Mul", image, weight), bias)


@dataclass(eq=False, kw_only=True)
class FrameNorm(AffineNorm):
    """Is the base of the norms whose statistics span all pixels of a frame."""

    kind: ClassVar[frame_norm.Kind]

    @property
    def group_count(self) -> int:
        """Returns how many groups of channels have statistics of their own."""
        return 1

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(0, 0, extent) for extent in self.x.shape[:2]]

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        scale, shift = map(tape.store.value, self.parameters.values())
        passes = frame_norm.Passes(self.kind, x, self.group_count, self.epsilon, scale, shift)
        tape.call([x], [passes.sums], passes.measure)
        tape.emit([x, passes.sums], y, passes.forward)

        def backward(dy: Buffer) -> Buffer:
            dscale, dshift = map(tape.gradient_of, self.parameters.values())
            factor = self.gradient_scale / tape.batch_size
            tape.call([x, dy, passes.sums], [passes.gradient_table, *passes.parts], lambda: passes.measure_gradient(dy))
            tape.call(passes.parts, [dscale, dshift], lambda: passes.parameter_gradients(dscale, dshift, factor))
            inputs = [x, dy, passes.gradient_table]
            return tape.emit(inputs, tape.temporary(x.shape), functools.partial(passes.input_gradient, dy))

        return backward
