"""Runs a network over a dataset, and keeps each sample's own results."""

from collections.abc import Iterator, Sequence

import numpy as np

from convnet.compiler.compile import Context, Mode, compile
from convnet.compiler.options import DEFAULT_OPTIONS
from convnet.compiler.outputs import MetricAccumulator, with_losses
from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.data.plain import without_augmentation
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import precision_on
from convnet.ir.stores import ParameterStore
from cudamat.ops import batches
from cudamat.ops.images import images
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer
from cudamat.runtime.program import Program

GPU_BATCH, CPU_BATCH = 128, 32  # samples
LARGEST_LAYER = 1 << 24  # It counts values in a batch, which must fit beside a run that is training.
STRETCH_SAMPLES, STRETCH_BYTES = 512, 32 << 20  # The larger of the two is read in one place.


class Probe:
    """Gives, after each batch, the activations of the outputs and of the layers `shown`.

    It only reads `store`, and applies no augmentation. The caller must close it.
    """

    def __init__(
        self, network: Network, store: ParameterStore, config: schema.DatasetConfig, shown: Sequence[Layer]
    ) -> None:
        device, largest = store.device, max(layer.shape.size for layer in network.layers.values())
        limit = GPU_BATCH if device.is_gpu else CPU_BATCH
        config = without_augmentation(config, max(min(limit, LARGEST_LAYER // largest), 1))
        self.dataset = Dataset(network, config, network.inputs + network.outputs, may_skip=True)
        self._first_stream = self.dataset.streams[network.data_owner(network.inputs[0]).name]
        self._feed = Feed(device, self.dataset, once_in_order=True)
        self.close = self._feed.close

        batch_size, feed = self._feed.batch_size, self._feed
        self._accumulators = {layer: MetricAccumulator(device, layer, batch_size) for layer in network.outputs}
        context = Context(
            network, store, feed, precision_on(device, network.model), DEFAULT_OPTIONS, [*self._accumulators.values()]
        )
        results = [*(layer.value for layer in (*network.outputs, *shown)), *(layer.data for layer in network.outputs)]
        compiled = compile(with_losses(network), context, Mode.EVALUATION, results)
        self._activations = {layer: compiled.results[layer.value] for layer in (*network.outputs, *shown)}
        self._data = {layer: compiled.results[layer.data] for layer in network.outputs}
        for layer in network.inputs:  # A report shows their data before it is normalized.
            raw = self._data[layer] = images(device, (batch_size, 1, 1, layer.row.size), FLOAT32)
            compiled.launches.extend(batches.gather(feed.source(layer)._replace(mean=None, std=None), raw))
        kept = [*self._activations.values(), *self._data.values()]
        self._program = Program([*compiled.launches, *batches.count_step(feed.step)], kept)

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs each batch, and yields the positions of its real samples, and their rows in the data.

        Stretches of the data come in a random order, so that a caller who stops early has not seen only its start.
        """
        size, count = self._feed.batch_size, self.dataset.rows
        stretch = max(STRETCH_SAMPLES, STRETCH_BYTES // self.dataset.row_bytes) // size * size
        for start in np.random.default_rng(0).permutation(np.arange(0, count, stretch)).tolist():
            self._feed.seek(start // size)
            for first in range(start, min(start + stretch, count), size):
                for accumulator in self._accumulators.values():
                    accumulator.reset()
                self._feed.run(self._program, 1)
                rows = np.arange(first, min(first + size, count))
                rows = rows[~np.isin(rows, list(self.dataset.skipped))]
                yield rows - first, rows

    def losses(self, layer: Layer) -> np.ndarray:
        """Returns each sample's loss or, for a loss per frame, the mean over the frames that count."""
        totals = self._accumulators[layer].by_sample()
        return totals[:, 0] / np.where(totals[:, 3] > 0, totals[:, 3], 1)

    def activations(self, layer: Layer, position: int | None = None) -> np.ndarray:
        """Returns a row for each sample, or the row of one."""
        return _rows_of(self._activations[layer], position)

    def data(self, layer: Layer, position: int | None = None) -> np.ndarray:
        """Returns an output's targets, or an input's values before normalization, as `activations` does."""
        return _rows_of(self._data[layer], position)

    def location(self, row: int) -> str:
        """Returns where a user finds that sample."""
        rows = self._first_stream.rows
        return rows.location(row) if hasattr(rows, "location") else f"row {row}"


def _rows_of(buffer: Buffer, position: int | None) -> np.ndarray:
    samples, height, width, _ = buffer.shape
    if position is None:
        return buffer.download().transpose(0, 3, 1, 2).reshape(samples, -1)
    sample = buffer.view((1, *buffer.shape[1:]), buffer.pitch, position * height * width * buffer.pitch)
    return _rows_of(sample, None)[0]
