"""Defines the locally connected op, which is a convolution with separate filters at each output pixel."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.ops.conv import Conv
from convnet.ir.ops.conv_nodes import Passes
from convnet.ir.parameters import Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from cudamat.ops import local


@dataclass(eq=False, kw_only=True)
class LocalConv(Conv):
    def describe(self) -> str:
        return f"local {self.describe_window()}"

    @property
    def flops(self) -> int:
        return 2 * self.parameters["weight"].size

    def declare_weight(self) -> Parameter:
        """Returns filters that have the input's channels once for each output pixel."""
        pixels = math.prod(self.y.shape[:2])
        shape = self.filters, *self.window.size, pixels * self.x.shape.channels
        return Parameter("weight", shape, taps=math.prod(self.window.size), units_per_filter=pixels)

    def filter_images(self, weight: np.ndarray, image: Shape) -> tuple[np.ndarray, str]:
        height, width, _ = self.y.shape
        filters = weight.transpose(0, 3, 1, 2).reshape(self.filters, height, width, -1, *self.window.size)
        return filters[:, height // 2, width // 2], "Each position has its own; these are the middle one's."

    def passes(self, tape: Tape) -> Passes:
        return Passes(local.forward, local.input_gradient, local.weight_gradient)

    def convolve_in_onnx(self, onnx: OnnxWriter, x: Tensor, biases: list[np.ndarray]) -> Tensor:
        """Gathers each output pixel's patch, and multiplies it by that pixel's matrix."""
        window, (height, width, channels), (rows, columns, count) = self.window, self.x.shape, self.y.shape
        (top, left), (bottom, right), weight = window.padding, window.padding_after, self.parameters["weight"]
        if top or left or bottom or right:
            x = onnx.add("Pad", x, np.array([0, 0, top, left, 0, 0, bottom, right]))
        padded = channels, top + height + bottom, left + width + right
        windows = sliding_window_view(np.arange(math.prod(padded)).reshape(padded), (channels, *window.size))
        indices = windows[0, :: window.stride[0], :: window.stride[1]].reshape(rows * columns, -1)
        patches = onnx.add("Transpose", onnx.add("Gather", onnx.flat(x), indices, axis=1), perm=(1, 0, 2))
        matrices = onnx.array(weight).reshape(count, rows * columns, -1).transpose(1, 2, 0)
        y = onnx.add("Transpose", onnx.add("MatMul", patches, onnx.shared(weight, matrices)), perm=(1, 2, 0))
        y = onnx.reshape(y, count, rows, columns)
        return onnx.add("Add", y, biases[0].reshape(-1, 1, 1)) if biases else y
