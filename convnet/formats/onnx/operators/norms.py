"""Converts ONNX's normalizations by a sample's own statistics, and those that a pattern finds."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.operators.arithmetic import clipped, combined, weighted
from convnet.formats.onnx.operators.operands import Operand, data_of, operand_of, per_sample, sample_axes
from convnet.formats.onnx.operators.reductions import lp_norm, reduced
from convnet.formats.onnx.tensors.arrangement import Arrangement, count, within, without
from convnet.formats.onnx.tensors.storage import part_name
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

TINY = 1e-30  # It stands for an epsilon of 0, which the ops refuse. Only a result of 0 / 0 changes.
Affine = tuple[Operand | None, Operand | None]  # These are a weight and a bias, either of which may be absent.


def normalized(
    views: Views, name: str, x: View, axes: Collection[int], epsilon: float, affine: Affine, **options: Any
) -> View:
    """Gives the axes zero mean and unit variance or, with the option `rms`, a unit root mean square.

    With the option `shape`, the result is reshaped to that before the weight and the bias apply.
    """
    stored, shape, is_rms = Arrangement.of(x), options.get("shape", x.shape), options.get("rms", False)
    groups = without(stored.channels, axes)
    is_grouped = stored.channels[: len(groups)] == groups and not without(stored.pixels, axes) and not is_rms
    kind, arrangement, fields = "layer_norm", stored.with_channels(axes), {"rms": is_rms or None}
    if is_grouped and arrangement != stored and (len(axes) > 1 or _fits(x.reshaped(shape), affine)):
        kind, arrangement, fields = "group_norm", stored, {"groups": count(groups)}
    source = arrangement.layer(views, x)
    arranged = arrangement.view(views, source, x.shape).reshaped(shape)
    is_inside = _fits(arranged, affine)
    parameters = _parameters(arranged, affine if is_inside else (None, None), (1, 0))
    fields |= {"epsilon": epsilon or TINY, **parameters}
    own_name = name if is_inside else part_name(name, "normalized")
    y = arrangement.result(views, own_name, x.shape, lambda own: views.draft.op(own, source, kind, **fields))
    return y.reshaped(shape) if is_inside else _affine(views, name, y.reshaped(shape), affine)


def _per_channel(x: View, values: Operand) -> np.ndarray | None:
    """Returns a constant's value for each channel of x's selection, or None if it varies in any other way."""
    if isinstance(values, View) or np.broadcast_shapes(values.shape, x.shape) != x.shape:
        return None
    (stored,) = x.as_stored(np.broadcast_to(values, x.shape))
    return stored[:, 0, 0].copy() if values.size <= len(stored) and (stored == stored[:, :1, :1]).all() else None


def _fits(x: View, affine: Affine) -> bool:
    return all(values is None or _per_channel(x, values) is not None for values in affine)


def _parameters(x: View, affine: Affine, defaults: tuple[float, float]) -> dict[str, Any]:
    """Returns an op's weight and bias as keywords of `Draft.op`. Only those with a value for each channel learn."""
    channels, fields = x.selection.shape[0], dict[str, Any]()
    for role, values, default in zip(("weight", "bias"), affine, defaults, strict=True):
        fields[role] = np.full(channels, default, np.float32) if values is None else _per_channel(x, values)
        if values is None or values.size != channels:
            fields[f"{role}_optimizer"] = {"epsilon": 0}
    return fields


def _affine(views: Views, name: str, x: View, affine: Affine) -> View:
    """Applies a weight and a bias by ops of their own."""
    steps = [
        (function, values) for function, values in zip(("MULTIPLY", "ADD"), affine, strict=True) if values is not None
    ]
    for number, (function, values) in enumerate(steps, 1):
        own = name if number == len(steps) else part_name(name, "scaled")
        if isinstance(values, View):
            x = combined(views, own, function, x, values)
        else:
            x = weighted(views, own, function, x, values, learns=True)
    return x


def _affine_of(node: Node, rank: int) -> Affine:
    """Returns the node's second and third operands."""
    weight, bias = (operand_of(node, index, rank) if any(node.inputs[index : index + 1]) else None for index in (1, 2))
    return weight, bias


def _layer_norm(views: Views, node: Node) -> list[View]:
    """Converts a layer or RMS norm. A layer norm's further outputs are the mean and the inverse of the divisor."""
    x, is_rms = data_of(node), "RMS" in node.kind or "Simplified" in node.kind
    (first,) = sample_axes(node, [node.get("axis", -1)], x)
    node.ignore("stash_type")
    axes, epsilon = range(first, len(x.shape)), node.get("epsilon", 1e-5)
    y = normalized(views, node.result, x, axes, epsilon, _affine_of(node, x.rank), rms=is_rms)
    if is_rms or not any(node.outputs[1:]):
        return [y]
    variance = views.activated(node.part("variance"), reduced(views, node.part("std"), x, axes, "STD"), "SQUARE")
    divisor = views.activated(node.part("divisor"), views.scaled(node.part("shifted"), variance, 1, epsilon), "SQRT")
    mean = reduced(views, node.part("mean"), x, axes, "MEAN")
    return [y, mean, views.activated(node.part("inverse"), divisor, "RECIPROCAL")]


