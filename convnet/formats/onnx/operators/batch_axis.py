"""Finds which axes an operator works across, checks that the batch is not among them, and calls its converter.

A converter sees one sample without its batch axis. If the batch is not simply the first axis, the converter gets one
sample's tensor with all of its axes instead, as if a batch axis stood before them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node, counted
from convnet.formats.onnx.operators.activations import POINTWISE
from convnet.formats.onnx.operators.matmul import parse_equation
from convnet.formats.onnx.operators.operands import stacked, unstacked
from convnet.formats.onnx.tensors.batches import Batched, ByBatch, batch_sizes, is_data
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

Converter = Callable[[Views, Node], Any]  # It returns a view, or a list with one for each output.
# It has the result's axis for each of an operand's, or None for one that the operator works across. Both count from -1.
AxisMap = dict[int, int | None]

SOFTMAXES = ("Softmax", "LogSoftmax", "fused.Attention")
TRAILING_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
NORMS_WITH_AXES = ("fused.GlobalResponseNorm", "fused.L2Norm", "fused.Norm", "MeanVarianceNormalization")
# These treat the channels of an image alike, or in groups. Each has the inputs that hold values for each channel.
CHANNELWISE = {
    **dict.fromkeys(("ConvTranspose", "InstanceNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("AveragePool", "MaxPool", "LpPool", "Resize", "Upsample"), ()),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), ()),
}
TAKE_ALL_AXES = ("Attention", "Einsum")  # Their operands come with all of their own axes, and no others.
GROUP_ATTRIBUTES = {"ConvTranspose": "group", "GroupNormalization": "num_groups"}
# These give the same result if several images are stacked along their rows.
STACKABLE = ("BatchNormalization", "DepthToSpace", "LRN", "SpaceToDepth")


def convert_per_sample(convert: Converter, views: Views, node: Node) -> Any:
    """Converts a node, wherever its operands have the batch."""
    tensors = {index: Batched.of(own, views.batch) for index, own in enumerate(node.operands) if is_data(own)}
    ranks = {index: tensors.get(index, own).ndim for index, own in enumerate(node.operands) if own is not None}
    if not (maps := _axis_maps(node, ranks)):
        return _on_images(convert, views, node, tensors)
    first, rank = tensors[min(tensors)], max(len(own) for own in maps.values())
    places = {(maps.get(index, {}).get(x.place[0]), *x.place[1:]) for index, x in tensors.items() if x.place}
    if len(places) > 1 or any(place[0] is None for place in places):
        raise ConvnetError(MIXES_SAMPLES)
    axis = next(iter(places), [None])[0]
    is_batch_first = node.kind not in TAKE_ALL_AXES and all(
        isinstance(node.operands[index], View) and x.ndim == rank and maps.get(index, {}).get(-rank)
        for index, x in tensors.items()
    )
    for index, operand in enumerate(node.operands):
        if isinstance(operand, ByBatch) or (isinstance(operand, np.ndarray) and not is_batch_first):
            own = next((own for own, result in maps.get(index, {}).items() if axis and result == axis), None)
            node.operands[index] = first.one_sample(node.inputs[index], operand, own)
    if is_batch_first:
        return convert(views, node)
    _count_axes_from_the_back(node, _rank_of_axes(node, ranks))
    for index, x in tensors.items():
        node.operands[index] = x.view if node.kind in TAKE_ALL_AXES else x.with_rank(rank).view
        if x.ndim < min(rank, 2) and node.kind in ("Gemm", "MatMul", "fused.Attention"):
            raise ConvnetError("a vector of data is supported only with the batch as an axis before it.")
    results = result if isinstance(result := convert(views, node), list) else [result]
    return [Batched(view, axis and axis + len(view.shape), first.outer) for view in results]


def _axis_maps(node: Node, ranks: Mapping[int, int]) -> dict[int, AxisMap]:
    """Returns a map for each operand that has axes in common with the result, or nothing for operators on images."""
    maps: dict[int, AxisMap] = {index: {axis: axis for axis in range(-rank, 0)} for index, rank in ranks.items()}
    if node.kind in POINTWISE:
        return maps
    if node.kind in ("MatMul", "Gemm"):
        if ranks[1] == 1:
            return {0: {axis: axis + 1 or None for axis in maps[0]}, 1: {-1: None}}
        if ranks[0] == 1:
            return {0: {-1: None}, 1: {axis: axis + 1 for axis in maps[1]} | {-1: -1, -2: None}}
        maps[0] |= {-1: -2, -2: None} if node.attributes.get("transA") else {-1: None}
        maps[1] |= {-2: -1, -1: None} if node.attributes.get("transB") else {-2: None}
        return maps
    if node.kind == "Einsum":
        terms, result = parse_equation(node, list(ranks.values()))
        places = {label: axis - len(result) for axis, label in enumerate(result)}
        return {
            i: {axis - len(own): places.get(label) for axis, label in enumerate(own)} for i, own in enumerate(terms)
        }
    if node.kind == "Attention":
        return {index: {-4 if index == 3 else -rank: -ranks[0]} for index, rank in ranks.items()}
    if node.kind == "fused.Attention":
        mixed = {-1, *(_axes(node, _rank_of_axes(node, ranks)) or ())}
        return {i: own | dict.fromkeys(mixed | {-2} if i in (1, 2) else mixed) for i, own in maps.items()}
    if (axes := _axes(node, ranks[0])) is None:
        return {}
    dropped = axes if node.kind.startswith("Reduce") and not node.attributes.get("keepdims", 1) else []
    return {
        i: {a: None if a in axes else a + sum(a < other for other in dropped) for a in own}
        for i, own in maps.items()
        if not i or not node.kind.startswith("Reduce")
    }


def _rank_of_axes(node: Node, ranks: Mapping[int, int]) -> int:
    """Returns the rank of the tensor whose axes the node names: attention's scores, or else the first operand."""
    return max(rank for index, rank in ranks.items() if index != 2) if node.kind == "fused.Attention" else ranks[0]


