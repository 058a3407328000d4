"""Translates an edge into an op of the IR."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.schema import (
    FINAL_STATE_TYPES,
    RECURRENT_INPUT_TYPES,
    UNSUMMED_TYPES,
    edge_kind,
    edge_name,
    for_axis,
)
from convnet.ir.op import Op
from convnet.ir.ops.adder import Adder
from convnet.ir.ops.conv import Conv
from convnet.ir.ops.identity import Identity
from convnet.ir.ops.linear import Linear
from convnet.ir.ops.local_conv import LocalConv
from convnet.ir.ops.pool import Pool
from convnet.ir.ops.recurrent import Recurrent
from convnet.ir.ops.response_norm import ResponseNorm
from convnet.ir.ops.rgb_to_yuv import RgbToYuv
from convnet.ir.ops.upsample import Upsample
from convnet.ir.parameters import Parameter
from convnet.ir.values import Shape, Value
from convnet.support.errors import ConvnetError
from cudamat.ops import norm
from cudamat.ops.images import Window, ceil_div
from cudamat.ops.pool import Kind
from cudamat.ops.rearrange import Stacking
from cudamat.ops.recurrent import Cell

CELLS = {"RNN_RELU": Cell.RELU, "RNN_TANH": Cell.TANH, "GRU": Cell.GRU, "LSTM": Cell.LSTM}


@dataclass(eq=False)
class Edge:
    """Pairs an edge of the model with its op. The op's shapes are those of one frame of any slices."""

    config: schema.Edge
    op: Op

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def label(self) -> str:
        return self.op.label

    @property
    def kind(self) -> str:
        return edge_kind(self.config)

    @property
    def shape(self) -> Shape:
        return self.op.y.shape

    @property
    def flops(self) -> int:
        return self.op.flops

    @property
    def is_summed(self) -> bool:
        """Returns False if it gives a further input to another edge's op."""
        return self.kind not in UNSUMMED_TYPES

    @property
    def carries_state(self) -> bool:
        return self.kind in (*RECURRENT_INPUT_TYPES, *FINAL_STATE_TYPES)

    @property
    def only_carries_values(self) -> bool:
        return self.carries_state or not self.is_summed

    @property
    def is_identity(self) -> bool:
        return self.kind == "IDENTITY"

    @property
    def used_parameters(self) -> list[Parameter]:
        return [*self.op.parameters.values()]

    @property
    def parameters(self) -> list[Parameter]:
        """Returns its own parameters. A tied edge has none."""
        return [] if self.config.tied_to else self.used_parameters

    def describe(self) -> str:
        if self.kind == "DOWNSAMPLE":
            return f"downsample /{self.config.sample_factor}"
        return self.kind.lower().replace("_", " ") if self.only_carries_values else self.op.describe()

    def tie_to(self, owner: "Edge") -> None:
        """Gives up its own parameters for those of `owner`."""
        source, other_source = self.op.x.shape, owner.op.x.shape
        if isinstance(self.op, Recurrent) and (source, self.shape) != (other_source, owner.shape):
            raise ConvnetError(
                f"it goes from {source} to {self.shape}, but {owner.label}, to which it is tied, from "
                f"{other_source} to {owner.shape}; give their layers the same frames' sizes."
            )
        for own, other in zip(self.used_parameters, owner.used_parameters, strict=True):
            is_as_large = own.file_shape == other.file_shape
            if not (is_as_large if isinstance(self.op, Linear) else own.shape == other.shape):
                raise ConvnetError(
                    f"its {own.role} would be {own.file_shape}, but that of {owner.label}, to which it is tied, is "
                    f"{other.file_shape}{' in another shape' * is_as_large}; give their layers the same "
                    f"{'sizes, or set shared_bias' if own.role == 'bias' else 'channels'}."
                )
        self.op.parameters = owner.op.parameters


