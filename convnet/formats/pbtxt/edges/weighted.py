"""The edges with weights. FC, CONVOLUTIONAL and CONV_ONETOONE are all convolutions, with different windows.

Over time, a convolution first stacks each window's frames into channels.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from convnet.formats.pbtxt.edges.base import (
    Backward,
    Edge,
    Shape,
    describe_stacking,
    describe_window,
    stacking_of,
    window_of,
)
from convnet.ir.nodes.frames import stacked, unstacked
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import ImageOp
from convnet.ir.parameters import Parameter, ParameterStore
from convnet.support.errors import ConvnetError
from cudamat.ops import conv, local
from cudamat.ops.conv_engines import Engine
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.ops.rearrange import Stacking, reshape
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

Op = Callable[[Buffer, Buffer, Buffer, Window, Epilogue], list[Launch]]


class Ops(NamedTuple):
    forward: Op
    input_gradient: Op
    weight_gradient: Op


class Weighted(Edge):
    """Has filters, and perhaps a bias."""

    def choose_window(self) -> Window:
        window = window_of(self.config)
        if min(window.size) < 1:
            raise ConvnetError(f"a {self.type_name} edge needs a kernel_size of 1 or more.")
        return window

    def choose_stacking(self) -> Stacking:
        return stacking_of(self.config, self.source_frames)

    def planes(self) -> int:
        return self.stacking.size

    def has_bias(self) -> bool:
        return not self.config.has_no_bias

    def shares_bias(self) -> bool:
        return self.config.shared_bias

    def channels_per_group(self, filters: int) -> int:
        groups, channels = self.config.groups, self.source.channels
        if groups < 1 or channels % groups or filters % groups:
            raise ConvnetError(
                f"groups is {groups}; use a positive number that divides both the source's {channels} channels and "
                f"the destination's {filters}."
            )
        if groups > 1 and self.stacking.size > 1:
            raise ConvnetError("a convolution over several frames cannot have groups; remove them.")
        return channels // groups * self.stacking.size

    def resolve(self, channels: int) -> Shape:
        if not channels:
            hint = "" if self.config.HasField("edge_type") else " An edge without an edge_type is FC."
            raise ConvnetError(f"layer '{self.config.dest}' needs num_channels.{hint}")
        self.window, self.stacking = self.choose_window(), self.choose_stacking()
        self.frames = self.stacking.stacks
        shape = Shape(*self.window.positions(self.source.height, self.source.width), channels)
        weight_shape = channels, *self.window.size, self.channels_per_group(channels)
        bias_shape = (1, 1, 1, channels) if self.shares_bias() else (1, *shape[:2], self.frames * channels)
        self.weight = Parameter(self.config, "weight", weight_shape, self.saved_as, self.planes())
        self.bias = Parameter(self.config, "bias", bias_shape, self.saved_as) if self.has_bias() else None
        self.parameters = self.used_parameters
        self.flops = 2 * self.frames * shape.size * math.prod(self.weight.shape[1:])
        return shape

    @property
    def used_parameters(self) -> list[Parameter]:
        return [self.weight, self.bias] if self.bias else [self.weight]

    def tie_to(self, owner: Edge) -> None:
        assert isinstance(owner, Weighted)
        for own, other in zip(self.parameters, owner.parameters, strict=True):
            if not self.can_share(own, other):
                raise ConvnetError(
                    f"its {own.role} would be {own.file_shape}, but that of {owner.label}, to which it is tied, is "
                    f"{other.file_shape}{' in another shape' * (own.file_shape == other.file_shape)}; give their "
                    f"layers the same {'sizes, or set shared_bias' if own.role == 'bias' else 'channels'}."
                )
        self.weight, self.bias, self.parameters = owner.weight, owner.bias, []

    def can_share(self, own: Parameter, other: Parameter) -> bool:
        return own.shape == other.shape

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        stacks = stacked(graph, self.label, x, self.stacking)
        backward = self.convolve(graph, store, stacks, out, self.window)
        return lambda dy: unstacked(graph, self.label, backward(dy), self.stacking)

    def convolve(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer, window: Window) -> Backward:
        """As `forward`, from the stacked frames."""
        raise NotImplementedError


class Convolution(Weighted):
    def describe(self) -> str:
        groups = f" groups {self.config.groups}" * (self.config.groups > 1)
        return f"conv {describe_window(self.window)}{describe_stacking(self.stacking)}{groups}"

    def ops(self, graph: Graph, are_fixed: bool) -> Ops:
        tf32, engine = graph.precision.tf32, graph.engines.get(self.name, Engine.NATIVE)
        return Ops(
            functools.partial(conv.forward, tf32=tf32, fixed_filters=are_fixed, engine=engine),
            functools.partial(conv.input_gradient, tf32=tf32, engine=engine),
            functools.partial(conv.weight_gradient, tf32=tf32, engine=engine),
        )

    def convolve(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer, window: Window) -> Backward:
        label, filters, ops = self.label, store.operand(self.weight), self.ops(graph, store.is_fixed)
        biased = Epilogue(bias=store.value(self.bias) if self.bias else None)
        frames_of_bias = 1 if self.shares_bias() or not self.bias else self.frames
        like_bias, is_direct = Stacking(frames_of_bias, frames_of_bias), frames_of_bias == 1
        products = out if is_direct else graph.temporary(out.shape, out.dtype)
        node = ImageOp(label, [x], products, lambda y, ending: ops.forward(x, filters, y, window, ending))
        node.can_write_a_range = self.config.groups == 1
        graph.add(node)
        if is_direct:
            node.epilogue = biased
        else:
            unstacked(graph, label, stacked(graph, label, products, like_bias, biased), like_bias, out)

        def backward(dy: Buffer) -> Buffer:
            dx, dw = graph.temporary(x.shape), store.gradient(self.weight)
            scaled = Epilogue(scale=self.config.scale_gradients / (x.shape[0] // self.frames))
            graph.add(
                ImageOp(label, [x, dy], dw, lambda to, ending: ops.weight_gradient(x, dy, to, window, ending), scaled)
            )
            if self.bias:
                db, terms = store.gradient(self.bias), stacked(graph, label, dy, like_bias)
                graph.add(ImageOp(label, [terms], db, lambda to, ending: conv.bias_gradient(terms, to, ending), scaled))
            return graph.add(
                ImageOp(label, [dy], dx, lambda to, ending: ops.input_gradient(dy, filters, to, window, ending))
            )

        return backward


class FullyConnected(Convolution):
    needs_geometry = False

    def choose_window(self) -> Window:
        return Window((self.source.height, self.source.width))

    def choose_stacking(self) -> Stacking:
        return Stacking(self.source_frames, self.source_frames)

    def describe(self) -> str:
        return "fc"

    def channels_per_group(self, filters: int) -> int:
        if self.config.groups != 1:
            raise ConvnetError("an FC edge cannot have groups; remove them, or use a CONVOLUTIONAL edge.")
        return self.source_frames * self.source.channels

    def can_share(self, own: Parameter, other: Parameter) -> bool:
        return own.file_shape == other.file_shape

    def convolve(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer, window: Window) -> Backward:
        """The weights of a tied edge may be laid out for a source of another shape."""
        if x.shape[1:] == (wanted := self.weight.shape[1:]):
            return super().convolve(graph, store, x, out, window)

        def reshaped(source: Buffer, shape: tuple[int, ...]) -> Buffer:
            result = graph.temporary((x.shape[0], *shape))
            return graph.add(ImageOp(self.label, [source], result, lambda to, ending: reshape(source, to, ending)))

        backward = super().convolve(graph, store, reshaped(x, wanted), out, Window((wanted[0], wanted[1])))
        return lambda dy: reshaped(backward(dy), x.shape[1:])


class LocallyConnected(Convolution):
    def shares_bias(self) -> bool:
        return False

    def describe(self) -> str:
        return f"local {describe_window(self.window)}"

    def channels_per_group(self, filters: int) -> int:
        """A filter has the source's channels once for each position."""
        if self.source_frames > 1 or not self.stacking.is_idle:
            raise ConvnetError("a LOCAL edge takes one frame; pool the frames first, or use a CONVOLUTIONAL edge.")
        return self.planes() * self.source.channels

    def planes(self) -> int:
        return math.prod(self.window.positions(self.source.height, self.source.width))

    def resolve(self, channels: int) -> Shape:
        shape = super().resolve(channels)
        self.flops //= shape.height * shape.width
        return shape

    def ops(self, graph: Graph, are_fixed: bool) -> Ops:
        return Ops(local.forward, local.input_gradient, local.weight_gradient)


class OneToOne(Convolution):
    def choose_window(self) -> Window:
        return Window((1, 1))

    def choose_stacking(self) -> Stacking:
        return Stacking(self.source_frames, 1)

    def shares_bias(self) -> bool:
        return True
