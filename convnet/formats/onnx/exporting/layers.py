"""A layer as ONNX nodes: the sum of its edges, batch norm, and its activation."""

import functools

import numpy as np
from onnx import TensorProto

from convnet.formats.onnx.exporting.activations import activate
from convnet.formats.onnx.exporting.edges import follow
from convnet.formats.onnx.exporting.nodes import Nodes, Value
from convnet.formats.onnx.exporting.recurrent import recur
from convnet.formats.pbtxt.edges.base import Edge
from convnet.formats.pbtxt.edges.recurrent import Carrier, Final, Recurrent
from convnet.formats.pbtxt.layer import Layer, slice_of, slices_of
from convnet.formats.pbtxt.network import Network
from convnet.ir.weights import Weights


class Layers:
    """`values` has the result of each layer so far, and must be given the data of the inputs.

    There, frames lie side by side in the channels. For edges and batch norm they follow one another in the batch.
    """

    def __init__(self, nodes: Nodes, network: Network, weights: Weights) -> None:
        self._nodes, self._network, self._weights = nodes, network, weights
        self.values: dict[str, Value] = {}
        self._finals: dict[str, dict[str, Value]] = {}

    def add(self, layer: Layer, name: str) -> None:
        """`name` is for its result, unless that is just the input."""
        nodes, earlier = self._nodes, len(self._nodes.nodes)
        nodes.scope = layer.name
        if layer.config.one_hot:
            matches = nodes.add(
                "Equal", nodes.reshape(self.values[layer.name], layer.frames, 1), np.arange(layer.classes, dtype=float)
            )
            units = nodes.add("Cast", matches, to=TensorProto.FLOAT)
            self.values[layer.name] = nodes.reshape(units, *layer.shape.channels_first)
        if layer.is_input and not layer.parameters:
            return
        x = self._frames_of(layer) if layer.is_input else self._sum_edges(layer)
        x = self._normalise(layer, x) if layer.parameters else x
        x = activate(nodes, layer, nodes.regroup(x, layer.frames, layer.shape))
        self.values[layer.name] = nodes.named(x, name, is_new=len(nodes.nodes) > earlier)

    def _frames_of(self, layer: Layer) -> Value:
        return self._nodes.regroup(self.values[layer.name], layer.stored_frames, layer.frame)

    def _sum_edges(self, layer: Layer) -> Value:
        nodes, slices = self._nodes, slices_of(layer.config)
        terms = [(edge, self._follow(edge)) for edge in layer.incoming if edge.is_summed]
        if len(terms) > 1 or slices:
            is_flat = not slices and all(term.is_flat for _, term in terms)
            terms = [(edge, term if is_flat else nodes.image(term, edge.shape)) for edge, term in terms]
        add, sums = functools.partial(nodes.add, "Add"), {}
        for name in (*slices, ""):
            if entering := [term for edge, term in terms if edge.config.dest_slice == name]:
                sums[name] = functools.reduce(add, entering)
        whole = [sums.pop("")] if "" in sums else []
        if sum(len(slices[name]) for name in sums) == layer.frame.channels:
            return functools.reduce(add, [*whole, nodes.add("Concat", *sums.values(), axis=1)])
        for name, part in sums.items():
            pads = [0, slices[name].start, 0, 0, 0, layer.frame.channels - slices[name].stop, 0, 0]
            whole.append(nodes.add("Pad", part, np.array(pads)))
        return functools.reduce(add, whole)

    def _follow(self, edge: Edge) -> Value:
        config, source = edge.config, self._network.layers[edge.config.source]
        if isinstance(edge, Final):
            return self._finals[source.name][edge.type_name]
        x = self._frames_of(source)
        if config.source_slice:
            channels = slice_of(source.config, config.source_slice)
            x = self._nodes.add("Slice", x, *np.array([[channels.start], [channels.stop], [1]]))
        if isinstance(edge, Recurrent):
            given = {
                e.type_name: self._follow(e) for e in self._network.layers[config.dest].incoming if not e.is_summed
            }
            x, self._finals[config.dest] = recur(self._nodes, edge, x, given, self._weights)
        return x if isinstance(edge, Recurrent | Carrier) else follow(self._nodes, edge, x, self._weights)

    def _normalise(self, layer: Layer, x: Value) -> Value:
        gamma, beta, mean, spread = (self._weights[parameter.name].ravel() for parameter in layer.parameters)
        variance, epsilon = (spread, layer.config.bn_epsilon) if layer.has_standard_norm else (spread**2, 0.0)
        return self._nodes.add("BatchNormalization", x, gamma, beta, mean, variance, epsilon=epsilon)
