"""Converts ONNX's activations and unary functions, and lists all elementwise operators."""

import functools
import math
from collections.abc import Callable

import numpy as np

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.arithmetic import ARITHMETIC, RELU, combined, weighted
from convnet.formats.onnx.operators.masks import MASKS, compared
from convnet.formats.onnx.operators.operands import data_of, per_sample
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
QUICK_GELU_ALPHA = 1.702
ACTIVATIONS = {
    **{kind: kind.upper() for kind in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Mish", "Reciprocal")},
    **{kind: kind.upper() for kind in ("Round", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Tanh")},
    "HardSwish": "HARD_SWISH",
    "Relu": RELU,
    "Sigmoid": "LOGISTIC",
}


def _is_near(given: float, value: float) -> bool:
    """Returns whether an attribute is a number, to the seven digits that exporters write."""
    return math.isclose(given, value, rel_tol=1e-6)


def _activation(activation: str, views: Views, node: Node) -> View:
    return views.activated(node.result, data_of(node), activation)


def _recognized(views: Views, node: Node) -> View:
    """Converts an activation that a pattern found."""
    per_sample(np.zeros((1,) * node.get("rank", 0)), data_of(node).rank)
    return _activation(node.get("activation", ""), views, node)


def _gelu(views: Views, node: Node) -> View:
    if node.get("approximate", "none") != "tanh":
        node.require("approximate", "none")
    return _activation("GELU" if node.get("approximate", "none") == "none" else "GELU_TANH", views, node)


def _leaky(views: Views, name: str, x: View, slope: float) -> View:
    if slope >= 0:
        return x if slope == 1 else views.activated(name, x, "LEAKY_RELU", leaky_slope=slope)
    return weighted(views, name, "PRELU", x, per_sample(np.array(slope), x.rank), learns=False)


def _elu(views: Views, node: Node) -> View:
    """Converts an Elu or a Selu. ELU keeps the sign of x, so a leaky ReLU after it applies any alpha."""
    x, is_scaled = data_of(node), node.kind == "Selu"
    alpha = node.get("alpha", SELU_ALPHA if is_scaled else 1.0)
    gamma = node.get("gamma", SELU_GAMMA) if is_scaled else 1
    for activation, (own_alpha, own_gamma) in (("ELU", (1, 1)), ("SELU", (SELU_ALPHA, SELU_GAMMA))):
        if _is_near(alpha, own_alpha) and _is_near(gamma, own_gamma):
            return views.activated(node.result, x, activation)
    y = views.activated(node.part("elu"), x, "ELU")
    y = _leaky(views, node.result if gamma == 1 else node.part("unscaled"), y, alpha)
    return y if gamma == 1 else views.scaled(node.result, y, gamma)


def _stretched(views: Views, node: Node, activation: str, factor: float) -> View:
    """Returns f(factor * x) / factor."""
    if factor == 1:
        return _activation(activation, views, node)
    y = views.activated(node.part("unscaled"), views.scaled(node.part("scaled"), data_of(node), factor), activation)
    return views.scaled(node.result, y, 1 / factor)


def _celu(views: Views, node: Node) -> View:
    if not (alpha := node.get("alpha", 1.0)) > 0:
        raise ConvnetError(f"alpha={alpha:g} is not supported; it must be positive.")
    return _stretched(views, node, "ELU", 1 / alpha)


def _swish(default: float, views: Views, node: Node) -> View:
    if _is_near(alpha := node.get("alpha", default), QUICK_GELU_ALPHA):
        return _activation("QUICK_GELU", views, node)
    return _stretched(views, node, "SILU", alpha) if alpha else views.scaled(node.result, data_of(node), 0.5)


def _hard_sigmoid(views: Views, node: Node) -> View:
    x, alpha, beta = data_of(node), node.get("alpha", 0.2), node.get("beta", 0.5)
    if not (_is_near(alpha, 1 / 6) and beta == 0.5):
        x = views.scaled(node.part("scaled"), x, 6 * alpha, 6 * beta - 3)
    return views.activated(node.result, x, "HARD_SIGMOID")


def _thresholded_relu(views: Views, node: Node) -> View:
    x = data_of(node)
    mask = compared(views, node.part("mask"), "Greater", x, per_sample(np.array(node.get("alpha", 1.0)), x.rank))
    return combined(views, node.result, "MULTIPLY", x, mask)


def _tan(views: Views, node: Node) -> View:
    sine, cosine = (views.activated(node.part(name.lower()), data_of(node), name) for name in ("SIN", "COS"))
    return combined(views, node.result, "DIVIDE", sine, cosine)


POINTWISE: dict[str, Callable[[Views, Node], View]] = {
    **ARITHMETIC,
    **MASKS,
    **{kind: functools.partial(_activation, activation) for kind, activation in ACTIVATIONS.items()},
    "Celu": _celu,
    "Elu": _elu,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda views, node: _leaky(views, node.result, data_of(node), node.get("alpha", 0.01)),
    "Neg": lambda views, node: views.scaled(node.result, data_of(node), -1),
    "Selu": _elu,
    "Swish": functools.partial(_swish, 1.0),
    "Tan": _tan,
    "ThresholdedRelu": _thresholded_relu,
    "fused.Activation": _recognized,
}
