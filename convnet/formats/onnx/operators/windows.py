"""Reads the window of a convolution or a pool, and writes it as the fields of an edge."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.formats.pbtxt.edges import same_padding
from convnet.support.errors import ConvnetError

MAX_AXES = 3


class Span(NamedTuple):
    """Describes a window along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def count(self, extent: int, ceil: bool = False) -> int:
        """Returns the number of windows along an axis. With `ceil`, the last may overhang, but starts in the image."""
        if (room := self.before + extent + self.after - self.reach + ceil * (self.stride - 1)) < 0:
            raise ConvnetError(f"its window of {self.reach} does not fit {extent} pixels.")
        return room // self.stride + 1 - (ceil and room // self.stride * self.stride >= self.before + extent)


def auto_pad(node: Node) -> str:
    if (mode := node.get("auto_pad", "NOTSET")) not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        node.require("auto_pad", "NOTSET")
    return mode


def window_of(node: Node, extents: Sequence[int], kernel: Sequence[int]) -> list[Span]:
    """Returns the window along each spatial axis, given the input's `extents` along them."""
    axes, mode = len(kernel), auto_pad(node)
    if not 0 < axes <= MAX_AXES:
        node.refuse(f"its window has {axes} axes; only 1 to {MAX_AXES} are supported.")
    strides, dilations = node.get("strides", [1] * axes), node.get("dilations", [1] * axes)
    pads, spans = node.get("pads", [0] * 2 * axes), []
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("its window, strides and dilations must be positive, and its pads not negative")
    for extent, *settings in zip(extents, kernel, strides, dilations, pads[:axes], pads[axes:], strict=True):
        span = Span(*settings[:3]) if mode == "VALID" else Span(*settings)
        if mode.startswith("SAME"):
            less, more = same_padding(extent, span.size, span.stride, span.dilation)
            before, after = (more, less) if mode == "SAME_LOWER" else (less, more)
            span = span._replace(before=before, after=after)
        spans.append(span)
    return spans


def pair(values: Sequence[Any], default: Any) -> tuple[Any, Any]:
    """Returns the values for the rows and the columns. A single spatial axis is an image of one column."""
    return values[0], values[1] if len(values) > 1 else default


def axis_fields(field: str, y: int, x: int, default: int) -> dict[str, int]:
    """Returns the fewest fields of an edge that set a value for both axes."""
    return {f"{field}_y": y, f"{field}_x": x} if y != x else {field: y} if y != default else {}


def window_fields(spans: Sequence[Span]) -> dict[str, Any]:
    """Returns an edge's fields for the stride, the dilation and the padding."""
    y, x = pair(spans, Span())
    fields = axis_fields("stride", y.stride, x.stride, 1) | axis_fields("dilation", y.dilation, x.dilation, 1)
    fields |= axis_fields("padding", y.before, x.before, 0)
    is_even = (y.after, x.after) == (y.before, x.before)
    return fields if is_even else fields | {"padding_bottom": y.after, "padding_right": x.after}


def without_pad(views: Views, x: View, spans: Sequence[Span], value: float) -> tuple[str, list[Span]]:
    """Returns the layer of an image and its window. If that layer pads with `value`, the window pads instead."""
    layer = views.layer(x)
    source, before, after, fill = views.constant_pads.get(layer, (layer, [0] * 3, [0] * 3, value))
    if fill != value or before[0] or after[0] or (len(spans) == 1 and (before[2] or after[2])):
        return layer, list(spans)
    pads = zip(spans, before[1:], after[1:], strict=False)
    return source, [span._replace(before=span.before + start, after=span.after + end) for span, start, end in pads]


def with_rank(views: Views, layer: str, rank: int) -> View:
    """Returns a view of an image layer. At rank 3, the layer has one column."""
    return views.of(layer, views.draft.shapes[layer].channels_first[: rank - 1])
