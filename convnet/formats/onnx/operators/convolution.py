"""Converts ONNX's convolutions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.operands import data_of, image_of, stacked, unstacked
from convnet.formats.onnx.operators.windows import (
    Span,
    auto_pad,
    pair,
    window_fields,
    window_of,
    with_rank,
    without_pad,
)
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError


def _conv(views: Views, node: Node) -> View:
    x, filters, groups = data_of(node), node.constant(1), node.get("group", 1)
    images = x if node.get("has_images_axis", False) else x.reshaped([1, *x.shape])
    if filters.ndim != len(images.shape) or filters.shape[1] * groups != images.shape[1] or not filters.size:
        raise ConvnetError(f"its weights {filters.shape} with group={groups} do not fit an input of shape {x.shape}.")
    node.require("kernel_shape", list(filters.shape[2:]))
    spans = window_of(node, images.shape[2:], filters.shape[2:])
    y = (_conv_3d if spans[2:] else _conv_2d)(views, node, images, filters, spans)
    return y.reshaped(y.shape[-len(x.shape) :])


def _conv_2d(views: Views, node: Node, images: View, filters: np.ndarray, spans: Sequence[Span]) -> View:
    """Convolves (images, channels, rows, ...). Several images are stacked, with their padding between them."""
    (count, _, height, *_), rows, groups = images.shape, spans[0], node.get("group", 1)
    name, kept = node.result, rows.count(height) if count > 1 else 0
    if count > 1:
        period = -(-(rows.before + height + rows.after) // rows.stride) * rows.stride
        widths = [(rows.before, period - rows.before - height) if axis == 2 else (0, 0) for axis in range(filters.ndim)]
        images, name = views.padded(node.part("padded"), images, widths), node.part("stacked")
        spans = [rows._replace(before=0, after=max(rows.reach - rows.stride, 0)), *spans[1:]]
    source, spans = without_pad(views, x := stacked(views, images), spans, 0)
    fields = window_fields(spans) | {"groups": groups if groups != 1 else None}
    layer = views.draft.conv(name, source, filters if spans[1:] else filters[..., None], node.optional(2), **fields)
    y = unstacked(views, with_rank(views, layer, x.rank), count)
    return views.selected(node.result, y, 2, range(kept)) if count > 1 else y


def _conv_3d(views: Views, node: Node, clips: View, filters: np.ndarray, spans: Sequence[Span]) -> View:
    """Makes an image of each window along the first spatial axis, with that window's frames among its channels."""
    (count, channels, frames, *pixels), time = clips.shape, spans[0]
    check_size([steps := time.count(frames), time.size, clips.size // frames], 4)
    x = views.padded(node.part("padded"), clips, [(0, 0), (0, 0), (time.before, time.after), (0, 0), (0, 0)])
    taps = [step * time.stride + tap * time.dilation for step in range(steps) for tap in range(time.size)]
    x = views.selected(node.part("frames"), x, 2, taps).reshaped([count, channels, steps, time.size, *pixels])
    images = views.transposed(x, [0, 2, 1, 3, 4, 5]).reshaped([count * steps, channels * time.size, *pixels])
    y = _conv_2d(views, node, images, filters.reshape(len(filters), -1, *filters.shape[3:]), spans[1:])
    return views.transposed(y.reshaped([count, steps, *y.shape[1:]]), [0, 2, 1, 3, 4])


def _conv_transpose(views: Views, node: Node) -> View:
    x, filters, groups = image_of(node), node.constant(1), node.get("group", 1)
    if filters.ndim != x.rank or len(filters) != x.shape[0] or groups < 1 or not filters.size:
        raise ConvnetError(f"its weights {filters.shape} with group={groups} do not fit an input of shape {x.shape}.")
    node.require("kernel_shape", kernel := list(filters.shape[2:]))
    axes, mode = len(kernel), auto_pad(node)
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
    fields: dict[str, Any] = {"kernel_size": pair(kernel, 1)}
    for field, values, default in (
        ("stride", strides, 1),
        ("dilation", dilations, 1),
        ("padding", befores, 0),
        ("output_padding", [max(-after, 0) for after in afters], 0),
    ):
        fields[field] = pair(values, default) if set(values) != {default} else None
    if (ends := [max(after, 0) for after in afters]) != befores:
        fields["end_padding"] = pair(ends, 0)
    filters, bias = filters if x.rank == 4 else filters[..., None], node.optional(2)
    fields |= {"channels": filters.shape[1] * groups, "groups": groups if groups != 1 else None}
    fields |= {"has_bias": False} if bias is None else {}
    layer = views.draft.op(node.result, views.layer(x), "conv_transpose", filters, bias, **fields)
    return with_rank(views, layer, x.rank)


CONVOLUTIONS: dict[str, Callable[[Views, Node], View]] = {"Conv": _conv, "ConvTranspose": _conv_transpose}
