"""Defines the op that gives every frame its weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.broadcasting import elementwise_weight, emit_terms, emit_weight_gradient, shape_of_weight
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.parameters import Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.broadcast import Term
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Constant(Op):
    """Takes only the number of frames, and by default the shape, from its input."""

    shape: Sequence[int] = ()
    trainable: bool = False

    @property
    def is_trainable(self) -> bool:
        return self.trainable

    def describe(self) -> str:
        return "trainable constant" if self.trainable else "constant"

    def output_shape(self) -> Shape:
        return shape_of_weight("the shape of constant", self.shape or (0, 0, 0), self.x.shape)

    def declare_parameters(self) -> list[Parameter]:
        return [elementwise_weight(self.y.shape, 0, not self.trainable)]

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(0, 0, extent) for extent in self.x.shape[:2]]  # A pixel has no place in the input.

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        weight, y = self.parameters["weight"], tape.buffer_for(self.y)
        emit_terms(tape, Term.COPY, [tape.store.value(weight)], y)
        tape.on_gradients([y], lambda dy: emit_weight_gradient(tape, weight, Term.COPY, [dy], self.gradient_scale))
        return [y]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        weight = self.parameters["weight"]
        shape = onnx.add("Concat", onnx.add("Shape", x, end=1), np.array(self.y.shape.channels_first), axis=0)
        return onnx.add("Expand", onnx.shared(weight, onnx.array(weight)), shape)
