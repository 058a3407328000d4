"""Defines convolution. Over time, it first stacks the frames of each window into channels."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward
from convnet.ir.ops.conv_nodes import InputGradient, InputReader, Passes
from convnet.ir.ops.reframe import stacked, unstacked
from convnet.ir.ops.windowed import Windowed
from convnet.ir.parameters import Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops import conv, conv_gemm
from cudamat.ops.conv_engines import Engine
from cudamat.ops.conv_gemm import Mode
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import Window
from cudamat.ops.rearrange import Stacking
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Conv(Windowed):
    has_filters = True
    is_linear: ClassVar[bool] = True  # If True, scaling a filter and its bias scales that channel of the output.

    filters: int
    groups: int = 1
    has_bias: bool = True
    shares_bias: bool = True  # If False, each pixel of each frame has a bias of its own.

    def describe(self) -> str:
        return f"conv {self.describe_window()}{f' groups {self.groups}' * (self.groups > 1)}"

    @property
    def flops(self) -> int:
        return 2 * self.y.frames * self.y.shape.size * math.prod(self.parameters["weight"].shape[1:])

    @property
    def non_finite(self) -> NonFinite:
        return NonFinite.MIXES if self.is_linear and self.reads_every_element else NonFinite.HIDES

    @property
    def filter_groups(self) -> int:
        return self.groups

    def output_shape(self) -> Shape:
        height, width, channels = self.x.shape
        if self.groups < 1 or channels % self.groups or self.filters % self.groups:
            raise ConvnetError(
                f"groups is {self.groups}; use a positive number that divides both the source's {channels} channels "
                f"and the destination's {self.filters}."
            )
        if self.groups > 1 and self.stacking.size > 1:
            raise ConvnetError("a convolution over several frames cannot have groups; remove them.")
        return Shape(*self.window.positions(height, width), self.filters)

    def output_frames(self) -> int:
        return self.stacking.stacks

    def declare_parameters(self) -> list[Parameter]:
        (height, width, _), frames = self.y.shape, self.y.frames
        bias_shape = (1, 1, 1, self.filters) if self.shares_bias else (1, height, width, frames * self.filters)
        return [self.declare_weight(), *[Parameter("bias", bias_shape)] * self.has_bias]

    def declare_weight(self) -> Parameter:
        channels, taps = self.x.shape.channels // self.groups, self.stacking.size * math.prod(self.window.size)
        return Parameter("weight", (self.filters, *self.window.size, channels * self.stacking.size), taps=taps)

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        backward = self.convolve(tape, stacked(tape, x, self.stacking), y, self.window)
        return lambda dy: unstacked(tape, backward(dy), self.stacking)

    def passes(self, tape: Tape) -> Passes:
        tf32, engine = tape.precision.tf32, tape.engines.get(self.name, Engine.NATIVE)
        return Passes(
            functools.partial(conv.forward, tf32=tf32, fixed_filters=tape.store.is_fixed, engine=engine),
            functools.partial(conv.input_gradient, tf32=tf32, engine=engine),
            functools.partial(conv.weight_gradient, tf32=tf32, engine=engine),
            can_fuse=engine is not Engine.CUDNN,
        )

    def convolve(self, tape: Tape, x: Buffer, y: Buffer, window: Window) -> Backward:
        """Does the work of `forward` on frames that are already stacked."""
        weight, bias, passes = self.parameters["weight"], self.parameters.get("bias"), self.passes(tape)
        filters, biased = tape.store.operand(weight), Epilogue(bias=tape.store.value(bias) if bias else None)
        bias_frames = self.y.frames if bias and not self.shares_bias else 1
        like_bias = Stacking(bias_frames, bias_frames)
        unbiased = y if bias_frames == 1 else tape.temporary(y.shape, y.dtype)
        tf32, is_fixed = tape.precision.tf32, tape.store.is_fixed
        job = conv_gemm.Pass(Mode.FORWARD, x, filters, unbiased, window, PLAIN, tf32, is_fixed)
        node = InputReader(passes, job)
        node.can_write_channel_range = self.groups == 1
        tape.add(node)
        if bias_frames == 1:
            node.epilogue = biased
        else:
            unstacked(tape, stacked(tape, unbiased, like_bias, biased), like_bias, y)

        def backward(dy: Buffer) -> Buffer:
            dx, dw = tape.temporary(x.shape), tape.gradient_of(weight)
            mean = Epilogue(scale=self.gradient_scale / tape.batch_size)
            tape.add(InputReader(passes, job._replace(mode=Mode.WEIGHT_GRADIENT, filters=dw, y=dy, epilogue=mean)))
            if bias:
                db, terms = tape.gradient_of(bias), stacked(tape, dy, like_bias)
                tape.emit([terms], db, lambda out, epilogue: conv.bias_gradient(terms, out, epilogue), mean)
            of_input = job._replace(mode=Mode.INPUT_GRADIENT, x=dx, y=dy)
            return tape.add(InputGradient(passes, of_input, None if bias else job))

        return backward

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        x, bias = onnx.image(x, self.x.shape), onnx.array(self.parameters["bias"]) if self.has_bias else None
        if bias is None or bias.size == self.filters:
            return self.convolve_in_onnx(onnx, x, [] if bias is None else [bias.ravel()])
        y = self.convolve_in_onnx(onnx, x, [])
        if self.y.frames == 1:
            return onnx.add("Add", y, bias)
        return onnx.reshape(onnx.add("Add", onnx.reshape(y, *bias.shape[1:]), bias), *self.y.shape.channels_first)

    def convolve_in_onnx(self, onnx: OnnxWriter, x: Tensor, biases: list[np.ndarray]) -> Tensor:
        """Exports the convolution of an NCHW tensor. `biases` is empty, or holds one with a value per filter."""
        window, (frames, size, stride, padding), swap = self.window, self.stacking, (0, 2, 1, 3, 4)
        filters = onnx.array(weight := self.parameters["weight"])
        strides, dilations, pads, ends = (
            [*window.stride],
            [*window.dilation],
            [*window.padding],
            [*window.padding_after],
        )
        if has_time := not self.stacking.is_identity:
            x = onnx.add("Transpose", onnx.reshape(x, frames, *self.x.shape.channels_first), perm=swap)
            filters = filters.reshape(self.filters, size, -1, *window.size).transpose(swap)
            strides, dilations, pads, ends = [stride, *strides], [1, *dilations], [padding, *pads], [padding, *ends]
        geometry = {"kernel_shape": filters.shape[2:], "strides": strides, "dilations": dilations, "pads": pads + ends}
        y = onnx.add("Conv", x, onnx.shared(weight, filters), *biases, group=self.groups, **geometry)
        return onnx.reshape(onnx.add("Transpose", y, perm=swap), *self.y.shape.channels_first) if has_time else y
