"""Tells whether a layer holds logits or probabilities."""

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network


def gives_logits(network: Network, output: Layer) -> bool:
    """Returns whether no softmax or sigmoid comes between the last weights, or constant scale, and `output`.

    The logarithms of probabilities count as logits, since their softmax gives the probabilities back.
    """
    return probability_function(network, output) is None


def probability_function(network: Network, output: Layer) -> str | None:
    """Returns "softmax" or "sigmoid" if `output` holds the probabilities that such a function made, or else None."""
    layer, logarithms = output, 0  # the logarithms taken on the way to `output`, less the exponentials
    while not (layer.has_softmax or layer.activation == "LOGISTIC"):
        logarithms += {"LOG": 1, "EXP": -1}.get(layer.activation, 0)
        if softmaxes := [edge.config.softmax for edge in layer.incoming if edge.kind == "SOFTMAX"]:
            return None if logarithms + softmaxes[0].log > 0 else "softmax"
        if layer.is_input or any(edge.used_parameters or edge.kind == "SCALE" for edge in layer.incoming):
            return None
        layer = network.layers[layer.incoming[0].config.source]
    return None if logarithms > 0 else "softmax" if layer.has_softmax else "sigmoid"
