"""Defines max and average pooling. A max pool can absorb the ReLU and the batch norm before it, in both passes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from convnet.ir.broadcasting import sum_over_pixels
from convnet.ir.nodes import Affine, Call, ChannelStatistics, ImageNode, Node, Pointwise
from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward
from convnet.ir.ops.windowed import Windowed
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from cudamat.ops import pool
from cudamat.ops.epilogue import PLAIN, Activation, ActivationBackward, Epilogue
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

RELU = Epilogue(activation=Activation.RELU)


@dataclass(eq=False, kw_only=True)
class Pool(Windowed):
    """Pools each frame and then over time, which gives the same values and gradients as both at once."""

    kind: Kind

    @property
    def is_max(self) -> bool:
        return self.kind in (Kind.FIRST_MAXIMUM, Kind.EVERY_MAXIMUM)

    @property
    def _time_window(self) -> Window:
        """Returns the window over frames, as if each frame were one row of an image."""
        _, size, stride, padding = self.stacking
        return Window((size, 1), (stride, 1), (padding, 0), ceil=self.window.ceil)

    @property
    def non_finite(self) -> NonFinite:
        return NonFinite.KEEPS_SIGN if self.reads_every_element and not self.is_max else NonFinite.HIDES

    def describe(self) -> str:
        return f"{'max' if self.is_max else 'average'} {self.describe_window()}"

    def output_shape(self) -> Shape:
        return Shape(*pool.positions(self.window, *self.x.shape[:2]), self.x.shape.channels)

    def output_frames(self) -> int:
        return self._time_window.positions(self.x.frames, 1)[0]

    def with_true_gradient(self) -> "Pool":
        """Gives the gradient to one of several tied maxima. Giving it to each of them is no derivative."""
        return replace(self, kind=Kind.FIRST_MAXIMUM) if self.kind is Kind.EVERY_MAXIMUM else self

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        if self.is_max or not self.is_per_frame or not _is_global(self.window, self.x.shape, self.y.shape):
            return super().lower(tape, inputs)
        sum_over_pixels(tape, inputs[0], y := tape.buffer_for(self.y), 1 / math.prod(self.window.size))
        return [y]

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        kind = self.kind
        if self.is_max and not tape.training:  # This kind stores no indices.
            kind = Kind.EVERY_MAXIMUM
        elif self.is_max and tape.precision.dtype.itemsize == 2:  # Rounding to 16 bits makes false ties.
            kind = Kind.FIRST_MAXIMUM
        pooled = y if self.is_per_frame else tape.temporary((x.shape[0], *self.y.shape))
        tape.add(node := _PoolNode(x, pooled, self.window, kind))
        back = None if self.is_per_frame else self._pool_frames(tape, pooled, y, kind)
        return lambda dy: tape.add(_PoolGradientNode(node, back(dy) if back else dy, tape.temporary(x.shape)))

    def _pool_frames(self, tape: Tape, x: Buffer, y: Buffer, kind: Kind) -> Backward:
        def rows(buffer: Buffer) -> Buffer:
            shape = tape.batch_size, buffer.shape[0] // tape.batch_size, x.shape[1] * x.shape[2], x.shape[3]
            return buffer.view(shape, buffer.pitch)

        window = self._time_window
        argmax_indices = pool.argmax_for(rows(y), window) if pool.saves_argmax(y, kind) else None
        tape.call([x], [y, argmax_indices], lambda: pool.forward(rows(x), rows(y), window, kind, argmax_indices))

        def backward(dy: Buffer) -> Buffer:
            dx, values = tape.temporary(x.shape), [x, y] if pool.needs_values(y, kind) else []

            def launches() -> list[Launch]:
                inputs, maxima = map(rows, values) if values else (None, None)
                return pool.backward(rows(dy), rows(dx), window, kind, inputs, maxima, argmax_indices)

            return tape.call([dy, argmax_indices, *values], [dx], launches)

        return backward

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        y = self._pool_in_onnx(onnx, onnx.image(x, self.x.shape), self.window, self.x.shape, self.y.shape)
        if self.is_per_frame:
            return y
        source, shape = (Shape(value.frames, self.y.shape.size, 1) for value in (self.x, self.y))
        y = self._pool_in_onnx(onnx, onnx.reshape(y, *source.channels_first), self._time_window, source, shape)
        return onnx.reshape(y, *self.y.shape.channels_first)

    def _pool_in_onnx(self, onnx: OnnxWriter, x: Tensor, window: Window, source: Shape, shape: Shape) -> Tensor:
        """Writes what ceil_mode lets hang over as padding, because runtimes disagree about its corner cases."""
        operator, pads = "MaxPool" if self.is_max else "AveragePool", np.array(window.padding + window.padding_after)
        if _is_global(window, source, shape):
            return onnx.add(f"Global{operator}", x)
        reach = (np.array(shape[:2]) - 1) * window.stride + window.size
        overhang = np.array([0, 0, *np.maximum(reach - pads[:2] - source[:2] - pads[2:], 0)])
        attributes: dict[str, object] = {"kernel_shape": window.size, "strides": window.stride}
        if self.kind is Kind.PADDED_AVERAGE and pads.any():
            if overhang.any():  # The padding counts and the overhang does not. Runtimes would merge a Pad node again.
                x = onnx.add("Conv", x, np.ones((source.channels, 1, 1, 1)), group=source.channels, pads=pads.tolist())
                pads[:] = 0
            else:
                attributes["count_include_pad"] = 1
        return onnx.add(operator, x, pads=(pads + overhang).tolist(), **attributes)


def _is_global(window: Window, source: Shape, result: Shape) -> bool:
    return window.size == source[:2] and result[:2] == (1, 1) and not any(window.padding + window.padding_after)


class _PoolNode(ImageNode):
    def __init__(self, x: Buffer, y: Buffer, window: Window, kind: Kind) -> None:
        super().__init__([x], y, self._forward)
        self.x, self.y, self.window, self.kind, self.positive_only = x, y, window, kind, False
        self.argmax_indices = pool.argmax_for(y, window) if pool.saves_argmax(y, kind) else None
        self.outputs += filter(None, [self.argmax_indices])
        self._table: Buffer | None = None

    def absorb_earlier(self, earlier: Node) -> bool:
        """Absorbs a batch norm and its ReLU, whose large output is then never written."""
        is_norm = isinstance(earlier, Affine) and earlier.epilogue == RELU and len(earlier.inputs) == 2
        if not (self.argmax_indices and is_norm and earlier.outputs[0] is self.x):
            return False
        self.x, self._table = self.inputs = earlier.inputs
        return True

    def _forward(self, y: Buffer, epilogue: Epilogue) -> list[Launch]:
        return pool.forward(
            self.x, y, self.window, self.kind, self.argmax_indices, self.positive_only, epilogue, self._table
        )


class _PoolGradientNode(ImageNode):
    def __init__(self, forward: _PoolNode, dy: Buffer, dx: Buffer) -> None:
        x, y = (forward.x, forward.y) if pool.needs_values(dx, forward.kind) else (None, None)

        def emit(out: Buffer, epilogue: Epilogue) -> list[Launch]:
            return pool.backward(dy, out, forward.window, forward.kind, x, y, forward.argmax_indices, epilogue)

        super().__init__([dy, x, y, forward.argmax_indices], dx, emit)
        self._forward, self._dy = forward, dy

    def absorb(self, later: Pointwise) -> bool:
        """Folds the backward pass of a ReLU before the pool into the indices, so the large image is not read again."""
        is_own_relu = later.epilogue == Epilogue(backward=ActivationBackward(Activation.RELU, self._forward.x))
        if not (is_own_relu and self._forward.argmax_indices and self.epilogue == PLAIN):
            return super().absorb(later)
        self._forward.positive_only, self.outputs[0] = True, later.outputs[0]
        return True

    def merged_into(self, readers: Sequence[Node]) -> Mapping[Node, Node | None]:
        """Lets a batch norm's backward pass compute this gradient, which is large and mostly zeros, as it reads it."""
        forward, dy, argmax_indices = self._forward, self._dy, self._forward.argmax_indices
        match readers:
            case [ChannelStatistics() as statistics, Affine() as affine] if argmax_indices and self.epilogue == PLAIN:
                x, table = statistics.sums.paired, statistics.outputs[0]
            case _:
                return {}
        if x is not forward.x or affine.inputs != [self.outputs[0], table, x]:
            return {}
        if x.dtype is not dy.dtype or x.dtype.itemsize != 2:  # Float32 needs sums about a shifted origin.
            return {}

        def measure() -> list[Launch]:
            launches, parts = pool.gradient_sums(dy, x, forward.window, argmax_indices)
            return launches + statistics.emit(parts)

        def apply(out: Buffer, epilogue: Epilogue) -> list[Launch]:
            return pool.backward(dy, out, forward.window, forward.kind, x, None, argmax_indices, epilogue, table)

        return {
            statistics: Call([dy, argmax_indices, *statistics.inputs[1:]], statistics.outputs, measure),
            affine: ImageNode([dy, argmax_indices, x, table], affine.outputs[0], apply, affine.epilogue),
        }
