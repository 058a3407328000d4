"""The ONNX operators that only move elements. They serve constants, and the units of a view with a batch of one."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from convnet.formats.onnx.node import MIXES_CASES, Node
from convnet.support.errors import ConvnetError

MOST_BYTES = 1 << 30


def check_size(shape: Sequence[int], itemsize: int) -> None:
    """Before an array is made."""
    if math.prod(map(int, shape)) * itemsize > MOST_BYTES:
        raise ConvnetError(f"a tensor of shape {tuple(map(int, shape))} is too large to import; check the model.")


def reshape_target(node: Node, shape: Sequence[int], target: Sequence[int]) -> list[int]:
    """With its zeros filled in from `shape`."""
    copies = not node.get("allowzero", 0)
    return [shape[axis] if copies and size == 0 else size for axis, size in enumerate(target)]


def pad_widths(node: Node, rank: int) -> list[tuple[int, int]]:
    """Before and after, for each axis."""
    pads = node.setting("paddings" if node.opset < 2 else "pads", 1, [])
    axes = node.setting("axes", 3, list(range(rank)))
    widths = [(0, 0)] * rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before or after:
            widths[node.axes([axis], rank)[0]] = before, after
    return widths


def pad(node: Node, x: np.ndarray, widths: Sequence[tuple[int, int]], filler: np.ndarray) -> np.ndarray:
    if (mode := node.get("mode", "constant")) not in ("constant", "reflect", "edge", "wrap"):
        node.require("mode", "constant")
    x = x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)]
    added = np.maximum(widths, 0)
    check_size([size + sum(map(int, pair)) for size, pair in zip(x.shape, added, strict=True)], x.itemsize + 8)
    places = np.arange(1, x.size + 1).reshape(x.shape)
    return np.concatenate([filler.astype(x.dtype).reshape(1), x.ravel()])[np.pad(places, added, mode)]


def split(node: Node, x: np.ndarray) -> list[np.ndarray]:
    (axis,), parts = node.axes([node.get("axis", 0)], x.ndim), len(node.outputs)
    node.require("num_outputs", parts)
    sizes = node.setting("split", 1, [])
    if sizes and (len(sizes) != parts or sum(sizes) != x.shape[axis] or min(sizes) < 0):
        raise ValueError(f"{x.shape[axis]} cannot be split into {sizes}")
    return np.split(x, np.cumsum(sizes or [-(-x.shape[axis] // parts)] * parts)[:-1], axis)


def _reshape(node: Node, x: np.ndarray) -> np.ndarray:
    return x.reshape(reshape_target(node, x.shape, node.setting("shape", 1, [])))


def _flatten(node: Node, x: np.ndarray) -> np.ndarray:
    axis = node.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _transpose(node: Node, x: np.ndarray) -> np.ndarray:
    order = node.get("perm", list(reversed(range(x.ndim))))
    if not node.is_constant and order[0] != 0:
        raise ConvnetError(MIXES_CASES)
    return x.transpose(order)


def _squeeze(node: Node, x: np.ndarray) -> np.ndarray:
    units = [axis for axis, size in enumerate(x.shape) if size == 1 and (axis or node.is_constant)]
    return x.squeeze(node.axes(node.setting("axes", 1, []) or units, x.ndim))


def _unsqueeze(node: Node, x: np.ndarray) -> np.ndarray:
    axes = node.setting("axes", 1, [])
    return np.expand_dims(x, node.axes(axes, x.ndim + len(axes)))


def _slice(node: Node, x: np.ndarray) -> np.ndarray:
    starts, ends = node.setting("starts", 1, []), node.setting("ends", 2, [])
    axes, steps = node.setting("axes", 3, list(range(len(starts)))), node.setting("steps", 4, [1] * len(starts))
    slices = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if (start, step) != (0, 1) or end < 2**31 - 1:
            (axis,) = node.axes([axis], x.ndim)
            slices[axis] = slice(max(start, -x.shape[axis]), end, step)  # ONNX starts within the axis, going backwards
    return x[tuple(slices)]


def _gather(node: Node, x: np.ndarray) -> np.ndarray:
    (axis,), indices = node.axes([node.get("axis", 0)], x.ndim), node.constant(1)
    check_size((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.itemsize)
    return np.take(x, indices, axis)


MOVES: dict[str, Callable[[Node, np.ndarray], np.ndarray]] = {
    "Flatten": _flatten,
    "Gather": _gather,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
