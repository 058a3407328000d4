"""Computes the means and standard deviations of a dataset, for `compute_mean`."""

from pathlib import Path

import numpy as np

from convnet.support.errors import ConvnetError
from convnet.support.notices import log_progress, warn
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.support.progress_bar import ProgressBar, no_bar
from convnet.toronto.standalone_layer import StandaloneLayer

BATCH_VALUES = 1 << 20  # Their float64 copy fits in the processor's cache.
MAX_CORRELATED = 4096  # channels


def write_means(
    data_path: Path,
    layer_path: Path,
    output: Path,
    overwrite: bool = False,
    device: str | None = None,
    bar: ProgressBar = no_bar,
) -> None:
    """Writes a `mean_file` for the data that a data config feeds to an input layer."""
    standalone = StandaloneLayer(layer_path, data_path, normalizes=False)
    guard = OverwriteGuard("compute_mean", [output], overwrite, standalone.paths)
    layer, dataset, data = standalone.layer, standalone.dataset, standalone.data
    if data.batch_size < 1:
        raise ConvnetError(f"{data_path}: batch_size is {data.batch_size}; it must be 1 or more.")
    if data.drop_last:  # The config's batch size says only which rows count.
        dataset.rows = dataset.rows // data.batch_size * data.batch_size or dataset.rows
    data.batch_size = max(BATCH_VALUES // layer.shape.size, 1)
    moments = Moments(layer.frames, layer.frame.channels)
    with (
        standalone.passes(device) as passes,
        guard.replacing_hdf5() as file,
        bar(passes.rows) as advance,
    ):
        for (rows,) in passes:
            moments.add(rows)
            advance(len(rows))
        statistics = moments.statistics()
        file.update({name: values.astype(np.float32) for name, values in statistics.items()})
    if "pixel_cov" not in statistics:
        warn(f"{layer.label} has over {MAX_CORRELATED} channels, so pixel_cov, S and U are left out.")
    log_progress(f"Wrote {', '.join(statistics)} of {passes.rows:,} samples to {output}.")


class Moments:
    """Sums rows ordered [t][channel][y][x] in float64. It subtracts the first, so that a large mean cancels nothing."""

    def __init__(self, frames: int, channels: int) -> None:
        self._frames, self._channels, self._count = frames, channels, 0

    def add(self, rows: np.ndarray) -> None:
        values = rows.reshape(len(rows), self._frames, self._channels, -1)
        if not self._count:
            self._origin = values[0].astype(np.float64)
            self._sums, self._squares = np.zeros((2, *self._origin.shape))
            self._gram = np.zeros((self._channels,) * 2) if self._channels <= MAX_CORRELATED else None
        self._count += len(rows)
        shifted = values - self._origin
        self._sums += shifted.sum(axis=0)
        self._squares += np.einsum("ntcp,ntcp->tcp", shifted, shifted)
        if self._gram is not None:
            self._gram += _gram_matrix(shifted)

    def statistics(self) -> dict[str, np.ndarray]:
        offset = self._sums / self._count
        mean, variance = self._origin + offset, np.maximum(self._squares / self._count - offset**2, 0)
        pixel_mean = mean.mean(axis=(0, 2))
        spread = mean - pixel_mean[:, None]  # of the positions' means about their channel's
        pixel_std = np.sqrt((variance + spread**2).mean(axis=(0, 2)))
        rows = {"mean": mean, "std": np.sqrt(variance), "pixel_mean": pixel_mean, "pixel_std": pixel_std}
        statistics = {name: values.reshape(1, -1) for name, values in rows.items()}
        if self._gram is None:
            return statistics
        covariance = self._gram / self._count - _gram_matrix(offset) + _gram_matrix(spread)
        scale = np.where(pixel_std > 0, pixel_std, 1)
        correlation = covariance / (mean.size // self._channels) / np.outer(scale, scale)
        vectors, values, _ = np.linalg.svd(correlation, hermitian=True)
        return statistics | {"pixel_cov": correlation, "S": values, "U": vectors}


def _gram_matrix(values: np.ndarray) -> np.ndarray:
    """Returns the Gram matrix of the channels, which are the second to last axis."""
    lines = np.moveaxis(values, -2, 0).reshape(values.shape[-2], -1)
    return lines @ lines.T
