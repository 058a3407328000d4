"""Finds the groups of ONNX nodes that make up one op, and rewrites the last node of each group.

No shape is known yet. So the converter of a rewritten node takes any shapes, and uses general ops where its own op
does not fit. A group is never rewritten if another node reads one of its steps.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.patterns.formulas import fuse_formula
from convnet.formats.onnx.patterns.index import GraphIndex, is_copy, orders

MAX_STEPS = 6  # Attention has at most so many steps on q, on k, or on the scores.


class Patterns:
    """Rewrites activations, norms, attention, and weights with their bias. The other nodes are left for pruning."""

    def __init__(self, nodes: Sequence[Node], constants: Mapping[str, np.ndarray], outputs: Sequence[str]) -> None:
        self._nodes, self._graph = nodes, GraphIndex(nodes, constants, outputs)

    def rewrite(self) -> None:
        for fuse in (_expand_last, fuse_formula, _fuse_group_norm, _fuse_attention, _fuse_bias):
            for node in reversed(self._nodes):  # The longest of the groups that start at a node comes first.
                fuse(self._graph, node)


def _expand_last(graph: GraphIndex, node: Node) -> None:
    """Turns x / Expand(y) into Expand(x / y), where PyTorch's `normalize` shows as an L2 norm."""
    for x, divisor in orders(node, "Div"):
        expand = graph.only_source(divisor, node, "Expand")
        is_x_ready = expand and graph.positions.get(x, -1) < graph.positions[expand.outputs[0]]
        if expand and is_x_ready and expand.outputs[0] == divisor:
            for y, shape in orders(expand, "Expand"):
                if graph.is_data(y):
                    graph.rename(expand, node.part("quotient"))
                    graph.rewrite(expand, "Div", [x, y])
                    graph.rewrite(node, "Expand", [expand.outputs[0], shape])


def _fuse_bias(graph: GraphIndex, node: Node) -> None:
    """Merges an Add into the MatMul or the convolution before it, so that the bias learns."""
    for product, bias in orders(node, "Add"):
        source = graph.only_source(product, node, "MatMul", "Conv", "ConvTranspose")
        if not source or len(source.inputs) != 2 or not {source.inputs[1], bias} <= graph.constants.keys():
            continue
        weights, groups = graph.constants[source.inputs[1]].shape, source.attributes.get("group", 1)
        if source.kind == "MatMul" and len(weights) == 2:
            shape: tuple[int, ...] = weights[1:]
        elif source.kind != "MatMul" and len(weights) > 2 and isinstance(groups, int):
            shape = (weights[0] if source.kind == "Conv" else weights[1] * groups, *(1 for _ in weights[2:]))
        else:
            continue
        if graph.constants[bias].shape in (shape, (1, *shape)):
            graph.rewrite(node, source.kind, [*source.inputs, bias], **source.attributes)
            graph.remove(source)
            return


def _with_constant(graph: GraphIndex, node: Node | None, kind: str) -> tuple[str, str] | None:
    """Returns the data and the constant of several values that an Add or a Mul combines."""
    pairs = (pair for pair in orders(node, kind) if pair[1] in graph.constants and graph.scalar(pair[1]) is None)
    return next(pairs, None)


def _is_plain_norm(graph: GraphIndex, node: Node) -> bool:
    """Returns whether a norm has no weight and no bias, or else ones and zeros."""
    if node.kind == "fused.Norm":
        return not any(node.inputs[1:])
    values = [graph.constants.get(name, np.nan) for name in node.inputs[1:]]
    return len(values) == 2 and bool(np.all(values[0] == 1) and np.all(values[1] == 0))


