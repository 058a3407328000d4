"""Takes a dataset through a network, once and in order."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from convnet.data.dataset import Dataset
from convnet.data.feed import Feed
from convnet.inference.compiler import Inference
from convnet.layer import Layer
from convnet.precision import precision_on
from convnet.weights import Weights
from cudamat.ops.batches import count_step
from cudamat.runtime.memory import Device


class DatasetPasses(contextlib.AbstractContextManager["DatasetPasses"]):
    """Gives a matrix for each of `layers` in each forward pass: [batch][view][case], the last batch cut short."""

    def __init__(
        self, device: Device, dataset: Dataset, weights: Weights, layers: Sequence[Layer], pool: str | None = None
    ) -> None:
        self._feed = feed = Feed(device, dataset, once_in_order=True)
        self.batch_size, self.views = feed.batch_size, feed.multiplicity
        self.rows = feed.rows * self.views
        precision = precision_on(device, dataset.network.model)
        try:
            self._inference = Inference(dataset.network, weights, layers, feed, precision, pool, count_step(feed.step))
        except BaseException:
            feed.close()
            raise

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        for first in range(0, self._feed.rows, self.batch_size):
            count = min(self.batch_size, self._feed.rows - first)
            for _ in range(self.views):
                self._feed.run(self._inference.program, 1)
                yield [array.reshape(count, -1) for array in self._inference.download(count, first)]

    def __exit__(self, *_: object) -> None:
        self._feed.close()
