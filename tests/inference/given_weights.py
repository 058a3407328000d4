"""Builds networks whose weights a test chooses, so that it knows where float16 fails."""

import numpy as np

from convnet.formats.initialization import initialize
from convnet.formats.pbtxt.network import Network
from convnet.inference.runner import Request, Runner
from convnet.ir.weights import Weights


def with_weights(net, **given):
    """Returns a builder's network and weights. `given` has values by the name of the layer, and others are random."""
    network = Network(net.model)
    initialize(weights := Weights(network.parameters), network.model)
    for name, values in given.items():
        layer, _, role = name.partition("__")
        parameter = network.layer(layer).incoming[0].op.parameters[role or "weight"]
        values = np.asarray(values, np.float32)
        weights[parameter.name] = values.reshape(parameter.shape) if values.ndim else np.full(parameter.shape, values)
    return network, weights


class Running:
    """Runs a network's last output on rows of floats, in the precision `auto` unless `is_auto` is False."""

    def __init__(self, network, weights, device, is_auto=True, chosen=None):
        self._is_auto, self._request = is_auto, Request((network.last_output,))
        self._runner = Runner(network, weights, device, chosen)

    def __call__(self, x):
        self._runner.network.has_auto_precision = self._is_auto
        batches = self._runner.on_rows(self._request, np.asarray(x, np.float32).reshape(len(x), -1))
        return np.concatenate([array for (array,) in batches]).reshape(len(x), -1)

    @property
    def precision(self):
        return self._runner.precision_of(self._request)
