"""Runs a network over a dataset, once and in order."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.formats.pbtxt.layer import Layer
from convnet.inference.precision_choice import PrecisionChoice
from convnet.ir.weights import Weights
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
        self._choose = functools.partial(PrecisionChoice, device, dataset.network, weights, layers, pool)
        self._first_step = 0
        try:
            self._choice = self._choose()
            self._inference = self._choice.compile(feed)
        except BaseException:
            feed.close()
            raise

    @property
    def precision(self) -> str:
        """Returns what `Runner.precision_of` does."""
        return self._choice.name

    def resume(self, samples: int, precision: str) -> None:
        """Continues a run that ended in `precision`, after so many samples, which are whole batches of all ranks."""
        self._first_step = samples // self._feed.combined_batch_size * self.views
        if precision == "float32" != self.precision:
            self._choice = self._choose(precision)
            self._inference = self._choice.compile(self._feed)

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        passes = enumerate(itertools.product(self._feed.batch_starts, range(self.views)))
        jobs = (
            functools.partial(self._compute, step, first) for step, (first, _) in passes if step >= self._first_step
        )
        return self._choice.run(jobs, self._ranks, self.views)

    def _compute(self, step: int, first: int) -> list[np.ndarray]:
        """Runs one pass. The host sets the step, because several programs may have to read the same batch."""
        count, arrays = min(self.batch_size, self._feed.rows - first), list[np.ndarray]()
        self._feed.seek(step)
        self._feed.run(lambda: arrays.extend(self._inference.compute(count, first)), 1)
        return [array.reshape(count, -1) for array in arrays]

    def __exit__(self, *_: object) -> None:
        self._feed.close()
