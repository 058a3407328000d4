"""Recognizes activations and norms that an exporter has written out as arithmetic.

The nodes between a tensor x and a result are evaluated into a formula of x, which is compared with the known ones.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.patterns.algebra import Formula, are_close, atom, formula
from convnet.formats.onnx.patterns.index import GraphIndex, is_copy

MAX_NODES = 24
TOLERANCE = 2e-6  # Exporters write about seven digits of a constant.
MIN_SOFTPLUS_THRESHOLD = 15  # From here on, softplus(x) is x in float32.
SPATIAL = ()  # It stands for all axes after the channels, whose number is not known yet.
X = atom("x")


def _sigmoid(x: Formula) -> Formula:
    return (1 + atom("exp", x * -1)) ** -1


def _softplus(x: Formula) -> Formula:
    return atom("log", 1 + atom("exp", x))


def _clip(x: Formula, min: Formula | float = -math.inf, max: Formula | float = math.inf) -> Formula:
    low, high = _number(min), _number(max)
    if high > 1e30:
        return atom("max", x, low)
    if not -1e30 < low < high:
        raise ArithmeticError("no known formula has these bounds")
    return low + (high - low) * atom("clip", (x - low) / (high - low))


def _hard_sigmoid(x: Formula, alpha: float = 0.2, beta: float = 0.5) -> Formula:
    return _clip(x * alpha + beta, 0, 1)


def _maximum(a: Formula, b: Formula) -> Formula:
    return _clip(a, b) if a.number is None else _clip(b, a)


def _where(condition: Formula, large: Formula, small: Formula) -> Formula:
    """Takes only the guard by which PyTorch's softplus returns x itself where x is large."""
    test, _ = condition.power or (None, 0)
    if test and test.function == "greater":
        x, threshold = map(formula, test.arguments)  # type: ignore[arg-type]
        if _number(threshold) >= MIN_SOFTPLUS_THRESHOLD and are_close(small * x, large * _softplus(x), TOLERANCE):
            return small
    raise ArithmeticError("no known formula has this condition")


def _number(value: Formula | float) -> float:
    if (number := formula(value).number) is None:
        raise ArithmeticError("a number is needed")
    return number


def _reduction(function: Callable[[Formula, tuple[int, ...]], Formula]) -> Callable[..., Formula]:
    def reduce(x: Formula, axes: Sequence[int], keepdims: int = 1, noop_with_empty_axes: int = 0) -> Formula:
        if not keepdims or not axes:
            raise ArithmeticError("no known formula has this reduction")
        return function(x, tuple(sorted(axes)))

    return reduce


def _mean(x: Formula, axes: tuple[int, ...]) -> Formula:
    return atom("mean", x, axes)


def _l2_norm(x: Formula, axes: tuple[int, ...]) -> Formula:
    return atom("sum", x * x, axes) ** 0.5


