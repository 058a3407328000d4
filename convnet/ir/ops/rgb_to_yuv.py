"""Defines the conversion of RGB to YUV, by BT.709."""

from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops import conv
from cudamat.ops.images import Window, pitch_of
from cudamat.runtime.memory import Buffer

YUV_OF_RGB = np.array([[0.2126, 0.7152, 0.0722], [-0.09991, -0.33609, 0.436], [0.615, -0.55861, -0.05639]], np.float32)
PIXEL = Window((1, 1))


@dataclass(eq=False, kw_only=True)
class RgbToYuv(Op):
    def describe(self) -> str:
        return "yuv"

    def output_shape(self) -> Shape:
        if self.x.shape.channels != 3:
            raise ConvnetError(f"RGBTOYUV needs three channels, but its source has {self.x.shape.channels}.")
        return self.x.shape

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        filters = x.device.array(YUV_OF_RGB.reshape(3, 1, 1, 3), x.dtype, pitch_of(x.device, 3))
        tape.emit([x], y, lambda out, epilogue: conv.forward(x, filters, out, PIXEL, epilogue))
        return lambda dy: tape.emit(
            [dy], tape.temporary(x.shape), lambda out, epilogue: conv.input_gradient(dy, filters, out, PIXEL, epilogue)
        )

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        return onnx.add("Conv", onnx.image(x, self.x.shape), YUV_OF_RGB[..., None, None])
