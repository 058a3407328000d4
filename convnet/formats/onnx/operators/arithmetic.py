"""Converts the ONNX operators that combine tensors element by element, with broadcasting."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.operands import Operand, data_of, data_rank, operand_of, per_sample
from convnet.formats.onnx.tensors.arrangement import Arrangement, arranged_array
from convnet.formats.onnx.tensors.storage import part_name
from convnet.formats.onnx.tensors.view import Selection, View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

LARGEST = float(np.finfo(np.float32).max)  # It stands for an infinite addend or fill, because weights must be finite.
RELU = "RECTIFIED_LINEAR"
UNBOUNDED = 1e30  # Exporters write the largest float for a bound that is left out.
CLIPPING_ACTIVATIONS = {(0.0, math.inf): RELU, (0.0, 6.0): "RELU6", (-1.0, 1.0): "HARD_TANH"}
POWERS = {2.0: "SQUARE", 0.5: "SQRT", -1.0: "RECIPROCAL"}
COMMUTATIVE = ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")


def _broadcast_shape(a: Operand, b: Operand) -> tuple[int, ...]:
    if any(own != other and 1 not in (own, other) for own, other in zip(a.shape, b.shape, strict=True)):
        raise ConvnetError(f"for one sample, its inputs have the shapes {a.shape} and {b.shape}, which do not match.")
    return np.broadcast_shapes(a.shape, b.shape)


def combined(views: Views, name: str, function: str, a: Operand, b: Operand, is_exact: bool = False) -> View:
    """Applies a function of BinaryOp by the cheapest op. The operands have equal ranks, and one or both are data."""
    check_size(_broadcast_shape(a, b), 4)
    if isinstance(a, View) and isinstance(b, View):
        if function == "ADD" and a.shape == b.shape:
            return views.summed(name, [a, b])
        if function == "MULTIPLY" and a is b:
            return views.activated(name, a, "SQUARE")
        return _of_data(views, name, function, *((b, a) if function in COMMUTATIVE and b.size > a.size else (a, b)))
    x, values = (a, b) if isinstance(a, View) else (b, a)
    assert isinstance(x, View) and isinstance(values, np.ndarray)
    is_reversed, values = x is b and function not in COMMUTATIVE, values.astype(np.float64)
    scalar = values.item() if values.size == 1 else math.nan
    match function, is_reversed:
        case "ADD" | "SUBTRACT" | "MULTIPLY" | "DIVIDE", _ if is_exact and np.isfinite(values).all():
            pass
        case "ADD", _:
            return views.scaled(name, x, 1, np.maximum(values, -LARGEST))  # A mask adds -inf before a softmax.
        case "SUBTRACT", _:
            return views.scaled(name, x, -1, values) if is_reversed else views.scaled(name, x, 1, -values)
        case ("MULTIPLY", _) | ("DIVIDE", False):
            return views.scaled(name, x, values if function == "MULTIPLY" else 1 / values)
        case "DIVIDE", True if scalar == 1:
            return views.activated(name, x, "RECIPROCAL")
        case "POWER", False if scalar == 1 or scalar in POWERS:
            return x if scalar == 1 else views.activated(name, x, POWERS[scalar])
        case "MAXIMUM" | "MINIMUM", _ if not math.isnan(scalar):
            return clipped(views, name, x, *((scalar, math.inf) if function == "MAXIMUM" else (-math.inf, scalar)))
    return weighted(views, name, function, x, values, learns=False, reversed=is_reversed or None)


def weighted(views: Views, name: str, function: str, x: View, weight: np.ndarray, learns: bool, **fields: Any) -> View:
    """Combines data with a weight. A weight that has to be repeated cannot learn, because its copies would part."""
    x = views.broadcast(part_name(name, "broadcast"), x, shape := _broadcast_shape(x, weight))
    arrangement = Arrangement.of(x)
    source, array = arrangement.layer(views, x), arranged_array(weight, arrangement)
    is_constant = not learns or array.size != weight.size
    fields |= {"function": function, "weight_shape": array.shape, "is_constant": is_constant or None}
    return arrangement.result(views, name, shape, lambda own: views.draft.op(own, source, "binary", array, **fields))


def clipped(views: Views, name: str, x: View, low: float, high: float) -> View:
    low, high = -math.inf if low < -UNBOUNDED else low, math.inf if high > UNBOUNDED else high
    if (low, high) == (-math.inf, math.inf):
        return x
    if (low, high) in CLIPPING_ACTIVATIONS:
        return views.activated(name, x, CLIPPING_ACTIVATIONS[low, high])
    low = min(low, high)  # In ONNX, the upper bound wins.
    bounds: dict[str, Any] = {"min": None if low == -math.inf else low, "max": None if high == math.inf else high}
    return views.elementwise(name, [x], lambda own, xs: views.draft.op(own, xs[0], "clip", **bounds))


def _of_data(views: Views, name: str, function: str, a: View, b: View) -> View:
    """Adds a binary op in the arrangement of an operand that is not broadcast, so that only the other one may move."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    arrangement = next((Arrangement.of(x) for x in (a, b) if x.shape == shape), Arrangement.plain(shape))
    sources = [arrangement.layer(views, _broadcast_for(views, name, x, shape, arrangement)) for x in (a, b)]
    return arrangement.result(views, name, shape, lambda own: views.draft.op(own, sources, "binary", function=function))


