"""The two ways in which a model keeps weights from learning: blocked edges, and optimizers without a rate."""

from collections.abc import Collection

from convnet.formats.pbtxt.schema import Config, has_weights

FIXED = {"epsilon": 0, "l2_decay": 0}  # the optimizer of constants that are written as weights


def is_fixed(optimizer: Config) -> bool:
    return optimizer.HasField("epsilon") and not optimizer.epsilon


def freeze(model: Config, layers: Collection[str]) -> None:
    """Edges without weights are left alone: no gradient is computed that nothing learns from."""
    for edge in model.edge:
        if edge.dest in layers and has_weights(edge):
            edge.block_backprop = True
    for layer in model.layer:
        if layer.name in layers and layer.batch_normalize:
            layer.bn_frozen = True