# Each takes the node's inputs and then its attributes, so that any other attribute is a TypeError.
_REDUCTIONS: dict[str, Callable[..., Formula]] = {
    "GlobalAveragePool": lambda x: _mean(x, SPATIAL),  # tf2onnx writes this for a mean over the last axes.
    "ReduceL2": _reduction(_l2_norm),
    "ReduceMean": _reduction(_mean),
    "ReduceSum": _reduction(lambda x, axes: atom("sum", x, axes)),
    "ReduceSumSquare": _reduction(lambda x, axes: atom("sum", x * x, axes)),
}
_CURVES: dict[str, Callable[..., Formula]] = {
    "Clip": _clip,
    "Erf": lambda x: atom("erf", x),
    "Exp": lambda x: atom("exp", x),
    "HardSigmoid": _hard_sigmoid,
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Tanh": lambda x: atom("tanh", x),
}
_OPERATORS: dict[str, Callable[..., Formula]] = {
    **_REDUCTIONS,
    **_CURVES,
    "Abs": lambda x: atom("abs", x),
    "Add": lambda a, b: a + b,
    "Div": lambda a, b: a / b,
    "Greater": lambda a, b: atom("greater", a, b),
    "Log": lambda x: atom("log", x),
    "Max": _maximum,
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: x * -1,
    "Pow": lambda a, b: a ** _number(b),
    "Reciprocal": lambda x: x**-1,
    "Relu": lambda x: _clip(x, 0),
    "Sqrt": lambda x: x**0.5,
    "Sub": lambda a, b: a - b,
    "Sum": lambda *terms: sum(terms, formula(0)),
    "Where": _where,
}
_ACTIVATIONS = [
    ("GELU", X * 0.5 * (1 + atom("erf", X * 0.5**0.5))),
    ("GELU", X * 0.5 * (formula(1) - atom("erf", X * -(0.5**0.5)))),  # This is TensorFlow's, by erfc.
    ("GELU_TANH", X * 0.5 * (1 + atom("tanh", (X + 0.044715 * X**3) * math.sqrt(2 / math.pi)))),
    ("HARD_SIGMOID", _clip(X / 6 + 0.5, 0, 1)),
    ("HARD_SWISH", X * _clip(X / 6 + 0.5, 0, 1)),
    ("LOGGY", atom("tanh", X * 0.5)),
    ("LOGISTIC", _sigmoid(X)),
    ("MISH", X * atom("tanh", _softplus(X))),
    ("QUICK_GELU", X * _sigmoid(1.702 * X)),
    ("SILU", X * _sigmoid(X)),
    ("SOFTPLUS", _softplus(X)),
]


class Known(NamedTuple):
    """Pairs a formula with the node that computes it, whose inputs are x and then `constants`."""

    formula: Formula
    kind: str
    constants: Sequence[str]
    attributes: dict[str, Any]


class _Region:
    """Evaluates the `nodes` that lead from one tensor of data to a result."""

    def __init__(self, graph: GraphIndex, x: str, nodes: Sequence[Node]) -> None:
        self._graph, self._values = graph, {x: X}
        self.numbers, self.weights, self.axes = {0.0}, list[str](), set[tuple[int, ...]]()
        self.tolerance, self.rank = TOLERANCE, 0
        for node in nodes:
            self.result = self._values[node.outputs[0]] = self._evaluated(node)

    def _evaluated(self, node: Node) -> Formula:
        if is_copy(node):
            return self._value(node.inputs[0])
        inputs, attributes = node.inputs, node.attributes
        if node.kind in _REDUCTIONS:
            if any(inputs[1:]):
                attributes = attributes | {"axes": self._graph.constants[inputs[1]].ravel().tolist()}
            self.axes.add(tuple(sorted(attributes.get("axes", SPATIAL))))
            inputs = inputs[:1]
        self.numbers.update(value for value in attributes.values() if isinstance(value, float))
        inputs = inputs[:-1] if node.kind == "Clip" and not inputs[-1] else inputs
        return _OPERATORS[node.kind](*map(self._value, inputs), **attributes)

    def _value(self, name: str) -> Formula:
        if name in self._values:
            return self._values[name]
        constant, number = self._graph.constants[name], self._graph.scalar(name)
        if number is None:
            self.weights.append(name)
            return self._values.setdefault(name, atom("weight", name))
        if constant.dtype == np.float16:
            self.tolerance = 2 * float(np.finfo(np.float16).eps)
        self.numbers.add(number)
        self.rank = max(self.rank, constant.ndim)
        return formula(number)

    def known(self) -> Iterator[Known]:
        """Yields the formulas that the region may compute, given its constants."""
        if not self.axes:
            yield from (Known(own, "fused.Activation", [], {"activation": name}) for name, own in _ACTIVATIONS)
        if len(self.weights) > 2 or len(self.axes) > 2:
            return
        epsilons = [number for number in self.numbers if 0 <= number < math.inf]
        for names in set(itertools.permutations([*self.weights, "", ""][:2])):
            weight, bias = (
                atom("weight", name) if name else default for name, default in zip(names, (1, 0), strict=True)
            )
            for axes, epsilon in itertools.product(self.axes, epsilons):
                yield from _norms(axes, epsilon, names, weight, bias)
                for other in self.axes - {axes}:
                    if len(other) == 1 and epsilon:
                        norm, attributes = _l2_norm(X, axes), {"axes": list(axes), "axis": other[0], "epsilon": epsilon}
                        response = X + X * norm / (_mean(norm, other) + epsilon) * weight + bias
                        yield Known(response, "fused.GlobalResponseNorm", names, attributes)


