"""Turns a network's layers into a graph's nodes."""

import functools
from collections.abc import Sequence

from convnet.data.batches import Batches
from convnet.edges.base import Edge
from convnet.edges.identity import Identity
from convnet.errors import ConvnetError
from convnet.graph import slices
from convnet.graph.activations import activate
from convnet.graph.batch_norm import normalise, normalise_as_before
from convnet.graph.graph import Graph
from convnet.graph.nodes import Call, ImageOp
from convnet.layer import Layer, slice_of, slices_of
from convnet.network import Network
from convnet.outputs import Tally
from convnet.parameters import ParameterStore
from convnet.seeds import key_for
from cudamat.ops import batches, losses
from cudamat.ops.batch_norm import BatchNorm
from cudamat.ops.epilogue import Activation, Dropout
from cudamat.runtime.dtypes import FLOAT32, DType
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

ACTIVATIONS = {"RECTIFIED_LINEAR": Activation.RELU} | {activation.name: activation for activation in Activation}
# The original hands a loss's gradient straight to the input of these.
PASSED_OVER = ("LINEAR", "LOGISTIC", "RECTIFIED_LINEAR", "SOFTMAX", "SOFTMAX_DIST")


class ForwardPass:
    """Adds `layers`, by default all, to `graph`. Output layers are float32 in any precision."""

    def __init__(
        self, network: Network, store: ParameterStore, feed: Batches, graph: Graph, layers: Sequence[Layer] = ()
    ) -> None:
        self.graph, self._store, self.feed, self._seed = graph, store, feed, network.model.seed
        self._layers = network.layers
        self.activations: dict[str, Buffer] = {}
        self._sums: dict[str, Buffer] = {}
        for layer in layers or network.layers.values():
            total = self._gather(layer, layer.stored, None) if layer.is_input else self._sum_edges(layer)
            total = self._normalise(layer, total) if layer.parameters else total
            finish = self._activate if layer.activation in ACTIVATIONS else self._softmax
            self._sums[layer.name], self.activations[layer.name] = total, finish(layer, total)

    def score(self, tally: Tally) -> None:
        layer, scoring, graph = tally.layer, tally.scoring, self.graph
        x = (self._sums if scoring.softmax else self.activations)[layer.name]
        targets = self._gather(layer, (1, 1, 1 if scoring.labelled else layer.shape.size), FLOAT32)
        passes_over = layer.activation in PASSED_OVER
        gradient = graph.temporary(x.shape, None if passes_over else x.dtype) if graph.training else None
        outputs = [tally.totals, gradient]
        graph.add(
            Call(layer.label, [x, targets], outputs, lambda: losses.score(x, targets, tally.totals, scoring, gradient))
        )
        if gradient:
            graph.add_gradient(layer.label, self._sums[layer.name] if passes_over else x, gradient)

    def _gather(self, layer: Layer, shape: Sequence[int], dtype: DType | None) -> Buffer:
        out = self.graph.temporary((self.feed.batch_size, *shape), dtype)
        return self.graph.add(
            ImageOp(layer.label, [], out, lambda to, ending: batches.gather(self.feed.source(layer), to, ending))
        )

    def _sum_edges(self, layer: Layer) -> Buffer:
        add = functools.partial(self.graph.sum, layer.label)

        def into(name: str) -> list[Buffer]:
            return [self._edge(layer, edge) for edge in layer.incoming if edge.config.dest_slice == name]

        terms = into("")
        if any(edge.config.dest_slice for edge in layer.incoming):
            parts = [
                (functools.reduce(add, entering) if (entering := into(name)) else None, len(channels))
                for name, channels in slices_of(layer.config).items()
            ]
            terms.append(slices.join(self.graph, layer.label, [*parts, (None, max(layer.config.num_channels, 0))]))
        return functools.reduce(add, terms)

    def _edge(self, layer: Layer, edge: Edge) -> Buffer:
        graph, config, x = self.graph, edge.config, self.activations[edge.config.source]
        if config.source_slice:
            x = slices.take(graph, edge.label, x, slice_of(self._layers[config.source].config, config.source_slice))
        out = graph.temporary((x.shape[0], *edge.shape), FLOAT32 if layer.is_output else None)
        if isinstance(edge, Identity) and out.dtype is x.dtype and not config.block_backprop:
            return x
        backward = edge.forward(graph, self._store, x, out)
        if not config.block_backprop:
            graph.on_gradient(out, lambda dy: graph.add_gradient(edge.label, x, backward(dy)))
        return out

    def _normalise(self, layer: Layer, total: Buffer) -> Buffer:
        config, store = layer.config, self._store
        gamma, beta, mean, spread = map(store.value, layer.parameters)
        norm = BatchNorm(gamma, beta, mean, spread, config.bn_epsilon, config.bn_f, layer.has_standard_norm)
        if config.bn_frozen or not self.graph.training:
            return normalise_as_before(self.graph, layer.label, total, norm)
        first, second = layer.parameters[:2]
        return normalise(self.graph, layer.label, total, norm, lambda: (store.gradient(first), store.gradient(second)))

    def _activate(self, layer: Layer, total: Buffer) -> Buffer:
        config, activation, dropout = layer.config, ACTIVATIONS[layer.activation], None
        if self.graph.training and config.dropprob:
            dropout = Dropout(config.dropprob, key_for(self._seed, "dropout", layer.name), self.feed.step)
        slope = config.leaky_slope if activation is Activation.LEAKY_RELU else 0.0
        return activate(self.graph, layer.label, total, activation, slope, dropout)

    def _softmax(self, layer: Layer, total: Buffer) -> Buffer:
        graph, label = self.graph, layer.label
        if graph.training and layer.config.dropprob:
            raise ConvnetError(f"{label}: a softmax cannot have dropout; remove dropprob.")

        def refuse() -> list[Launch]:
            raise ConvnetError("a softmax cannot be trained through; set block_backprop on the edges that leave it.")

        def backward(dy: Buffer) -> None:
            graph.add_gradient(label, total, graph.add(Call(label, [dy], [graph.temporary(dy.shape)], refuse)))

        out = graph.temporary(total.shape, total.dtype)
        graph.on_gradient(out, backward)
        return graph.add(Call(label, [total], [out], lambda: losses.softmax(total, out)))
