"""Measures and selects the samples of a batch on its device, whatever put them there."""

from collections.abc import Sequence

import numpy as np

from convnet.data.batches import Batches
from convnet.formats.pbtxt.layer import Layer
from cudamat.ops.batches import Source, gather
from cudamat.ops.broadcast import Term, broadcast
from cudamat.ops.images import images
from cudamat.runtime.dtypes import FLOAT32, INT32
from cudamat.runtime.program import Program


class Signatures:
    """Measures each sample of each of the `inputs`, after any normalization and in float32.

    The sum of squares gives a sample's scale. A fixed random projection tells apart samples that have the same norm.
    """

    def __init__(self, batches: Batches, inputs: Sequence[Layer]) -> None:
        device, samples, launches = batches.step.device, batches.batch_size, []
        self._sums = [[images(device, (samples, 1, 1, 1), FLOAT32) for _ in inputs] for _ in range(2)]
        for layer, energy, projection in zip(inputs, *self._sums, strict=True):
            x, direction = (images(device, (count, *layer.data.shape), FLOAT32) for count in (samples, 1))
            direction.upload(np.random.default_rng(0).random(direction.shape, np.float32) - 0.5)
            launches += gather(batches.source(layer), x)
            launches += broadcast(Term.MULTIPLY, [x, x], energy) + broadcast(Term.MULTIPLY, [x, direction], projection)
        self._program = Program(launches, [out for kind in self._sums for out in kind])

    def compute(self, count: int) -> np.ndarray:
        """Returns the first `count` samples' sums of squares and absolute projections, as (sample, 2, input)."""
        self._program()
        return np.abs([[out.download().ravel()[:count] for out in kind] for kind in self._sums]).transpose(2, 0, 1)


class Selection(Batches):
    """Is a smaller batch, of samples that are selected from the current batch of `whole`. It copies no data."""

    def __init__(self, whole: Batches, inputs: Sequence[Layer], batch_size: int) -> None:
        self._whole, self.step, self.batch_size = whole, whole.step, batch_size
        self._orders = {layer: whole.step.device.zeros((1, batch_size), INT32) for layer in inputs}

    def source(self, layer: Layer) -> Source:
        return self._whole.source(layer)._replace(order=self._orders[layer])

    def select(self, rows: Sequence[int]) -> None:
        """Puts those rows of the whole batch first."""
        step = int(self.step.download()[0])
        for layer, order in self._orders.items():
            source = self._whole.source(layer)
            line = source.order.download()[step // source.repeats % source.order.shape[0]]
            order.upload(np.resize(line[list(rows)], order.shape))


def is_augmented(source: Source) -> bool:
    """Returns whether a sample gets random crops or noise. Those depend on its row, so a `Selection` changes them."""
    return source.cropping.translate or source.cropping.flip or source.noise is not None
