"""Defines the fully connected op, which is a convolution whose window covers all pixels and frames."""

from dataclasses import dataclass, replace

import numpy as np

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward
from convnet.ir.ops.conv import Conv
from convnet.ir.parameters import Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from cudamat.ops.images import Window
from cudamat.ops.rearrange import reshape
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Linear(Conv):
    def describe(self) -> str:
        return "fc"

    def declare_weight(self) -> Parameter:
        return replace(super().declare_weight(), taps=1)

    def filter_images(self, weight: np.ndarray, image: Shape) -> tuple[np.ndarray, str]:
        return weight.transpose(0, 3, 1, 2).reshape(self.filters, -1, *image[:2]), ""

    def convolve(self, tape: Tape, x: Buffer, y: Buffer, window: Window) -> Backward:
        """Reshapes the input first if the weights are shared with an op whose input has another shape."""
        if x.shape[1:] == (wanted := self.parameters["weight"].shape[1:]):
            return super().convolve(tape, x, y, window)

        def reshaped(source: Buffer, shape: tuple[int, ...]) -> Buffer:
            result = tape.temporary((x.shape[0], *shape))
            return tape.emit([source], result, lambda out, epilogue: reshape(source, out, epilogue))

        backward = super().convolve(tape, reshaped(x, wanted), y, Window((wanted[0], wanted[1])))
        return lambda dy: reshaped(backward(dy), x.shape[1:])

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        matrix = onnx.array(weight := self.parameters["weight"]).reshape(self.filters, -1)
        rows = onnx.flat(x) if self.x.frames == 1 else onnx.reshape(x, matrix.shape[1])
        biases = [onnx.array(self.parameters["bias"]).ravel()] if self.has_bias else []
        return onnx.add("Gemm", rows, onnx.shared(weight, matrix), *biases, transB=1)
