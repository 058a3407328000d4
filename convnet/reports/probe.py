"""Takes a dataset's cases through a network, and keeps each case's own results."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np

from convnet.compiler import passes
from convnet.compiler.forward import ForwardPass
from convnet.compiler.outputs import Tally
from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import precision_on
from convnet.formats.pbtxt.schema import Config
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import Call, ImageOp
from convnet.ir.parameters import ParameterStore
from cudamat.ops import batches
from cudamat.ops.boxes import box_targets
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer
from cudamat.runtime.program import Program

GPU_BATCH, CPU_BATCH = 128, 32  # cases
LARGEST_LAYER = 1 << 24  # values in a batch, so that it fits beside a run that is training
STRETCH_CASES, STRETCH_BYTES = 512, 32 << 20  # read in one place; the larger counts
ORDER_FIELDS = ("chunk_size", "max_reuse_count", "randomize_cpu", "randomize_gpu", "multiplicity")
NOISE_FIELDS = ("can_translate", "can_flip", "pca_noise_stddev", "jitter_raw_image", "random_resized_crop")


class Probe:
    """It only reads `store`. After each batch it has the activations of the outputs and of the layers `shown`.

    Cases come without augmentation. Close it.
    """

    def __init__(self, network: Network, store: ParameterStore, config: Config, shown: Sequence[Layer]) -> None:
        device, largest = store.device, max(layer.shape.size for layer in network.layers.values())
        config = _plain(config, max(min(GPU_BATCH if device.is_gpu else CPU_BATCH, LARGEST_LAYER // largest), 1))
        self.dataset = Dataset(network, config, network.inputs + network.outputs, may_skip=True)
        self._first_stream = self.dataset.streams[network.data_owner(network.inputs[0]).name]
        self._feed = Feed(device, self.dataset, once_in_order=True)
        self.close = self._feed.close

        graph = Graph(device, precision_on(device, network.model), training=False)
        forward = ForwardPass(network, store, self._feed, graph)
        self._tallies = {layer: Tally(device, layer, self._feed.batch_size) for layer in network.outputs}
        for tally in self._tallies.values():
            forward.score(tally)
        self._activations = {layer: forward.activations[layer.name] for layer in (*network.outputs, *shown)}
        self._data = {layer: self._gather(graph, layer) for layer in network.inputs + network.outputs}
        kept = [*self._activations.values(), *self._data.values()]
        launches = passes.lower(passes.fuse(passes.prune(graph.nodes, kept), kept))
        self._program = Program([*launches, *batches.count_step(self._feed.step)], kept)

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs each, and gives the positions of its real cases, and their rows in the data.

        Stretches of the data come in a random order, so that a caller who stops early has not seen only its start.
        """
        size, count = self._feed.batch_size, self.dataset.rows
        stretch = max(STRETCH_CASES, STRETCH_BYTES // self.dataset.row_bytes) // size * size
        for start in np.random.default_rng(0).permutation(np.arange(0, count, stretch)).tolist():
            self._feed.seek(start // size)
            for first in range(start, min(start + stretch, count), size):
                for tally in self._tallies.values():
                    tally.reset()
                self._feed.run(self._program, 1)
                rows = np.arange(first, min(first + size, count))
                rows = rows[~np.isin(rows, list(self.dataset.skipped))]
                yield rows - first, rows

    def losses(self, layer: Layer) -> np.ndarray:
        """Each case's; by frame, the mean of those that count."""
        totals = self._tallies[layer].by_case()
        return totals[:, 0] / np.where(totals[:, 3] > 0, totals[:, 3], 1)

    def activations(self, layer: Layer, position: int | None = None) -> np.ndarray:
        """A row for each case, or that of one."""
        return _rows_of(self._activations[layer], position)

    def data(self, layer: Layer, position: int | None = None) -> np.ndarray:
        """Likewise: an output's targets, or an input's values before any mean is taken from them."""
        return _rows_of(self._data[layer], position)

    def place(self, row: int) -> str:
        """Where a user finds that case."""
        rows = self._first_stream.rows
        return rows.place(row) if hasattr(rows, "place") else f"row {row}"

    def _gather(self, graph: Graph, layer: Layer) -> Buffer:
        source = self._feed.source(layer)
        if layer.is_input:
            source = source._replace(mean=None, deviation=None)
        out = graph.temporary((self._feed.batch_size, 1, 1, layer.row.size), FLOAT32)
        if fields := None if layer.is_input else self._feed.fields_of_view(layer):
            return graph.add(Call(layer.label, [], [out], lambda: box_targets(source, fields, out)))
        return graph.add(ImageOp(layer.label, [], out, lambda to, ending: batches.gather(source, to, ending)))


def _plain(config: Config, batch_size: int) -> Config:
    plain = copy.deepcopy(config)
    plain.batch_size = batch_size
    for field in ORDER_FIELDS:
        plain.ClearField(field)
    for stream in plain.data_config:
        for field in NOISE_FIELDS:
            stream.ClearField(field)
    return plain


def _rows_of(buffer: Buffer, position: int | None) -> np.ndarray:
    cases, height, width, _ = buffer.shape
    if position is None:
        return buffer.download().transpose(0, 3, 1, 2).reshape(cases, -1)
    case = buffer.view((1, *buffer.shape[1:]), buffer.pitch, position * height * width * buffer.pitch)
    return _rows_of(case, None)[0]
