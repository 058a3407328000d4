"""Adder layers (Chen et al., 2020): a convolution's windows, with minus the L1 distance in place of the dot product.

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

TILE_CASES, TILE_FILTERS, TILE_CHANNELS = 128, 8, 4  # as in kernels/routines/adder.h
GPU_TEAMS, CPU_TEAMS, SHORTEST_SUM = 4096, 512, 1024  # the filters' gradient is split until it reaches one of these
MOST_CASES = 1 << 20  # in one part of it


class Chosen(NamedTuple):
    first_channel: int
    channels: int
    first_filter: int
    filters: int


def adderUp(
    images: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0
) -> None:
    """Minus the sum of |pixel - weight| over each window. Output channels outside the range stay."""
    g, chosen = _checked(conv_desc, images, filters, targets)
    tiles = ceil_div(chosen.filters, TILE_FILTERS) * g.x.count * g.y.count
    cost = TILE_FILTERS * count_of(filters) // chosen.filters
    run("adder_outputs", _teams(g, tiles), images, filters, targets, g.words, chosen, scaleTargets, cost=cost)


def adderDown(
    images: CUDAMatrix, hidSums: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc,
    scaleTargets: float = 0,
) -> None:  # fmt: skip
    """For the images: the sum of hidSums * clip(weight - pixel, -1, 1). The scale applies to all channels."""
    g, chosen = _checked(conv_desc, images, filters, hidSums, targets)
    expect_shape4d("targets", targets, images.shape4d)
    pixels, cost = g.x.size * g.y.size, TILE_CHANNELS * count_of(filters) // chosen.channels
    shape = _teams(g, ceil_div(chosen.channels, TILE_CHANNELS) * pixels)
    run("adder_image_gradient", shape, images, hidSums, filters, targets, g.words, chosen, scaleTargets, cost=cost)
    for first, last in (0, chosen.first_channel), (chosen.first_channel + chosen.channels, g.channels):
        if first < last:
            scale(view_of(targets, (g.cases * pixels, last - first), g.cases * pixels * first), scaleTargets)


def adderOutp(
    images: CUDAMatrix, hidSums: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc,
    scaleTargets: float = 0, scaleGradients: float = 1,
) -> None:  # fmt: skip
    """For the filters: the sum of hidSums * (pixel - weight) over the windows and cases."""
    g, chosen = _checked(conv_desc, images, filters, hidSums, targets)
    expect_shape4d("targets", targets, filters.shape4d)
    if not g.cases:
        return scale(targets, scaleTargets)
    tiles = ceil_div(chosen.filters, TILE_FILTERS) * ceil_div(chosen.channels, TILE_CHANNELS) * g.x.kernel * g.y.kernel
    windows, cases = share = _share(g, ceil_div(GPU_TEAMS if buffer_of(images).device.is_gpu else CPU_TEAMS, tiles))
    count = ceil_div(g.x.count * g.y.count, windows) * ceil_div(g.cases, cases)
    parts = blank(images, (count_of(filters), count))
    shape, cost = (cases, tiles * count), TILE_FILTERS * TILE_CHANNELS * windows
    run("adder_filter_gradient", shape, images, hidSums, filters, parts, g.words, chosen, share, cost=cost)
    view_of(targets, (count_of(targets), 1)).add_sums(parts, 1, scaleGradients, scaleTargets)


def adderAdapt(gradients: CUDAMatrix, targets: CUDAMatrix, rate: float = 0.2, scaleTargets: float = 0) -> None:
    """The adaptive rate: the gradients, scaled as a whole to a root mean square of `rate`. Zeros stay zeros."""
    refuse_transposed(gradients)
    refuse_transposed(expect(targets, gradients.shape))
    factor = functions.float64_sqsums(view_of(gradients, (count_of(gradients), 1)), 0)
    run("adaptive_scale", (1, 1), factor, rate * math.sqrt(count_of(targets)))
    run("adapt_length", targets.shape, gradients, factor, targets, scaleTargets)


def _checked(
    desc: ConvDesc, images: CUDAMatrix, filters: CUDAMatrix, outputs: CUDAMatrix, *others: CUDAMatrix
) -> tuple[Geometry, Chosen]:
    if desc.kernel_size_t > 1 or desc.stride_t > 1 or desc.padding_t:
        error = errors.generate_exception(errors.UNSUPPORTED)
        error.add_note("An adder layer has no time axis: stack the frames as channels, or make a call for each.")
        raise error
    for matrix in images, filters, outputs, *others:
        refuse_transposed(matrix)
    buffers_of(images, filters, outputs, *others)
    layer = Convolution(images, outputs, desc)
    layer.expect_filters(filters)
    return layer.geometry, Chosen(layer.inputs.start, len(layer.inputs), layer.filters.start, len(layer.filters))


def _teams(g: Geometry, tiles: int) -> tuple[int, int]:
    """The shape that gives each tile a team for each run of cases."""
    return min(g.cases, TILE_CASES), tiles * ceil_div(g.cases, TILE_CASES)


def _share(g: Geometry, parts: int) -> tuple[int, int]:
    """The windows and cases in each of about so many parts. Cases are split only when the windows are too few."""
    windows = g.x.count * g.y.count
    parts = min(parts, ceil_div(windows * g.cases, SHORTEST_SUM))
    cases = TILE_CASES * ceil_div(g.cases, TILE_CASES * ceil_div(parts, windows))
    return ceil_div(windows, parts), min(cases, g.cases, MOST_CASES)
