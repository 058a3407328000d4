"""Converts the ONNX operators that rearrange data, or pass it on unchanged. The batch may lie in any axis."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convnet.formats.onnx.folding import moves
from convnet.formats.onnx.folding.constants import shape_slice
from convnet.formats.onnx.graph.file import FLOATS, type_name
from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node, counted
from convnet.formats.onnx.tensors.batches import (
    Batched,
    ByBatch,
    FixedBatchError,
    at_trial,
    batch_sizes,
    by_batch,
    is_data,
)
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

MAX_INDICES = 1 << 20  # A Gather's indices are written into the model file.


def tensor_of(views: Views, node: Node) -> Batched:
    if not is_data(node.operands[0]):
        raise ConvnetError(f"its first input '{node.inputs[0]}' is a constant, where only data is supported.")
    return Batched.of(node.operands[0], views.batch)


def trials(views: Views, node: Node) -> list[tuple[int, Node]]:
    """Returns each batch size at which the node is checked, with the node as it is at that size."""
    return [(batch, at_trial(node, trial)) for trial, batch in enumerate(batch_sizes(views.batch))]


def agreed(results: Sequence[Any]) -> Any:
    """Returns what all trial batches gave."""
    if any(result != results[0] for result in results[1:]):
        raise ConvnetError(f"its result depends on the batch size: {MIXES_SAMPLES}")
    return results[0]


def _shape(views: Views, node: Node) -> np.ndarray | ByBatch:
    shapes = [tensor_of(views, node).shape_at(batch) for batch in batch_sizes(views.batch)]
    return by_batch(
        [shape_slice(node, shape) if node.kind == "Shape" else np.array(math.prod(shape)) for shape in shapes]
    )


def _reshaped(x: Batched, shapes: Mapping[int, Sequence[int]]) -> Batched:
    """Gives a tensor the shape that it has at each batch size."""
    results = [x.reshaped(shape, batch) for batch, shape in shapes.items()]
    agreed([(result.shape, result.place) for result in results])
    return results[0]


def _reshape(views: Views, node: Node) -> Batched:
    x, shapes = tensor_of(views, node), {}
    is_stated = not views.batch and not isinstance(node.operands[-1], ByBatch)
    for batch, own in trials(views, node):
        target = own.setting("shape", 1, [])
        shape, size = moves.reshape_target(node, x.shape_at(batch), target), x.view.size * batch
        # A file may call its batch dynamic, and yet reshape to the batch size that it was traced with.
        is_for_one = shape[:1] == [1] and -1 in shape and -math.prod(shape) != x.view.size
        is_traced = is_for_one or (shape and math.prod(shape[1:]) == x.view.size)
        if is_stated and is_traced and isinstance(node.operands[0], View):
            shape[0] = batch
        if shape.count(-1) == 1:
            shape[shape.index(-1)] = size // -math.prod(shape)
        if math.prod(shape) != size or min(shape, default=1) < 1:
            if is_stated and min(target, default=0) > 0 and math.prod(target) % x.view.size == 0:
                raise FixedBatchError(math.prod(target) // x.view.size)
            raise ConvnetError(f"at a batch of {batch}, a tensor of shape {x.shape_at(batch)} does not fit {target}.")
        shapes[batch] = shape
    return _reshaped(x, shapes)


def _reshape_like(views: Views, node: Node) -> Batched:
    """Converts a Flatten, Squeeze or Unsqueeze. It finds the new shape on a placeholder that takes no memory."""
    x, move = tensor_of(views, node), moves.MOVES[node.kind]
    return _reshaped(x, {n: move(node, np.broadcast_to(False, x.shape_at(n))).shape for n in batch_sizes(views.batch)})


def _transpose(views: Views, node: Node) -> Batched:
    x = tensor_of(views, node)
    perm = moves.permutation(node, x.ndim)
    return Batched(views.transposed(x.view, perm), None if x.axis is None else perm.index(x.axis), x.outer)


def taken(views: Views, name: str, x: Batched, axis: int, indices: Sequence[Sequence[int]]) -> Batched:
    """Keeps some indices along an axis, which are given for each trial batch."""
    if axis != x.axis:
        return replace(x, view=views.selected(name, x.view, axis, agreed(indices)))
    own, outer = agreed([x.along_batch(*pair) for pair in zip(indices, batch_sizes(views.batch), strict=True)])
    return Batched(views.selected(name, x.view, axis, own), axis, outer)


def _slice(views: Views, node: Node) -> Batched:
    x = tensor_of(views, node)
    kept = {batch: moves.slices(own, x.shape_at(batch)) for batch, own in trials(views, node)}
    is_stated = not views.batch and not any(isinstance(operand, ByBatch) for operand in node.operands)
    for axis in agreed([list(own) for own in kept.values()]):
        if axis == x.axis and is_stated:  # It may keep all of a trial batch, but not of a larger one.
            raise ConvnetError(MIXES_SAMPLES)
        indices = [range(x.shape_at(batch)[axis])[own[axis]] for batch, own in kept.items()]
        x = taken(views, node.part("sliced"), x, axis, indices)
    return x


def _indices(node: Node) -> np.ndarray:
    if (indices := node.constant(1)).size > MAX_INDICES:
        raise ConvnetError(f"it has {indices.size:,} indices, and only {MAX_INDICES:,} are supported.")
    return indices


def _gather(views: Views, node: Node) -> Batched:
    x = tensor_of(views, node)
    (axis,), listed, shapes = counted([node.get("axis", 0)], x.ndim), [], {}
    for batch, own in trials(views, node):
        indices, shape = _indices(own), x.shape_at(batch)
        listed.append([range(shape[axis])[index] for index in indices.ravel().tolist()])
        shapes[batch] = [*shape[:axis], *indices.shape, *shape[axis + 1 :]]
    return _reshaped(taken(views, node.result, x, axis, listed), shapes)


def _gather_points(views: Views, node: Node) -> Batched:
    """Converts a GatherND or a GatherElements to a Gather, along the merged axes that the indices address."""
    x, listed, merged, shapes = tensor_of(views, node), [], {}, {}
    for batch, own in trials(views, node):
        indices, shape = _indices(own), x.shape_at(batch)
        if node.kind == "GatherND":
            leading = np.indices(indices.shape[:-1])[: node.get("batch_dims", 0)]
            points = [*leading, *np.moveaxis(indices, -1, 0)]
        else:
            points = [*np.indices(indices.shape)]
            points[counted([node.get("axis", 0)], x.ndim)[0]] = indices
        sizes, others = shape[: len(points)], shape[len(points) :]
        flat = np.ravel_multi_index([at + size * (at < 0) for at, size in zip(points, sizes, strict=True)], sizes)
        listed.append(np.ravel(flat).tolist())
        merged[batch], shapes[batch] = [math.prod(sizes), *others], [*np.shape(flat), *others]
    return _reshaped(taken(views, node.result, _reshaped(x, merged), 0, listed), shapes)


def _split_part(views: Views, node: Node) -> Batched:
    """Converts a SequenceAt of a SplitToSequence. Its operands are the tensor, any sizes, and the index."""
    x, sizes, keeps_axis = tensor_of(views, node), node.optional(1), node.get("keepdims", 1)
    (axis,) = counted([node.get("axis", 0)], x.ndim)
    if axis == x.axis:
        raise ConvnetError(MIXES_SAMPLES)
    extent = x.shape[axis]
    if sizes is not None and sizes.ndim:
        bounds = [0, *np.cumsum(sizes).tolist()]
    else:
        bounds = [*range(0, extent, 1 if sizes is None else sizes.item()), extent]
    start, stop = list(itertools.pairwise(bounds))[node.constant(2).item()]
    y = replace(x, view=views.selected(node.result, x.view, axis, range(extent)[start:stop]))
    if sizes is not None or keeps_axis:
        return y
    return _reshaped(y, {n: np.delete(y.shape_at(n), axis).tolist() for n in batch_sizes(views.batch)})


def _split(views: Views, node: Node) -> list[Batched]:
    x = tensor_of(views, node)
    axes, parts = zip(*(moves.split_parts(own, x.shape_at(batch)) for batch, own in trials(views, node)), strict=True)
    return [taken(views, node.result, x, axes[0], part) for part in zip(*parts, strict=True)]


def _pad(views: Views, node: Node) -> Batched:
    x, value, mode = tensor_of(views, node), node.setting("value", 2, 0.0), moves.pad_mode(node)
    view, widths = x.view, moves.pad_widths(node, x.ndim)
    if x.axis is not None and any(widths[x.axis]):
        raise ConvnetError(MIXES_SAMPLES)
    if mode == "constant" and math.isnan(value) and np.any(widths):
        raise ConvnetError("padding with NaN is not supported.")
    for axis, pair in enumerate(widths):
        if min(pair) < 0:
            view = views.selected(node.part("cropped"), view, axis, range(x.shape[axis])[moves.unpadded(*pair)])
    fields = {"value": value or None} if mode == "constant" else {"mode": mode}
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    return replace(x, view=views.padded(node.result, view, added, **fields))


def _expand(views: Views, node: Node) -> Batched:
    x = tensor_of(views, node)
    shapes = {n: np.broadcast_shapes(x.shape_at(n), own.constant(1).tolist()) for n, own in trials(views, node)}
    x = x.with_rank(max(map(len, shapes.values())))
    own = [[size // n if axis == x.axis else size for axis, size in enumerate(shape)] for n, shape in shapes.items()]
    return replace(x, view=views.broadcast(node.result, x.view, agreed(own)))


def _tile(views: Views, node: Node) -> Batched:
    x, repeats = tensor_of(views, node), node.constant(1).tolist()
    if min(repeats, default=1) < 1:
        raise ConvnetError("its result is empty.")
    widths = [(0, size * (count - 1)) for size, count in zip(x.shape, repeats, strict=True)]
    outer = x.outer if x.axis is None else x.outer * repeats[x.axis]
    return Batched(views.padded(node.result, x.view, widths, mode="WRAP"), x.axis, outer)


def _cast(views: Views, node: Node) -> Batched:
    node.ignore("saturate", "round_mode")
    if (name := type_name(node.get("to", 0))) not in FLOATS:
        node.refuse(f"to={name} is not supported; data can be cast only to floats.")
    return tensor_of(views, node)


def _cast_like(views: Views, node: Node) -> Any:
    x, like = node.operands
    node.ignore("saturate", "round_mode")
    if not is_data(like) and at_trial(node, 0).constant(1).dtype.kind != "f":
        node.refuse("data can be cast only to floats.")
    return x if is_data(x) else by_batch([own.constant(0).astype(np.float32) for _, own in trials(views, node)])


def _dropout(views: Views, node: Node) -> Batched:
    node.ignore("ratio", "seed", "is_test")
    if node.setting("training_mode", 2, 0) and node.setting("ratio", 1, 0.5):
        node.refuse("it is in training mode; export the model for inference, after model.eval().")
    return tensor_of(views, node)


MOVEMENT: dict[str, Callable[[Views, Node], Any]] = {
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze"), _reshape_like),
    **dict.fromkeys(("Shape", "Size"), _shape),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Dropout": _dropout,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_points,
    "GatherND": _gather_points,
    "Identity": tensor_of,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
    "fused.SplitPart": _split_part,
}
