"""Converts the ONNX operators that take each element from one of several tensors, which may be data or constants."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node, counted
from convnet.formats.onnx.operators.movement import agreed, trials
from convnet.formats.onnx.tensors.batches import Batched, is_data
from convnet.formats.onnx.tensors.storage import part_name
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

Part = View | np.ndarray


def _parts(views: Views, node: Node, indices: Sequence[int]) -> tuple[Batched, list[Part]]:
    """Returns the first operand that is data, and one sample of each operand."""
    tensors = {i: Batched.of(node.operands[i], views.batch) for i in indices if is_data(node.operands[i])}
    first = next(iter(tensors.values()))
    if any(x.place != first.place for x in tensors.values()):
        raise ConvnetError(MIXES_SAMPLES)
    if any(node.operands[index] is None for index in indices):
        raise ValueError("an input is missing")
    axis = first.place[0] if first.place else None
    return first, [
        tensors[i].view if i in tensors else first.one_sample(node.inputs[i], node.operands[i], axis) for i in indices
    ]


def _joined(views: Views, name: str, parts: Sequence[Part], axis: int) -> View:
    """Concatenates data and constants. The data are padded with zeros, to which the constants are added."""
    parts = [part for part in parts if part.size]
    data = [part for part in parts if isinstance(part, View)]
    if len(data) == len(parts):
        return views.joined(name, data, axis)
    if len({(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ValueError(f"the shapes are {', '.join(str(part.shape) for part in parts)}")
    check_size(data[0].resized(axis, sum(part.shape[axis] for part in parts)), 8)
    x, own = views.joined(part_name(name, "data"), data, axis), part_name(name, "padded")
    is_filled = np.repeat([isinstance(part, View) for part in parts], [part.shape[axis] for part in parts])
    first, extent = int(is_filled.argmax()), x.shape[axis]
    is_run = is_filled[first : first + extent].all()
    pair = (first, len(is_filled) - first - extent) if is_run else (0, 1)
    x = views.padded(own, x, [pair if other == axis else (0, 0) for other in range(len(x.shape))])
    if not is_run:
        x = views.selected(own, x, axis, np.where(is_filled, is_filled.cumsum() - 1, extent).tolist())
    shift = np.concatenate([np.zeros(part.shape) if isinstance(part, View) else part for part in parts], axis)
    return views.scaled(name, x, 1, shift) if shift.any() else x


def _concat(views: Views, node: Node) -> Batched:
    tensors = [Batched.of(operand, views.batch) for operand in node.operands if is_data(operand)]
    (axis,) = counted([node.get("axis", 1)], tensors[0].ndim)
    if axis != tensors[0].axis:
        first, parts = _parts(views, node, range(len(node.operands)))
        return replace(first, view=_joined(views, node.result, parts, axis))
    if len(tensors) < len(node.operands) or len({(x.axis, x.shape[axis] // x.outer) for x in tensors}) > 1:
        raise ConvnetError(MIXES_SAMPLES)
    return Batched(views.joined(node.result, [x.view for x in tensors], axis), axis, sum(x.outer for x in tensors))


def _scatter(views: Views, node: Node) -> Batched:
    """Converts a ScatterND that assigns to a slice, or to any grid of indices."""
    node.require("reduction", "none")
    first, (x, updates) = _parts(views, node, [0, 2])
    shape, grids = x.shape, []
    for batch, own in trials(views, node):
        grid = _grid(node, own.constant(1))
        if first.axis is not None and first.axis < len(grid):
            if grid[first.axis] != list(range(first.shape[first.axis] * batch)):
                raise ConvnetError(MIXES_SAMPLES)
            grid[first.axis] = list(range(first.shape[first.axis]))
        grids.append(grid)
    grid = agreed(grids)
    if updates.shape != (*map(len, grid), *shape[len(grid) :]):
        raise ValueError(f"the updates have the shape {updates.shape}")
    result = _assigned(views, node.result, x, updates, grid, 0)
    if not isinstance(result, View):
        result = views.constant(node.result, result)
    return replace(first, view=result)


def _grid(node: Node, indices: np.ndarray) -> list[list[int]]:
    """Returns a list of indices for each axis, of which `indices` has all combinations."""
    count = indices.shape[-1]
    if indices.ndim == count + 1:
        lines = [indices[(*(slice(None) if own == axis else 0 for own in range(count)), axis)] for axis in range(count)]
        if all((indices[..., axis] == line).all() for axis, line in enumerate(np.ix_(*lines))):
            return [line.tolist() for line in lines]
    node.refuse("on data it is supported only as an assignment to a slice.")


def _assigned(views: Views, name: str, x: Part, updates: Part, grid: Sequence[list[int]], axis: int) -> Part:
    """Replaces the elements on a grid, along the axes from `axis` on."""
    if axis == len(grid):
        return updates
    extent, own = x.shape[axis], part_name(name, f"axis{axis}")
    targets = [range(extent)[index] for index in grid[axis]]
    updates = _assigned(views, name, _selected(views, own, x, axis, targets), updates, grid, axis + 1)
    sources = dict(zip(targets, itertools.count()))
    parts = []
    for is_new, group in itertools.groupby(range(extent), sources.__contains__):
        indices = [sources.get(index, index) for index in group]
        parts.append(_selected(views, own, updates if is_new else x, axis, indices))
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    return np.concatenate(arrays, axis) if len(arrays) == len(parts) else _joined(views, own, parts, axis)


def _selected(views: Views, name: str, x: Part, axis: int, indices: Sequence[int]) -> Part:
    return views.selected(name, x, axis, indices) if isinstance(x, View) else x.take(indices, axis)


JOINS: dict[str, Callable[[Views, Node], Batched]] = {"Concat": _concat, "ScatterND": _scatter}
