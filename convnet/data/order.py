"""Decides the rows of each step from the seed and the step alone, so that a resumed run sees the same data."""

import functools
from dataclasses import dataclass

import numpy as np

from convnet.support.seeds import generator_for


@dataclass(frozen=True)
class Order:
    """Splits the endless sequence of epochs into chunks. One pass over a chunk serves all of its full batches.

    With a `run_length`, an epoch consists of runs of that many consecutive rows, in random order. `shuffles` reorders
    the chunk for each pass.
    """

    rows: int
    batch_size: int
    chunk_size: int
    passes_per_chunk: int = 1
    run_length: int = 0
    shuffles: bool = False
    seed: int = 0

    @property
    def steps_per_pass(self) -> int:
        return self.chunk_size // self.batch_size

    def chunk(self, number: int) -> np.ndarray:
        """Returns the rows of a chunk."""
        first, end = number * self.chunk_size, (number + 1) * self.chunk_size
        if not self.run_length:
            return np.arange(first, end) % self.rows
        epochs = range(first // self.rows, (end - 1) // self.rows + 1)
        return np.concatenate(
            [_epoch(self, epoch)[max(first - epoch * self.rows, 0) : end - epoch * self.rows] for epoch in epochs]
        )

    def positions(self, pass_number: int) -> np.ndarray:
        """Returns a pass's batches as a (steps, batch size) array of positions in its chunk."""
        positions = np.arange(self.chunk_size)
        if self.shuffles:
            generator_for(self.seed, "shuffle", pass_number).shuffle(positions)
        return positions[: self.steps_per_pass * self.batch_size].reshape(-1, self.batch_size)


@dataclass(frozen=True)
class Shard:
    """Selects the shard of an order for rank `index` of `count`, which is the same slice of every batch."""

    order: Order
    index: int = 0
    count: int = 1

    @property
    def batch_size(self) -> int:
        return self.order.batch_size // self.count

    @property
    def first_sample(self) -> int:
        return self.index * self.batch_size

    @property
    def chunk_size(self) -> int:
        return self.order.chunk_size if self._has_whole_chunks else self.order.steps_per_pass * self.batch_size

    def in_whole_chunk(self, pass_number: int) -> np.ndarray:
        """Returns this rank's columns of the order's positions."""
        return self.order.positions(pass_number)[:, self.first_sample : self.first_sample + self.batch_size]

    def places(self, chunk: int) -> np.ndarray:
        """Returns the positions in a chunk of the rows that this rank needs, in ascending order."""
        if self._has_whole_chunks:
            return np.arange(self.order.chunk_size)
        return np.sort(self.in_whole_chunk(chunk * self.order.passes_per_chunk), axis=None)

    def positions(self, pass_number: int) -> np.ndarray:
        """Returns a pass's batches as a (steps, batch size) array of indices into `places`."""
        positions = self.in_whole_chunk(pass_number)
        return positions if self._has_whole_chunks else np.searchsorted(np.sort(positions, axis=None), positions)

    @property
    def _has_whole_chunks(self) -> bool:
        return self.count == 1 or (self.order.shuffles and self.order.passes_per_chunk > 1)


@functools.lru_cache(maxsize=2)
def _epoch(order: Order, number: int) -> np.ndarray:
    starts = generator_for(order.seed, "epoch", number).permutation(np.arange(0, order.rows, order.run_length))
    rows = (starts[:, None] + np.arange(min(order.run_length, order.rows))).ravel()
    return rows[rows < order.rows]
