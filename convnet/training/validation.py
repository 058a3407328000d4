"""Scores a network on the model's validation data."""

import copy

import numpy as np

from convnet import compiler
from convnet.config.schema import Config
from convnet.data.dataset import Dataset
from convnet.data.feed import Feed
from convnet.data.photo_config import photo_streams
from convnet.errors import ConvnetError, concerning
from convnet.network import Network
from convnet.options import Options
from convnet.outputs import Score, Tally
from convnet.parameters import TrainingStore
from convnet.precision import Precision


class Validation:
    """`origin` is what errors call the data."""

    def __init__(self, network: Network, store: TrainingStore, precision: Precision, origin: str, options: Options):
        self._origin = origin
        with concerning(origin):
            self._dataset = Dataset(network, _centred(network.model), network.inputs + network.outputs, may_skip=True)
            self.feed = Feed(store.device, self._dataset, once_in_order=True, is_reused=True)
        self._tallies = [Tally(store.device, layer, self.feed.batch_size) for layer in network.outputs]
        self._step = compiler.validation_step(network, store, self.feed, precision, self._tallies, options)

    def run(self) -> list[Score]:
        """For each output: over all of a text, every photo that can be read, or the whole batches of other data."""
        self.feed.seek(0)
        if self._dataset.has_photos or self._dataset.has_text:
            return self._score_each_case()
        steps = self.feed.rows // self.feed.batch_size * self.feed.multiplicity
        self._tally(steps)
        return [tally.mean() for tally in self._tallies]

    def _tally(self, steps: int) -> None:
        for tally in self._tallies:
            tally.reset()
        self.feed.run(self._step, steps)

    def _score_each_case(self) -> list[Score]:
        """Leaves out the cases that fill the last batch, or stand in for bad photos."""
        views = self.feed.multiplicity
        rows, size, sums, count = self.feed.rows, self.feed.batch_size, np.zeros((len(self._tallies), 2)), 0
        for first in range(0, rows, size):
            self._tally(views)
            own = [at for at in range(min(size, rows - first)) if first + at not in self._dataset.skipped]
            sums += [tally.by_case()[own, :2].sum(0) for tally in self._tallies]
            count += len(own) * views
        if not count:
            raise ConvnetError(f"{self._origin}: none of its photos can be read; mend them.")
        return [Score(*means) for means in (sums / count).tolist()]


def _centred(model: Config) -> Config:
    """A copy without the settings that would shift rows into padding."""
    plain = copy.deepcopy(model.valid_dataset)
    for stream in plain.data_config:
        if stream.crop_padding:
            stream.ClearField("can_translate")
    if photo_streams(plain) and not plain.HasField("batch_size"):
        plain.batch_size = model.train_dataset.batch_size
    return plain
