"""A feature's average_batches and average_online."""

import numpy as np

from convnet.config.schema import Config
from convnet.errors import ConvnetError


def check_averages(feature: Config) -> None:
    for field in ("average_batches", "average_online"):
        if (count := getattr(feature, field)) < 1:
            raise ConvnetError(f"{field} of '{feature.layer}' is {count}; it must be 1 or more.")


class Averager:
    """Turns forward passes of `total` rows in all into `rows`. It holds one pass, however many it averages.

    Where passes are too few or too short to fill a group, a row is the mean of those that have it, and `is_ragged`.
    """

    def __init__(self, feature: Config, total: int) -> None:
        self._passes, self._run = feature.average_batches, feature.average_online
        self.rows = total // (self._passes * self._run)
        self.is_ragged = False
        self._to_come, self._to_give = total, total // self._passes
        self._sums, self._lengths = np.zeros(0), list[int]()  # of the group of passes that is open
        self._run_sum, self._run_length = np.zeros(()), 0  # and of the run of rows

    def add(self, values: np.ndarray) -> np.ndarray:
        """The rows that this pass completes."""
        values = self._over_passes(values) if self._passes > 1 else values
        return self._over_rows(values) if self._run > 1 else values

    def _over_passes(self, values: np.ndarray) -> np.ndarray:
        if self._lengths:
            self._sums[: len(values)] += values
        else:
            self._sums = values.astype(np.float64)
        self._lengths.append(len(values))
        self._to_come -= len(values)
        if len(self._lengths) < self._passes and self._to_come:
            return values[:0]
        sums = self._sums[: self._to_give]
        counts = len(self._lengths) - np.searchsorted(self._lengths[::-1], np.arange(len(sums)), "right")
        self.is_ragged |= bool((counts < self._passes).any())
        self._to_give -= len(sums)
        self._lengths = []
        return sums / counts[:, None]

    def _over_rows(self, values: np.ndarray) -> np.ndarray:
        missing, width = self._run - self._run_length, values.shape[1]
        self._run_sum = self._run_sum + values[:missing].sum(axis=0, dtype=np.float64)
        self._run_length = (self._run_length + len(values)) % self._run
        if len(values) < missing:
            return values[:0]
        end = len(values) - self._run_length
        sums = np.vstack([self._run_sum, values[missing:end].reshape(-1, self._run, width).sum(1, np.float64)])
        self._run_sum = values[end:].sum(axis=0, dtype=np.float64)
        return sums / self._run
