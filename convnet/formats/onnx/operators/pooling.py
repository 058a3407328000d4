"""Converts ONNX's pools."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.arithmetic import combined
from convnet.formats.onnx.operators.operands import data_of, per_sample
from convnet.formats.onnx.operators.reductions import reduced
from convnet.formats.onnx.operators.windows import (
    Span,
    axis_fields,
    pair,
    window_fields,
    window_of,
    with_rank,
    without_pad,
)
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError


def _window(node: Node, x: View) -> tuple[list[Span], bool]:
    """Returns a pool's window, and whether a ragged remainder gets a window too."""
    spans = window_of(node, x.shape[1:], node.get("kernel_shape", []))
    return spans, bool(node.get("ceil_mode", 0)) and not node.get("auto_pad", "").startswith("SAME")


def _pool(views: Views, node: Node) -> View:
    x, is_max = data_of(node), node.kind == "MaxPool"
    node.ignore("storage_order")
    (spans, ceil), counts_padding = _window(node, x), not is_max and bool(node.get("count_include_pad", 0))
    if all(span == Span() for span in spans):
        return x
    is_dilated = any(span.dilation > 1 for span in spans)
    if is_dilated and ceil and counts_padding:
        node.refuse("with dilations, ceil_mode and count_include_pad, ONNX and ONNX Runtime disagree; leave one out.")
    if spans[2:] or is_dilated:
        return _by_taps(views, node, x, "MAXIMUM" if is_max else "PADDED_MEAN" if counts_padding else "MEAN")
    source, is_padded = views.layer(x), any(span.before or span.after for span in spans)
    if not ceil and (is_max or counts_padding or not is_padded):
        unpadded, wider = without_pad(views, x, spans, -math.inf if is_max else 0)
        if wider != spans and all(max(span.before, span.after) < span.size for span in wider):
            source, spans, counts_padding = unpadded, wider, not is_max
    fields: dict[str, Any] = {"stride": None} | axis_fields("kernel_size", *pair([span.size for span in spans], 1), 0)
    fields |= window_fields(spans) | {"ceil_mode": ceil or None, "average_counts_padding": counts_padding or None}
    size, method = fields.pop("kernel_size", None), "max_pool" if is_max else "average_pool"
    return with_rank(views, views.draft.layer(method, node.result, source, size, **fields), x.rank)


def _by_taps(views: Views, node: Node, x: View, function: str) -> View:
    """Pools one axis at a time, by gathering each window's taps and reducing them. It serves windows of any kind."""
    spans, ceil = _window(node, x)
    for axis, span in enumerate(spans, 1):
        extent, name = x.shape[axis], node.part(f"axis{axis}")
        check_size([count := span.count(extent, ceil), span.size, x.size // extent], 4)
        taps = np.arange(count)[:, None] * span.stride + np.arange(span.size) * span.dilation - span.before
        if not (is_inside := (taps >= 0) & (taps < extent)).any(1).all():
            raise ConvnetError("one of its windows lies wholly in the padding.")
        repeated = np.where(is_inside, taps, taps[np.arange(count), is_inside.argmax(1), None])
        y = views.selected(name, x, axis, repeated.ravel().tolist())
        y = y.reshaped([*x.shape[:axis], *taps.shape, *x.shape[axis + 1 :]])
        if function != "MAXIMUM":
            is_counted = taps < extent + span.after if function == "PADDED_MEAN" else is_inside
            weights = is_inside / (1 if function == "SUM" else is_counted.sum(1, keepdims=True))
            y = views.scaled(name, y, weights.reshape(taps.shape + (1,) * len(x.shape[axis + 1 :])))
        y = reduced(views, name, y, [axis + 1], "MAXIMUM" if function == "MAXIMUM" else "SUM")
        x = y.reshaped(x.resized(axis, count))
    return x


def _lp_pool(views: Views, node: Node) -> View:
    x, p = data_of(node), node.get("p", 2.0 if node.opset < 2 else 2)
    if not 0 < p < math.inf:
        node.refuse(f"p={p} is not supported; it must be positive.")
    sizes = views.activated(node.part("abs"), x, "ABS")
    powers = combined(views, node.part("powers"), "POWER", sizes, per_sample(np.array(p), x.rank))
    return combined(
        views, node.result, "POWER", _by_taps(views, node, powers, "SUM"), per_sample(np.array(1 / p), x.rank)
    )


POOLS: dict[str, Callable[[Views, Node], View]] = {"AveragePool": _pool, "LpPool": _lp_pool, "MaxPool": _pool}
