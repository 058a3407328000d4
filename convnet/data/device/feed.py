"""Keeps a dataset's rows on the device: all of them if they fit, and otherwise a few chunks at a time."""

import sys
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from convnet.data.batches import Batches
from convnet.data.dataset import Dataset
from convnet.data.device.chunking import Chunking, plan_in_order, plan_training
from convnet.data.device.loader import Loader, cancel_or_wait
from convnet.data.images.box_rows import BoxRows, followed_layer
from convnet.data.order import Shard
from convnet.data.rows import Chunk
from convnet.data.streams.cropping import is_cropped
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.localizer import fields_of_view
from convnet.support.errors import ConvnetError
from convnet.support.seeds import key_for
from cudamat.ops.augmentation import Augmentation
from cudamat.ops.batches import Source
from cudamat.ops.boxes import ReceptiveFields
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64
from cudamat.runtime.memory import Device

MAX_RESIDENT_FRACTION = 0.5  # the largest fraction of free device memory for data; activations need the rest
LABELS_PER_READ = 1 << 20


class Feed(Batches):
    """Serves batches on the device. Step s gets batch s // multiplicity, as view s % multiplicity.

    With `once_in_order`, rows come in their stored order, and stay resident only if the feed `is_reused`. Otherwise the
    order is the config's, in the `chunking` of an earlier run if that still fits. `reserved` bytes of the device are
    left for the step. Each of the dataset's ranks gets an equal part of every combined batch, which it takes as
    `batches_per_step` batches of `batch_size` samples. The device's `step` counts those batches.
    """

    def __init__(
        self,
        device: Device,
        dataset: Dataset,
        once_in_order: bool = False,
        is_reused: bool = False,
        chunking: tuple[int, int] | None = None,
        reserved: int = 0,
    ) -> None:
        config, ranks, free = dataset.config, dataset.ranks, device.free_bytes() // dataset.ranks.ranks_on_device
        self._dataset, self._streams, self._network, self.rows = dataset, dataset.streams, dataset.network, dataset.rows
        for field in ("batch_size", "multiplicity"):
            if getattr(config, field) < 1:
                raise ConvnetError(f"{field} is {getattr(config, field)}; it must be 1 or more.")
        budget = min(ranks.gather(max(min(int(free * MAX_RESIDENT_FRACTION), free - reserved), 0)))
        if once_in_order:
            plan = plan_in_order(dataset, device, budget, is_reused)
        else:
            plan = plan_training(dataset, device, budget, Chunking(*chunking) if chunking else None)
        self._order, self.is_resident, self.chunking = plan.order, not plan.slots, plan.chunking
        self._shard = shard = Shard(plan.order, ranks.index, ranks.count)
        self.batches_per_step = dataset.batches_per_step
        self.batch_size, self.combined_batch_size = shard.batch_size // self.batches_per_step, plan.order.batch_size
        self.multiplicity, self.noise_names = config.multiplicity, () if ranks.is_first else ("rank", ranks.index)
        self._last_chunk = (self.rows - 1) // plan.order.chunk_size if once_in_order else sys.maxsize

        self.mixing = dataset.mixing
        self.step = device.zeros((1,), INT64)
        self._positions = device.empty((plan.order.steps_per_pass * self.batches_per_step, self.batch_size), INT32)
        self._statistics = {name: [device.array(x, FLOAT32) for x in s.statistics] for name, s in self._streams.items()}
        self._noise = {name: device.array(s.noise, FLOAT32) for name, s in self._streams.items() if s.noise is not None}
        self.next_step, self._pass, self._chunk = 0, -1, -1
        self._prefetched: dict[int, Future[None]] = {}
        slot_rows = shard.chunk_size if plan.slots else self.rows
        self._loader = Loader(device, dataset, plan.slots or 1, slot_rows, is_reused or not once_in_order)
        try:
            if self.is_resident:
                self._loader.load_all()
            else:
                self._check_labels()
        except BaseException:
            self.close()
            raise

    def source(self, layer: Layer) -> Source:
        owner = self._network.data_owner(layer).name
        stream, (mean, std) = self._streams[owner], self._statistics[owner] or (None, None)
        cropped, receiver = owner, layer.name
        if isinstance(stream.rows, BoxRows):
            cropped = receiver = followed_layer(self._network, stream.config).name
        cropping = self._streams[cropped].croppings[receiver]
        key = key_for(self._network.model.seed, "crop", self._streams[cropped].crop_seed_name)
        if is_cropped(cropping):  # As in Toronto ConvNet, an image that is not cropped has one view.
            cropping = cropping._replace(views=self.multiplicity)
        rows, noise = self._loader.buffers[owner], self._noise.get(owner)
        source = Source(rows, self._positions, self.step, cropping, mean, std, key, noise, self.multiplicity)
        return source._replace(first_sample=self._shard.first_sample)

    def augmentation(self, layer: Layer) -> Augmentation:
        return self._dataset.augmentations.get(self._network.data_owner(layer).name, Augmentation())

    def fields_of_view(self, layer: Layer) -> ReceptiveFields | None:
        has_boxes = isinstance(self._streams[self._network.data_owner(layer).name].rows, BoxRows)
        return fields_of_view(self._network, layer) if has_boxes else None

    def seek(self, step: int) -> None:
        self.next_step = step
        self.step.upload(np.array([step * self.batches_per_step]))

    @property
    def batch_starts(self) -> range:
        """Returns the first row of each of this rank's batches, for `once_in_order`. Some ranks may have one fewer."""
        return range(self._shard.first_sample, self.rows, self.combined_batch_size)

    def run(self, program: Callable[[], None], steps: int, once_ready: Callable[[], None] = lambda: None) -> None:
        """Queues `program` for `steps` steps. The program must increment `step` after each batch.

        The host acts only between passes, where it calls `once_ready` after the rows for the next steps have been read.
        """
        end, per_pass = self.next_step + steps, self._order.steps_per_pass * self.multiplicity
        while self.next_step < end:
            self._prepare(self.next_step // per_pass)
            once_ready()
            count = min(end, (self._pass + 1) * per_pass) - self.next_step
            for _ in range(count):
                program()
            self.next_step += count

    def close(self) -> None:
        """Stops prefetching, and stops any processes that decode images."""
        self._loader.close()
        self._dataset.close()

    def _check_labels(self) -> None:
        """Reads all labels now. They are small, and a bad one should not take hours to show up."""
        for stream in (stream for stream in self._streams.values() if stream.indices and stream.rows.width == 1):
            for first in range(0, self.rows, LABELS_PER_READ):
                stream.read(np.arange(first, min(first + LABELS_PER_READ, self.rows)))

    def _prepare(self, pass_number: int) -> None:
        if pass_number == self._pass:
            return
        chunk = pass_number // self._order.passes_per_chunk
        if self.is_resident:
            positions = self._order.chunk(chunk)[self._shard.in_whole_chunk(pass_number)]
        else:
            if chunk != self._chunk:
                self._await(chunk)
            positions = self._shard.positions(pass_number) + chunk % self._loader.slots * self._loader.slot_rows
        self._positions.upload(positions.reshape(self._positions.shape))
        self._pass, self._chunk = pass_number, chunk

    def _await(self, chunk: int) -> None:
        """Waits for a chunk, and prefetches those after it into the slots of chunks that have been served."""
        loader, self._pass, self._chunk = self._loader, -1, -1
        wanted = [chunk, *range(chunk + 1, min(chunk + loader.slots, self._last_chunk + 1))]
        cancel_or_wait(load for number, load in self._prefetched.items() if number not in wanted)
        self._prefetched = {number: load for number, load in self._prefetched.items() if number in wanted}
        for number in wanted:
            if number not in self._prefetched:
                part = Chunk(number, self._shard.places(number))
                self._prefetched[number] = loader.load(
                    number % loader.slots, self._order.chunk(number)[part.positions], part
                )
        self._prefetched[chunk].result()
