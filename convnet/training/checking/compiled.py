"""Compiles both passes of a network, or of one op, in true float32 on random data."""

import numpy as np

from convnet.compiler.compile import Context, Mode, compile
from convnet.compiler.options import Options
from convnet.compiler.outputs import MetricAccumulator
from convnet.data.batches import Batches
from convnet.data.synthetic import random_targets
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.ir.graph import Graph
from convnet.ir.op import Op
from convnet.ir.ops.identity import Identity
from convnet.ir.ops.loss import Loss
from convnet.ir.parameters import Parameter
from convnet.ir.stores import TrainingStore
from convnet.ir.values import Precision, Value
from convnet.support.seeds import generator_for
from convnet.training.checking.differences import Function, Variable
from cudamat.ops.batches import Cropping, Source
from cudamat.ops.images import pitch_of
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64
from cudamat.runtime.memory import Buffer, Device

SAMPLES_ALONE = 4  # An op that is checked alone treats each sample apart, so a few suffice.
UNTUNED = Options(deterministic=True)


class RandomBatch(Batches):
    """Gives the same batch every time. The dropout masks are the same too, because the step never advances."""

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


class WholeNetwork:
    """Checks a graph up to where each loss hands over its gradient, which may skip the output's activation.

    The outputs of frozen ops are constants of the function.
    """

    def __init__(self, network: Network, graph: Graph, store: TrainingStore, batch: RandomBatch) -> None:
        """Takes the network's graph with its losses, or a variant of it."""
        self._store, accumulators = (
            store,
            [MetricAccumulator(store.device, layer, batch.batch_size) for layer in network.outputs],
        )
        context = Context(network, store, batch, Precision(), UNTUNED, accumulators)
        both = compile(graph, context, Mode.TRAINING, [y for op in graph.ops if op.frozen for y in op.outputs])
        both.program()()
        self._gradients = {parameter: buffer.download() for parameter, buffer in both.parameter_gradients.items()}
        gradient_of = {op.inputs[-1]: op.y for op in graph.ops if isinstance(op, Loss)}
        forward = compile(graph, context, Mode.TRAINING_FORWARD, [*gradient_of, *gradient_of.values()], both.results)
        terms = {forward.results[y]: forward.results[dy] for y, dy in gradient_of.items()}
        self._function = Function(forward.program(), terms, 1 / batch.batch_size)

    def variable(self, parameter: Parameter) -> Variable:
        gradient = self._gradients.get(parameter, np.zeros(parameter.shape, np.float32))  # No loss may depend on it.
        return Variable(self._function, self._store.value(parameter), gradient)


def input_of(op: Op, network: Network, store: TrainingStore, generator: np.random.Generator, index: int) -> Variable:
    """Returns one input of an op that runs on its own, and is given a random gradient."""

    def random(value: Value) -> Buffer:
        values = generator.standard_normal((SAMPLES_ALONE * value.frames, *value.shape))
        return store.device.array(values, FLOAT32, pitch_of(store.device, value.shape.channels))

    given, dy, graph = {value: random(value) for value in op.inputs}, random(op.y), Graph([op])
    x = given[op.inputs[index]]
    y = graph.add(Identity(frozen=True), op.y)  # This copy makes a launch even where the op makes none.
    context = Context(network, store, RandomBatch(store.device, network, SAMPLES_ALONE), Precision(), UNTUNED)
    compiled = compile(graph, context, Mode.TRAINING, [y], given, {op.y: dy})
    program, result, values = compiled.program(), compiled.results[y], x.download()

    def result_for(inputs: np.ndarray) -> np.ndarray:
        x.upload(inputs)
        program()
        return result.download()

    function = Function(program, {result: dy}, is_constant=result_for(-values) == result_for(values))
    gradient = compiled.input_gradients.get(op.inputs[index])  # An op may use only an input's shape.
    return Variable(function, x, gradient.download() if gradient else np.zeros_like(values))
