"""Compiles a forward pass for weights that never change."""

from collections.abc import Sequence

import numpy as np

from convnet.compiler.compile import Context, Mode, compile
from convnet.data.batches import Batches
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.ir.graph import Graph
from convnet.ir.ops.pool import Pool
from convnet.ir.rewrites import FoldedBatchNorms
from convnet.ir.stores import FixedStore
from convnet.ir.values import Precision, Value, ValueType
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from cudamat.cpu.program import TeamProgram
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.ops.rearrange import Stacking
from cudamat.runtime.launch import Launch

POOLS = {"average": Kind.AVERAGE, "max": Kind.EVERY_MAXIMUM}


class Inference:
    """Holds a `program` that computes `layers` for one batch, each reduced to a value per channel by any `pool`."""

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
        graph = network.graph.needed_for(layer.value for layer in layers)
        values = [_pooled(graph, layer, pool) for layer in layers]
        folded = FoldedBatchNorms(graph, weights, values)
        store = FixedStore(batches.step.device, [*folded.graph.parameter_uses()], folded.value, precision)
        compiled = compile(folded.graph, Context(network, store, batches, precision), Mode.INFERENCE, values)
        self._results = [compiled.results[value] for value in values]
        is_gpu = store.device.is_gpu
        self.program = compiled.program(*after) if is_gpu else TeamProgram([*compiled.launches, *after], self._results)

    def download(self, count: int, first_row: int = 0) -> list[np.ndarray]:
        """Returns the first `count` samples of each layer, as NCHW or, if pooled, NC. `first_row` is for messages."""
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
            else:  # An input that is stored flat has not been pooled yet.
                reduce = np.max if self._pool == "max" else np.mean
                arrays.append(reduce(values.reshape(count, layer.shape.channels, -1), axis=2))
        return arrays


def _pooled(graph: Graph, layer: Layer, pool: str | None) -> Value:
    if not pool or layer.stored[:2] == (1, 1):
        return layer.value
    op = Pool(window=Window(layer.stored[:2]), stacking=Stacking(1, 1), kind=POOLS[pool], label=layer.label)
    return graph.add(op, layer.value, dtype=ValueType.FLOAT32)
