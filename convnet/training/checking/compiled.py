"""A network's two passes, or one edge's, compiled in true float32 on random data."""

from collections.abc import Sequence

import numpy as np

from convnet.compiler import passes
from convnet.compiler.forward import ForwardPass
from convnet.compiler.outputs import Tally
from convnet.data.batches import Batches
from convnet.data.synthetic import random_targets
from convnet.formats.pbtxt.edges.base import Edge
from convnet.formats.pbtxt.edges.recurrent import Final, Recurrent
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import Precision
from convnet.ir.nodes.graph import Graph
from convnet.ir.parameters import Parameter, TrainingStore
from convnet.support.seeds import generator_for
from convnet.training.checking.differences import Function, Variable
from cudamat.ops.batches import Cropping, Source
from cudamat.ops.images import pitch_of
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64
from cudamat.runtime.memory import Buffer, Device
from cudamat.runtime.program import Program

CASES_ALONE = 4  # an edge treats each case apart, so a few suffice


class RandomBatch(Batches):
    """Always the same. So are the dropout masks, as the step never moves."""

    def __init__(self, device: Device, network: Network, batch_size: int) -> None:
        self.batch_size, self.step = batch_size, device.zeros((1,), INT64)
        self._sources: dict[Layer, Source] = {}
        order = device.array(np.arange(batch_size)[None], INT32)
        for layer in network.inputs + network.outputs:
            generator = generator_for(network.model.seed, "gradient check", layer.name)
            if layer.is_input and not layer.indices:
                rows, (height, width, channels) = generator.standard_normal((batch_size, layer.shape.size)), layer.shape
            else:
                rows = random_targets(layer, batch_size, generator).reshape(batch_size, -1)
                height, width, channels = 1, 1, rows.shape[1]
            cropping = Cropping(channels, height, width, height, width)
            self._sources[layer] = Source(device.array(rows, FLOAT32), order, self.step, cropping)

    def source(self, layer: Layer) -> Source:
        return self._sources[layer]


class _ScoredGraph(Graph):
    def given_gradients(self) -> dict[Buffer, Buffer]:
        """Before the backward pass, these are the losses'."""
        return dict(self._gradients)


class _Pass(ForwardPass):
    """Blocked edges give what is `held` for them. Those that have nothing there add their results."""

    def __init__(self, network: Network, store: TrainingStore, batch: RandomBatch, held: dict[Edge, Buffer]) -> None:
        self._held, graph = held, _ScoredGraph(store.device, Precision(), training=True)
        super().__init__(network, store, batch, graph)
        for layer in network.outputs:
            self.score(Tally(store.device, layer, batch.batch_size))
        self.gradients = graph.given_gradients()

    def _edge(self, layer: Layer, edge: Edge) -> Buffer:
        out = self._held.get(edge) or super()._edge(layer, edge)
        behind = self._layers[edge.config.source].incoming if isinstance(edge, Final) else []
        makers = edge, *(other for other in behind if isinstance(other, Recurrent))
        return self._held.setdefault(edge, out) if any(maker.config.block_backprop for maker in makers) else out


class WholeNetwork:
    """Its function ends where each loss hands over its gradient, as that may pass over the output's activation.

    What a blocked edge gives is a constant of it.
    """

    def __init__(self, network: Network, store: TrainingStore, batch: RandomBatch) -> None:
        self._store = store
        held: dict[Edge, Buffer] = {}
        graph = _Pass(network, store, batch, held).graph
        graph.add_backward_pass()
        gradients = {parameter: store.gradient(parameter) for parameter in network.parameters if parameter.learns}
        _compile(graph, [*held.values(), *gradients.values()])()
        written = {buffer.memory for node in graph.nodes for buffer in node.outputs}
        self._gradients = {  # a large one has no place if no loss depends on it
            parameter: buffer.download() if buffer.memory in written else np.zeros(buffer.shape, np.float32)
            for parameter, buffer in gradients.items()
        }
        forward = _Pass(network, store, batch, held)
        program = _compile(forward.graph, [*forward.gradients, *forward.gradients.values()])
        self._function = Function(program, forward.gradients, 1 / batch.batch_size)

    def variable(self, parameter: Parameter) -> Variable:
        return Variable(self._function, self._store.value(parameter), self._gradients[parameter])


def source_of(edge: Edge, store: TrainingStore, generator: np.random.Generator) -> Variable:
    """Of the edge on its own, which is given a random gradient."""

    def random(frames: int, shape: Sequence[int]) -> Buffer:
        values = generator.standard_normal((CASES_ALONE * frames, *shape))
        return store.device.array(values, FLOAT32, pitch_of(store.device, shape[-1]))

    x, dy = random(edge.source_frames, edge.source), random(edge.frames, edge.shape)
    graph = Graph(store.device, Precision(), training=True)
    y = graph.temporary(dy.shape)
    dx = edge.forward(graph, store, x, y)(dy)
    function = Function(_compile(graph, [y, dx]), {y: dy})
    return Variable(function, x, dx.download())


def _compile(graph: Graph, results: Sequence[Buffer]) -> Program:
    return Program(passes.lower(passes.fuse(passes.prune(graph.nodes, results), results)), results)
