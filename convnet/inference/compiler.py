"""Compiles a forward pass for weights that never change."""

from collections.abc import Collection, Sequence

import numpy as np

from convnet.compiler import passes
from convnet.compiler.forward import ForwardPass
from convnet.data.batches import Batches
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import Precision
from convnet.inference.folding import Folded
from convnet.inference.store import FixedStore
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.pooling import Pooling
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer, Memory
from cudamat.runtime.program import Program
from cudamat.runtime.tuning import Topic, tuned

POOLS = {"average": Kind.AVERAGE, "max": Kind.EVERY_MAXIMUM}


class Inference:
    """`program` computes `layers` for one batch, each reduced to a value per channel if a `pool` is named."""

    def __init__(
        self,
        network: Network,
        weights: Weights,
        layers: Sequence[Layer],
        batches: Batches,
        precision: Precision,
        pool: str | None = None,
        after: Sequence[Launch] = (),
    ) -> None:
        self.layers, self._precision, self._pool = layers, precision, pool
        device, folded = batches.step.device, Folded(network, weights, layers)
        needed = folded.network.behind(layers)
        used = (p for layer in needed for edge in layer.incoming for p in edge.used_parameters)
        parameters = [*dict.fromkeys(used), *(parameter for layer in needed for parameter in layer.parameters)]
        store = FixedStore(device, parameters, folded.value, precision)
        graph = Graph(device, precision, training=False)
        activations = ForwardPass(folded.network, store, batches, graph, needed).activations
        self._results = [_pooled(graph, layer, activations[layer.name], pool) for layer in layers]
        nodes = passes.fuse(passes.prune(graph.nodes, self._results), self._results)
        nodes = passes.join_in_place(nodes, self._results)
        launches = tuned(device, lambda: passes.lower(nodes), [Topic.ENGINES])
        launches = _run_constant_part(launches, [buffer.memory for buffer in store.buffers.values()])
        self.program = Program([*launches, *after], self._results)

    def download(self, count: int, first_row: int = 0) -> list[np.ndarray]:
        """The first `count` cases of each layer, as NCHW or, if pooled, NC. `first_row` is for messages."""
        arrays = []
        for layer, result in zip(self.layers, self._results, strict=True):
            values = result.view((count, *result.shape[1:]), result.pitch).download().transpose(0, 3, 1, 2)
            if not (is_finite := np.isfinite(values).all(axis=(1, 2, 3))).all():
                raise ConvnetError(
                    f"{layer.label} overflowed {self._precision} at row {first_row + is_finite.argmin()}; "
                    "normalise the data as in training, or use another --precision."
                )
            if not self._pool:
                arrays.append(values.reshape(count, *layer.shape.channels_first))
            else:  # an input that is stored flat is still to be pooled
                arrays.append(
                    (np.max if self._pool == "max" else np.mean)(
                        values.reshape(count, layer.shape.channels, -1), axis=2
                    )
                )
        return arrays


def _pooled(graph: Graph, layer: Layer, x: Buffer, pool: str | None) -> Buffer:
    cases, height, width, channels = x.shape
    if not pool or height * width == 1:
        return x
    out = graph.temporary((cases, 1, 1, channels), FLOAT32)
    return graph.add(Pooling(layer.label, x, out, Window((height, width)), POOLS[pool]))


def _run_constant_part(launches: Sequence[Launch], weights: Collection[Memory]) -> list[Launch]:
    """Runs, once, the launches that depend on the weights alone. Returns the others."""
    fixed, constant, others = set(weights), [], []
    for launch in launches:
        written = {buffer.memory for buffer in launch.writes}
        read = {buffer.memory for buffer in launch.reads} - written
        if read and read <= fixed:
            fixed |= written
            constant.append(launch)
        else:
            others.append(launch)
    for memory in fixed:
        memory.allocate()
    if constant:
        Program(constant)()
        constant[0].device.synchronize()
    return others
