"""Resamples images along the height and the width, by tables of weights. The gradient uses the transposed tables."""

from typing import NamedTuple

import numpy as np

from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import check_images, images
from cudamat.ops.launching import image_launch
from cudamat.runtime.dtypes import FLOAT32, INT32
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

MAX_WINDOW = 64  # With more taps, a float32 image between the two axes costs less than the loads that it saves.


class Resampling(NamedTuple):
    """Describes a banded matrix that maps an axis of `extent` pixels to one with a pixel for each row of `weights`.

    Pixel i is the sum over t of weights[i, t] * source[starts[i] + t]. A tap whose weight is 0 is never read, so it may
    lie outside the source, and an infinity there does not spread.
    """

    starts: np.ndarray
    weights: np.ndarray
    extent: int

    @classmethod
    def of(cls, pixels: np.ndarray, sources: np.ndarray, weights: np.ndarray, size: int, extent: int) -> "Resampling":
        """Returns the `size` x `extent` matrix with these entries, which are broadcast. Repeated entries are added."""
        pixels, sources, weights = np.broadcast_arrays(pixels, sources, weights)
        pixels, sources, weights = (values[weights != 0] for values in (pixels, sources, weights))
        np.minimum.at(starts := np.full(size, extent - 1), pixels, sources)
        taps = sources - starts[pixels]
        width = taps.max(initial=0) + 1
        return cls(starts, np.bincount(pixels * width + taps, weights, size * width).reshape(size, width), extent)

    @classmethod
    def picking(cls, sources: np.ndarray, extent: int) -> "Resampling":
        """Returns the matrix that copies the listed pixels."""
        return cls(sources, np.ones((len(sources), 1)), extent)

    @property
    def size(self) -> int:
        return self.weights.shape[0]

    @property
    def taps(self) -> int:
        return self.weights.shape[1]

    @property
    def sources(self) -> np.ndarray:
        """Returns the index of each weight's pixel. A tap beyond the end of its window repeats the window's last."""
        last = self.taps - 1 - (self.weights[:, ::-1] != 0).argmax(1)
        return np.minimum(self.starts[:, None] + np.minimum(np.arange(self.taps), last[:, None]), self.extent - 1)

    def transposed(self) -> "Resampling":
        return Resampling.of(self.sources, np.arange(self.size)[:, None], self.weights, self.extent, self.size)


def resize(x: Buffer, out: Buffer, rows: Resampling, columns: Resampling, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Writes `x`, resampled by `rows` along the height and by `columns` along the width."""
    samples, channels = x.shape[0], x.shape[3]
    check_images("resize", x, (samples, rows.extent, columns.extent, channels))
    check_images("resize", out, (samples, rows.size, columns.size, channels))
    # The CPU's loop takes the axes in turn. A GPU's thread reads its whole window, so a large one takes two launches.
    if not out.device.is_gpu or rows.taps * columns.taps <= max(MAX_WINDOW, rows.taps, columns.taps):
        return [_launch(x, out, rows, columns, epilogue)]
    between = images(out.device, (samples, rows.size, columns.extent, channels), FLOAT32)
    same_rows, same_columns = (Resampling.picking(np.arange(extent), extent) for extent in between.shape[1:3])
    return [_launch(x, between, rows, same_columns, PLAIN), _launch(between, out, same_rows, columns, epilogue)]


def _launch(x: Buffer, out: Buffer, rows: Resampling, columns: Resampling, epilogue: Epilogue) -> Launch:
    starts = out.device.array(np.concatenate([rows.starts, columns.starts]), INT32)
    weights = out.device.array(np.concatenate([rows.weights.ravel(), columns.weights.ravel()]), FLOAT32)
    sizes = {"H": rows.extent, "W": columns.extent, "P": rows.size, "Q": columns.size}
    return image_launch("resize", [x, starts, weights], out, epilogue, sizes | {"R": rows.taps, "S": columns.taps})
