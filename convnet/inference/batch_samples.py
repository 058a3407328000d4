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


class Energies:
    """Computes the sum of squares of each sample of each of the `inputs`, after any normalization and in float32."""

    def __init__(self, batches: Batches, inputs: Sequence[Layer]) -> None:
        device, samples, launches = batches.step.device, batches.batch_size, []
        self._sums = [images(device, (samples, 1, 1, 1), FLOAT32) for _ in inputs]
        for layer, out in zip(inputs, self._sums, strict=True):
            x = images(device, (samples, *layer.data.shape), FLOAT32)
            launches += gather(batches.source(layer), x) + broadcast(Term.MULTIPLY, [x, x], out)
        self._program = Program(launches, self._sums)

    def compute(self, count: int) -> np.ndarray:
        """Returns a row for each of the batch's first `count` samples, and a column for each input."""
        self._program()
        return np.stack([sums.download().ravel()[:count] for sums in self._sums], axis=1)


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