def op_for(config: schema.Edge, x: Value, channels: int) -> Op:
    """Returns the op of an edge that reads `x`. `channels` is what its destination declares, or 0."""
    if not (field := config.WhichOneof("op")):
        op = _TRANSLATORS[edge_kind(config)](config, x, channels)
    elif config.HasField("edge_type"):
        raise ConvnetError(f"it has both an edge_type and {field}; remove one.")
    else:
        op = schema.typed_op(config)
    op.name, op.frozen, op.gradient_scale = edge_name(config), config.block_backprop, config.scale_gradients
    op.label = f"edge '{op.name}'"
    return op


def _weighted(config: schema.Edge, x: Value, channels: int) -> Op:
    if not channels:
        hint = "" if config.HasField("edge_type") else " An edge without an edge_type is FC."
        raise ConvnetError(f"layer '{config.dest}' needs num_channels.{hint}")
    kind, groups, has_bias = edge_kind(config), config.groups, not config.has_no_bias
    if kind == "FC":
        if groups != 1:
            raise ConvnetError("an FC edge cannot have groups; remove them, or use a CONVOLUTIONAL edge.")
        window, stacking = Window(x.shape[:2]), Stacking(x.frames, x.frames)
    elif kind == "CONV_ONETOONE":
        window, stacking = Window((1, 1)), Stacking(x.frames, 1)
    elif min((window := window_of(config, x.shape)).size) < 1:
        raise ConvnetError(f"a {kind} edge needs a kernel_size of 1 or more.")
    else:
        stacking = _stacking_of(config, x.frames)
    common: dict[str, Any] = {"window": window, "stacking": stacking, "filters": channels}
    if kind == "FC":
        return Linear(**common, has_bias=has_bias)
    if kind == "LOCAL":
        if x.frames > 1 or not stacking.is_identity:
            raise ConvnetError("a LOCAL edge takes one frame; pool the frames first, or use a CONVOLUTIONAL edge.")
        return LocalConv(**common, has_bias=has_bias, shares_bias=False)
    if kind == "ADDER":
        if groups != 1 or config.adaptive_rate < 0:
            raise ConvnetError("an ADDER edge cannot have groups, or a negative adaptive_rate.")
        return Adder(**common, has_bias=has_bias and config.shared_bias, gradient_rms=config.adaptive_rate)
    return Conv(**common, groups=groups, has_bias=has_bias, shares_bias=config.shared_bias or kind == "CONV_ONETOONE")


def _pool(config: schema.Edge, x: Value, channels: int) -> Op:
    window = window_of(config, x.shape)
    if edge_kind(config) == "MAXPOOL":
        kind = Kind.FIRST_MAXIMUM if config.first_maximum_only else Kind.EVERY_MAXIMUM
    else:
        kind = Kind.PADDED_AVERAGE if config.average_counts_padding else Kind.AVERAGE
    return Pool(window=window, stacking=_stacking_of(config, x.frames), kind=kind)


def _resample(config: schema.Edge, x: Value, channels: int) -> Op:
    if (factor := config.sample_factor) < 1:
        raise ConvnetError(f"sample_factor is {factor}; it must be 1 or more.")
    if edge_kind(config) == "UPSAMPLE":
        return Upsample(factor=factor)
    return Pool(window=Window((factor, factor), (factor, factor)), stacking=Stacking(x.frames, 1), kind=Kind.AVERAGE)


def _response_norm(config: schema.Edge, x: Value, channels: int) -> Op:
    fraction = config.frac_of_filters_response_norm
    size = int(np.float32(np.clip(fraction, 0, 2)) * np.float32(x.shape.channels))  # Toronto ConvNet rounds so.
    if size < 1:
        raise ConvnetError(
            f"frac_of_filters_response_norm is {fraction:g}, under one of {x.shape.channels} channels; raise it."
        )
    settings = norm.ResponseNorm(size, config.add_scale, config.pow_scale, config.response_norm_in_blocks)
    return ResponseNorm(settings=settings)


def fraction_for(size: int, channels: int) -> float:
    """Returns the shortest frac_of_filters_response_norm that gives a window of `size` of the channels."""
    fractions = ((math.ceil(size * 10**digits / channels) + up) / 10**digits for digits in range(9) for up in (0, 1))
    return next(fraction for fraction in fractions if int(np.float32(fraction) * np.float32(channels)) == size)