def _norms(
    axes: tuple[int, ...], epsilon: float, names: Sequence[str], weight: Formula | float, bias: Formula | float
) -> Iterator[Known]:
    mean, mean_square, attributes = _mean(X, axes), _mean(X * X, axes), {"axes": list(axes), "epsilon": epsilon}
    plain, by_moments = _mean((X - mean) ** 2, axes), mean_square - mean**2
    corrected = plain - _mean(X - mean, axes) ** 2  # Keras subtracts the rounding error of the mean.
    for variance in (plain, by_moments, _clip(by_moments, 0), _clip(corrected, 0)):
        yield Known((X - mean) / (variance + epsilon) ** 0.5 * weight + bias, "fused.Norm", names, attributes)
    yield Known(X / (mean_square + epsilon) ** 0.5 * weight + bias, "fused.Norm", names, attributes | {"rms": 1})
    if not any(names):
        norm = _l2_norm(X, axes)
        yield Known(X / _clip(norm, epsilon), "fused.L2Norm", [], attributes)
        yield Known(X / _clip(norm**2, epsilon) ** 0.5, "fused.L2Norm", [], attributes | {"epsilon": epsilon**0.5})
        yield Known(X / norm, "fused.L2Norm", [], attributes | {"epsilon": 0.0})


def _regions(graph: GraphIndex, last: Node) -> Iterator[tuple[str, list[Node]]]:
    """Yields each tensor from which alone arithmetic computes a node's result, nearest first, with those nodes."""
    nodes, open_ends = list[Node](), {last.outputs[0]}
    while open_ends and len(nodes) < MAX_NODES:
        name = max(open_ends, key=lambda name: graph.positions.get(name, -1))
        node = graph.producers.get(name)
        if not node or not (node.kind in _OPERATORS or is_copy(node)):
            return
        nodes.insert(0, node)
        open_ends = (open_ends - {name}) | {own for own in node.inputs if own and own not in graph.constants}
        if len(open_ends) == 1:
            yield next(iter(open_ends)), nodes.copy()


def fuse_formula(graph: GraphIndex, last: Node) -> None:
    """Rewrites a node that ends a known formula, if nothing else reads that formula's steps."""
    regions = list(_regions(graph, last)) if last.kind in _OPERATORS else []
    for x, nodes in reversed(regions):  # The largest comes first, because a layer norm ends in an RMS norm.
        is_curved = any(node.kind in _CURVES or node.kind in _REDUCTIONS for node in nodes)
        if not (nodes[1:] and is_curved and graph.is_data(x) and graph.is_private(nodes, last)):
            continue
        try:
            region = _Region(graph, x, nodes)
            matches = (own for own in region.known() if are_close(region.result, own.formula, region.tolerance))
            found = next(matches, None)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            continue  # The nodes' own converters will report what is wrong with them.
        if found:
            graph.rewrite(last, found.kind, [x, *found.constants], rank=region.rank, **found.attributes)
            for node in nodes[:-1]:
                graph.remove(node)
            return
        if last.kind == "Where":  # It is the guard of a softplus, which changes nothing.
            graph.rewrite(last, "Identity", last.inputs[2:])
            return
