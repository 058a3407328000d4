"""Tells weights from constants. An ONNX file stores both alike, so their place in the graph has to decide."""

from collections.abc import Sequence

import numpy as np

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.patterns.index import GraphIndex, orders

LINEAR_KINDS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
MAX_WEIGHT = 1e3  # Larger values are those of a mask.


def fuse_bias(graph: GraphIndex, node: Node) -> None:
    """Merges an Add into the MatMul or the convolution before it, so that the bias learns."""
    for result, bias in orders(node, "Add"):
        source = graph.only_source(result, node, "MatMul", "Conv", "ConvTranspose")
        if (
            not source
            or not graph.is_data(result)
            or len(source.inputs) != 2
            or not {source.inputs[1], bias} <= graph.constants.keys()
        ):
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


def mark_weights(graph: GraphIndex, nodes: Sequence[Node]) -> None:
    """Marks the scales and the addends between two layers with weights as learnable.

    That leaves the normalization of the input, and the anchors and strides that decode a detector's output, constant.
    """
    linear = {node for node in nodes if node.kind in LINEAR_KINDS and not all(map(graph.is_data, node.inputs[:2]))}
    after, before = set[str](), set[str]()
    for node in nodes:
        if node in linear or not after.isdisjoint(node.inputs):
            after.update(filter(graph.is_data, node.outputs))
    for node in reversed(nodes):
        if node in linear or not before.isdisjoint(node.outputs):
            before.update(filter(graph.is_data, node.inputs))
    for node in nodes:
        for x, name in orders(node, "Add", "Mul"):
            if x in after and node.outputs[0] in before and _is_weight(graph.constants.get(name), node.kind):
                graph.rewrite(node, "fused.Weighted", [x, name], operator=node.kind)


def _is_weight(values: np.ndarray | None, operator: str) -> bool:
    """Returns False for a scalar, a mask, and a factor that varies along several axes, such as a rotary embedding."""
    if values is None or values.size < 2 or (operator == "Mul" and max(values.shape) < values.size):
        return False
    is_mask = values.min() < values.max() and (values == values.round()).all()
    return not is_mask and bool(np.abs(values).max() < MAX_WEIGHT)
