"""Defines nearest-neighbor upsampling by a whole factor."""

from dataclasses import dataclass

import numpy as np

from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import ABSENT, OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from cudamat.ops import pool
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.ops.rearrange import repeat_pixels
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Upsample(Op):
    non_finite = NonFinite.KEEPS_SIGN

    factor: int

    def describe(self) -> str:
        return f"upsample x{self.factor}"

    def output_shape(self) -> Shape:
        height, width, channels = self.x.shape
        return Shape(height * self.factor, width * self.factor, channels)

    def receptive_field(self) -> list[ReceptiveField]:
        return [ReceptiveField(0, 1 / self.factor, 1 / self.factor)] * 2

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        block = Window((self.factor, self.factor), (self.factor, self.factor))
        tape.emit([x], y, lambda out, epilogue: repeat_pixels(x, out, self.factor, epilogue))
        return lambda dy: tape.emit(
            [dy],
            tape.temporary(x.shape),
            lambda out, epilogue: pool.forward(dy, out, block, pool.Kind.AVERAGE, epilogue=epilogue),
            Epilogue(scale=self.factor**2),
        )

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        scales = np.array([1, 1, self.factor, self.factor], float)
        modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return onnx.add("Resize", onnx.image(x, self.x.shape), ABSENT, scales, **modes)
