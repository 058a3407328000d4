"""`compute_mean`."""

from argparse import Namespace

import numpy as np

from convnet.reports import summary
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.toronto.standalone_layer import StandaloneLayer

BATCH_VALUES = 1 << 20  # their float64 copy stays near the processor
MAX_CORRELATED = 4096  # channels


def run(arguments: Namespace) -> int:
    lone, console = StandaloneLayer(arguments.layer, arguments.data, normalizes=False), summary.open_console()
    guard = OverwriteGuard("compute_mean", [arguments.output], arguments.overwrite, lone.paths)
    layer, dataset, data = lone.layer, lone.dataset, lone.data
    if data.batch_size < 1:
        raise ConvnetError(f"{arguments.data}: batch_size is {data.batch_size}; it must be 1 or more.")
    if data.drop_last:  # The config's batch size says only which rows count.
        dataset.rows = dataset.rows // data.batch_size * data.batch_size or dataset.rows
    data.batch_size = max(BATCH_VALUES // layer.shape.size, 1)
    moments = Moments(layer.frames, layer.frame.channels)
    with (
        lone.passes(arguments.device) as passes,
        guard.replacing_hdf5() as file,
        summary.counting(console, passes.rows) as advance,
    ):
        for (rows,) in passes:
            moments.add(rows)
            advance(len(rows))
        statistics = moments.statistics()
        file.update({name: values.astype(np.float32) for name, values in statistics.items()})
    if "pixel_cov" not in statistics:
        warn(f"{layer.label} has over {MAX_CORRELATED} channels, so pixel_cov, S and U are left out.")
    console.print(f"Wrote {', '.join(statistics)} of {passes.rows:,} samples to {arguments.output}.", soft_wrap=True)
    return 0


class Moments:
    """Float64 sums of rows ordered [t][channel][y][x], less the first so that a large mean cancels nothing."""

    def __init__(self, frames: int, channels: int) -> None:
        self._frames, self._channels, self._count = frames, channels, 0

    def add(self, rows: np.ndarray) -> None:
        values = rows.reshape(len(rows), self._frames, self._channels, -1)
        if not self._count:
            self._origin = values[0].astype(np.float64)
            self._sums, self._squares = np.zeros((2, *self._origin.shape))
            self._products = np.zeros((self._channels,) * 2) if self._channels <= MAX_CORRELATED else None
        self._count += len(rows)
        shifted = values - self._origin
        self._sums += shifted.sum(axis=0)
        self._squares += np.einsum("ntcp,ntcp->tcp", shifted, shifted)
        if self._products is not None:
            self._products += _channel_products(shifted)

    def statistics(self) -> dict[str, np.ndarray]:
        offset = self._sums / self._count
        mean, variance = self._origin + offset, np.maximum(self._squares / self._count - offset**2, 0)
        pixel_mean = mean.mean(axis=(0, 2))
        spread = mean - pixel_mean[:, None]  # of the positions' means about their channel's
        pixel_std = np.sqrt((variance + spread**2).mean(axis=(0, 2)))
        rows = {"mean": mean, "std": np.sqrt(variance), "pixel_mean": pixel_mean, "pixel_std": pixel_std}
        statistics = {name: values.reshape(1, -1) for name, values in rows.items()}
        if self._products is None:
            return statistics
        products = self._products / self._count - _channel_products(offset) + _channel_products(spread)
        scale = np.where(pixel_std > 0, pixel_std, 1)
        correlation = products / (mean.size // self._channels) / np.outer(scale, scale)
        vectors, values, _ = np.linalg.svd(correlation, hermitian=True)
        return statistics | {"pixel_cov": correlation, "S": values, "U": vectors}


def _channel_products(values: np.ndarray) -> np.ndarray:
    """Summed over every axis but the last but one."""
    lines = np.moveaxis(values, -2, 0).reshape(values.shape[-2], -1)
    return lines @ lines.T
