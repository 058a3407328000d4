"""Defines transposed convolution. Its forward pass is a convolution's input gradient, and the other way round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.nodes import ImageNode
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.ops.sides import per_side
from convnet.ir.ops.windowed import describe_window
from convnet.ir.parameters import Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops import conv
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.ops.rearrange import gather, gather_backward
from cudamat.runtime.memory import Buffer

LEAST = {"kernel_size": 1, "stride": 1, "dilation": 1, "padding": 0, "end_padding": 0, "output_padding": 0}


@dataclass(eq=False, kw_only=True)
class ConvTranspose(Op):
    """Has the weight of the convolution from its output to its input: (inputs, height, width, outputs per group)."""

    channels: int = 0
    kernel_size: Sequence[int] = ()
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()
    end_padding: Sequence[int] = ()
    output_padding: Sequence[int] = ()
    dilation: Sequence[int] = ()
    groups: int = 1
    has_bias: bool = True

    def describe(self) -> str:
        return f"transposed conv {describe_window(self._window)}{f' groups {self.groups}' * (self.groups > 1)}"

    @property
    def flops(self) -> int:
        return 2 * self.x.frames * self.x.shape.size * math.prod(self.parameters["weight"].shape[1:])

    @property
    def _cropped(self) -> np.ndarray:
        """Returns the pixels removed at the bottom and at the right, which are negative if some are added."""
        ends = per_side("end_padding", self.end_padding, per_side("padding", self.padding, (0, 0)))
        return np.subtract(ends, per_side("output_padding", self.output_padding, (0, 0)))

    @property
    def _window(self) -> Window:
        """Returns the window of the convolution that this op transposes."""
        stride, padding = per_side("stride", self.stride, (1, 1)), per_side("padding", self.padding, (0, 0))
        size, dilation = per_side("kernel_size", self.kernel_size, stride), per_side("dilation", self.dilation, (1, 1))
        bottom, right = np.maximum(self._cropped, 0).tolist()
        return Window(size, stride, padding, None if (bottom, right) == padding else (bottom, right), dilation)

    def _span(self, axis: int) -> int:
        return self._window.dilation[axis] * (self._window.size[axis] - 1) + 1

    def output_shape(self) -> Shape:
        for name, least in LEAST.items():
            if min(values := getattr(self, name), default=least) < least:
                raise ConvnetError(f"{name} is {list(values)}; it must be {least} or more.")
        if self.channels < 1:
            raise ConvnetError(
                f"channels is {self.channels}; give the result's, as in conv_transpose {{ channels: 8 }}."
            )
        if self.groups < 1 or self.x.shape.channels % self.groups or self.channels % self.groups:
            raise ConvnetError(
                f"groups is {self.groups}; use a positive number that divides both the source's "
                f"{self.x.shape.channels} channels and the result's {self.channels}."
            )
        window, cropped = self._window, self._cropped.tolist()
        height, width = (
            (self.x.shape[axis] - 1) * window.stride[axis] + self._span(axis) - window.padding[axis] - cropped[axis]
            for axis in (0, 1)
        )
        if min(height, width) < 1:
            raise ConvnetError(f"its {self.x.shape} source would become {height}x{width} pixels; lower the padding.")
        return Shape(height, width, self.channels)

    def declare_parameters(self) -> list[Parameter]:
        inputs, outputs, size = self.x.shape.channels, self.channels // self.groups, self._window.size
        taps_per_output = max(math.prod(size) / math.prod(self._window.stride), 1)  # The stride spreads the taps out.
        fans = inputs // self.groups * taps_per_output, outputs * math.prod(size)
        weight = Parameter("weight", (inputs, *size, outputs), fans=fans)
        return [weight, *[Parameter("bias", (1, 1, 1, self.channels))] * self.has_bias]

    def receptive_field(self) -> list[ReceptiveField]:
        fields = []
        for axis, (stride, padding) in enumerate(zip(self._window.stride, self._window.padding, strict=True)):
            center = (padding + (1 + stride - self._span(axis)) / 2) / stride
            size = max(self._span(axis) - stride + 1, 1) / stride
            fields.append(ReceptiveField(center - size / 2, 1 / stride, size))
        return fields

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        height, width = self._window.positions(*self.y.shape[:2])
        if (height, width) == x.shape[1:3]:
            return self._convolve(tape, x, y)
        # The output padding has room for more windows than the input has pixels, so zeros stand for the others.
        extended = tape.temporary((x.shape[0], height, width, x.shape[3]))
        counts = zip((x.shape[3], height, width), self.x.shape.channels_first, strict=True)
        indices = [np.where(np.arange(count) < own, np.arange(count), -1) for count, own in counts]
        tape.emit([x], extended, lambda out, epilogue: gather(x, out, indices, epilogue))
        convolved = self._convolve(tape, extended, y)

        def backward(dy: Buffer) -> Buffer:
            whole, dx = convolved(dy), tape.temporary(x.shape)
            return tape.emit([whole], dx, lambda out, epilogue: gather_backward(whole, out, indices, epilogue))

        return backward

    def _convolve(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        weight, bias = self.parameters["weight"], self.parameters.get("bias")
        filters, window, tf32 = tape.store.operand(weight), self._window, tape.precision.tf32
        node = ImageNode([x], y, lambda out, epilogue: conv.input_gradient(x, filters, out, window, epilogue, tf32))
        node.epilogue = Epilogue(bias=tape.store.value(bias) if bias else None)
        node.can_write_channel_range = self.groups == 1
        tape.add(node)

        def backward(dy: Buffer) -> Buffer:
            dx, dw = tape.temporary(x.shape), tape.gradient_of(weight)
            mean = Epilogue(scale=self.gradient_scale / tape.batch_size)
            tape.emit([x, dy], dw, lambda out, epilogue: conv.weight_gradient(dy, x, out, window, epilogue, tf32), mean)
            if bias:
                tape.emit(
                    [dy], tape.gradient_of(bias), lambda out, epilogue: conv.bias_gradient(dy, out, epilogue), mean
                )
            return tape.emit([dy], dx, lambda out, epilogue: conv.forward(dy, filters, out, window, epilogue, tf32))

        return backward

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        """Extends the input with zeros where the output padding would reach the stride, which ONNX forbids."""
        window, weight, x = self._window, self.parameters["weight"], onnx.image(x, self.x.shape)
        if (extra := np.subtract(window.positions(*self.y.shape[:2]), self.x.shape[:2])).any():
            x = onnx.add("Pad", x, np.array([0] * 6 + [*extra]))
        biases = [onnx.array(self.parameters["bias"]).ravel()] if self.has_bias else []
        geometry = {"kernel_shape": window.size, "strides": window.stride, "dilations": window.dilation}
        added = np.maximum(-self._cropped, 0) - extra * window.stride
        padding = {"pads": window.padding + window.padding_after, "output_padding": added.tolist()}
        filters = onnx.shared(weight, onnx.array(weight))
        return onnx.add("ConvTranspose", x, filters, *biases, group=self.groups, **geometry, **padding)
