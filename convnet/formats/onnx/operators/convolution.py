"""Converts the ONNX operators that slide a window: convolutions and pools."""

from collections.abc import Callable, Sequence
from typing import Any

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.operands import image_of
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError


def _axis_fields(field: str, y: int, x: int, default: int) -> dict[str, int]:
    """Returns the fewest fields of an edge that set a value for both axes."""
    return {f"{field}_y": y, f"{field}_x": x} if y != x else {field: y} if y != default else {}


def _padding_fields(top: int, left: int, bottom: int, right: int) -> dict[str, int]:
    ends = {"padding_bottom": bottom, "padding_right": right} if (bottom, right) != (top, left) else {}
    return _axis_fields("padding", top, left, 0) | ends


def _with_rank(views: Views, layer: str, rank: int) -> View:
    """Returns a view of an image layer. At rank 3, the layer has one column."""
    return views.of(layer, views.draft.shapes[layer].channels_first[: rank - 1])


def _auto_pad(node: Node) -> str:
    if (mode := node.get("auto_pad", "NOTSET")) not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        node.require("auto_pad", "NOTSET")
    return mode


def _window(node: Node, x: View, kernel: Sequence[int]) -> dict[str, Any]:
    """Returns the fields for the stride, dilation and padding. A single spatial axis is an image of one column."""
    axes, mode = len(kernel), _auto_pad(node)
    strides, dilations = node.get("strides", [1] * axes), node.get("dilations", [1] * axes)
    pads, befores, afters = node.get("pads", [0] * 2 * axes), [], []
    if min(*kernel, *strides, *dilations) < 1:
        raise ValueError("its window, strides and dilations must be positive")
    for extent, size, stride, dilation, before, after in zip(
        x.shape[1:], kernel, strides, dilations, pads[:axes], pads[axes:], strict=True
    ):
        if mode.startswith("SAME"):
            total = max((-(-extent // stride) - 1) * stride + dilation * (size - 1) + 1 - extent, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        befores.append(0 if mode == "VALID" else before)
        afters.append(0 if mode == "VALID" else after)
    fields = _axis_fields("stride", *_pair(strides, 1), 1) | _axis_fields("dilation", *_pair(dilations, 1), 1)
    return fields | _padding_fields(*_pair(befores, 0), *_pair(afters, 0))


def _pair(values: Sequence[int], default: int) -> tuple[int, int]:
    return values[0], values[1] if len(values) > 1 else default


def _conv(views: Views, node: Node) -> View:
    x, filters, groups = image_of(node), node.constant(1), node.get("group", 1)
    if filters.ndim != x.rank or filters.shape[1] * groups != x.shape[0] or not filters.size:
        raise ConvnetError(f"its weights {filters.shape} with group={groups} do not fit an input of shape {x.shape}.")
    node.require("kernel_shape", list(filters.shape[2:]))
    fields = _window(node, x, filters.shape[2:]) | {"groups": groups if groups != 1 else None}
    filters = filters if x.rank == 4 else filters[..., None]
    return _with_rank(views, views.draft.conv(node.result, views.layer(x), filters, node.optional(2), **fields), x.rank)


def _conv_transpose(views: Views, node: Node) -> View:
    x, filters, groups = image_of(node), node.constant(1), node.get("group", 1)
    if filters.ndim != x.rank or len(filters) != x.shape[0] or groups < 1 or not filters.size:
        raise ConvnetError(f"its weights {filters.shape} with group={groups} do not fit an input of shape {x.shape}.")
    node.require("kernel_shape", kernel := list(filters.shape[2:]))
    axes, mode = len(kernel), _auto_pad(node)
    strides, dilations = node.get("strides", [1] * axes), node.get("dilations", [1] * axes)
    pads, extras = node.get("pads", [0] * 2 * axes), node.get("output_padding", [0] * axes)
    wanted, befores, afters = node.get("output_shape", [])[-axes:], [], []
    for axis, (extent, size, stride, dilation, extra) in enumerate(
        zip(x.shape[1:], kernel, strides, dilations, extras, strict=True)
    ):
        before, after = (0, 0) if mode == "VALID" else (pads[axis], pads[axis + axes])
        if wanted or mode.startswith("SAME"):
            full = (extent - 1) * stride + dilation * (size - 1) + 1 + extra
            total = full - wanted[axis] if wanted else full - extent * stride
            if total < 0 and not wanted:
                raise ConvnetError(f"auto_pad={mode!r} is not supported with a window that is smaller than the stride.")
            before = max(total + (mode != "SAME_UPPER"), 0) // 2
            after = total - before
        befores.append(before)
        afters.append(after - extra)
    fields: dict[str, Any] = {"kernel_size": _pair(kernel, 1)}
    for field, values, default in (
        ("stride", strides, 1),
        ("dilation", dilations, 1),
        ("padding", befores, 0),
        ("output_padding", [max(-after, 0) for after in afters], 0),
    ):
        fields[field] = _pair(values, default) if set(values) != {default} else None
    if (ends := [max(after, 0) for after in afters]) != befores:
        fields["end_padding"] = _pair(ends, 0)
    filters, bias = filters if x.rank == 4 else filters[..., None], node.optional(2)
    fields |= {"channels": filters.shape[1] * groups, "groups": groups if groups != 1 else None}
    fields |= {"has_bias": False} if bias is None else {}
    layer = views.draft.op(node.result, views.layer(x), "conv_transpose", filters, bias, **fields)
    return _with_rank(views, layer, x.rank)


def _pool(views: Views, node: Node) -> View:
    x, kernel, is_max = image_of(node), node.get("kernel_shape", []), node.kind == "MaxPool"
    node.require("dilations", [1] * len(kernel))
    node.ignore("storage_order")
    fields = _window(node, x, kernel)
    is_ceiled = node.get("ceil_mode", 0) and not node.get("auto_pad", "").startswith("SAME")
    counts_padding = not is_max and node.get("count_include_pad", 0)
    if max(kernel) == 1 and not fields:
        return x
    fields = {"stride": None} | _axis_fields("kernel_size", *_pair(kernel, 1), 0) | fields
    fields |= {"ceil_mode": bool(is_ceiled) or None, "average_counts_padding": bool(counts_padding) or None}
    size, method = fields.pop("kernel_size", None), "max_pool" if is_max else "average_pool"
    return _with_rank(views, views.draft.layer(method, node.result, views.layer(x), size, **fields), x.rank)


CONVOLUTIONS: dict[str, Callable[[Views, Node], View]] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _pool,
}
