"""Defines the op that gives a frame another shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.ops.gather import per_axis, shape_from
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.rearrange import reshape
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Reshape(Op):
    """Keeps the order [channel][y][x]. Memory is channels-last, so the values do move."""

    non_finite = NonFinite.KEEPS_SIGN

    shape: Sequence[int] = ()

    def describe(self) -> str:
        return "reshape"

    def default_shape(self) -> Sequence[int]:
        return self.x.shape.size, 1, 1

    def output_shape(self) -> Shape:
        shape = shape_from(*per_axis("shape", self.shape, self.default_shape()))
        if min(shape) < 1 or shape.size != self.x.shape.size:
            raise ConvnetError(f"its {self.x.shape} source cannot become {shape}; give a shape of the same size.")
        return shape

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(0, 0, extent) for extent in self.x.shape[:2]]  # A pixel may come from anywhere.

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        tape.emit([x], y, lambda out, epilogue: reshape(x, out, epilogue))
        return lambda dy: tape.emit([dy], tape.temporary(x.shape), lambda out, epilogue: reshape(dy, out, epilogue))

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        return onnx.reshape(x, *self.y.shape.channels_first)
