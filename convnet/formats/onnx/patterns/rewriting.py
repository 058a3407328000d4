"""Finds the groups of ONNX nodes that make up one op, and rewrites the last node of each group.

No shape is known yet. So the converter of a rewritten node takes any shapes, and uses general ops where its own op
does not fit. A group is never rewritten if another node reads one of its steps.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.patterns.attention import fuse_attention
from convnet.formats.onnx.patterns.exactness import mark_exact
from convnet.formats.onnx.patterns.formulas import fuse_formula
from convnet.formats.onnx.patterns.index import GraphIndex, orders
from convnet.formats.onnx.patterns.weights import fuse_bias, mark_weights


def rewrite_patterns(nodes: Sequence[Node], constants: Mapping[str, np.ndarray], outputs: Sequence[str]) -> None:
    """Rewrites activations, norms, attention and weights. The nodes that they replace are left for pruning."""
    graph = GraphIndex(nodes, constants, outputs)
    for fuse in (_fuse_split_part, _expand_last, fuse_formula, _fuse_group_norm, fuse_attention, fuse_bias):
        for node in reversed(nodes):  # The longest of the groups that start at a node comes first.
            fuse(graph, node)
    mark_weights(graph, nodes)
    mark_exact(graph, nodes)


def _fuse_split_part(graph: GraphIndex, node: Node) -> None:
    """Takes a part straight from the tensor that is split into a sequence, because layers cannot hold sequences."""
    for sequence, index in orders(node, "SequenceAt"):
        if (split := graph.producers.get(sequence)) and split.kind == "SplitToSequence":
            graph.rewrite(node, "fused.SplitPart", [*[*split.inputs, "", ""][:2], index], **split.attributes)


def _expand_last(graph: GraphIndex, node: Node) -> None:
    """Turns x * Expand(y) into Expand(x * y), which usually copies nothing. PyTorch's `expand_as` gives that form."""
    for x, expanded in orders(node, "Add", "Div", "Mul", "Sub"):
        expand = graph.only_source(expanded, node, "Expand")
        if expand and expand.outputs[0] == expanded and graph.positions.get(x, -1) < graph.positions[expanded]:
            for y, shape in orders(expand, "Expand"):
                if graph.is_data(y):
                    graph.rename(expand, node.part("unexpanded"))
                    graph.rewrite(expand, node.kind, [x, y])
                    expand.written_kind = node.kind
                    graph.rewrite(node, "Expand", [expand.outputs[0], shape])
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
