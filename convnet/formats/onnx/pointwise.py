"""The ONNX operators that work element by element: arithmetic and activations."""

import math
from collections.abc import Callable

import numpy as np

from convnet.formats.onnx.layers import data_of, per_case
from convnet.formats.onnx.moves import check_size
from convnet.formats.onnx.node import MIXES_CASES, Node
from convnet.formats.onnx.views import UNIT, View, Views
from convnet.support.errors import ConvnetError

RELU = "RECTIFIED_LINEAR"
SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
UNBOUNDED = 1e30  # exporters write the largest float for a bound that is left out


def _operands(views: Views, node: Node) -> tuple[list[View], list[np.ndarray]]:
    """The data, broadcast to one shape, and the constants."""
    data = [operand for operand in node.operands if isinstance(operand, View)]
    constants = [node.constant(place) for place, operand in enumerate(node.operands) if not isinstance(operand, View)]
    if len({view.rank for view in data}) != 1:
        raise ConvnetError(MIXES_CASES)
    rank, shape = data[0].rank, np.broadcast_shapes(*(view.shape for view in data))
    if node.opset < 7 and node.get("broadcast", 0) and constants and "axis" in node.attributes:
        trailing = rank - node.get("axis", 0) - constants[0].ndim
        constants[0] = constants[0].reshape(constants[0].shape + (1,) * trailing)
    for place, view in enumerate(data):
        if view.shape != shape:
            check_size(shape, UNIT.itemsize)
            data[place] = views.picking(view.layer, np.broadcast_to(view.spelt_out(), shape), node.part("spread"))
    return data, [per_case(node, values, rank).astype(np.float64) for values in constants]


def _sum(views: Views, node: Node) -> View:
    data, constants = _operands(views, node)
    total = views.summed(node.part("sum") if constants else node.result, data) if data[1:] else data[0]
    check_size(np.broadcast_shapes(*(values.shape for values in constants)), 8)
    return views.scaled(node.result, total, 1, sum(constants)) if constants else total


def _subtract(views: Views, node: Node) -> View:
    data, constants = _operands(views, node)
    if not constants:
        first, second = data
        return views.summed(node.result, [first, views.scaled(node.part("negated"), second, -1)])
    (x,), (values,), sign = data, constants, 1 if isinstance(node.operands[0], View) else -1
    return views.scaled(node.result, x, sign, -sign * values)


def _multiply(views: Views, node: Node) -> View:
    data, constants = _operands(views, node)
    if data[1:]:
        raise ConvnetError("a product of two tensors of data is supported only in x * Sigmoid(x), and in GELU.")
    (values,) = constants
    return views.scaled(node.result, data[0], values)


def _divide(views: Views, node: Node) -> View:
    if isinstance(node.operands[1], View):
        raise ConvnetError("dividing by data is not supported; only by a constant.")
    (x,), (values,) = _operands(views, node)
    return views.scaled(node.result, x, 1 / values)


def _clip(views: Views, node: Node) -> View:
    x, low, high = data_of(node), node.setting("min", 1, -math.inf), node.setting("max", 2, math.inf)
    low, high = -math.inf if low < -UNBOUNDED else low, math.inf if high > UNBOUNDED else high
    if (low, high) == (-math.inf, math.inf):
        return x
    if (low, high) == (-1, 1):
        return views.activated(node.result, x, "HARD_TANH")
    if low >= high:
        return views.scaled(node.result, x, 0, high)

    def ramp(name: str, start: float, end: float) -> View:
        """x, kept between `start`, which is the nearer to 0, and `end`."""
        is_open = math.isinf(end)
        scale = math.copysign(1, end) if is_open else 6 / (end - start)
        if (scale, start) == (1, 0):
            return views.activated(name, x, RELU if is_open else "RELU6")
        stretched = views.scaled(node.part("stretched"), x, scale, -scale * start)
        clipped = views.activated(node.part("clipped"), stretched, RELU if is_open else "RELU6")
        return views.scaled(name, clipped, 1 / scale, start)

    if low < 0 < high:  # each side from 0, so that a far bound costs small values no precision
        return views.summed(node.result, [ramp(node.part("below"), 0, low), ramp(node.part("above"), 0, high)])
    return ramp(node.result, low, high) if low >= 0 else ramp(node.result, high, low)


def _two_sided(views: Views, node: Node, below: View, depth: np.ndarray | float, slope: float = 1) -> View:
    """slope * x above 0, and depth * below elsewhere. `below` is x above 0."""
    above = views.activated(node.part("relu"), data_of(node), RELU)
    terms = views.scaled(node.part("below"), below, depth), views.scaled(node.part("above"), above, slope - depth)
    return views.summed(node.result, terms)


def _leaky_relu(views: Views, node: Node) -> View:
    x = data_of(node)
    slope = per_case(node, node.constant(1), x.rank) if node.kind == "PRelu" else np.array(node.get("alpha", 0.01))
    if node.opset < 7 and slope.shape == x.shape[:1]:
        slope = slope.reshape(-1, *(1 for _ in x.shape[1:]))
    if slope.size == 1 and slope.item() >= 0:
        return views.activated(node.result, x, "LEAKY_RELU", leaky_slope=slope.item())
    return _two_sided(views, node, x, slope)


def _elu(views: Views, node: Node) -> View:
    x, is_scaled = data_of(node), node.kind == "Selu"
    alpha = node.get("alpha", SELU_ALPHA if is_scaled else 1.0)
    gamma = node.get("gamma", SELU_GAMMA) if is_scaled else 1
    for activation, usual in (("ELU", (1, 1)), ("SELU", (SELU_ALPHA, SELU_GAMMA))):
        if np.allclose((alpha, gamma), usual, rtol=2e-7, atol=0):
            return views.activated(node.result, x, activation)
    return _two_sided(views, node, views.activated(node.part("elu"), x, "ELU"), alpha * gamma, gamma)


def _activation(activation: str, **required: object) -> Callable[[Views, Node], View]:
    def convert(views: Views, node: Node) -> View:
        for name, value in required.items():
            node.require(name, value)
        return views.activated(node.result, data_of(node), activation)

    return convert


POINTWISE: dict[str, Callable[[Views, Node], View]] = {
    "Add": _sum,
    "Clip": _clip,
    "Div": _divide,
    "Elu": _elu,
    "Gelu": _activation("GELU", approximate="none"),
    "LeakyRelu": _leaky_relu,
    "Mul": _multiply,
    "Neg": lambda views, node: views.scaled(node.result, data_of(node), -1),
    "PRelu": _leaky_relu,
    "Relu": _activation(RELU),
    "Selu": _elu,
    "Sigmoid": _activation("LOGISTIC"),
    "Sub": _subtract,
    "Sum": _sum,
    "Swish": _activation("SILU", alpha=1.0),
    "Tanh": _activation("TANH"),
}
