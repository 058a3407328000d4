"""Keeps running averages on the device: the moving average of weights, and the mean of accumulated gradients."""

from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN
from cudamat.ops.images import THREADS, ceil_div
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

VECTOR = 4  # On a GPU, offsets and lengths are multiples of this many values.


class Averaging(NamedTuple):
    """Gives a value that follows n others the weight max((power + 1) / (power + 1 + n), min_rate).

    The defaults give the plain mean. A `power` favors recent values, and `min_rate` makes the average exponential in
    the end. With a `period`, the average starts again after that many values.
    """

    period: int = 0
    power: float = 0.0
    min_rate: float = 0.0


def update_average(
    values: Buffer, average: Buffer, count: Buffer, averaging: Averaging, skips: Buffer | None = None
) -> list[Launch]:
    """Adds flat `values` to their `average`. The int64 `count` holds the number of earlier values, and is only read.

    The first value overwrites the average. Nothing changes while the int64 `skips` is set.
    """
    length, is_gpu = average.length, average.device.is_gpu
    is_aligned = not is_gpu or not any(
        own.offset % (VECTOR * FLOAT32.itemsize) or length % VECTOR for own in (values, average)
    )
    if not (values.shape == average.shape == (length,) and values.dtype is average.dtype is FLOAT32 and is_aligned):
        raise ShapeError(
            f"average: expected flat, aligned float32 buffers of one length, but got {values} and {average}"
        )
    constants = {"PERIOD": averaging.period, "POWER": float(averaging.power), "MIN_RATE": float(averaging.min_rate)}
    if not is_gpu:
        loop = loops.RegisteredLoop("update_average", constants | {"LENGTH": length})
        return [HostLaunch(loop, ((values, count, skips), average.view((1, 1, 1, length)), PLAIN), [average])]
    kernel = specialize("update_average", THREADS=THREADS, MAY_SKIP=skips is not None, **constants)
    blocks = ceil_div(length, VECTOR * THREADS)
    return [KernelLaunch(kernel, blocks, THREADS, (values, count, skips, average, length), [average])]
