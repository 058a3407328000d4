"""Averages features as their average_batches and average_online fields ask."""

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.inference.dataset_passes import DatasetPasses
from convnet.support.errors import ConvnetError
from cudamat.ops.images import ceil_div


def check_averages(feature: schema.FeatureStreamConfig) -> None:
    for field in ("average_batches", "average_online"):
        if (count := getattr(feature, field)) < 1:
            raise ConvnetError(f"{field} of '{feature.layer}' is {count}; it must be 1 or more.")


class Averager:
    """Averages a feature's forward passes into `rows` rows. It holds one pass, however many it averages.

    Where the data does not fill the last groups, a row is the mean of the samples that there are, and `is_ragged` is
    set. With `drop_last`, there are only as many rows as in Toronto ConvNet, and the rest are left out.
    """

    def __init__(self, feature: schema.FeatureStreamConfig, source: DatasetPasses, drop_last: bool) -> None:
        self._passes, self._run = feature.average_batches, feature.average_online
        self._rows_to_read, self._drop_last = source.rows, drop_last
        self._rows_to_emit = source.rows // self._passes if drop_last else _rows_of_groups(source, self._passes)
        self.rows = self._rows_to_emit // self._run if drop_last else ceil_div(self._rows_to_emit, self._run)
        if not self.rows:
            raise ConvnetError(
                f"feature '{feature.layer}' would be empty: it averages {self._passes * self._run:,} rows, and the "
                f"data has {source.rows:,}; lower average_batches or average_online, or remove drop_last."
            )
        self.is_ragged = False
        self._sums, self._lengths = np.zeros(0), list[int]()  # the unfinished group of passes
        self._run_sum, self._run_length = np.zeros(()), 0  # the unfinished run of rows

    @property
    def is_between_rows(self) -> bool:
        """Returns whether every pass so far has gone into a complete row."""
        return not (self._lengths or self._run_length)

    def skip(self, rows: int) -> None:
        """Counts the `rows` of whole batches that an earlier run added, after which it was between rows."""
        self._rows_to_read -= rows
        self._rows_to_emit -= rows // self._passes

    def add(self, values: np.ndarray) -> np.ndarray:
        """Returns the rows that this pass completes."""
        self._rows_to_read -= len(values)
        values = self._over_passes(values) if self._passes > 1 else values
        values = self._over_rows(values) if self._run > 1 else values
        if self._run_length and not (self._rows_to_read or self._drop_last):
            self.is_ragged = True
            return np.vstack([values, self._run_sum / self._run_length])
        return values

    def _over_passes(self, values: np.ndarray) -> np.ndarray:
        if self._lengths:
            self._sums[: len(values)] += values
        else:
            self._sums = values.astype(np.float64)
        self._lengths.append(len(values))
        if len(self._lengths) < self._passes and self._rows_to_read:
            return values[:0]
        sums = self._sums[: self._rows_to_emit]
        counts = len(self._lengths) - np.searchsorted(self._lengths[::-1], np.arange(len(sums)), "right")
        self.is_ragged |= bool((counts < self._passes).any())
        self._rows_to_emit -= len(sums)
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


def _rows_of_groups(source: DatasetPasses, passes: int) -> int:
    """Returns the number of rows that groups of `passes` passes give. A group is as long as its first pass."""
    batches, remainder = divmod(source.rows // source.views, source.batch_size)
    full_groups, groups = (ceil_div(count * source.views, passes) for count in (batches, batches + bool(remainder)))
    return full_groups * source.batch_size + (groups - full_groups) * remainder
