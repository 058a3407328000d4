"""Runs a network over a dataset, once and in order."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.precision import precision_on
from convnet.inference.compiler import Inference
from convnet.ir.weights import Weights
from cudamat.ops.batches import count_step
from cudamat.runtime.memory import Device


class DatasetPasses(contextlib.AbstractContextManager["DatasetPasses"]):
    """Yields a matrix for each of `layers` from each forward pass. Rows come in the order [batch][view][sample].

    The last batch may be smaller. The dataset's ranks divide the batches among them, and rank 0 gets all matrices.
    """

    def __init__(
        self, device: Device, dataset: Dataset, weights: Weights, layers: Sequence[Layer], pool: str | None = None
    ) -> None:
        self._feed = feed = Feed(device, dataset, once_in_order=True)
        self.batch_size, self.views, self._ranks = feed.batch_size, feed.multiplicity, dataset.ranks
        self.rows = feed.rows * self.views
        precision = precision_on(device, dataset.network.model)
        try:
            self._inference = Inference(dataset.network, weights, layers, feed, precision, pool, count_step(feed.step))
        except BaseException:
            feed.close()
            raise

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        return self._ranks.interleave(self._own_passes(), self.views)

    def _own_passes(self) -> Iterator[list[np.ndarray]]:
        for first in self._feed.batch_starts:
            count = min(self.batch_size, self._feed.rows - first)
            for _ in range(self.views):
                self._feed.run(self._inference.program, 1)
                yield [array.reshape(count, -1) for array in self._inference.download(count, first)]

    def __exit__(self, *_: object) -> None:
        self._feed.close()