def _fuse_group_norm(graph: GraphIndex, node: Node) -> None:
    """Rewrites a norm of groups whose result is reshaped back, and then gets each channel's weight and bias."""
    scaled, bias = _with_constant(graph, node, "Add") or ("", "")
    multiply = graph.only_source(scaled, node, "Mul") if bias else node
    reshaped, weight = _with_constant(graph, multiply, "Mul") or ("", "")
    reshape = multiply and weight and graph.only_source(reshaped, multiply, "Reshape")
    if not reshape or not reshape.inputs:
        return
    norm = graph.only_source(reshape.inputs[0], reshape, "InstanceNormalization", "fused.Norm")
    if norm and _is_plain_norm(graph, norm):
        # The Reshape now works on the norm's input, and only tells the shape.
        graph.rename(reshape, node.part("input"))
        graph.rewrite(reshape, "Reshape", [norm.inputs[0], *reshape.inputs[1:]], **reshape.attributes)
        inputs = [norm.inputs[0], weight, bias, reshape.outputs[0]]
        graph.rewrite(node, "fused.GroupNorm", inputs, **{"epsilon": 1e-5} | norm.attributes)
        for step in {norm, multiply} - {node}:
            graph.remove(step)  # type: ignore[arg-type]


def _softmax_of(graph: GraphIndex, name: str, reader: Node) -> tuple[Node | None, bool]:
    """Returns the Softmax that makes a tensor, and whether a Where after it turns NaN into 0."""
    guard = graph.only_source(name, reader, "Where")
    if not guard or len(guard.inputs) != 3:
        return graph.only_source(name, reader, "Softmax"), False
    test, (_, zero, weights) = graph.only_source(guard.inputs[0], guard, "IsNaN"), guard.inputs
    source = graph.producers.get(weights)
    if test and source and test.inputs == [weights] and graph.is_zero(zero) and graph.is_private([source, test], guard):
        if is_copy(source):
            return graph.only_source(source.inputs[0], source, "Softmax"), True
        return source if source.kind == "Softmax" else None, True
    return None, False


def _steps_before(
    graph: GraphIndex, name: str, reader: Node, place: str, limit: int = MAX_STEPS
) -> tuple[str, Node, list[list[str]]]:
    """Follows a tensor back through scalings and, in the scores, through biases and masks.

    It returns the tensor before them, that tensor's reader, and each step's description and further inputs.
    """
    kinds = ("Mul", "Div", "Add", "Where") if place == "scores" else ("Mul", "Div", "Add")
    node = graph.only_source(name, reader, *kinds)
    if not node or not limit:
        return name, reader, []
    choices = [(x, node.kind, [other]) for x, other in orders(node, *kinds)]
    if node.kind == "Where" and len(node.inputs) == 3 and not node.attributes:
        mask, first, second = node.inputs
        choices = [(first, "Keep", [mask, second]), (second, "Fill", [mask, first])]
    for x, step, others in choices:
        is_bias = place == "scores" and step == "Add"
        is_wanted = place == "scores" or step != "Add" or graph.is_zero(others[0])
        if graph.is_data(x) and is_wanted and (is_bias or not any(map(graph.is_data, others))):
            start, first_reader, steps = _steps_before(graph, x, node, place, limit - 1)
            if place != "scores" or graph.only_source(start, first_reader, "MatMul"):
                return start, first_reader, [*steps, [f"{place} {step}", *others]]
    return name, reader, []


def _fuse_attention(graph: GraphIndex, node: Node) -> None:
    """Rewrites MatMul(Softmax(MatMul(q, k)), v), with any scalings of q and k, and any steps before the softmax."""
    for weights, v in orders(node, "MatMul"):
        softmax, is_guarded = _softmax_of(graph, weights, node)
        if not softmax or len(softmax.inputs) != 1 or not graph.is_data(v):
            return
        scores, reader, last_steps = _steps_before(graph, softmax.inputs[0], softmax, "scores")
        product = graph.only_source(scores, reader, "MatMul")
        for q, k in orders(product, "MatMul"):
            if product and graph.is_data(q) and graph.is_data(k):
                q, _, q_steps = _steps_before(graph, q, product, "q")
                k, _, k_steps = _steps_before(graph, k, product, "k")
                steps = [*q_steps, *k_steps, *last_steps]
                inputs = [q, k, v, *(name for _, *others in steps for name in others)]
                attributes = {"steps": [step for step, *_ in steps], "is_guarded": is_guarded}
                graph.rewrite(node, "fused.Attention", inputs, **attributes, **softmax.attributes)
