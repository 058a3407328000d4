"""Reads the operands of a node as data or as constants, for the converters."""

import math

import numpy as np

from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

Operand = View | np.ndarray  # Neither has a batch axis.


def data_of(node: Node, index: int = 0) -> View:
    if not isinstance(node.operands[index], View):
        raise ConvnetError(f"its input '{node.inputs[index]}' is a constant, where only data is supported.")
    return node.operands[index]


def image_of(node: Node) -> View:
    """Returns the first operand, which must have channels and one or two spatial axes."""
    if (x := data_of(node)).rank not in (3, 4):
        raise ConvnetError(f"its input has {x.rank} dimensions; only 3 and 4 are supported.")
    return x


def per_sample(values: np.ndarray, rank: int) -> np.ndarray:
    """Returns a constant that is broadcast against data of `rank` axes, with all of those axes but the batch."""
    if values.ndim > rank or (values.ndim == rank and values.strides[0] and (values[1:] != values[:1]).any()):
        raise ConvnetError(MIXES_SAMPLES)
    return values.reshape((1,) * (rank - values.ndim) + values.shape)[0, ...]


def operand_of(node: Node, index: int, rank: int) -> Operand:
    """Returns data or a constant that is broadcast to `rank` axes. Data must have that many."""
    if not isinstance(view := node.operands[index], View):
        return per_sample(node.constant(index), rank)
    if view.rank != rank:
        raise ConvnetError(MIXES_SAMPLES)
    return view


def data_rank(node: Node) -> int:
    return max(operand.rank for operand in node.operands if isinstance(operand, View))


def sample_axes(node: Node, axes: list[int] | range, x: View) -> tuple[int, ...]:
    """Returns some of a node's axes as those of a view, in ascending order."""
    return tuple(sorted({axis - 1 for axis in node.axes(axes, x.rank)}))


def reshaped(x: Operand, shape: tuple[int, ...] | list[int]) -> Operand:
    return x.reshaped(shape) if isinstance(x, View) else x.reshape(shape)


def stacked(views: Views, images: View) -> View:
    """Turns (images, channels, rows, ...) into one image that has all their rows."""
    count, channels, *pixels = images.shape
    moved = images if count == 1 else views.transposed(images, [1, 0, *range(2, len(images.shape))])
    return moved.reshaped([channels, count * math.prod(pixels[:1]), *pixels[1:]])


def unstacked(views: Views, x: View, count: int) -> View:
    """Splits an image's rows among `count` images, which undoes `stacked`."""
    channels, rows, *others = x.shape
    return views.transposed(x.reshaped([channels, count, rows // count, *others]), [1, 0, *range(2, x.rank)])
