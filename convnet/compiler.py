"""Compiles a network into programs: a training step, a validation step, or a forward pass."""

from collections.abc import Sequence

from convnet.data.feed import Feed
from convnet.edges.base import Edge
from convnet.errors import ConvnetError
from convnet.graph import passes
from convnet.graph.graph import Graph
from convnet.graph.nodes import Call, ImageOp
from convnet.network import Layer, Network
from convnet.options import USUAL, Options
from convnet.outputs import Tally
from convnet.parameters import ParameterStore, TrainingStore
from convnet.precision import Precision
from convnet.seeds import key_for
from cudamat.ops import batches, losses
from cudamat.ops.epilogue import PLAIN, Activation, Dropout, Epilogue, Gate
from cudamat.runtime.dtypes import FLOAT32, DType
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.program import Program

ACTIVATIONS = {"LINEAR": Activation.LINEAR, "LOGISTIC": Activation.LOGISTIC, "RECTIFIED_LINEAR": Activation.RELU}


def training_step(
    network: Network,
    store: TrainingStore,
    feed: Feed,
    precision: Precision,
    tallies: Sequence[Tally],
    options: Options = USUAL,
) -> Program:
    forward = _ForwardPass(network, store, feed, Graph(store.device, precision, training=True))
    for tally in tallies:
        forward.score(tally)
    forward.graph.add_backward_pass()
    return Program(store.optimizer.begin_step() + forward.launches(fuse=options.fuse) + store.optimizer.finish_step())


def validation_step(
    network: Network,
    store: ParameterStore,
    feed: Feed,
    precision: Precision,
    tallies: Sequence[Tally],
    options: Options = USUAL,
) -> Program:
    forward = _ForwardPass(network, store, feed, Graph(store.device, precision, training=False))
    for tally in tallies:
        forward.score(tally)
    return Program(forward.launches(fuse=options.fuse))


def feature_step(
    network: Network, store: ParameterStore, feed: Feed, precision: Precision, layers: Sequence[Layer]
) -> tuple[Program, list[Buffer]]:
    """The program, and the buffers in which it leaves those layers' activations."""
    forward = _ForwardPass(network, store, feed, Graph(store.device, precision, training=False))
    results = [forward.activations[layer.name] for layer in layers]
    return Program(forward.launches(results), results), results


class _ForwardPass:
    """Adds every layer to `graph`. Output layers are float32 in any precision."""

    def __init__(self, network: Network, store: ParameterStore, feed: Feed, graph: Graph) -> None:
        self.graph, self._store, self._feed, self._seed = graph, store, feed, network.model.seed
        self.activations: dict[str, Buffer] = {}
        self._sums: dict[str, Buffer] = {}
        for layer in network.layers.values():
            total = self._gather(layer, layer.stored, None) if layer.is_input else self._sum_edges(layer)
            activate = self._activate if layer.activation in ACTIVATIONS else self._softmax
            self._sums[layer.name], self.activations[layer.name] = total, activate(layer, total)

    def score(self, tally: Tally) -> None:
        layer, scoring, graph = tally.layer, tally.scoring, self.graph
        x = (self._sums if scoring.softmax else self.activations)[layer.name]
        targets = self._gather(layer, (1, 1, 1 if scoring.labelled else layer.shape.size), FLOAT32)
        gradient = graph.temporary(x.shape) if graph.training else None
        outputs = [tally.totals, gradient]
        graph.add(
            Call(layer.label, [x, targets], outputs, lambda: losses.score(x, targets, tally.totals, scoring, gradient))
        )
        if gradient:
            graph.add_gradient(layer.label, self._sums[layer.name], gradient)

    def launches(self, keep: Sequence[Buffer] = (), fuse: bool = True) -> list[Launch]:
        nodes = passes.prune(self.graph.nodes, keep)
        return passes.lower(passes.fuse(nodes, keep) if fuse else nodes) + batches.count_step(self._feed.step)

    def _gather(self, layer: Layer, shape: Sequence[int], dtype: DType | None) -> Buffer:
        out = self.graph.temporary((self._feed.batch_size, *shape), dtype)
        return self.graph.add(
            ImageOp(layer.label, [], out, lambda to, ending: batches.gather(self._feed.source(layer), to, ending))
        )

    def _sum_edges(self, layer: Layer) -> Buffer:
        total = self._edge(layer, layer.incoming[0])
        for edge in layer.incoming[1:]:
            total = self.graph.sum(layer.label, total, self._edge(layer, edge))
        return total

    def _edge(self, layer: Layer, edge: Edge) -> Buffer:
        graph, x = self.graph, self.activations[edge.config.source]
        out = graph.temporary((x.shape[0], *layer.shape), FLOAT32 if layer.is_output else None)
        backward = edge.forward(graph, self._store, x, out)
        if not edge.config.block_backprop:
            graph.on_gradient(out, lambda dy: graph.add_gradient(edge.label, x, backward(dy)))
        return out

    def _activate(self, layer: Layer, total: Buffer) -> Buffer:
        graph, label, activation = self.graph, layer.label, ACTIVATIONS[layer.activation]
        probability = layer.config.dropprob if graph.training else 0
        dropout = (
            Dropout(probability, key_for(self._seed, "dropout", layer.name), self._feed.step) if probability else None
        )
        forward = Epilogue(activation=activation, dropout=dropout)
        if forward == PLAIN:
            return total
        out = graph.pointwise(label, total, forward)
        backward = forward if activation is Activation.LINEAR else Epilogue(gate=Gate(activation, out, 1 - probability))
        graph.on_gradient(out, lambda dy: graph.add_gradient(label, total, graph.pointwise(label, dy, backward)))
        return out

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
