"""Implements Polyak averaging: the mean of recent copies of the edges' parameters is validated and saved."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.formats import checkpoint
from convnet.formats.pbtxt import limits, schema
from convnet.ir.parameters import Parameter
from convnet.ir.stores import TrainingStore
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from convnet.training.averaging import Average
from cudamat.runtime.devices import get_device
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer, Device
from cudamat.runtime.program import Program

MEMORY_FRACTION = 0.5  # of the free memory, which the copies may take
MAX_COPIES = limits.MAX_FIELD_VALUES["polyak_queue_size"]


class Copy(NamedTuple):
    """Holds one copy. `flat` is laid out as the store's weights are, and `take` fills it from them."""

    flat: Buffer
    take: Callable[[], None]


class PolyakRing(Average):
    """Keeps a ring of copies: on the device as far as they fit, and then on the host."""

    is_on = True

    def __init__(self, model: schema.Model, store: TrainingStore) -> None:
        super().__init__(store)
        self._model = model
        self._parameters = [parameter for parameter in store.parameters if parameter.belongs_to_edge]
        self._spare = self._allocate()
        self._ring: deque[Copy] = deque()  # oldest first

    def steps_due(self, after: int, until: int) -> list[int]:
        """Returns the steps after which to `push`. They span the whole run, since a save may come at any step."""
        period = self._model.polyak_after
        return [step for step in range(after + period - after % period, until + 1, period) if not self._skips(step)]

    def push(self) -> None:
        self._next_copy().take()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Gives the store's edges the ring's mean during the block, unless the ring is empty."""
        if not self._ring:
            yield
            return
        live = self._store.snapshot()
        try:
            self._store.restore(self._mean(live))
            yield
        finally:
            self._store.restore(live)

    def state(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the copies as a checkpoint's datasets."""
        for (index, copy), parameter in itertools.product(enumerate(self._ring), self._parameters):
            yield _name(index, parameter), parameter.as_columns(self._view(copy, parameter).download())

    def save(self, path: Path, position: checkpoint.Position, more: checkpoint.Entries) -> None:
        """Writes a whole checkpoint, with its optimizer state, as Toronto ConvNet does."""
        with self.averaged():
            checkpoint.save(path, self._store, position, more)

    def start(self, source: Path | None) -> None:
        """Takes as many of the checkpoint's newest copies as fit."""
        if not (source and self._parameters):
            return
        with checkpoint.opened(source) as file:
            indices = [*itertools.takewhile(lambda index: _name(index, self._parameters[0]) in file, range(MAX_COPIES))]
            if not all(_name(index, parameter) in file for index in indices for parameter in self._parameters):
                warn(f"{source} has Polyak copies of only some edges, so the average starts again.")
                return
            for index in indices[-len(self._spare) :]:
                copy = self._next_copy()
                for parameter in self._parameters:
                    columns = checkpoint.read_like(file, _name(index, parameter), parameter)
                    self._view(copy, parameter).upload(parameter.channels_last(columns))

    def _skips(self, step: int) -> bool:
        """Returns whether to take no copy. As in Toronto ConvNet, a window ends before its validation or save."""
        model = self._model
        span, periods = model.polyak_after * model.polyak_queue_size, (model.validate_after, model.save_after)
        is_in_a_window = any(period <= 0 or step % period >= period - span for period in periods)
        return not is_in_a_window and any(step % period == 0 for period in periods)

    def _allocate(self) -> list[Copy]:
        count, weights, host = self._model.polyak_queue_size, self._store.weights, get_device("cpu")
        if not 1 <= count <= MAX_COPIES:
            raise ConvnetError(f"polyak_queue_size is {count}; with polyak_after it must be from 1 to {MAX_COPIES:,}.")
        capacity = {
            device: int(device.free_bytes() * MEMORY_FRACTION) // weights.nbytes for device in (weights.device, host)
        }
        if count > sum(capacity.values()):
            raise ConvnetError(
                f"polyak_queue_size is {count}, but memory has room for {sum(capacity.values())} copies of the "
                f"weights, of {weights.nbytes:,} bytes each; lower it."
            )
        return [self._new_copy(weights.device if index < capacity[weights.device] else host) for index in range(count)]

    def _new_copy(self, device: Device) -> Copy:
        weights = self._store.weights
        flat = device.zeros(weights.shape, FLOAT32)
        if device is not weights.device:
            return Copy(flat, lambda: flat.upload(self._store.snapshot()))
        return Copy(flat, Program(self._store.copy_weights_to(flat)))

    def _next_copy(self) -> Copy:
        self._ring.append(self._spare.pop() if self._spare else self._ring.popleft())
        return self._ring[-1]

    def _mean(self, live: np.ndarray) -> np.ndarray:
        """Returns the mean. It is summed on the host in float64, so that it does not depend on where the copies are."""
        mean = live.copy()
        for value in map(self._store.value, self._parameters):
            start, total = value.offset // FLOAT32.itemsize, np.zeros(value.length)
            for copy in self._ring:
                total += copy.flat.view((value.length,), start=start).download()
            np.divide(total, len(self._ring), out=mean[start : start + value.length], casting="same_kind")
        return mean

    def _view(self, copy: Copy, parameter: Parameter) -> Buffer:
        return self._store.part_of(copy.flat, parameter)


def _name(index: int, parameter: Parameter) -> str:
    return f"__polyak_{index}__{parameter.name}"
