"""Defines the layout of network ops' operands, filters included: (images, height, width, channels).

On a GPU the channels are padded, so that every pixel can be read in wide vectors. Every op zeroes the padding.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cudamat.runtime.dtypes import FLOAT32, DType
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.memory import Buffer, Device

MAX_PIXELS = 2**31 - 2**16  # Pixel indices and offsets within a sample are 32-bit. All other offsets are 64-bit.
THREADS = 256  # The block size of kernels that have a thread per vector.


class Window(NamedTuple):
    """Describes a sliding window. Each pair is (y, x).

    `end_padding`, if given, replaces `padding` at the bottom and right. A partial window at the image's edge is dropped
    or, with `ceil`, kept if it starts within the image.
    """

    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    end_padding: tuple[int, int] | None = None
    dilation: tuple[int, int] = (1, 1)
    ceil: bool = False

    @property
    def padding_after(self) -> tuple[int, int]:
        return self.end_padding or self.padding

    @property
    def is_pointwise(self) -> bool:
        """Returns whether the windows are just the image's pixels."""
        return self.size == self.stride == (1, 1) and not any(self.padding + self.padding_after)

    def positions(self, height: int, width: int) -> tuple[int, int]:
        """Returns the output's height and width for an image of this size."""
        if min(self.size + self.stride + self.dilation) < 1:
            raise ShapeError(f"size {self.size}, stride {self.stride} and dilation {self.dilation} must be positive")
        if min(self.padding + self.padding_after) < 0:
            raise ShapeError(f"padding {min(self.padding + self.padding_after)} must be 0 or more")
        rows, columns = self._count(0, height), self._count(1, width)
        if min(rows, columns) < 1:
            dilated = f" dilated by {self.dilation} and" * (self.dilation != (1, 1))
            raise ShapeError(
                f"a {self.size[0]}x{self.size[1]} window{dilated} padded by {self.padding} "
                f"does not fit a {height}x{width} image"
            )
        return rows, columns

    def _count(self, axis: int, extent: int) -> int:
        stride, end = self.stride[axis], self.padding[axis] + extent
        slack = end + self.padding_after[axis] - self.dilation[axis] * (self.size[axis] - 1) - 1
        whole = slack // stride + 1
        return whole + (self.ceil and slack % stride > 0 and whole * stride < end)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def pitch_of(device: Device, channels: int) -> int:
    """Returns the number of channels including padding."""
    if not device.is_gpu:
        return channels
    return 4 if channels <= 4 else ceil_div(channels, 8) * 8


def images(device: Device, shape: Sequence[int], dtype: DType) -> Buffer:
    """Returns a temporary buffer in this layout."""
    return device.temporary(shape, dtype, pitch_of(device, shape[-1]))


def pixels_of(buffer: Buffer) -> int:
    return math.prod(buffer.shape[:-1])


def vector_width(*buffers: Buffer) -> int:
    """Returns the channels per thread that make 16 bytes of the narrowest of these buffers, if the pitch allows."""
    return 8 if buffers[0].pitch % 8 == 0 and min(buffer.dtype.itemsize for buffer in buffers) <= 2 else 4


def blocks_for(out: Buffer, vector: int) -> int:
    return ceil_div(out.length // vector, THREADS)


def block_shape(vectors: int, max_across: int) -> tuple[int, int, int]:
    """Returns the threads across a pixel's vectors, the threads down the pixels, and the blocks side by side."""
    columns = ceil_div(vectors, max_across)
    across = ceil_div(vectors, columns)
    return across, THREADS // across, columns


def check_images(op: str, buffer: Buffer, shape: Sequence[int] | None = None, dtype: DType | None = None) -> None:
    """Raises unless `buffer` has this layout, and the `shape` and `dtype` if given. `op` prefixes the message."""
    if len(buffer.shape) != 4 or min(buffer.shape) < 1 or buffer.pitch != pitch_of(buffer.device, buffer.shape[3]):
        raise ShapeError(f"{op}: {buffer} with pitch {buffer.pitch} is not a batch of images")
    if (shape and buffer.shape != tuple(shape)) or (dtype and buffer.dtype is not dtype):
        raise ShapeError(f"{op}: expected {dtype or buffer.dtype}{list(shape or buffer.shape)}, but got {buffer}")
    if max(pixels_of(buffer), buffer.length // buffer.shape[0]) > MAX_PIXELS:
        raise ShapeError(f"{op}: {buffer} has over {MAX_PIXELS:,} pixels in all, or values in one sample")
    if not buffer.device.is_gpu and buffer.dtype is not FLOAT32:
        raise ShapeError(f"{op}: the CPU computes in float32, not {buffer.dtype}")
