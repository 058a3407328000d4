"""Moves batch norms into the weights before them."""

import copy
from collections import Counter
from collections.abc import Sequence

import numpy as np

from convnet.formats.pbtxt.edges.identity import Identity
from convnet.formats.pbtxt.edges.weighted import Convolution
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import edge_name
from convnet.ir.parameters import Parameter
from convnet.ir.weights import Weights


class Folded:
    """`network` has fewer batch norms than the original, and gives the same values at the layers `wanted`."""

    def __init__(self, original: Network, weights: Weights, wanted: Sequence[Layer]) -> None:
        self._weights = weights
        self._scales: dict[str, np.ndarray] = {}  # both by the name of an edge's parameters
        self._shifts: dict[str, np.ndarray] = {}
        readers = Counter([*(edge.config.source for edge in original.edges), *(layer.name for layer in wanted)])
        model, folded = copy.deepcopy(original.model), set()
        shared, shifted = set(original.shared_parameters), set()
        for layer in original.layers.values():
            edges = _edges_to_scale(original, layer, readers) if layer.parameters else []
            if edges and not any(edge.weight in shared for edge in edges):
                scale, shift = _coefficients(layer, weights)
                self._scales |= {edge.weight.owner_name: scale for edge in edges}
                self._shifts[edges[0].weight.owner_name] = shift
                folded.add(layer.name)
                shifted.add(edges[0].name)
        for config in model.layer:
            config.batch_normalize &= config.name not in folded
        for edge in model.edge:
            if edge.has_no_bias and edge_name(edge) in shifted:
                edge.has_no_bias, edge.shared_bias = False, True
        self.network = Network(model) if folded else original

    def value(self, parameter: Parameter) -> np.ndarray:
        """Of one of `network`'s parameters."""
        scale = self._scales.get(parameter.owner_name) if parameter.is_of_edge else None
        if scale is None:
            return self._weights[parameter.name]
        if parameter.role == "weight":
            return np.multiply(self._weights[parameter.name], scale.astype(np.float32)[:, None, None, None], order="C")
        bias = self._weights.get(parameter.name, np.zeros(parameter.shape))
        by_channel = bias.reshape(-1, len(scale))  # an unshared bias has the channels of each frame
        return (by_channel * scale + self._shifts.get(parameter.owner_name, 0)).reshape(bias.shape)


def _edges_to_scale(network: Network, layer: Layer, readers: Counter[str]) -> list[Convolution]:
    """Those whose sum is all that the layer normalises, and all that nothing else sees; or none."""
    edges = layer.incoming
    if len(edges) == 1 and isinstance(edges[0], Identity) and not edges[0].config.source_slice:
        source = network.layers[edges[0].config.source]
        if readers[source.name] == 1 and source.activation == "LINEAR" and not source.parameters:
            edges = source.incoming
    weighted = [edge for edge in edges if isinstance(edge, Convolution) and not edge.config.dest_slice]
    return weighted if len(weighted) == len(edges) else []


def _coefficients(layer: Layer, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    gamma, beta, mean, spread = (weights[parameter.name].ravel().astype(np.float64) for parameter in layer.parameters)
    with np.errstate(divide="ignore", invalid="ignore"):  # the results are checked
        scale = gamma / (np.sqrt(spread + layer.config.bn_epsilon) if layer.has_standard_norm else spread)
        return scale, beta - mean * scale
