"""Compiles a forward pass for weights that never change."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from convnet.compiler.compile import Context, Mode, compile
from convnet.compiler.overflow import OverflowProbes
from convnet.data.batches import Batches
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.ir.graph import Graph
from convnet.ir.ops.pool import Pool
from convnet.ir.parameters import Parameter
from convnet.ir.rewrites import FoldedBatchNorms
from convnet.ir.stores import FixedStore
from convnet.ir.values import Precision, Value, ValueType
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from cudamat.cpu.program import TeamProgram
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.ops.rearrange import Stacking
from cudamat.runtime.async_uploads import PINNED_BYTES, QueuedDownload
from cudamat.runtime.memory import Buffer

POOLS = {"average": Kind.AVERAGE, "max": Kind.EVERY_MAXIMUM}
MAX_FLOAT16 = 65504


class NotFiniteError(ConvnetError):
    """Reports an infinity or a NaN in a network's values."""


class Inference:
    """Holds a `program` that computes `layers` for one batch, each reduced to a value per channel by any `pool`.

    If it `is_guarded`, it refuses weights beyond float16, and `download` also finds overflows that the results hide.
    """

    def __init__(
        self,
        network: Network,
        weights: Weights,
        layers: Sequence[Layer],
        batches: Batches,
        precision: Precision,
        pool: str | None = None,
        is_guarded: bool = False,
    ) -> None:
        self.layers, self._precision, self._pool = layers, precision, pool
        graph = network.graph.needed_for(layer.value for layer in layers)
        values = [_pooled(graph, layer, pool) for layer in layers]
        folded = FoldedBatchNorms(graph, weights, values)
        parameters = [*folded.graph.parameter_uses()]
        weight_of = functools.lru_cache(None if is_guarded else 0)(folded.value)
        store = FixedStore(batches.step.device, parameters, weight_of, precision)
        if is_guarded:
            _check_weights(parameters, weight_of)
        self.probes = OverflowProbes(folded.graph, values, weight_of) if is_guarded else None
        context = Context(network, store, batches, precision, probes=self.probes)
        compiled = compile(folded.graph, context, Mode.INFERENCE, values)
        weight_of.cache_clear()
        self._results = [compiled.results[value] for value in values]
        self.program = compiled.program() if store.device.is_gpu else TeamProgram(compiled.launches, self._results)

    def compute(self, count: int, first_row: int = 0) -> list[np.ndarray]:
        """Runs the program, and returns what `download` does."""
        self.program()
        return self.download(count, first_row)

    @functools.cached_property
    def can_queue(self) -> bool:
        """Returns whether `queue` is possible. Large results would take too much memory."""
        return all(buffer.nbytes <= PINNED_BYTES for buffer in self._outputs(self._results[0].shape[0]))

    def queue(self, count: int, first_row: int = 0) -> Callable[[], list[np.ndarray]]:
        """Starts the program, and returns a call that completes `compute`. Other batches may run before that call."""
        self.program()
        return functools.partial(self._arrays, [*map(QueuedDownload, self._outputs(count))], count, first_row)

    def download(self, count: int, first_row: int = 0) -> list[np.ndarray]:
        """Returns the first `count` samples of each layer, as NCHW or, if pooled, NC. `first_row` is for messages."""
        return self._arrays(self._outputs(count), count, first_row)

    def _outputs(self, count: int) -> list[Buffer]:
        """Returns each layer's first samples, and then the sums of any probes."""
        samples = [result.view((count, *result.shape[1:]), result.pitch) for result in self._results]
        return [*samples, self.probes.sums] if self.probes and self.probes.sums else samples

    def _arrays(self, outputs: Sequence[Buffer | QueuedDownload], count: int, first_row: int) -> list[np.ndarray]:
        if not all(np.isfinite(sums.download()[:, :count]).all() for sums in outputs[len(self.layers) :]):
            raise NotFiniteError(f"the batch from row {first_row} overflowed {self._precision}.")
        arrays = []
        for layer, output in zip(self.layers, outputs, strict=False):
            values = output.download().transpose(0, 3, 1, 2)
            if not (is_finite := np.isfinite(values).all(axis=(1, 2, 3))).all():
                raise NotFiniteError(
                    f"{layer.label} overflowed {self._precision} at row {first_row + is_finite.argmin()}; "
                    "normalise the data as in training, or use another --precision."
                )
            if not self._pool:
                arrays.append(values.reshape(count, *layer.shape.channels_first))
            else:  # An input that is stored flat has not been pooled yet.
                reduce = np.max if self._pool == "max" else np.mean
                arrays.append(reduce(values.reshape(count, layer.shape.channels, -1), axis=2))
        return arrays


def _check_weights(parameters: Sequence[Parameter], weight_of: Callable[[Parameter], np.ndarray]) -> None:
    for parameter in (own for own in parameters if own.is_operand):
        if not -MAX_FLOAT16 <= (weight := weight_of(parameter)).min() <= weight.max() <= MAX_FLOAT16:
            raise NotFiniteError(f"a weight of {parameter.owner_label} is too large for float16")


def _pooled(graph: Graph, layer: Layer, pool: str | None) -> Value:
    if not pool or layer.stored[:2] == (1, 1):
        return layer.value
    op = Pool(window=Window(layer.stored[:2]), stacking=Stacking(1, 1), kind=POOLS[pool], label=layer.label)
    return graph.add(op, layer.value, dtype=ValueType.FLOAT32)
