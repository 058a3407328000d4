"""Turns a network's layers into a graph's nodes."""

import functools
from collections.abc import Sequence

from convnet.compiler.outputs import Tally
from convnet.data.batches import Batches
from convnet.formats.pbtxt.edges.base import Edge
from convnet.formats.pbtxt.edges.identity import Copy, Surroundings
from convnet.formats.pbtxt.engines import engines_of
from convnet.formats.pbtxt.layer import Layer, slice_of, slices_of
from convnet.formats.pbtxt.network import Network
from convnet.ir.nodes import slices
from convnet.ir.nodes.activations import activate, add_noise
from convnet.ir.nodes.batch_norm import normalise, normalise_as_before
from convnet.ir.nodes.frames import into_batch, into_channels
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import Call, ImageOp
from convnet.ir.nodes.sharing import SharingStore
from convnet.ir.parameters import ParameterStore
from convnet.support.errors import ConvnetError
from convnet.support.seeds import key_for
from cudamat.ops import batches, losses
from cudamat.ops.batch_norm import BatchNorm
from cudamat.ops.boxes import box_targets
from cudamat.ops.epilogue import Activation, Dropout
from cudamat.ops.noise import GaussianDropout
from cudamat.runtime.dtypes import FLOAT32, DType
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

ACTIVATIONS = {"RECTIFIED_LINEAR": Activation.RELU} | {activation.name: activation for activation in Activation}
# The original hands a loss's gradient straight to the input of these.
PASSED_OVER = ("LINEAR", "LOGISTIC", "RECTIFIED_LINEAR", "SOFTMAX", "SOFTMAX_DIST", "FRAME_SOFTMAX")


