"""Which rows each step gets. It is a function of the seed and the step alone, so a resumed run sees the same data."""

import functools
from dataclasses import dataclass

import numpy as np

from convnet.seeds import generator_for


@dataclass(frozen=True)
class Order:
    """Epochs follow one another, and are cut into chunks. A pass serves a chunk's whole batches.

    With a `run_length`, an epoch has runs of so many rows in random order. `shuffles` reorders the chunk for each pass.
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
        first, end = number * self.chunk_size, (number + 1) * self.chunk_size
        if not self.run_length:
            return np.arange(first, end) % self.rows
        epochs = range(first // self.rows, (end - 1) // self.rows + 1)
        return np.concatenate(
            [_epoch(self, epoch)[max(first - epoch * self.rows, 0) : end - epoch * self.rows] for epoch in epochs]
        )

    def positions(self, pass_number: int) -> np.ndarray:
        """A line for each step of the pass, of positions in its chunk."""
        positions = np.arange(self.chunk_size)
        if self.shuffles:
            generator_for(self.seed, "shuffle", pass_number).shuffle(positions)
        return positions[: self.steps_per_pass * self.batch_size].reshape(-1, self.batch_size)


@functools.lru_cache(maxsize=2)
def _epoch(order: Order, number: int) -> np.ndarray:
    starts = generator_for(order.seed, "epoch", number).permutation(np.arange(0, order.rows, order.run_length))
    rows = (starts[:, None] + np.arange(min(order.run_length, order.rows))).ravel()
    return rows[rows < order.rows]
