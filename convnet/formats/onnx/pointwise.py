"""Converts the elementwise ONNX operators: arithmetic and activations."""

import math
from collections.abc import Callable

import numpy as np

from convnet.formats.onnx.layers import data_of, per_sample
from convnet.formats.onnx.moves import check_size
from convnet.formats.onnx.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.view import View
from convnet.formats.onnx.views import Views
from convnet.support.errors import ConvnetError

RELU = "RECTIFIED_LINEAR"
SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
UNBOUNDED = 1e30  # Exporters write the largest float for a bound that is left out.
CLIPPING_ACTIVATIONS = {(0.0, math.inf): RELU, (0.0, 6.0): "RELU6", (-1.0, 1.0): "HARD_TANH"}


def _operands(views: Views, node: Node) -> tuple[list[View], list[np.ndarray]]:
    """Returns the data operands, broadcast to one shape, and the constant operands."""
    data = [operand for operand in node.operands if isinstance(operand, View)]
    constants = [node.constant(index) for index, operand in enumerate(node.operands) if not isinstance(operand, View)]
    if len({view.rank for view in data}) != 1:
        raise ConvnetError(MIXES_SAMPLES)
    rank, shape = data[0].rank, np.broadcast_shapes(*(view.shape for view in data))
    if node.opset < 7 and node.get("broadcast", 0) and constants and "axis" in node.attributes:
        trailing = rank - node.get("axis", 0) - constants[0].ndim
        constants[0] = constants[0].reshape(constants[0].shape + (1,) * trailing)
    data = [views.broadcast(node.part("broadcast"), view, shape) for view in data]
    return data, [per_sample(node, values, rank).astype(np.float64) for values in constants]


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
    if (low, high) in CLIPPING_ACTIVATIONS:
        return views.activated(node.result, x, CLIPPING_ACTIVATIONS[low, high])
    low = min(low, high)  # In ONNX, the upper bound wins.
    bounds = {"min": None if low == -math.inf else low, "max": None if high == math.inf else high}
    return views.elementwise(node.result, [x], lambda name, xs: views.draft.op(name, xs[0], "clip", **bounds))


def _two_sided(views: Views, node: Node, below: View, depth: np.ndarray | float, slope: float = 1) -> View:
    """Returns slope * x where x > 0, and depth * below elsewhere. Where x > 0, `below` must equal x."""
    above = views.activated(node.part("relu"), data_of(node), RELU)
    terms = views.scaled(node.part("below"), below, depth), views.scaled(node.part("above"), above, slope - depth)
    return views.summed(node.result, terms)


def _leaky_relu(views: Views, node: Node) -> View:
    x = data_of(node)
    slope = per_sample(node, node.constant(1), x.rank) if node.kind == "PRelu" else np.array(node.get("alpha", 0.01))
    if node.opset < 7 and slope.shape == x.shape[:1]:
        slope = slope.reshape(-1, *(1 for _ in x.shape[1:]))
    if slope.size == 1 and slope.item() >= 0:
        return views.activated(node.result, x, "LEAKY_RELU", leaky_slope=slope.item())
    return _two_sided(views, node, x, slope)


def _elu(views: Views, node: Node) -> View:
    x, is_scaled = data_of(node), node.kind == "Selu"
    alpha = node.get("alpha", SELU_ALPHA if is_scaled else 1.0)
    gamma = node.get("gamma", SELU_GAMMA) if is_scaled else 1
    for activation, defaults in (("ELU", (1, 1)), ("SELU", (SELU_ALPHA, SELU_GAMMA))):
        if np.allclose((alpha, gamma), defaults, rtol=2e-7, atol=0):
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