class ForwardPass:
    """Adds `layers`, by default all, to `graph`. Output layers are float32 in any precision.

    `activations` have each layer's `stored` shape.
    """

    def __init__(
        self, network: Network, store: ParameterStore, feed: Batches, graph: Graph, layers: Sequence[Layer] = ()
    ) -> None:
        self.graph, self.feed, self._seed, self._layers = graph, feed, network.model.seed, network.layers
        graph.engines = engines_of(network.model, graph.device.is_gpu)
        self._store = SharingStore(store, graph, network.shared_parameters)
        self.activations: dict[str, Buffer] = {}
        self._around = Surroundings(graph, self._store, {}, self._dropout)
        self._sums: dict[str, Buffer] = {}
        self._frames: dict[str, Buffer] = {}  # the activations as edges read them
        for layer in layers or network.layers.values():
            self._add_layer(layer)

    def score(self, tally: Tally) -> None:
        layer, scoring, graph = tally.layer, tally.scoring, self.graph
        x = (self._sums if scoring.softmax else self.activations)[layer.name]
        targets = into_batch(
            graph, layer.label, self._gather(layer, (1, 1, layer.row.size), FLOAT32), layer.indexed_frames
        )
        passes_over = layer.activation in PASSED_OVER
        gradient = graph.temporary(x.shape, None if passes_over else x.dtype) if graph.training else None
        outputs = [tally.totals, gradient]
        graph.add(
            Call(layer.label, [x, targets], outputs, lambda: losses.score(x, targets, tally.totals, scoring, gradient))
        )
        if gradient:
            graph.add_gradient(layer.label, self._sums[layer.name] if passes_over else x, gradient)

    def _add_layer(self, layer: Layer) -> None:
        graph, name, label, frames = self.graph, layer.name, layer.label, layer.stored_frames
        total = self._input(layer) if layer.is_input else self._sum_edges(layer)
        total = self._normalise(layer, total) if layer.parameters else total
        is_by_frame = layer.activation == "FRAME_SOFTMAX"
        self._sums[name] = total if is_by_frame else into_channels(graph, label, total, frames)
        if is_by_frame or not layer.has_softmax:
            self._frames[name] = (self._softmax if is_by_frame else self._activate)(layer, total)
            self.activations[name] = into_channels(graph, label, self._frames[name], frames)
        else:
            self.activations[name] = self._softmax(layer, self._sums[name])
            self._frames[name] = into_batch(graph, label, self.activations[name], frames)

    def _input(self, layer: Layer) -> Buffer:
        graph, label = self.graph, layer.label
        if not layer.indices:
            return into_batch(graph, label, self._gather(layer, layer.stored, None), layer.stored_frames)
        numbers = self._gather(layer, layer.row, FLOAT32)
        if not layer.config.one_hot:
            return numbers
        out = graph.temporary((self.feed.batch_size * layer.frames, *layer.frame))
        return graph.add(ImageOp(label, [numbers], out, lambda to, ending: batches.one_hot(numbers, to, ending)))

    def _gather(self, layer: Layer, shape: Sequence[int], dtype: DType | None) -> Buffer:
        out = self.graph.temporary((self.feed.batch_size, *shape), dtype)
        if fields := None if layer.is_input else self.feed.fields_of_view(layer):
            return self.graph.add(
                Call(layer.label, [], [out], lambda: box_targets(self.feed.source(layer), fields, out))
            )
        return self.graph.add(
            ImageOp(layer.label, [], out, lambda to, ending: batches.gather(self.feed.source(layer), to, ending))
        )

    def _sum_edges(self, layer: Layer) -> Buffer:
        add = functools.partial(self.graph.sum, layer.label)

        summed = [edge for edge in layer.incoming if edge.is_summed]
        for edge in (edge for edge in layer.incoming if not edge.is_summed):
            self._around.beside[layer.name, edge.type_name] = self._edge(layer, edge)

        def into(name: str) -> list[Buffer]:
            return [self._edge(layer, edge) for edge in summed if edge.config.dest_slice == name]

        terms = into("")
        if any(edge.config.dest_slice for edge in summed):
            parts = [
                (functools.reduce(add, entering) if (entering := into(name)) else None, len(channels))
                for name, channels in slices_of(layer.config).items()
            ]
            terms.append(slices.join(self.graph, layer.label, [*parts, (None, max(layer.config.num_channels, 0))]))
        return functools.reduce(add, terms)

    def _edge(self, layer: Layer, edge: Edge) -> Buffer:
        graph, config, x = self.graph, edge.config, self._frames[edge.config.source]
        if config.source_slice:
            x = slices.take(graph, edge.label, x, slice_of(self._layers[config.source].config, config.source_slice))
        is_wide = layer.is_output or (layer.parameters and any(other.needs_float32 for other in layer.incoming))
        dtype = (FLOAT32 if is_wide else None) if edge.is_summed else x.dtype
        out = graph.temporary((self.feed.batch_size * edge.frames, *edge.shape), dtype)
        if isinstance(edge, Copy):
            x = edge.prepare(self._around, x)
            if out.dtype is x.dtype and not config.block_backprop:
                return x
        backward = edge.forward(graph, self._store, x, out)
        if not config.block_backprop:
            graph.on_gradient(out, lambda dy: graph.add_gradient(edge.label, x, backward(dy)))
        return out

    def _normalise(self, layer: Layer, total: Buffer) -> Buffer:
        config, store = layer.config, self._store
        gamma, beta, mean, spread = map(store.value, layer.parameters)
        norm = BatchNorm(gamma, beta, mean, spread, config.bn_epsilon, config.bn_f, layer.has_standard_norm)
        dtype = FLOAT32 if layer.is_output else self.graph.precision.dtype
        if config.bn_frozen or not self.graph.training:
            return normalise_as_before(self.graph, layer.label, total, norm, dtype)
        (first, second), cases = layer.parameters[:2], self.feed.batch_size
        return normalise(
            self.graph, layer.label, total, cases, norm, dtype, lambda: (store.gradient(first), store.gradient(second))
        )

    def _activate(self, layer: Layer, total: Buffer) -> Buffer:
        graph, config, activation = self.graph, layer.config, ACTIVATIONS[layer.activation]
        slope = config.leaky_slope if activation is Activation.LEAKY_RELU else 0.0
        if not (graph.training and config.dropprob):
            return activate(graph, layer.label, total, activation, slope, None)
        dropout = self._dropout(config.dropprob, layer.name)
        if not config.gaussian_dropout:
            return activate(graph, layer.label, total, activation, slope, dropout)
        noise = GaussianDropout(config.dropprob, config.max_act_gaussian_dropout, dropout.key, dropout.step)
        return add_noise(graph, layer.label, activate(graph, layer.label, total, activation, slope, None), noise)

    def _dropout(self, probability: float, *names: object) -> Dropout:
        return Dropout(probability, key_for(self._seed, "dropout", *names, *self.feed.noise_names), self.feed.step)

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