def _broadcast_for(views: Views, name: str, x: View, shape: Sequence[int], arrangement: Arrangement) -> View:
    """Repeats x along the axes that the op cannot broadcast, since that takes all the channels, rows or columns."""
    needed = list(x.shape)
    for group in [*arrangement] * len(arrangement):  # An axis may reach from one group into the next.
        if any(needed[part.axis] > 1 for part in group):
            for part in group:
                needed[part.axis] = shape[part.axis]
    return views.broadcast(part_name(name, "broadcast"), x, needed)


def operands_of(node: Node) -> list[Operand]:
    """Returns all operands of an elementwise node, with equal ranks."""
    rank = data_rank(node)
    if node.opset < 7 and node.get("broadcast", 0) and "axis" in node.attributes:
        values = node.constant(1)
        trailing = rank - node.get("axis", 0) - values.ndim
        return [data_of(node), per_sample(values.reshape(values.shape + (1,) * trailing), rank)]
    return [operand_of(node, index, rank) for index in range(len(node.operands))]


def binary(function: str, views: Views, node: Node) -> View:
    """Converts a node that applies a function of BinaryOp to its two operands."""
    a, b = operands_of(node)
    return combined(views, node.result, function, a, b, node.is_exact)


def chained(views: Views, name: str, function: str, operands: Sequence[Operand]) -> View:
    """Applies a commutative function to any number of operands."""
    x, *others = sorted(operands, key=lambda operand: not isinstance(operand, View))
    for number, other in enumerate(others, 1):
        x = combined(views, name if number == len(others) else part_name(name, "partial"), function, x, other)
    assert isinstance(x, View)
    return x


def _sum(views: Views, node: Node) -> View:
    """Converts a Sum or a Mean. All the terms of the first one's shape share a layer."""
    operands, name = operands_of(node), node.result if node.kind == "Sum" else node.part("sum")
    data = [operand for operand in operands if isinstance(operand, View)]
    alike = [view for view in data if view.shape == data[0].shape]
    others = [operand for operand in operands if not any(operand is view for view in alike)]
    first = views.summed(node.part("partial") if others else name, alike) if alike[1:] else alike[0]
    total = chained(views, name, "ADD", [first, *others])
    return total if node.kind == "Sum" else views.scaled(node.result, total, 1 / len(operands))


def _weighted(views: Views, node: Node) -> View:
    """Converts an Add or a Mul whose constant is a weight, such as a position embedding or a layer scale."""
    x, function = data_of(node), _FUNCTIONS[node.get("operator", "")]
    weight = operand_of(node, 1, x.rank)
    assert isinstance(weight, np.ndarray)
    if function == "ADD" and weight.shape == x.shape and (x.selection.scale == 1).all() and x.selection.shift.any():
        # A pending shift, such as a class token, becomes part of the weight and so learns too.
        (positions,) = x.as_stored(np.arange(x.size))
        shift = np.empty(x.size)
        shift[positions] = x.selection.shift
        x, weight = (
            replace(x, selection=Selection(x.selection.layer, x.selection.indices)),
            weight + shift.reshape(x.shape),
        )
    return weighted(views, node.result, function, x, weight, learns=True)


def _prelu(views: Views, node: Node) -> View:
    x, slope = operands_of(node)
    if not isinstance(x, View) or isinstance(slope, View):
        return combined(views, node.result, "PRELU", x, slope)
    if node.opset < 7 and node.constant(1).shape == x.shape[:1]:
        slope = slope.reshape(-1, *(1 for _ in x.shape[1:]))
    return weighted(views, node.result, "PRELU", x, slope, learns=True)


def _clip(views: Views, node: Node) -> View:
    return clipped(
        views, node.result, data_of(node), node.setting("min", 1, -math.inf), node.setting("max", 2, math.inf)
    )


_FUNCTIONS = {"Add": "ADD", "Div": "DIVIDE", "Mul": "MULTIPLY", "Pow": "POWER", "Sub": "SUBTRACT"}
ARITHMETIC: dict[str, Callable[[Views, Node], View]] = {
    **{kind: functools.partial(binary, function) for kind, function in _FUNCTIONS.items()},
    "Clip": _clip,
    "Max": lambda views, node: chained(views, node.result, "MAXIMUM", operands_of(node)),
    "Mean": _sum,
    "Min": lambda views, node: chained(views, node.result, "MINIMUM", operands_of(node)),
    "PRelu": _prelu,
    "Sum": _sum,
    "fused.Weighted": _weighted,
}
