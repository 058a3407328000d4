"""Tells whether a layer holds logits or probabilities."""

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network


def gives_logits(network: Network, output: Layer) -> bool:
    """Returns whether no softmax or sigmoid comes between the last weights, or constant scale, and `output`."""
    layer = output
    while not _gives_probabilities(layer):
        if layer.is_input or any(edge.used_parameters or edge.kind == "SCALE" for edge in layer.incoming):
            return True
        layer = network.layers[layer.incoming[0].config.source]
    return False


def _gives_probabilities(layer: Layer) -> bool:
    is_after_softmax = any(edge.kind == "SOFTMAX" for edge in layer.incoming)
    return is_after_softmax or layer.activation.startswith(("SOFTMAX", "LOGISTIC"))