def _group_norm(views: Views, node: Node) -> View:
    """Converts an InstanceNormalization or a GroupNormalization, which before opset 21 has a weight for each group."""
    x, (weight, bias) = data_of(node), (node.constant(1), node.constant(2))
    channels = x.shape[0]
    groups = node.get("num_groups", 0) if node.kind == "GroupNormalization" else channels
    node.ignore("stash_type")
    if groups < 1 or channels % groups or weight.shape not in ((groups,), (channels,)) or bias.shape != weight.shape:
        raise ConvnetError(f"{groups} groups and weights of shape {weight.shape} do not fit {channels} channels.")
    grouped = x.reshaped([groups, channels // groups, *x.shape[1:]])
    weight, bias = (values.reshape(groups, -1, *(1 for _ in x.shape[1:])) for values in (weight, bias))
    axes = range(1, len(grouped.shape))
    return normalized(views, node.result, grouped, axes, node.get("epsilon", 1e-5), (weight, bias)).reshaped(x.shape)


def _recognized_norm(views: Views, node: Node) -> View:
    """Converts a norm that a pattern found. A fourth operand has the shape to which its weight and bias apply."""
    x = data_of(node)
    like = data_of(node, 3) if node.operands[3:] else x
    per_sample(np.zeros((1,) * node.get("rank", 0)), x.rank)
    first = int(node.get("has_images_axis", False))
    named = [axis + first * (axis >= 0) for axis in node.get("axes", [])]
    axes = sample_axes(node, named, x) if named else range(first + 1, len(x.shape))
    if first and (0 in axes or like.shape[0] != x.shape[0]):
        raise ConvnetError(MIXES_SAMPLES)
    options = {"rms": bool(node.get("rms", 0)), "shape": like.shape}
    return normalized(views, node.result, x, axes, node.get("epsilon", 0.0), _affine_of(node, like.rank), **options)


def _l2_normalized(views: Views, name: str, x: View, axes: Collection[int], epsilon: float) -> View:
    arrangement = Arrangement.of(x)
    if not within(arrangement.channels, axes) and within(arrangement.pixels, axes):  # This saves a transpose.
        norm = reduced(views, part_name(name, "norm"), x, axes, "L2_NORM")
        return combined(
            views, name, "DIVIDE", x, clipped(views, part_name(name, "divisor"), norm, epsilon or TINY, math.inf)
        )
    source = (arrangement := arrangement.with_channels(axes)).layer(views, x)
    return arrangement.result(views, name, x.shape, lambda own: views.draft.op(own, source, "l2_norm", epsilon=epsilon))


def _lp_normalization(views: Views, node: Node) -> View:
    x, p = data_of(node), node.get("p", 2)
    axes = sample_axes(node, [node.get("axis", -1)], x)
    if p == 2:
        return _l2_normalized(views, node.result, x, axes, 0)
    norm = clipped(views, node.part("divisor"), lp_norm(views, node.part("norm"), x, axes, p), TINY, math.inf)
    return combined(views, node.result, "DIVIDE", x, norm)


def _recognized_l2_norm(views: Views, node: Node) -> View:
    x = data_of(node)
    per_sample(np.zeros((1,) * node.get("rank", 0)), x.rank)
    return _l2_normalized(views, node.result, x, sample_axes(node, node.get("axes", []), x), node.get("epsilon", 0.0))


def _mean_variance_normalization(views: Views, node: Node) -> View:
    x = data_of(node)
    axes = sample_axes(node, node.get("axes", [0, 2, 3]), x)
    centered = combined(views, node.part("centered"), "SUBTRACT", x, reduced(views, node.part("mean"), x, axes, "MEAN"))
    divisor = views.scaled(
        node.part("divisor"), reduced(views, node.part("std"), x, axes, "STD"), 1, node.get("epsilon", 1e-9)
    )
    return combined(views, node.result, "DIVIDE", centered, divisor)


def _global_response_norm(views: Views, node: Node) -> View:
    """Converts what a pattern found: `axes` are those of the L2 norm, and `axis` is that of its mean."""
    x, epsilon = data_of(node), node.get("epsilon", 0.0)
    per_sample(np.zeros((1,) * node.get("rank", 0)), x.rank)
    pixels, channels = (sample_axes(node, axes, x) for axes in (node.get("axes", []), [node.get("axis", 1)]))
    affine, arrangement = _affine_of(node, x.rank), Arrangement.of(x).with_channels(channels)
    if not without(arrangement.pixels, pixels) and not within(arrangement.channels, pixels):
        source = arrangement.layer(views, x)
        if _fits(arranged := arrangement.view(views, source, x.shape), affine):
            fields = {"epsilon": epsilon, **_parameters(arranged, affine, (1, 0))}
            return arrangement.result(
                views, node.result, x.shape, lambda own: views.draft.op(own, source, "global_response_norm", **fields)
            )
        x = replace(arranged, name=x.name)
    norm = reduced(views, node.part("norm"), x, pixels, "L2_NORM")
    divisor = views.scaled(node.part("divisor"), reduced(views, node.part("mean"), norm, channels, "MEAN"), 1, epsilon)
    gated = combined(
        views, node.part("gated"), "MULTIPLY", x, combined(views, node.part("gate"), "DIVIDE", norm, divisor)
    )
    return combined(views, node.result, "ADD", x, _affine(views, node.part("response"), gated, affine))


NORMS: dict[str, Callable[[Views, Node], View | list[View]]] = {
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "RMSNormalization": _layer_norm,
    "SimplifiedLayerNormalization": _layer_norm,  # ONNX Runtime's optimizer writes this for RMSNormalization.
    "fused.GlobalResponseNorm": _global_response_norm,
    "fused.GroupNorm": _recognized_norm,
    "fused.L2Norm": _recognized_l2_norm,
    "fused.Norm": _recognized_norm,
}
