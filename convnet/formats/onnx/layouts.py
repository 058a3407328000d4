"""Converts the ONNX operators that rearrange data, or pass it on unchanged."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convnet.formats.onnx import moves
from convnet.formats.onnx.constants import TRIAL_BATCHES, ByBatch, by_batch, shape_slice
from convnet.formats.onnx.file import FLOATS, type_name
from convnet.formats.onnx.layers import data_of
from convnet.formats.onnx.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.view import View
from convnet.formats.onnx.views import Views
from convnet.support.errors import ConvnetError

MAX_INDICES = 1 << 20  # A Gather's indices are written into the model file.


def _batches(views: Views) -> tuple[int, ...]:
    return (views.batch,) if views.batch else TRIAL_BATCHES


def _shape(views: Views, node: Node) -> np.ndarray | ByBatch:
    return by_batch([shape_slice(node, (batch, *data_of(node).shape)) for batch in _batches(views)])


def _reshape(views: Views, node: Node) -> View:
    x, given = data_of(node), node.operands[-1]
    if isinstance(given, ByBatch):
        targets = [array.tolist() for array in given.arrays]
    else:
        targets = [node.setting("shape", 1, [])] * len(TRIAL_BATCHES)
    shapes = set()
    for batch, target in zip(_batches(views), targets, strict=False):
        samples, *shape = moves.reshape_target(node, (batch, *x.shape), target)
        # A file may call its batch dynamic, and yet reshape to the batch size that it was traced with.
        is_traced = not views.batch and not isinstance(given, ByBatch) and (samples == 1 or -1 not in shape)
        if samples not in (-1, batch) and not is_traced:
            raise ConvnetError(f"as a reshape of {x.shape} to {target}, {MIXES_SAMPLES}")
        if samples != -1 and shape.count(-1) == 1:
            shape[shape.index(-1)] = x.size // -math.prod(shape)
        if math.prod(shape) != x.size or min(shape, default=1) < 1:
            raise ConvnetError(
                f"a sample of shape {x.shape} does not fit {target[1:]}; the batch must stay the first axis."
            )
        shapes.add(tuple(shape))
    if len(shapes) > 1:
        raise ConvnetError(MIXES_SAMPLES)
    return x.reshaped(shapes.pop())


def _reshape_like(views: Views, node: Node) -> View:
    """Converts a Flatten, Squeeze or Unsqueeze. It finds the new shape on a placeholder that takes no memory."""
    x = data_of(node)
    if node.kind == "Squeeze" and views.batch == 1 and not node.setting("axes", 1, []):
        raise ConvnetError(f"without axes {MIXES_SAMPLES}")
    if node.kind == "Flatten" and views.batch != 1:
        node.axes([node.get("axis", 1)] if node.get("axis", 1) != x.rank else [], x.rank)
    samples, *shape = moves.MOVES[node.kind](node, np.broadcast_to(False, (1, *x.shape))).shape
    if samples != 1:
        raise ConvnetError(MIXES_SAMPLES)
    return x.reshaped(shape)


def _transpose(views: Views, node: Node) -> View:
    x = data_of(node)
    return views.transposed(x, [axis - 1 for axis in moves.permutation(node, x.rank)[1:]])


def _slice(views: Views, node: Node) -> View:
    x = data_of(node)
    for axis, kept in moves.slices(node, (1, *x.shape)).items():
        x = views.selected(node.part("sliced"), x, axis - 1, range(x.shape[axis - 1])[kept])
    return x


def _gather(views: Views, node: Node) -> View:
    x, indices = data_of(node), node.constant(1)
    axis = node.axes([node.get("axis", 0)], x.rank)[0] - 1
    if indices.size > MAX_INDICES:
        raise ConvnetError(f"it has {indices.size:,} indices, and only {MAX_INDICES:,} are supported.")
    from_front = [range(x.shape[axis])[index] for index in indices.ravel().tolist()]
    result = views.selected(node.result, x, axis, from_front)
    return result.reshaped([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def _split(views: Views, node: Node) -> list[View]:
    x = data_of(node)
    axis, parts = moves.split_parts(node, (1, *x.shape))
    return [views.selected(node.result, x, axis - 1, part) for part in parts]


def _concat(views: Views, node: Node) -> View:
    if not all(isinstance(operand, View) for operand in node.operands):
        raise ConvnetError("joining data to a constant is not supported.")
    (axis,) = node.axes([node.get("axis", 1)], data_of(node).rank)
    return views.joined(node.result, node.operands, axis - 1)


def _pad(views: Views, node: Node) -> View:
    x, value, mode = data_of(node), node.setting("value", 2, 0.0), moves.pad_mode(node)
    widths = moves.pad_widths(node, x.rank)[1:]
    if mode == "constant" and math.isnan(value) and np.any(widths):
        raise ConvnetError("padding with NaN is not supported.")
    for axis, pair in enumerate(widths):
        if min(pair) < 0:
            x = views.selected(node.part("cropped"), x, axis, range(x.shape[axis])[moves.unpadded(*pair)])
    fields = {"value": value or None} if mode == "constant" else {"mode": mode}
    return views.padded(node.result, x, [(max(before, 0), max(after, 0)) for before, after in widths], **fields)


def _cast(views: Views, node: Node) -> View:
    node.ignore("saturate", "round_mode")
    if (name := type_name(node.get("to", 0))) not in FLOATS:
        raise ConvnetError(f"to={name} is not supported; data can be cast only to floats.")
    return data_of(node)


def _cast_like(views: Views, node: Node) -> View | np.ndarray:
    x, like = node.operands
    node.ignore("saturate", "round_mode")
    if not isinstance(like, View) and node.constant(1).dtype.kind != "f":
        raise ConvnetError("data can be cast only to floats.")
    return x if isinstance(x, View) else node.constant(0).astype(np.float32)


def _dropout(views: Views, node: Node) -> View:
    node.ignore("ratio", "seed", "is_test")
    if node.setting("training_mode", 2, 0) and node.setting("ratio", 1, 0.5):
        raise ConvnetError("it is in training mode; export the model for inference, after model.eval().")
    return data_of(node)


LAYOUTS: dict[str, Callable[[Views, Node], Any]] = {
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze"), _reshape_like),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Concat": _concat,
    "Dropout": _dropout,
    "Gather": _gather,
    "Identity": lambda views, node: data_of(node),
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
