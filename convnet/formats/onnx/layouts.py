"""The ONNX operators that rearrange data, or pass it on. They give views."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convnet.formats.onnx import moves as onnx_moves
from convnet.formats.onnx.constants import TRIAL_BATCHES, ByBatch, by_batch, shape_slice
from convnet.formats.onnx.file import FLOATS, type_name
from convnet.formats.onnx.layers import data_of, padding_fields
from convnet.formats.onnx.moves import MOVES
from convnet.formats.onnx.node import MIXES_CASES, Node
from convnet.formats.onnx.views import UNIT, View, Views
from convnet.support.errors import ConvnetError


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
        cases, *shape = onnx_moves.reshape_target(node, (batch, *x.shape), target)
        # A file may call its batch dynamic, and still have here the size that it was traced with.
        is_traced = not views.batch and not isinstance(given, ByBatch) and (cases == 1 or -1 not in shape)
        if cases not in (-1, batch) and not is_traced:
            raise ConvnetError(f"as a reshape of {x.shape} to {target}, {MIXES_CASES}")
        if cases != -1 and shape.count(-1) == 1:
            shape[shape.index(-1)] = x.size // -math.prod(shape)
        if math.prod(shape) != x.size or min(shape, default=1) < 1:
            raise ConvnetError(
                f"a case of shape {x.shape} does not fit {target[1:]}; the batch must stay the first axis."
            )
        shapes.add(tuple(shape))
    if len(shapes) > 1:
        raise ConvnetError(MIXES_CASES)
    return x.reshaped(shapes.pop())


def _keeping_order(views: Views, node: Node) -> View:
    """Needs only a shape, so it works on a stand-in that takes no memory."""
    x = data_of(node)
    if node.kind == "Squeeze" and views.batch == 1 and not node.setting("axes", 1, []):
        raise ConvnetError(f"without axes {MIXES_CASES}")
    if node.kind == "Flatten" and views.batch != 1:
        node.axes([node.get("axis", 1)] if node.get("axis", 1) != x.rank else [], x.rank)
    cases, *shape = MOVES[node.kind](node, np.broadcast_to(False, (1, *x.shape))).shape
    if cases != 1:
        raise ConvnetError(MIXES_CASES)
    return x.reshaped(shape)


def _move(views: Views, node: Node) -> View:
    x = data_of(node)
    return views.picking(x.layer, MOVES[node.kind](node, x.spelt_out()[None])[0, ...], node.result)


def _split(views: Views, node: Node) -> list[View]:
    x = data_of(node)
    return [views.picking(x.layer, part[0], node.result) for part in onnx_moves.split(node, x.spelt_out()[None])]


def _concat(views: Views, node: Node) -> View:
    if not all(isinstance(operand, View) for operand in node.operands):
        raise ConvnetError("joining data to a constant is not supported.")
    (axis,) = node.axes([node.get("axis", 1)], data_of(node).rank)
    return views.joined(node.result, node.operands, axis - 1)


def _pad(views: Views, node: Node) -> View:
    x, value, mode = data_of(node), node.setting("value", 2, 0.0), node.get("mode", "constant")
    widths = onnx_moves.pad_widths(node, x.rank)[1:]
    if not np.any(widths):
        return x
    if mode == "constant" and np.max(widths) > 0 and not np.isfinite(value).all():
        raise ConvnetError(f"padding with {value} is not supported; before a pool, use the pool's own pads.")
    if x.rank == 4 and mode == "constant" and np.min(widths) >= 0:
        if widths[2] == (0, 0) and views.is_channels_last(x):
            padded = _pad_pixels(views, node.part("nchw"), views.transposed(x, [2, 0, 1]), widths[:2], value)
            return views.transposed(padded, [1, 2, 0])
        if widths[0] == (0, 0) and not views.is_channels_last(x):
            return _pad_pixels(views, node.result, x, widths[1:], value)
        if np.any(widths[1:]) and not views.is_channels_last(x):
            x, widths = _pad_pixels(views, node.part("pixels"), x, widths[1:], value), [widths[0], (0, 0), (0, 0)]
    units = onnx_moves.pad(node, x.spelt_out(), widths, np.array((0, 0, value), UNIT))
    return views.picking(x.layer, units, node.result)


def _pad_pixels(views: Views, name: str, x: View, widths: list[tuple[int, int]], value: float) -> View:
    (top, bottom), (left, right), (channels, height, width) = *widths, x.shape
    shape = (channels, top + height + bottom, left + width + right)
    onnx_moves.check_size(shape, 4)
    border = np.broadcast_to(np.pad(np.zeros((height, width), np.float32), widths, constant_values=value), shape)
    fields = padding_fields(top, left, bottom, right) | {"groups": channels}
    return views.of(views.fixed_conv(name, views.layer(x), np.ones((channels, 1, 1, 1)), border, **fields))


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
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze"), _keeping_order),
    **dict.fromkeys(("Gather", "Slice", "Transpose"), _move),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Concat": _concat,
    "Dropout": _dropout,
    "Identity": lambda views, node: data_of(node),
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Split": _split,
}
