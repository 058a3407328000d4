"""Holds what resizing and adaptive pooling share: a weighted sum along the height, and another along the width."""

from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.resize import Resampling, resize
from cudamat.runtime.memory import Buffer

MAX_SIDE = 1 << 20  # The tables have a row for each pixel of a side.


@dataclass(eq=False, kw_only=True)
class Resampled(Op):
    def resampling(self, axis: int) -> Resampling:
        """Returns the weights along the height or the width, for an `axis` of 0 or 1."""
        raise NotImplementedError

    def shape_with(self, height: float, width: float) -> Shape:
        """Checks the result's height and width, and returns its shape."""
        if not (1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE):
            raise ConvnetError(
                f"its {self.x.shape} source would become {height:.0f}x{width:.0f} pixels; make each side from 1 to "
                f"{MAX_SIDE:,}."
            )
        return Shape(int(height), int(width), self.x.shape.channels)

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        rows, columns = map(self.resampling, (0, 1))
        tape.emit([x], y, lambda out, epilogue: resize(x, out, rows, columns, epilogue))
        return lambda dy: tape.emit(
            [dy],
            tape.temporary(x.shape),
            lambda out, epilogue: resize(dy, out, rows.transposed(), columns.transposed(), epilogue),
        )

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        """Gathers each pixel's taps side by side, weights them, and pools them."""
        x = onnx.image(x, self.x.shape)
        for axis, table in enumerate(map(self.resampling, (0, 1))):
            x = onnx.add("Gather", x, table.sources.ravel(), axis=2 + axis)
            if (table.weights != 1).any():
                window, shape = np.roll([table.taps, 1], axis).tolist(), np.roll([-1, 1], axis)
                x = onnx.add("Mul", x, table.taps * table.weights.reshape(1, 1, *shape))
                x = onnx.add("AveragePool", x, kernel_shape=window, strides=window)
        return x
