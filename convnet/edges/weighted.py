"""The edges with weights. FC, CONVOLUTIONAL and CONV_ONETOONE are all convolutions, with different windows."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from convnet.config.schema import enum_name
from convnet.edges.base import Backward, Edge, Shape, describe_window, window_of
from convnet.errors import ConvnetError
from convnet.graph.graph import Graph
from convnet.graph.nodes import ImageOp
from convnet.parameters import Parameter, ParameterStore
from cudamat.ops import conv, local
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

Op = Callable[[Buffer, Buffer, Buffer, Window, Epilogue], list[Launch]]


class Ops(NamedTuple):
    forward: Op
    input_gradient: Op
    weight_gradient: Op


class Convolution(Edge):
    def choose_window(self) -> Window:
        window = window_of(self.config)
        if min(window.size) < 1:
            raise ConvnetError(f"a {enum_name(self.config, 'edge_type')} edge needs a kernel_size of 1 or more.")
        return window

    def shares_bias(self) -> bool:
        return self.config.shared_bias

    def describe(self) -> str:
        return f"conv {describe_window(self.window)}" + f" groups {self.config.groups}" * (self.config.groups > 1)

    def channels_per_group(self, filters: int) -> int:
        groups, channels = self.config.groups, self.source.channels
        if groups < 1 or channels % groups or filters % groups:
            raise ConvnetError(
                f"groups is {groups}; use a positive number that divides both the source's {channels} channels and "
                f"the destination's {filters}."
            )
        return channels // groups

    def resolve(self, channels: int) -> Shape:
        if not channels:
            hint = "" if self.config.HasField("edge_type") else " An edge without an edge_type is FC."
            raise ConvnetError(f"layer '{self.config.dest}' needs num_channels.{hint}")
        self.window = self.choose_window()
        shape = Shape(*self.window.positions(self.source.height, self.source.width), channels)
        self.weight = Parameter(self.config, "weight", (channels, *self.window.size, self.channels_per_group(channels)))
        bias_shape = (1, 1, 1, channels) if self.shares_bias() else (1, *shape)
        self.bias = None if self.config.has_no_bias else Parameter(self.config, "bias", bias_shape)
        self.parameters = [self.weight, self.bias] if self.bias else [self.weight]
        self.flops = 2 * shape.size * math.prod(self.weight.shape[1:])
        return shape

    def ops(self, tf32: bool, are_fixed: bool) -> Ops:
        return Ops(
            functools.partial(conv.forward, tf32=tf32, fixed_filters=are_fixed),
            functools.partial(conv.input_gradient, tf32=tf32),
            functools.partial(conv.weight_gradient, tf32=tf32),
        )

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        label, window, filters = self.label, self.window, store.operand(self.weight)
        ops = self.ops(graph.precision.tf32, store.is_fixed)
        biased = Epilogue(bias=store.value(self.bias) if self.bias else None)
        node = ImageOp(label, [x], out, lambda y, ending: ops.forward(x, filters, y, window, ending), biased)
        node.can_write_a_range = self.config.groups == 1
        graph.add(node)

        def backward(dy: Buffer) -> Buffer:
            dx, dw = graph.temporary(x.shape), store.gradient(self.weight)
            scaled = Epilogue(scale=self.config.scale_gradients / x.shape[0])
            graph.add(
                ImageOp(label, [x, dy], dw, lambda to, ending: ops.weight_gradient(x, dy, to, window, ending), scaled)
            )
            if self.bias:
                db = store.gradient(self.bias)
                graph.add(ImageOp(label, [dy], db, lambda to, ending: conv.bias_gradient(dy, to, ending), scaled))
            return graph.add(
                ImageOp(label, [dy], dx, lambda to, ending: ops.input_gradient(dy, filters, to, window, ending))
            )

        return backward


class FullyConnected(Convolution):
    needs_geometry = False

    def choose_window(self) -> Window:
        return Window((self.source.height, self.source.width))

    def describe(self) -> str:
        return "fc"

    def channels_per_group(self, filters: int) -> int:
        if self.config.groups != 1:
            raise ConvnetError("an FC edge cannot have groups; remove them, or use a CONVOLUTIONAL edge.")
        return self.source.channels


class LocallyConnected(Convolution):
    def shares_bias(self) -> bool:
        return False

    def describe(self) -> str:
        return f"local {describe_window(self.window)}"

    def channels_per_group(self, filters: int) -> int:
        """A filter has the source's channels once for each position."""
        return math.prod(self.window.positions(self.source.height, self.source.width)) * self.source.channels

    def resolve(self, channels: int) -> Shape:
        shape = super().resolve(channels)
        self.flops //= shape.height * shape.width
        return shape

    def ops(self, tf32: bool, are_fixed: bool) -> Ops:
        return Ops(local.forward, local.input_gradient, local.weight_gradient)


class OneToOne(Convolution):
    def choose_window(self) -> Window:
        return Window((1, 1))

    def shares_bias(self) -> bool:
        return True
