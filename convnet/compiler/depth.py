"""Finds how deep each parameter lies in a graph, for layer-wise learning rates."""

from collections import defaultdict

from convnet.ir.graph import Graph
from convnet.ir.op import Op
from convnet.ir.parameters import Parameter
from convnet.ir.values import Value


def relative_depths(graph: Graph) -> dict[Parameter, float]:
    """Returns each trainable parameter's depth below the outputs, from 0 for the last filters to 1 for the first.

    The depth counts the ops with filters on the longest path from the parameter's op to an output. So a norm or a scale
    has the depth of the filters before it, and a shortcut that of its block's end. A tied parameter has its greatest.
    """
    after, depths = defaultdict[Value, int](int), defaultdict[Parameter, int](int)
    for op in reversed(graph.ops):
        depth = max(after[y] for y in op.outputs)
        for x in op.inputs:
            after[x] = max(after[x], depth + _has_filters(op))
        for parameter in (parameter for parameter in op.parameters.values() if parameter.is_trainable):
            depths[parameter] = max(depths[parameter], depth)
    deepest = max([1, *depths.values()])
    return {parameter: depth / deepest for parameter, depth in depths.items()}


def _has_filters(op: Op) -> bool:
    return any(p.role == "weight" and p.is_trainable and not p.is_scale for p in op.parameters.values())
