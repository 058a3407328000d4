"""Defines the op that turns class indices into one-hot vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import FLOAT, OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from cudamat.ops import batches
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class OneHot(Op):
    """Makes a frame of each of its input's channels. The index -1 gives zeros."""

    classes: int

    def describe(self) -> str:
        return "one hot"

    def output_shape(self) -> Shape:
        return Shape(1, 1, self.classes)

    def output_frames(self) -> int:
        return self.x.shape.channels

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        y = tape.buffer_for(self.y)
        return [tape.emit(inputs, y, lambda out, epilogue: batches.one_hot(inputs[0], out, epilogue))]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        matches = onnx.add("Equal", onnx.reshape(x, 1), np.arange(self.classes, dtype=float))
        return onnx.add("Cast", matches, to=FLOAT)
