"""Runs the converters of the computing operators, which expect a batch-first view, on tensors of any kind.

The converter gets one sample's tensor with all of its axes, as if a batch axis stood before them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node, counted
from convnet.formats.onnx.operators.activations import POINTWISE
from convnet.formats.onnx.tensors.batches import Batched, ByBatch, batch_sizes, is_data
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

Converter = Callable[[Views, Node], Any]
# It has the result's axis for each of an operand's, or None for one that the operator works across. Both count from -1.
AxisMap = dict[int, int | None]

SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
TRAILING_NORMS = ("LayerNormalization", "RMSNormalization")
# These treat the channels of an image alike, or in groups. Each has the inputs that hold values for each channel.
CHANNELWISE = {
    **dict.fromkeys(("Conv", "ConvTranspose", "InstanceNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("AveragePool", "MaxPool", "LpPool", "Resize", "Upsample"), ()),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), ()),
    "BatchNormalization": (1, 2, 3, 4),
}
GROUP_ATTRIBUTES = {"Conv": "group", "ConvTranspose": "group", "GroupNormalization": "num_groups"}


def lifted(convert: Converter, views: Views, node: Node) -> Any:
    """Converts a node, wherever its operands have the batch."""
    tensors = {index: Batched.of(own, views.batch) for index, own in enumerate(node.operands) if is_data(own)}
    is_first = not any(isinstance(operand, Batched) for operand in node.operands)
    if not (maps := _axis_maps(node, tensors)):
        if node.kind == "Resize" and 0 in tensors:
            _set_one_sample_size(views, node, tensors[0])
        for index, operand in enumerate(node.operands):
            if isinstance(operand, ByBatch):
                node.operands[index] = tensors[min(tensors)].one_sample(node.inputs[index], operand, None)
        return convert(views, node) if is_first else _on_images(convert, views, node, tensors)
    first = tensors[index := min(tensors)]
    places = {(maps.get(index, {}).get(x.place[0]), *x.place[1:]) for index, x in tensors.items() if x.place}
    if len(places) > 1 or any(place[0] is None for place in places):
        raise ConvnetError(MIXES_SAMPLES)
    axis, rank = next(iter(places), [None])[0], max(len(own) for own in maps.values())
    is_first &= all(x.ndim == rank and maps.get(index, {}).get(-rank) for index, x in tensors.items())
    for index, operand in enumerate(node.operands):
        if isinstance(operand, ByBatch) or (isinstance(operand, np.ndarray) and not is_first):
            own = next((own for own, result in maps.get(index, {}).items() if axis and result == axis), None)
            node.operands[index] = first.one_sample(node.inputs[index], operand, own)
    if is_first:
        return convert(views, node)
    if axes := _axes(node, first.ndim):
        _set_axes(node, axes)
    for index, x in tensors.items():
        if x.ndim < min(rank, 2) and node.kind not in POINTWISE:
            raise ConvnetError("a vector of data is supported only with the batch as an axis before it.")
        node.operands[index] = x.with_rank(rank).view
    result = convert(views, node)
    result = result[0] if isinstance(result, list) else result
    return Batched(result, axis and axis + len(result.shape), first.outer)


def _axis_maps(node: Node, tensors: dict[int, Batched]) -> dict[int, AxisMap]:
    """Returns a map for each operand that has axes in common with the result, or nothing for operators on images."""
    ranks = {index: tensors.get(index, own).ndim for index, own in enumerate(node.operands) if own is not None}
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
    if node.kind == "Attention":
        maps[0][-1] = None
        for index in (1, 2):
            maps[index] |= {-1: None, -2: None}
        return maps
    if (axes := _axes(node, ranks[0])) is None:
        return {}
    if _is_trailing(node):
        axes = list(range(axes[0], 0))
    dropped = axes if node.kind.startswith("Reduce") and not node.attributes.get("keepdims", 1) else []
    return {0: {axis: None if axis in axes else axis + sum(axis < own for own in dropped) for axis in maps[0]}}


def _is_trailing(node: Node) -> bool:
    """Returns whether the operator works across all axes from its `axis` on."""
    return node.kind in TRAILING_NORMS or (node.kind in SOFTMAXES and node.opset < 13)


def _axes(node: Node, rank: int) -> list[int] | None:
    """Returns the axes that a reduction, a softmax or a norm names, counted from -1, and None for other operators."""
    if node.kind.startswith("Reduce"):
        axes = node.setting("axes", 1, []) or ([] if node.get("noop_with_empty_axes", 0) else range(rank))
    elif node.kind in (*SOFTMAXES, *TRAILING_NORMS, "LpNormalization"):
        axes = [node.get("axis", 1 if node.kind in SOFTMAXES and node.opset < 13 else -1)]
    else:
        return None
    return sorted({axis - rank for axis in counted(axes, rank)})


def _set_axes(node: Node, axes: list[int]) -> None:
    if node.kind.startswith("Reduce"):
        node.attributes["axes"], node.operands = axes, node.operands[:1]
    else:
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


def _on_images(convert: Converter, views: Views, node: Node, tensors: dict[int, Batched]) -> Batched:
    """Converts an operator on a tensor that has several images for each sample. They become one image."""
    if list(tensors) != [0] or (x := tensors[0]).axis:
        raise ConvnetError(MIXES_SAMPLES)
    if node.kind not in CHANNELWISE:
        raise ConvnetError(f"its first axis has {x.shape[0]} entries for each sample; only one is supported.")
    count, channels, *pixels = x.shape
    if _is_per_pixel(node):  # The images are stacked along their rows.
        swap = [1, 0, *range(2, x.ndim)]
        rows = count * math.prod(pixels[:1])
        node.operands[0] = views.transposed(x.view, swap).reshaped([channels, rows, *pixels[1:]])
        result: View = convert(views, node)
        return Batched(views.transposed(result.reshaped([result.shape[0], count, *pixels]), swap), x.axis, x.outer)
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


def _is_per_pixel(node: Node) -> bool:
    if node.kind != "Conv":
        return node.kind == "BatchNormalization"
    return max(*node.constant(1).shape[2:], *node.get("strides", [1])) == 1 and not any(node.get("pads", [0]))
