"""Tells whether a layer holds logits or probabilities."""

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network


def gives_logits(network: Network, output: Layer) -> bool:
    """Returns whether no softmax or sigmoid comes between the last weights, or constant scale, and `output`.

    The logarithms of probabilities count as logits, since their softmax gives the probabilities back.
    """
    layer, logarithms = output, 0  # the logarithms taken on the way to `output`, less the exponentials
    while not layer.activation.startswith(("SOFTMAX", "LOGISTIC")):
        logarithms += {"LOG": 1, "EXP": -1}.get(layer.activation, 0)
        if softmaxes := [edge.config.softmax for edge in layer.incoming if edge.kind == "SOFTMAX"]:
            return logarithms + softmaxes[0].log > 0
        if layer.is_input or any(edge.used_parameters or edge.kind == "SCALE" for edge in layer.incoming):
            return True
        layer = network.layers[layer.incoming[0].config.source]
    return logarithms > 0
