"""Finds the arithmetic whose rounding matters, because a step function would turn its last bit into a whole step."""

from collections.abc import Sequence

from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.patterns.index import GraphIndex

STEP_FUNCTIONS = (
    *("Ceil", "Floor", "Round", "Sign", "ThresholdedRelu"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)
# These round in an order of their own, or read no values. So the arithmetic before them does not matter.
BARRIERS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Shape", "Size")


def mark_exact(graph: GraphIndex, nodes: Sequence[Node]) -> None:
    """Marks the nodes that lead to a step function. `nodes` are in topological order."""
    for node in reversed(nodes):
        if node.kind in STEP_FUNCTIONS or (node.is_exact and node.kind not in BARRIERS):
            for source in filter(None, map(graph.producers.get, node.inputs)):
                source.is_exact = True
