"""Implements convolutions with shared or local filters, in two or three dimensions, and their biases."""

import math
import operator

from cudamat.images.descriptions import ConvDesc
from cudamat.images.geometry import expect_shape4d, shape4d_of
from cudamat.images.im2col import Convolution
from cudamat.matrix import errors
from cudamat.matrix.cudamatrix import CUDAMatrix
from cudamat.matrix.operands import buffer_of, count_of, expect_count, view_of


def convUp(
    images: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0
) -> None:
    """Computes a cross-correlation with zero padding. Output channels outside the range are unchanged."""
    Convolution(images, targets, conv_desc).forward(filters, scaleTargets)


def convDown(
    hidSums: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0
) -> None:
    """Computes the images' gradient. The scale applies to all channels, in the range or not."""
    Convolution(targets, hidSums, conv_desc).input_gradient(filters, scaleTargets)


def convOutp(
    images: CUDAMatrix, hidSums: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0,
    scaleGradients: float = 1,
) -> None:  # fmt: skip
    """Computes the filters' gradient, summed over the samples."""
    Convolution(images, hidSums, conv_desc).filter_gradient(targets, scaleTargets, scaleGradients)


def convOutp_in_tiles(
    images: CUDAMatrix, hidSums: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0,
    partialSumY: int = 0, partialSumX: int = 0, temp: CUDAMatrix | None = None,
) -> None:  # fmt: skip
    """Computes the filters' gradient, summed over the samples.

    `temp`, if given, gets the gradient of each tile of `partialSumY` by `partialSumX` outputs, which is slower.
    """
    convolution = Convolution(images, hidSums, conv_desc)
    across, down = convolution.geometry.x.count, convolution.geometry.y.count
    tile = operator.index(partialSumX) or across, operator.index(partialSumY) or down
    if min(tile) < 0:
        raise errors.dimension_error(f"A tile cannot have {tile} outputs.")
    if temp is None:
        return convolution.filter_gradient(targets, scaleTargets)
    tiles = convolution.tile_count(tile)
    convolution.expect_filters(targets)
    convolution.expect_filters(temp, tiles)
    total, parts = view_of(targets, (count_of(targets), 1)), view_of(temp, (count_of(targets), tiles))
    if tiles == 1:
        convolution.filter_gradient(targets, scaleTargets)
        parts.assign(total)
    else:
        convolution.filter_gradient(temp, 0, tile=tile)
        total.add_sums(parts, 1, 1, scaleTargets)


def convInnerp(
    images: CUDAMatrix, hidSums: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0,
    scaleGradients: float = 1,
) -> None:  # fmt: skip
    """Computes the gradient of one filter of shape4d (1, KX, KY, 1) that is applied to each channel separately."""
    convolution = Convolution(images, hidSums, conv_desc)
    expect_shape4d("targets", targets, (1, conv_desc.kernel_size_x, conv_desc.kernel_size_y, 1))
    view_of(targets, (1, count_of(targets))).add_sums(convolution.tap_products(), 0, scaleGradients, scaleTargets)


def localUp(
    images: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0
) -> None:
    """Computes a convolution in which each window has its own filters. Their shape4d is (F, KX, KY, C * MX * MY)."""
    Convolution(images, targets, conv_desc, local=True).forward(filters, scaleTargets)


def localDown(
    hidSums: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0
) -> None:
    """Works like `convDown`, with local filters."""
    Convolution(targets, hidSums, conv_desc, local=True).input_gradient(filters, scaleTargets)


def localOutp(
    images: CUDAMatrix, hidSums: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0
) -> None:
    """Computes the gradient of local filters, summed over the samples."""
    Convolution(images, hidSums, conv_desc, local=True).filter_gradient(targets, scaleTargets)


def convUp3D(
    images: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0,
    bias: CUDAMatrix | None = None,
) -> None:  # fmt: skip
    """Works like `convUp` with a time axis, and adds any `bias`."""
    convolution = Convolution(images, targets, conv_desc, has_time=True)
    _check_bias(bias, conv_desc)
    convolution.forward(filters, scaleTargets)
    if bias is not None:
        AddAtAllLocs3D(targets, bias)


def convDown3D(
    hidSums: CUDAMatrix, filters: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0
) -> None:
    """Works like `convDown`, with a time axis."""
    Convolution(targets, hidSums, conv_desc, has_time=True).input_gradient(filters, scaleTargets)


def convOutp3D(
    images: CUDAMatrix, hidSums: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0,
    dbias: CUDAMatrix | None = None,
) -> None:  # fmt: skip
    """Computes the filters' gradient. `dbias` is overwritten, whatever the scale."""
    convolution = Convolution(images, hidSums, conv_desc, has_time=True)
    _check_bias(dbias, conv_desc)
    convolution.filter_gradient(targets, scaleTargets)
    if dbias is not None:
        AddUpAllLocs3D(hidSums, dbias)


def AddAtAllLocs(h: CUDAMatrix, b: CUDAMatrix) -> None:
    """Adds b[channel] to every pixel."""
    expect_count(b, shape4d_of(h)[3])
    AddAtAllLocs3D(h, b)


def AddUpAllLocs(h: CUDAMatrix, b: CUDAMatrix, scaleTargets: float = 0) -> None:
    """Sets b = scaleTargets * b + the sum of each channel."""
    expect_count(b, shape4d_of(h)[3])
    AddUpAllLocs3D(h, b, scaleTargets)


def AddAtAllLocs3D(h: CUDAMatrix, b: CUDAMatrix) -> None:
    """Adds b[channel] to every pixel of every frame."""
    pixels, channels, frames = _frames(h, b)
    for frame in range(frames):
        view_of(h, (pixels, channels), frame * pixels * channels).add_row_vec(view_of(b, (1, channels)))


def AddUpAllLocs3D(h: CUDAMatrix, b: CUDAMatrix, scaleTargets: float = 0) -> None:
    """Sets b = scaleTargets * b + the sum of each channel over all frames."""
    pixels, channels, frames = _frames(h, b)
    sums = view_of(h, (pixels, channels * frames)).sum(0).reshape((channels, frames))
    view_of(b, (channels, 1)).add_sums(sums, 1, 1, scaleTargets)


def _check_bias(bias: CUDAMatrix | None, conv_desc: ConvDesc) -> None:
    if bias is not None:
        expect_count(bias, conv_desc.num_output_channels)
        buffer_of(bias)


def _frames(h: CUDAMatrix, b: CUDAMatrix) -> tuple[int, int, int]:
    """Returns the number of values in one channel of one frame, of channels, and of frames."""
    (*image, maps), channels = shape4d_of(h), count_of(b)
    if not channels or maps % channels:
        raise errors.dimension_error(f"{channels} biases do not fit images of shape4d {h.shape4d}.")
    return math.prod(image), channels, maps // channels
