"""Handles the two ways to keep weights from learning: block_backprop, and a learning rate of 0."""

from collections.abc import Collection

from convnet.formats.pbtxt import schema

FIXED = {"epsilon": 0, "l2_decay": 0}  # the optimizer of constants that are stored as weights


def is_fixed(optimizer: schema.Optimizer) -> bool:
    """Returns whether the optimizer sets a learning rate of 0."""
    return optimizer.HasField("epsilon") and not optimizer.epsilon


def freeze(model: schema.Model, layers: Collection[str]) -> None:
    """Freezes the weights and batch norms of `layers`.

    Other edges need no change, because a gradient that no parameter needs is never computed.
    """
    for edge in model.edge:
        if edge.dest in layers and schema.has_trainable_weights(edge):
            edge.block_backprop = True
    for layer in model.layer:
        if layer.name in layers and layer.batch_normalize:
            layer.bn_frozen = True