def _axes(node: Node, rank: int) -> list[int] | None:
    """Returns the axes that a reduction, a softmax or a norm works across, counted from -1, and otherwise None."""
    if node.kind.startswith("Reduce"):
        axes = node.setting("axes", 1, []) or ([] if node.get("noop_with_empty_axes", 0) else range(rank))
    elif node.kind in NORMS_WITH_AXES:
        axes = [*_norm_axes(node, rank), *([node.get("axis", 1)] if "axis" in node.attributes else [])]
    elif node.kind in (*SOFTMAXES, *TRAILING_NORMS, "LpNormalization"):
        is_old = node.kind in SOFTMAXES and node.opset < 13
        (first,) = counted([node.get("axis", 1 if is_old else -1)], rank)
        axes = range(first, rank if is_old or node.kind in TRAILING_NORMS else first + 1)
    else:
        return None
    return sorted({axis - rank for axis in counted(axes, rank)})


def _norm_axes(node: Node, rank: int) -> list[int]:
    """Returns a norm's axes. The default is MeanVarianceNormalization's, and an empty list means the spatial axes."""
    return node.get("axes", [0, 2, 3]) or list(range(2, rank))


def _count_axes_from_the_back(node: Node, rank: int) -> None:
    """Rewrites a node's attributes so that they mean the same when its data have one more axis in front."""
    if node.kind in NORMS_WITH_AXES:
        node.attributes["axes"] = [axis - rank for axis in counted(_norm_axes(node, rank), rank)]
        if "axis" in node.attributes:
            node.attributes["axis"] = node.attributes["axis"] % rank - rank
    elif (axes := _axes(node, rank)) and node.kind.startswith("Reduce"):
        node.attributes["axes"], node.operands = axes, node.operands[:1]
    elif axes:
        node.attributes["axis"] = axes[0]


def _set_one_sample_size(views: Views, node: Node, x: Batched) -> None:
    """Checks that a Resize keeps the batch, and gives it the `sizes` of one sample."""
    sizes, axes = [*node.operands, None, None, None][3], counted(node.attributes.get("axes", range(x.ndim)), x.ndim)
    if not isinstance(sizes, np.ndarray | ByBatch) or 0 not in axes:
        return
    arrays = [array.copy() for array in (sizes.arrays if isinstance(sizes, ByBatch) else [sizes])]
    for array, batch in zip(arrays, batch_sizes(views.batch), strict=False):
        if array.size:
            is_traced = not views.batch and not isinstance(sizes, ByBatch)
            if array[axes.index(0)] != x.shape[0] * batch and not is_traced:
                raise ConvnetError(MIXES_SAMPLES)
            array[axes.index(0)] = 1
    node.operands[3] = ByBatch(arrays)


def _on_images(convert: Converter, views: Views, node: Node, tensors: dict[int, Batched]) -> View | Batched:
    """Converts an operator on images. If a sample has several, they become one image."""
    if node.kind == "Resize" and 0 in tensors:
        _set_one_sample_size(views, node, tensors[0])
    for index, operand in enumerate(node.operands):
        if isinstance(operand, ByBatch):
            node.operands[index] = tensors[min(tensors)].one_sample(node.inputs[index], operand, None)
    if not any(isinstance(operand, Batched) for operand in node.operands):
        return convert(views, node)
    if list(tensors) != ([0, 3] if node.kind == "fused.GroupNorm" else [0]) or any(x.axis for x in tensors.values()):
        raise ConvnetError(MIXES_SAMPLES)
    count, channels, *pixels = (x := tensors[0]).shape
    if node.kind in ("Conv", "fused.GroupNorm"):  # Their converters take the images as a further axis.
        node.attributes["has_images_axis"] = True
        node.operands = [tensors[index].view if index in tensors else own for index, own in enumerate(node.operands)]
        return replace(x, view=convert(views, node))
    if node.kind in STACKABLE:
        if node.kind == "SpaceToDepth" and pixels[0] % node.get("blocksize", 1):
            raise ValueError(f"its blocks do not fit {pixels[0]} rows")
        node.operands[0] = stacked(views, x.view)
        y = unstacked(views, convert(views, node), count)
        return replace(x, view=y if pixels else y.reshaped(y.shape[:2]))
    if node.kind not in CHANNELWISE:
        raise ConvnetError(f"its first axis has {count} entries for each sample; only one is supported.")
    node.operands[0] = x.view.reshaped([count * channels, *pixels])  # Each image is a group of channels.
    for index in CHANNELWISE[node.kind]:
        if (values := node.optional(index)) is not None:
            node.operands[index] = np.concatenate([values] * count)
    if name := GROUP_ATTRIBUTES.get(node.kind):
        node.attributes[name] = node.get(name, 1) * count
    if node.kind == "Resize" and (sizes := node.optional(3)) is not None and sizes.size:
        axes = counted(node.attributes.get("axes", range(x.ndim)), x.ndim)
        node.operands[3] = np.where(np.equal(axes, 1), sizes * count, sizes)
    result = convert(views, node)
    if node.kind in ("Resize", "Upsample") and result.shape[0] != count * channels:
        raise ConvnetError("resizing the channels of several images for each sample is not supported.")
    return Batched(result.reshaped([count, result.shape[0] // count, *result.shape[1:]]), x.axis, x.outer)
