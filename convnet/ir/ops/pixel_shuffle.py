"""Defines the op that turns channels into squares of pixels, and its inverse."""

from dataclasses import dataclass

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.ops.transpose import Transpose
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class PixelShuffle(Op):
    """Moves channel (c * factor + i) * factor + j of a pixel to channel c of row i and column j of its square."""

    factor: int = 2
    inverse: bool = False

    def describe(self) -> str:
        return f"pixel {'un' * self.inverse}shuffle x{self.factor}"

    def output_shape(self) -> Shape:
        (height, width, channels), factor = self.x.shape, self.factor
        if factor < 1 or (height % factor or width % factor if self.inverse else channels % factor**2):
            need = "that divides the height and the width" if self.inverse else "whose square divides the channels"
            raise ConvnetError(f"factor is {factor}; use a positive number {need} of its {self.x.shape} source.")
        if self.inverse:
            return Shape(height // factor, width // factor, channels * factor**2)
        return Shape(height * factor, width * factor, channels // factor**2)

    def receptive_field(self) -> list[ReceptiveField]:
        stride = self.factor if self.inverse else 1 / self.factor
        return [ReceptiveField(0, stride, stride)] * 2

    def _as_transpose(self) -> Transpose:
        (height, width, channels), factor = self.x.shape, self.factor
        if self.inverse:
            axes, perm = (channels, height // factor, factor, width // factor, factor), (0, 2, 4, 1, 3)
        else:
            axes, perm = (channels // factor**2, factor, factor, height, width), (0, 3, 1, 4, 2)
        return Transpose(source_shape=axes, perm=perm, inputs=self.inputs, outputs=self.outputs)

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        return self._as_transpose().forward(tape, x, y)

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        if self.inverse:  # ONNX's SpaceToDepth orders the channels differently.
            return self._as_transpose().to_onnx(onnx, x)
        return onnx.add("DepthToSpace", onnx.image(x, self.x.shape), blocksize=self.factor, mode="CRD")
