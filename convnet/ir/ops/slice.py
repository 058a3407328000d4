"""Defines the op that takes a part of its input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.ops.concat import take_channels
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class ChannelSlice(Op):
    channels: range

    def describe(self) -> str:
        return f"channels {self.channels.start} to {self.channels.stop}"

    def output_shape(self) -> Shape:
        return self.x.shape._replace(channels=len(self.channels))

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        return [take_channels(tape, inputs[0], self.channels)]

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        return onnx.add("Slice", x, *np.array([[self.channels.start], [self.channels.stop], [1]]))
