"""Implements adder layers (Chen et al., 2020): a convolution with minus the L1 distance in place of the dot product.

Padding counts as zeros. Both gradients are the paper's surrogates, and need the images and the filters.
"""

import math
from typing import NamedTuple

from cudamat.images.descriptions import ConvDesc
from cudamat.images.geometry import Geometry, expect_shape4d
from cudamat.images.im2col import Convolution, scale
from cudamat.matrix import errors, functions
from cudamat.matrix.cudamatrix import CUDAMatrix
from cudamat.matrix.operands import blank, buffer_of, buffers_of, count_of, expect, refuse_transposed, run, view_of
from cudamat.ops.images import ceil_div

TILE_SAMPLES, TILE_FILTERS, TILE_CHANNELS = 128, 8, 4  # These must match kernels/routines/adder.h.
# The filters' gradient is split until it reaches one of these limits.
GPU_TEAMS, CPU_TEAMS, MIN_SUM_LENGTH = 4096, 512, 1024
MAX_SAMPLES = 1 << 20  # Per split of that gradient.


class ChannelRanges(NamedTuple):
    first_channel: int
    channels: int
    first_filter: int
    filters: int


def adderUp(
    images: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0
) -> None:
    """Computes an adder layer (Chen et al., CVPR 2020): minus the sum of |pixel - weight| over each window.

    It has a convolution's windows, operands and channel ranges, and padding counts as zeros. A plain matrix is a 1x1
    image for each row, so this also gives minus the L1 distances between the rows of two matrices.

    `adderDown` and `adderOutp` compute the paper's surrogate gradients, which are not derivatives of the output. All
    adder functions can be captured, need no im2col, sum in a fixed order, and may overwrite their inputs. They refuse
    groups, time and transposed matrices.
    """
    g, ranges = _checked(conv_desc, images, filters, targets)
    tiles = ceil_div(ranges.filters, TILE_FILTERS) * g.x.count * g.y.count
    cost = TILE_FILTERS * count_of(filters) // ranges.filters
    run("adder_outputs", _teams(g, tiles), images, filters, targets, g.words, ranges, scaleTargets, cost=cost)


def adderDown(
    images: CUDAMatrix, hidSums: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc,
    scaleTargets: float = 0,
) -> None:  # fmt: skip
    """Computes the images' gradient, the sum of hidSums * clip(weight - pixel, -1, 1). All channels are scaled."""
    g, ranges = _checked(conv_desc, images, filters, hidSums, targets)
    expect_shape4d("targets", targets, images.shape4d)
    pixels, cost = g.x.size * g.y.size, TILE_CHANNELS * count_of(filters) // ranges.channels
    shape = _teams(g, ceil_div(ranges.channels, TILE_CHANNELS) * pixels)
    run("adder_image_gradient", shape, images, hidSums, filters, targets, g.words, ranges, scaleTargets, cost=cost)
    for first, last in (0, ranges.first_channel), (ranges.first_channel + ranges.channels, g.channels):
        if first < last:
            scale(view_of(targets, (g.samples * pixels, last - first), g.samples * pixels * first), scaleTargets)


def adderOutp(
    images: CUDAMatrix, hidSums: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc,
    scaleTargets: float = 0, scaleGradients: float = 1,
) -> None:  # fmt: skip
    """Computes the filters' gradient, the sum of hidSums * (pixel - weight) over the samples and padded windows."""
    g, ranges = _checked(conv_desc, images, filters, hidSums, targets)
    expect_shape4d("targets", targets, filters.shape4d)
    if not g.samples:
        return scale(targets, scaleTargets)
    tiles = ceil_div(ranges.filters, TILE_FILTERS) * ceil_div(ranges.channels, TILE_CHANNELS) * g.x.kernel * g.y.kernel
    windows, samples = split = _split_size(
        g, ceil_div(GPU_TEAMS if buffer_of(images).device.is_gpu else CPU_TEAMS, tiles)
    )
    count = ceil_div(g.x.count * g.y.count, windows) * ceil_div(g.samples, samples)
    parts = blank(images, (count_of(filters), count))
    shape, cost = (samples, tiles * count), TILE_FILTERS * TILE_CHANNELS * windows
    run("adder_filter_gradient", shape, images, hidSums, filters, parts, g.words, ranges, split, cost=cost)
    view_of(targets, (count_of(targets), 1)).add_sums(parts, 1, scaleGradients, scaleTargets)


def adderAdapt(gradients: CUDAMatrix, targets: CUDAMatrix, rate: float = 0.2, scaleTargets: float = 0) -> None:
    """Applies the adaptive learning rate: rate * sqrt(n) * gradients / max(their L2 norm, 1e-12), for n values.

    This is not linear, so sum the gradients of micro-batches first, and do not divide by the batch size afterward.
    """
    refuse_transposed(gradients)
    refuse_transposed(expect(targets, gradients.shape))
    factor = functions.float64_sqsums(view_of(gradients, (count_of(gradients), 1)), 0)
    run("adaptive_scale", (1, 1), factor, rate * math.sqrt(count_of(targets)))
    run("adapt_length", targets.shape, gradients, factor, targets, scaleTargets)


def _checked(
    desc: ConvDesc, images: CUDAMatrix, filters: CUDAMatrix, outputs: CUDAMatrix, *others: CUDAMatrix
) -> tuple[Geometry, ChannelRanges]:
    if desc.kernel_size_t > 1 or desc.stride_t > 1 or desc.padding_t:
        error = errors.generate_exception(errors.UNSUPPORTED)
        error.add_note("An adder layer has no time axis: stack the frames as channels, or make a call for each.")
        raise error
    for matrix in images, filters, outputs, *others:
        refuse_transposed(matrix)
    buffers_of(images, filters, outputs, *others)
    layer = Convolution(images, outputs, desc)
    layer.expect_filters(filters)
    return layer.geometry, ChannelRanges(layer.inputs.start, len(layer.inputs), layer.filters.start, len(layer.filters))


def _teams(g: Geometry, tiles: int) -> tuple[int, int]:
    """Returns the launch shape that gives each tile a thread team for each run of samples."""
    return min(g.samples, TILE_SAMPLES), tiles * ceil_div(g.samples, TILE_SAMPLES)


def _split_size(g: Geometry, parts: int) -> tuple[int, int]:
    """Returns the windows and samples in each of about `parts` splits.

    Samples are split only if windows are too few.
    """
    windows = g.x.count * g.y.count
    parts = min(parts, ceil_div(windows * g.samples, MIN_SUM_LENGTH))
    samples = TILE_SAMPLES * ceil_div(g.samples, TILE_SAMPLES * ceil_div(parts, windows))
    return ceil_div(windows, parts), min(samples, g.samples, MAX_SAMPLES)
