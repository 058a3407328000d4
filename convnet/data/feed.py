"""Keeps a dataset's rows on the device: all of them where they fit, and otherwise a chunk at a time."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from convnet.config.schema import Config
from convnet.data.dataset import Dataset
from convnet.data.order import Order
from convnet.errors import ConvnetError
from convnet.layer import Layer
from convnet.seeds import key_for
from cudamat.ops.batches import Source
from cudamat.ops.images import ceil_div
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64
from cudamat.runtime.memory import Device

RESIDENT_SHARE = 0.5  # of the device's free memory; activations need the rest
CHUNK_BYTES = 1 << 30  # of a chunk whose size we choose
SLAB_BYTES = 16 << 20  # what passes through the host at a time; malloc reuses blocks this small
STREAMED_RUN_BYTES = 256 << 10  # shorter reads at random places are slow
PHOTOS_PER_CHUNK, PHOTO_CHUNKS_AHEAD = 128, 3  # enough to keep every core busy


class Feed:
    """With `once_in_order`, step s gets rows from s * batch_size on."""

    def __init__(self, device: Device, dataset: Dataset, once_in_order: bool = False) -> None:
        config, row_bytes, self._dataset, self._streams = dataset.config, dataset.row_bytes, dataset, dataset.streams
        self._network, self.batch_size, self.rows = dataset.network, config.batch_size, dataset.rows
        room = int(device.free_bytes() * RESIDENT_SHARE)
        self.is_resident = not (once_in_order or dataset.has_photos) and self.rows * row_bytes <= room
        if config.batch_size < 1:
            raise ConvnetError(f"batch_size is {config.batch_size}; it must be 1 or more.")
        if once_in_order:
            self.batch_size = min(config.batch_size, self.rows)
            most = min(SLAB_BYTES // row_bytes, PHOTOS_PER_CHUNK if dataset.has_photos else SLAB_BYTES)
            steps = min(max(most // self.batch_size, 1), ceil_div(self.rows, self.batch_size))
            self._order = Order(self.rows, self.batch_size, steps * self.batch_size)
        else:
            self._order = self._choose_order(config, row_bytes, room)

        held = self.rows if self.is_resident else self._order.chunk_size
        self.step = device.zeros((1,), INT64)
        self._positions = device.empty((self._order.steps_per_pass, self.batch_size), INT32)
        self._buffers = {name: device.empty((held, s.rows.width), s.rows.dtype) for name, s in self._streams.items()}
        self._statistics = {name: [device.array(x, FLOAT32) for x in s.statistics] for name, s in self._streams.items()}
        self.next_step, self._pass, self._chunk = 0, -1, -1
        self._lead = PHOTO_CHUNKS_AHEAD if dataset.has_photos else int(config.pipeline_loads)
        self._last_chunk = (self.rows - 1) // self._order.chunk_size if once_in_order else sys.maxsize
        self._readers = ThreadPoolExecutor(1 + self._lead if dataset.has_photos else 1)
        self._ahead: dict[int, Future[list[np.ndarray]]] = {}
        if self.is_resident:
            self._load_all(max(SLAB_BYTES // row_bytes, 1))
        else:  # labels are small, and a bad one should not wait hours to be found
            for stream in self._streams.values():
                if any(self._network.layers[taker].has_labels for taker in stream.croppings):
                    stream.read(np.arange(self.rows))

    def source(self, layer: Layer) -> Source:
        owner = self._network.data_owner(layer).name
        mean, deviation = self._statistics[owner] or (None, None)
        cropping, key = self._streams[owner].croppings[layer.name], key_for(self._network.model.seed, "crop", owner)
        return Source(self._buffers[owner], self._positions, self.step, cropping, mean, deviation, key)

    def seek(self, step: int) -> None:
        self.next_step = step
        self.step.upload(np.array([step]))

    def run(self, program: Callable[[], None], steps: int) -> None:
        """Queues `program`, which must count `step`, so many times. The host acts only between passes."""
        end, per_pass = self.next_step + steps, self._order.steps_per_pass
        while self.next_step < end:
            self._prepare(self.next_step // per_pass)
            count = min(end, (self._pass + 1) * per_pass) - self.next_step
            for _ in range(count):
                program()
            self.next_step += count

    def close(self) -> None:
        """Stops reading ahead, and any processes that decode photos."""
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._dataset.close()

    def _choose_order(self, config: Config, row_bytes: int, room: int) -> Order:
        chunk_size = config.chunk_size if 0 < config.chunk_size < self.rows else self.rows
        run_length = max(config.random_access_chunk_size, 1) if config.randomize_cpu else 0
        shuffles = config.randomize_gpu
        if chunk_size < self.batch_size:
            limit = (
                f"the data has only {self.rows} rows" if chunk_size == self.rows else f"chunk_size is only {chunk_size}"
            )
            raise ConvnetError(f"batch_size is {self.batch_size}, but {limit}; lower batch_size.")
        if self._dataset.has_photos and chunk_size == self.rows:
            chunk_size = max(min(PHOTOS_PER_CHUNK, self.rows) // self.batch_size, 1) * self.batch_size
            run_length = run_length or int(config.randomize_gpu)
            # A chunk may span two epochs, which shuffling it would mix.
            shuffles = shuffles and config.max_reuse_count > 0
        if chunk_size * row_bytes > room:
            chunk_size = max(min(room, CHUNK_BYTES) // row_bytes // self.batch_size, 1) * self.batch_size
            if (
                config.randomize_gpu and not run_length
            ):  # shuffling within our chunks alone would leave sorted data sorted
                run_length = max(min(STREAMED_RUN_BYTES // row_bytes, chunk_size // 256), 1)
        passes = 1 + max(config.max_reuse_count, 0)
        return Order(self.rows, self.batch_size, chunk_size, passes, run_length, shuffles, self._network.model.seed)

    def _load_all(self, slab: int) -> None:
        for first in range(0, self.rows, slab):
            self._upload(self._dataset.read(np.arange(first, min(first + slab, self.rows))), first)

    def _prepare(self, pass_number: int) -> None:
        if pass_number == self._pass:
            return
        chunk, positions = pass_number // self._order.passes_per_chunk, self._order.positions(pass_number)
        if self.is_resident:
            positions = self._order.chunk(chunk)[positions]
        elif chunk != self._chunk:
            wanted = [chunk, *range(chunk + 1, min(chunk + self._lead, self._last_chunk) + 1)]
            self._ahead = {n: self._ahead.get(n) or self._readers.submit(self._read, n) for n in wanted}
            arrays = self._ahead.pop(chunk).result()
            if self._dataset.has_photos:  # or each of the upload's threads would spin on a core that could decode
                self.step.device.synchronize()
            self._upload(arrays, 0)
        self._positions.upload(positions)
        self._pass, self._chunk = pass_number, chunk

    def _read(self, chunk: int) -> list[np.ndarray]:
        return self._dataset.read(self._order.chunk(chunk), chunk)

    def _upload(self, arrays: list[np.ndarray], first_row: int) -> None:
        for buffer, values in zip(self._buffers.values(), arrays, strict=True):
            buffer.view(values.shape, start=first_row * buffer.pitch).upload(values)
