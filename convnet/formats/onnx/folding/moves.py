"""Reads the settings of the ONNX operators that only move elements, and applies those operators to constants."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.graph.node import Node, counted


def reshape_target(node: Node, shape: Sequence[int], target: Sequence[int]) -> list[int]:
    """Returns the `target` of a Reshape, with its zeros filled in from `shape`."""
    copies = not node.get("allowzero", 0)
    return [shape[axis] if copies and size == 0 else size for axis, size in enumerate(target)]


def pad_widths(node: Node, rank: int) -> list[tuple[int, int]]:
    """Returns how many elements a Pad adds before and after each axis. A negative number removes elements."""
    pads = node.setting("paddings" if node.opset < 2 else "pads", 1, [])
    axes = node.setting("axes", 3, list(range(rank)))
    widths = [(0, 0)] * rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before or after:
            widths[counted([axis], rank)[0]] = before, after
    return widths


def pad_mode(node: Node) -> str:
    if (mode := node.get("mode", "constant")) not in ("constant", "reflect", "edge", "wrap"):
        node.require("mode", "constant")
    return mode


def unpadded(before: int, after: int) -> slice:
    """Returns the part of an axis that negative padding leaves."""
    return slice(max(-before, 0), min(after, 0) or None)


def slices(node: Node, shape: Sequence[int]) -> dict[int, slice]:
    """Returns what a Slice keeps of each axis that it changes."""
    starts, ends = node.setting("starts", 1, []), node.setting("ends", 2, [])
    axes, steps = node.setting("axes", 3, list(range(len(starts)))), node.setting("steps", 4, [1] * len(starts))
    kept = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if (start, step) != (0, 1) or end < 2**31 - 1:
            (axis,) = counted([axis], len(shape))
            # Unlike Python, ONNX clamps the start into the axis when it steps backward too.
            kept[axis] = slice(max(start, -shape[axis]), end, step)
    return kept


def split_parts(node: Node, shape: Sequence[int]) -> tuple[int, list[range]]:
    """Returns the axis of a Split, and the indices of each output along it."""
    (axis,), parts = counted([node.get("axis", 0)], len(shape)), len(node.outputs)
    node.require("num_outputs", parts)
    sizes = node.setting("split", 1, [])
    if sizes and (len(sizes) != parts or sum(sizes) != shape[axis] or min(sizes) < 0):
        raise ValueError(f"{shape[axis]} cannot be split into {sizes}")
    bounds = [0, *itertools.accumulate(sizes or [-(-shape[axis] // parts)] * parts)]
    return axis, [range(shape[axis])[start:stop] for start, stop in itertools.pairwise(bounds)]


def permutation(node: Node, rank: int) -> list[int]:
    perm = node.get("perm", list(reversed(range(rank))))
    perm = [range(rank)[axis] for axis in perm]
    if sorted(perm) != list(range(rank)):
        raise ValueError(f"{perm} is not a permutation of {rank} axes")
    return perm


def _pad(node: Node, x: np.ndarray) -> np.ndarray:
    widths, mode, value = pad_widths(node, x.ndim), pad_mode(node), node.setting("value", 2, 0.0)
    x, added = x[tuple(unpadded(*pair) for pair in widths)], np.maximum(widths, 0)
    check_size([size + sum(map(int, pair)) for size, pair in zip(x.shape, added, strict=True)], x.itemsize)
    options: dict[str, Any] = {"mode": mode} | ({"constant_values": value} if mode == "constant" else {})
    return np.pad(x, added, **options)


def _split(node: Node, x: np.ndarray) -> list[np.ndarray]:
    axis, parts = split_parts(node, x.shape)
    return np.split(x, [part.start for part in parts[1:]], axis)


def _reshape(node: Node, x: np.ndarray) -> np.ndarray:
    return x.reshape(reshape_target(node, x.shape, node.setting("shape", 1, [])))


def _flatten(node: Node, x: np.ndarray) -> np.ndarray:
    axis = node.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(node: Node, x: np.ndarray) -> np.ndarray:
    single = [axis for axis, size in enumerate(x.shape) if size == 1]
    return x.squeeze(counted(node.setting("axes", 1, []) or single, x.ndim))


def _unsqueeze(node: Node, x: np.ndarray) -> np.ndarray:
    axes = node.setting("axes", 1, [])
    return np.expand_dims(x, counted(axes, x.ndim + len(axes)))


def _slice(node: Node, x: np.ndarray) -> np.ndarray:
    kept = slices(node, x.shape)
    return x[tuple(kept.get(axis, slice(None)) for axis in range(x.ndim))]


def _gather(node: Node, x: np.ndarray) -> np.ndarray:
    (axis,), indices = counted([node.get("axis", 0)], x.ndim), node.constant(1)
    check_size((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.itemsize)
    return np.take(x, indices, axis)


MOVES: dict[str, Callable[[Node, np.ndarray], Any]] = {
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": lambda node, x: x.transpose(permutation(node, x.ndim)),
    "Unsqueeze": _unsqueeze,
}
