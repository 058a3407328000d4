"""Reads the geometry of a convolution or pool from its operands' `shape4d`, and checks that they agree."""

import itertools
import math
import operator
from typing import NamedTuple

from cudamat.images.descriptions import ConvDesc
from cudamat.matrix import errors
from cudamat.matrix.cudamatrix import CUDAMatrix
from cudamat.matrix.operands import count_of

LARGEST_SIDE = 1 << 29  # sums of three must fit 32 bits, as must the values in one case


class Axis(NamedTuple):
    """Window i of `count` starts at pixel i * stride - padding of `size`."""

    size: int
    count: int  # type: ignore[assignment]
    kernel: int
    stride: int
    padding: int


class Geometry(NamedTuple):
    cases: int
    channels: int
    x: Axis
    y: Axis
    t: Axis

    @property
    def words(self) -> tuple[int, ...]:
        """For the struct in kernels/routines/geometry.h."""
        return self.cases, self.channels, *itertools.chain(self.x, self.y, self.t)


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
    """As in the original, the number of windows is the outputs', whatever it is."""
    (cases, width, height, maps), (output_cases, across, down, output_maps) = shape4d_of(images), shape4d_of(outputs)
    channels = operator.index(desc.num_input_channels)

    def misfit(limits: str = "") -> errors.CUDAMatException:
        facts = f"Images {images.shape4d} and outputs {outputs.shape4d} do not fit {desc}."
        return errors.dimension_error(facts + limits)

    if min(channels, output_channels, width, height, maps, across, down, output_maps) < 1 or cases != output_cases:
        raise misfit()
    (frames, spare), (moments, output_spare) = divmod(maps, channels), divmod(output_maps, int(output_channels))
    if spare or output_spare or not (has_time or frames == moments == 1):
        raise misfit()
    # A ConvDesc that was made for two axes may have zeros for time.
    time = (desc.kernel_size_t or 1, desc.stride_t or 1, -desc.padding_t) if has_time else (1, 1, 0)
    axes = [
        Axis(*map(operator.index, (width, across, desc.kernel_size_x, desc.stride_x, -desc.padding_x))),
        Axis(*map(operator.index, (height, down, desc.kernel_size_y, desc.stride_y, -desc.padding_y))),
        Axis(*map(operator.index, (frames, moments, *time))),
    ]
    if any(min(axis.kernel, axis.stride) < 1 for axis in axes):
        raise misfit()
    reach = max(max(axis.size, axis.count * axis.stride, axis.kernel, abs(axis.padding)) for axis in axes)
    if reach > LARGEST_SIDE or max(width * height * maps, across * down * output_maps) >> 31:
        raise misfit(" A side may span 2^29 pixels, and one case may have 2^31 values.")
    return Geometry(cases, channels, *axes)
