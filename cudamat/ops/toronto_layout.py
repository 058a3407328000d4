"""Converts images and filters on a GPU between Toronto ConvNet's layout, [channel][y][x][sample], and NHWC."""

import functools
import struct
from typing import NamedTuple

from cudamat.ops.images import ceil_div
from cudamat.runtime.kernel import Kernel, specialize
from cudamat.runtime.launch import KernelLaunch
from cudamat.runtime.memory import Buffer

SIDE, THREADS = 64, 256


class TorontoImages(NamedTuple):
    """Describes images in Toronto's layout, and the `grid` of pixels of their NHWC copy. Each pair is (y, x).

    A pixel of the copy holds a block of `fold` pixels (space-to-depth), and the first block starts at `origin`.
    """

    samples: int
    size: tuple[int, int]
    channels: int
    grid: tuple[int, int]
    fold: tuple[int, int] = (1, 1)
    origin: tuple[int, int] = (0, 0)

    @property
    def nhwc_shape(self) -> tuple[int, int, int, int]:
        return self.samples, *self.grid, self.fold[0] * self.fold[1] * self.channels

    @property
    def is_copied_whole(self) -> bool:
        axes = zip(self.size, self.grid, self.fold, self.origin, strict=True)
        return all(origin <= 0 and origin + grid * fold >= size for size, grid, fold, origin in axes)

    def to_nhwc(self, flat: Buffer, copy: Buffer) -> KernelLaunch:
        return self._swap(flat, copy, copy, 1, 0)

    def from_nhwc(self, copy: Buffer, flat: Buffer, alpha: float, beta: float) -> KernelLaunch:
        """Sets flat = alpha * copy + beta * flat for the pixels in the copy. `flat` is not read if `beta` is 0."""
        return self._swap(copy, flat, copy, alpha, beta)

    def _swap(self, source: Buffer, out: Buffer, copy: Buffer, alpha: float, beta: float) -> KernelLaunch:
        blocks = ceil_div(self.samples, SIDE) * ceil_div(copy.length // self.samples, SIDE)
        (factors,) = struct.unpack("Q", struct.pack("ff", alpha, beta))
        return KernelLaunch(_kernel(self, copy.pitch, out is copy), blocks, THREADS, (source, out, factors), [out])


@functools.cache
def _kernel(images: TorontoImages, pitch: int, to_nhwc: bool) -> Kernel:
    names = "H", "W", "P", "Q", "FOLD_Y", "FOLD_X", "TOP", "LEFT"
    sizes = dict(zip(names, images.size + images.grid + images.fold + images.origin, strict=True))
    return specialize(
        "swap_samples", **sizes, SAMPLES=images.samples, CHANNELS=images.channels, PITCH=pitch, TO_NHWC=to_nhwc
    )
