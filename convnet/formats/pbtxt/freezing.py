"""Handles the two ways to keep weights from learning: block_backprop, and a learning rate of 0."""

from collections.abc import Collection

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.edges import op_for
from convnet.ir.values import Shape, Value

FIXED = {"epsilon": 0, "l2_decay": 0}  # the optimizer of constants that are stored as weights


def is_fixed(optimizer: schema.Optimizer) -> bool:
    """Returns whether the optimizer sets a learning rate of 0."""
    return optimizer.HasField("epsilon") and not optimizer.epsilon


def has_trainable_weights(edge: schema.Edge) -> bool:
    """Returns whether the edge's op has any parameter that is not a constant, whether or not the edge is frozen."""
    if not edge.WhichOneof("op") or edge.HasField("edge_type"):  # Building the network refuses an edge with both.
        return schema.has_weights(edge)
    op = op_for(edge, x := Value("", Shape(1, 1, 1)), 0)  # An input's shape affects only the parameters' sizes.
    op.inputs = [x]
    return not all(parameter.is_constant for parameter in op.declare_parameters())


def freeze(model: schema.Model, layers: Collection[str]) -> None:
    """Freezes the weights and batch norms of `layers`.

    Other edges need no change, because a gradient that no parameter needs is never computed.
    """
    for edge in model.edge:
        if edge.dest in layers and has_trainable_weights(edge):
            edge.block_backprop = True
    for layer in model.layer:
        if layer.name in layers and layer.batch_normalize:
            layer.bn_frozen = True
