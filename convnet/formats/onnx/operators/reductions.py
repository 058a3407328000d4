"""Converts the ONNX operators that reduce along some axes, and the softmax."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.arithmetic import chained, clipped, combined
from convnet.formats.onnx.operators.operands import data_of, per_sample, sample_axes
from convnet.formats.onnx.tensors.arrangement import Arrangement, within
from convnet.formats.onnx.tensors.storage import part_name
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

GLOBAL_POOLS = {"MEAN": "average_pool", "MAXIMUM": "max_pool"}
BY_BINARY = {"MAXIMUM": "MAXIMUM", "MEAN": "ADD", "MINIMUM": "MINIMUM", "SUM": "ADD"}
MAX_COMBINED = 4  # Up to this many slices cost less than a transpose.
LARGE = 1e29
# Each is an activation before the reduction, a function of ReduceOp, and an activation after it.
REDUCTIONS = {
    "ReduceL1": ("ABS", "SUM", None),
    "ReduceL2": (None, "L2_NORM", None),
    "ReduceLogSum": (None, "SUM", "LOG"),
    "ReduceMax": (None, "MAXIMUM", None),
    "ReduceMean": (None, "MEAN", None),
    "ReduceMin": (None, "MINIMUM", None),
    "ReduceSum": (None, "SUM", None),
    "ReduceSumSquare": ("SQUARE", "SUM", None),
}


def reduced(views: Views, name: str, x: View, axes: Collection[int], function: str) -> View:
    """Applies a function of ReduceOp. The result keeps one element along each of the axes."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if shape == x.shape and function not in ("L2_NORM", "STD"):
        return x
    if shape == x.shape:
        return views.activated(name, x, "ABS") if function == "L2_NORM" else views.scaled(name, x, 0)
    stored, (axis, *others) = Arrangement.of(x), [axis for axis in axes if x.shape[axis] > 1]
    is_among_channels = within(stored.channels, [axis]) == within(stored.parts, [axis]) != stored.channels
    if is_among_channels and not others and x.shape[axis] <= MAX_COMBINED and function in BY_BINARY and stored.pixels:
        return _of_slices(views, name, x, axis, function)
    arrangement = stored.separating(axes)
    source, kept = arrangement.layer(views, x), arrangement.without(axes)
    if function in GLOBAL_POOLS and kept == Arrangement(arrangement.channels):
        return kept.result(views, name, shape, lambda own: views.draft.layer(GLOBAL_POOLS[function], own, source))
    names = ("over_channels", "over_height", "over_width")
    fields: dict[str, Any] = {
        field: True for field, group in zip(names, arrangement, strict=True) if within(group, axes)
    }
    return kept.result(
        views, name, shape, lambda own: views.draft.op(own, source, "reduce", function=function, **fields)
    )


def _of_slices(views: Views, name: str, x: View, axis: int, function: str) -> View:
    """Reduces a short axis that shares the channels with others, as in split attention, without a transpose."""
    parts = [views.selected(part_name(name, "part"), x, axis, range(i, i + 1)) for i in range(x.shape[axis])]
    if function != "MEAN":
        return chained(views, name, BY_BINARY[function], parts)
    return views.scaled(name, chained(views, part_name(name, "sum"), "ADD", parts), 1 / len(parts))


def softmax(views: Views, name: str, x: View, axes: Collection[int], log: bool = False) -> View:
    """Normalizes over all the axes together."""
    if math.prod(x.shape[axis] for axis in axes) == x.size:
        if log:
            return views.elementwise(name, [x], lambda own, xs: views.draft.op(own, xs[0], "softmax", log=True))
        return views.activated(name, x, "SOFTMAX")
    arrangement = Arrangement.of(x)
    if within(arrangement.channels, axes) or not within(arrangement.pixels, axes):
        arrangement, axis = arrangement.with_channels(axes), "CHANNELS"
    else:
        arrangement = arrangement.splitting_pixels(axes)
        axis = "HEIGHT" if within(arrangement.rows, axes) else "WIDTH"
    source = arrangement.layer(views, x)
    return arrangement.result(
        views, name, x.shape, lambda own: views.draft.op(own, source, "softmax", axis=axis, log=log or None)
    )


def _composed(views: Views, name: str, x: View, axes: Collection[int], kind: str) -> View:
    if kind == "ReduceLogSumExp":
        top = clipped(
            views, part_name(name, "shift"), reduced(views, part_name(name, "max"), x, axes, "MAXIMUM"), -LARGE, LARGE
        )
        powers = views.activated(
            part_name(name, "exp"), combined(views, part_name(name, "shifted"), "SUBTRACT", x, top), "EXP"
        )
        return combined(views, name, "ADD", _composed(views, part_name(name, "log"), powers, axes, "ReduceLogSum"), top)
    before, function, after = REDUCTIONS[kind]
    x = views.activated(part_name(name, before.lower()), x, before) if before else x
    y = reduced(views, part_name(name, "sum") if after else name, x, axes, function)
    return views.activated(name, y, after) if after else y


def _reduce(views: Views, node: Node) -> View:
    x, given, keeps = data_of(node), node.setting("axes", 1, []), node.get("keepdims", 1)
    is_noop = node.get("noop_with_empty_axes", 0)
    axes = sample_axes(node, given or ([] if is_noop else range(x.rank)), x)
    y = _composed(views, node.result, x, axes, node.kind)
    return y if keeps else y.reshaped([size for axis, size in enumerate(y.shape) if axis not in axes])


def _global_pool(views: Views, node: Node) -> View:
    x, function = data_of(node), "MAXIMUM" if node.kind == "GlobalMaxPool" else "MEAN"
    return reduced(views, node.result, x, range(1, len(x.shape)), function)


def lp_norm(views: Views, name: str, x: View, axes: Collection[int], p: float) -> View:
    if not 0 < p < math.inf:
        raise ConvnetError(f"p={p} is not supported; it must be positive.")
    if p in (1, 2):
        return _composed(views, name, x, axes, f"ReduceL{p:g}")
    sizes = views.activated(part_name(name, "abs"), x, "ABS")
    powers = combined(views, part_name(name, "powers"), "POWER", sizes, per_sample(np.array(p), x.rank))
    total = reduced(views, part_name(name, "sum"), powers, axes, "SUM")
    return combined(views, name, "POWER", total, per_sample(np.array(1 / p), x.rank))


def _global_lp_pool(views: Views, node: Node) -> View:
    x = data_of(node)
    return lp_norm(views, node.result, x, range(1, len(x.shape)), node.get("p", 2.0 if node.opset < 2 else 2))


def _softmax(views: Views, node: Node) -> View:
    """Converts a Softmax or a LogSoftmax. Before opset 13, it spans all axes from `axis` on."""
    x, is_old = data_of(node), node.opset < 13
    (axis,) = sample_axes(node, [node.get("axis", 1 if is_old else -1)], x)
    return softmax(views, node.result, x, range(axis, len(x.shape) if is_old else axis + 1), node.kind == "LogSoftmax")


REDUCING: dict[str, Callable[[Views, Node], View]] = {
    **dict.fromkeys([*REDUCTIONS, "ReduceLogSumExp"], _reduce),
    "GlobalAveragePool": _global_pool,
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": _global_pool,
    "LogSoftmax": _softmax,
    "Softmax": _softmax,
}
