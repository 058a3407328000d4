"""Scores a network on the model's validation data."""

import contextlib
import copy

import numpy as np

from convnet.compiler.compile import Context, Mode, compile
from convnet.compiler.options import Options
from convnet.compiler.outputs import MetricAccumulator, Score, widened, with_losses
from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.data.images.config import image_streams
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.ir.stores import TrainingStore
from convnet.ir.values import Precision
from convnet.parallel.ranks import Ranks
from convnet.support.errors import ConvnetError, concerning
from cudamat.ops.batches import count_step


class Validation:
    """Scores every row of the validation data, which errors call `origin`."""

    def __init__(
        self, network: Network, store: TrainingStore, precision: Precision, origin: str, options: Options, ranks: Ranks
    ) -> None:
        self._origin, self._ranks, layers = origin, ranks, network.inputs + network.outputs
        with concerning(origin):
            self.dataset = Dataset(network, _centered(network.model), layers, may_skip=True, ranks=ranks)
            self.feed = Feed(store.device, self.dataset, once_in_order=True, is_reused=True)
        self._accumulators = [MetricAccumulator(store.device, layer, self.feed.batch_size) for layer in network.outputs]
        context = Context(network, store, self.feed, precision, options, self._accumulators)
        self._step = compile(with_losses(network), context, Mode.EVALUATION).program(*count_step(self.feed.step))

    def run(self, while_scoring: contextlib.AbstractContextManager[None]) -> list[Score]:
        """Returns each output's score over every row that can be read."""
        with self._ranks.together(), while_scoring:
            own = self._own_totals()
        totals, samples = (np.sum(parts, axis=0) for parts in zip(*self._ranks.gather(own), strict=True))
        if not samples:
            raise ConvnetError(f"{self._origin}: none of its images can be read; fix them.")
        return [Score.of(row) for row in totals]

    def _own_totals(self) -> tuple[np.ndarray, int]:
        """Returns each output's totals over this rank's rows, and the number of those rows.

        Samples that only fill the last batch, or that replace unreadable images, do not count.
        """
        dataset, firsts, size, rows = self.dataset, self.feed.batch_starts, self.feed.batch_size, self.feed.rows
        full = range(firsts.start, rows - size + 1, firsts.step)
        firsts, whole = full if dataset.config.drop_last else firsts, 0 if dataset.is_decoded else len(full)
        self.feed.seek(0)
        totals, samples = self._totals_over(whole).sum(axis=1), whole * size
        for first in firsts[whole:]:
            by_sample = self._totals_over(1)
            counted = [at for at in range(min(size, rows - first)) if first + at not in dataset.skipped]
            totals += by_sample[:, counted].sum(axis=1)
            samples += len(counted)
        return totals, samples

    def _totals_over(self, batches: int) -> np.ndarray:
        """Runs that many more batches, and returns their totals by output and by position in the batch."""
        for accumulator in self._accumulators:
            accumulator.reset()
        self.feed.run(self._step, batches * self.feed.multiplicity)
        return np.stack(widened([accumulator.by_sample() for accumulator in self._accumulators]))


def _centered(model: schema.Model) -> schema.DatasetConfig:
    """Returns the validation config without the settings that would shift rows into padding."""
    plain = copy.deepcopy(model.valid_dataset)
    for stream in plain.data_config:
        if stream.crop_padding:
            stream.ClearField("can_translate")
    if image_streams(plain) and not plain.HasField("batch_size"):
        plain.batch_size = model.train_dataset.batch_size
    return plain