def _recurrent(config: schema.Edge, x: Value, channels: int) -> Op:
    if not channels or channels % (directions := 1 + config.bidirectional):
        even = ", and an even number, as each direction gives half" * config.bidirectional
        raise ConvnetError(f"layer '{config.dest}' needs num_channels{even}.")
    if config.num_stacks < 1 or not 0 <= config.stack_dropprob < 1:
        raise ConvnetError("num_stacks must be 1 or more, and stack_dropprob at least 0 and below 1.")
    return Recurrent(
        cell=CELLS[edge_kind(config)],
        hidden=channels // directions,
        stacks=config.num_stacks,
        directions=directions,
        has_bias=not config.has_no_bias,
        dropout=config.stack_dropprob,
    )


_TRANSLATORS: dict[str, Callable[[schema.Edge, Value, int], Op]] = {
    **dict.fromkeys(("FC", "CONVOLUTIONAL", "CONV_ONETOONE", "LOCAL", "ADDER"), _weighted),
    **dict.fromkeys(("MAXPOOL", "AVERAGE_POOL"), _pool),
    **dict.fromkeys(("UPSAMPLE", "DOWNSAMPLE"), _resample),
    **dict.fromkeys(CELLS, _recurrent),
    **dict.fromkeys(("IDENTITY", *UNSUMMED_TYPES, *FINAL_STATE_TYPES), lambda *_: Identity()),
    "RESPONSE_NORM": _response_norm,
    "RGBTOYUV": lambda *_: RgbToYuv(),
}


def window_of(config: schema.Edge, image: Shape) -> Window:
    """Returns the window of a pool or a convolution over `image`, without the fields that only the other takes."""
    size, stride, padding, dilation = (
        (for_axis(config, field, "y"), for_axis(config, field, "x"))
        for field in ("kernel_size", "stride", "padding", "dilation")
    )
    bottom, right = (
        getattr(config, field) if config.HasField(field) else default
        for field, default in zip(("padding_bottom", "padding_right"), padding, strict=True)
    )
    kind = edge_kind(config)
    if kind != "CONVOLUTIONAL" and dilation != (1, 1):
        raise ConvnetError("only a CONVOLUTIONAL edge can have a dilation; remove it.")
    if kind.endswith("POOL"):
        size = size[0] if size[0] > 0 else image.height, size[1] if size[1] > 0 else image.width
    if config.padding_same and min(stride) > 0:
        if any((*padding, bottom, right)):
            raise ConvnetError("padding_same chooses the padding; remove the other padding fields.")
        (top, bottom), (left, right) = map(same_padding, image[:2], size, stride, dilation)
        padding = top, left
    end_padding = None if (bottom, right) == padding else (bottom, right)
    return Window(size, stride, padding, end_padding, dilation, config.ceil_mode and kind != "CONVOLUTIONAL")


def same_padding(extent: int, size: int, stride: int, dilation: int) -> tuple[int, int]:
    """Returns the padding before and after an axis that gives ceil(extent / stride) windows."""
    total = max((ceil_div(extent, stride) - 1) * stride + dilation * (size - 1) + 1 - extent, 0)
    return total // 2, total - total // 2


def _stacking_of(config: schema.Edge, frames: int) -> Stacking:
    """Returns the window over frames."""
    size = config.kernel_size_t if config.HasField("kernel_size_t") else 1
    stacking = Stacking(frames, size if size > 0 else frames, config.stride_t, config.padding_t)
    if stacking.stride < 1 or not 0 <= stacking.padding < stacking.size:
        raise ConvnetError("stride_t must be 1 or more, and padding_t at least 0 and less than kernel_size_t.")
    if stacking.stacks < 1:
        raise ConvnetError(
            f"kernel_size_t is {size}, but its source has {frames} frame{'s' * (frames > 1)}; lower it, or raise the "
            "input's image_size_t."
        )
    return stacking
