"""Reads the geometry of a convolution or pool from its operands' `shape4d`, and checks that they agree."""

import itertools
import math
import operator
from typing import NamedTuple

from cudamat.images.descriptions import ConvDesc
from cudamat.matrix import errors
from cudamat.matrix.cudamatrix import CUDAMatrix
from cudamat.matrix.operands import count_of

MAX_SIDE = 1 << 29  # A sum of three sides must fit 32 bits, as must the number of values in one sample.


class Axis(NamedTuple):
    """Describes windows along an axis of `size` pixels. Window i of `count` starts at pixel i * stride - padding."""

    size: int
    count: int  # type: ignore[assignment]
    kernel: int
    stride: int
    padding: int


class Geometry(NamedTuple):
    samples: int
    channels: int
    x: Axis
    y: Axis
    t: Axis

    @property
    def words(self) -> tuple[int, ...]:
        """Returns the fields of the struct in kernels/routines/geometry.h."""
        return self.samples, self.channels, *itertools.chain(self.x, self.y, self.t)


def shape4d_of(matrix: CUDAMatrix) -> tuple[int, int, int, int]:
    if count_of(matrix) != math.prod(matrix.shape4d):
        raise errors.dimension_error(f"A matrix of shape {matrix.shape} has shape4d {matrix.shape4d}: set_shape4d.")
    return matrix.shape4d


def expect_shape4d(role: str, matrix: CUDAMatrix, shape: tuple[int, ...]) -> None:
    if shape4d_of(matrix) != shape:
        raise errors.dimension_error(f"The {role} should have shape4d {shape}, but have {matrix.shape4d}.")


def geometry_of(
    images: CUDAMatrix, outputs: CUDAMatrix, desc: ConvDesc, output_channels: int, has_time: bool
) -> Geometry:
    """Returns the checked geometry. As in Toronto ConvNet, the outputs' shape decides the number of windows."""
    (samples, width, height, maps), (output_samples, across, down, output_maps) = (
        shape4d_of(images),
        shape4d_of(outputs),
    )
    channels = operator.index(desc.num_input_channels)

    def mismatch(limits: str = "") -> errors.CUDAMatException:
        details = f"Images {images.shape4d} and outputs {outputs.shape4d} do not fit {desc}."
        return errors.dimension_error(details + limits)

    if min(channels, output_channels, width, height, maps, across, down, output_maps) < 1 or samples != output_samples:
        raise mismatch()
    (frames, remainder), (output_frames, output_remainder) = (
        divmod(maps, channels),
        divmod(output_maps, int(output_channels)),
    )
    if remainder or output_remainder or not (has_time or frames == output_frames == 1):
        raise mismatch()
    # A ConvDesc that was made for two axes may have zeros for time.
    time = (desc.kernel_size_t or 1, desc.stride_t or 1, -desc.padding_t) if has_time else (1, 1, 0)
    axes = [
        Axis(*map(operator.index, (width, across, desc.kernel_size_x, desc.stride_x, -desc.padding_x))),
        Axis(*map(operator.index, (height, down, desc.kernel_size_y, desc.stride_y, -desc.padding_y))),
        Axis(*map(operator.index, (frames, output_frames, *time))),
    ]
    if any(min(axis.kernel, axis.stride) < 1 for axis in axes):
        raise mismatch()
    reach = max(max(axis.size, axis.count * axis.stride, axis.kernel, abs(axis.padding)) for axis in axes)
    if reach > MAX_SIDE or max(width * height * maps, across * down * output_maps) >> 31:
        raise mismatch(" A side may span 2^29 pixels, and one sample may have 2^31 values.")
    return Geometry(samples, channels, *axes)
