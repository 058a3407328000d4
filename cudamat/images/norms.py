"""Implements response and contrast norm, within a map or across maps.

    D = minDiv + addScale * (the sum of m^2 over a window)        y = x * D^-powScale

m is x for response norm, and `meanDiffs` for contrast norm, whose gradient treats the subtracted mean as a constant.
Windows are clipped, and one of even size reaches further down than up. A blocked window is its channel's block.
"""

import math
import operator

from cudamat.images.geometry import shape4d_of
from cudamat.matrix import errors
from cudamat.matrix.cudamatrix import CUDAMatrix
from cudamat.matrix.operands import assert_shape, buffers_of, count_of, expect, run, shape_of
from cudamat.ops import local_norm
from cudamat.ops.local_norm import Layout, Settings
from cudamat.runtime.memory import Buffer


def ResponseNorm(
    images: CUDAMatrix, denoms: CUDAMatrix, targets: CUDAMatrix, numChannels: int, sizeX: int, addScale: float,
    powScale: float,
) -> None:  # fmt: skip
    """Computes the formula of `ResponseNormCrossMap` over square windows within each map, and writes D to `denoms`.

    The maps are square, unless `shape4d` says otherwise.
    """
    layout, (x, denominators, y) = _within(numChannels, images, denoms, targets)
    local_norm.within_map(x, x, denominators, y, layout, _settings(sizeX, addScale, powScale))


def ContrastNorm(
    images: CUDAMatrix, meanDiffs: CUDAMatrix, denoms: CUDAMatrix, targets: CUDAMatrix, numFilters: int, sizeX: int,
    addScale: float, powScale: float,
) -> None:  # fmt: skip
    """Works like `ResponseNorm`, but sums the squares of `meanDiffs`."""
    layout, (x, m, denominators, y) = _within(numFilters, images, meanDiffs, denoms, targets)
    local_norm.within_map(x, m, denominators, y, layout, _settings(sizeX, addScale, powScale))


def ResponseNormUndo(
    outGrad: CUDAMatrix, denoms: CUDAMatrix, inGrad: CUDAMatrix, acts: CUDAMatrix, targets: CUDAMatrix,
    numChannels: int, sizeX: int, addScale: float, powScale: float,
) -> None:  # fmt: skip
    """Computes the gradient of `ResponseNorm`.

    `inGrad` is the forward input. `acts`, the forward output, is overwritten.
    """
    ContrastNormUndo(outGrad, denoms, inGrad, acts, targets, numChannels, sizeX, addScale, powScale)


def ContrastNormUndo(
    outGrads: CUDAMatrix, denoms: CUDAMatrix, meanDiffs: CUDAMatrix, acts: CUDAMatrix, targets: CUDAMatrix,
    numFilters: int, sizeX: int, addScale: float, powScale: float,
) -> None:  # fmt: skip
    """Computes the gradient of `ContrastNorm`, with the subtracted mean as a constant.

    It overwrites `acts`, the forward output, with -2 * addScale * powScale * outGrads * acts / denoms.
    """
    layout, (g, denominators, m, y, dx) = _within(numFilters, outGrads, denoms, meanDiffs, acts, targets)
    local_norm.within_map_gradient(g, denominators, m, y, dx, layout, _settings(sizeX, addScale, powScale))


def ResponseNormCrossMap(
    images: CUDAMatrix, targets: CUDAMatrix, sizeF: int, addScale: float, powScale: float, blocked: bool
) -> None:
    """Normalizes each value x by a window of `sizeF` channels.

        D = 1 + addScale * (the sum of x^2 over the window)        y = x * D^-powScale

    A window of size k starts k // 2 below its element, and is clipped. A `blocked` window is the element's block of k
    channels. `addScale` is not divided by k. D is a float32, so x must be under about 1e19. In all norms, a target may
    be an input.
    """
    channels, (x, y) = _across(images, targets)
    local_norm.across_maps(x, x, y, channels, _settings(sizeF, addScale, powScale, 1.0, blocked))


def ContrastNormCrossMap(
    images: CUDAMatrix, meanDiffs: CUDAMatrix, targets: CUDAMatrix, sizeF: int, addScale: float, powScale: float,
    blocked: bool, minDiv: float = 1.0,
) -> None:  # fmt: skip
    """Works like `ResponseNormCrossMap`, with D = minDiv + addScale * (the sum of meanDiffs^2 over the window)."""
    channels, (x, m, y) = _across(images, meanDiffs, targets)
    local_norm.across_maps(x, m, y, channels, _settings(sizeF, addScale, powScale, minDiv, blocked))


def convContrastNormCrossMap(
    images: CUDAMatrix, meanDiffs: CUDAMatrix, target: CUDAMatrix, numFilters: int, sizeF: int, addScale: float,
    powScale: float, minDiv: float, blocked: bool,
) -> None:  # fmt: skip
    """Works like `ContrastNormCrossMap`, with the number of channels given and not read from shape4d."""
    channels, (x, m, y) = _across(images, meanDiffs, target, channels=numFilters)
    local_norm.across_maps(x, m, y, channels, _settings(sizeF, addScale, powScale, minDiv, blocked))


def ResponseNormCrossMapUndo(
    derivs: CUDAMatrix, images: CUDAMatrix, targets: CUDAMatrix, sizeF: int, addScale: float, powScale: float,
    blocked: bool,
) -> None:  # fmt: skip
    """Computes the gradient of `ResponseNormCrossMap`, from `derivs`, the gradient of its output."""
    channels, (x, g, dx) = _across(images, derivs, targets)
    local_norm.across_maps_gradient(g, x, x, dx, channels, _settings(sizeF, addScale, powScale, 1.0, blocked))


def ResponseNormCrossMapUndo_with_acts(
    outGrad: CUDAMatrix, images: CUDAMatrix, acts: CUDAMatrix, targets: CUDAMatrix, sizeF: int, addScale: float,
    powScale: float, blocked: bool,
) -> None:  # fmt: skip
    """Computes the gradient. `acts`, the forward output, is only checked: recomputing it is faster than reading it."""
    _across(images, acts)
    ResponseNormCrossMapUndo(outGrad, images, targets, sizeF, addScale, powScale, blocked)


def ContrastNormCrossMapUndo(
    outGrads: CUDAMatrix, images: CUDAMatrix, meanDiffs: CUDAMatrix, targets: CUDAMatrix, sizeF: int, addScale: float,
    powScale: float, blocked: bool, minDiv: float = 1.0,
) -> None:  # fmt: skip
    """Computes the gradient of `ContrastNormCrossMap`, with the subtracted mean as a constant.

    It is g * D^-powScale - 2 * addScale * powScale * meanDiffs * (the sum of g * y / D over the windows that hold the
    element), where g is `outGrads` and y the forward output.
    """
    channels, (x, m, g, dx) = _across(images, meanDiffs, outGrads, targets)
    local_norm.across_maps_gradient(g, x, m, dx, channels, _settings(sizeF, addScale, powScale, minDiv, blocked))


def ResponseNormCrossMapRprop(
    images: CUDAMatrix, R_images: CUDAMatrix, targets: CUDAMatrix, sizeF: int, addScale: float, powScale: float,
    blocked: bool,
) -> None:  # fmt: skip
    """Computes the derivative of `ResponseNormCrossMap` in the direction `R_images`."""
    channels, buffers = _across(images, R_images, targets)
    size, shape = min(_settings(sizeF, addScale, powScale).size, 2 * channels), (count_of(images) // channels, channels)
    run("response_norm_tangent", shape, *buffers, *shape, size, bool(blocked), addScale, powScale, cost=32 + size)


def _settings(size: int, add_scale: float, power: float, min_div: float = 1.0, blocked: bool = False) -> Settings:
    if operator.index(size) < 1:
        raise errors.dimension_error(f"A window cannot have size {size}.")
    return Settings(int(size), float(add_scale), float(power), float(min_div), bool(blocked))


def _across(images: CUDAMatrix, *others: CUDAMatrix, channels: int | None = None) -> tuple[int, list[Buffer]]:
    channels = shape4d_of(images)[3] if channels is None else operator.index(channels)
    if not 0 < channels < 1 << 29 or count_of(images) % channels:
        raise errors.dimension_error(f"A matrix of shape {images.shape} cannot have {channels} channels.")
    return channels, buffers_of(images, *(expect(other, images.shape) for other in others))


def _within(channels: int, first: CUDAMatrix, *others: CUDAMatrix) -> tuple[Layout, list[Buffer]]:
    """Returns the layout and the buffers. Maps are square, unless an operand's shape4d gives other sides that fit."""
    (samples, values), channels = shape_of(first), operator.index(channels)
    for other in others:
        assert_shape(other, first.shape)
    pixels = values // max(channels, 1)
    described = (m.shape4d[1:3] for m in (first, *others) if m.shape4d[::3] == (samples, channels))
    width, height = next((sides for sides in described if math.prod(sides) == pixels), (math.isqrt(pixels),) * 2)
    if channels < 1 or width * height * channels != values or max(width, height) >> 29:
        raise errors.dimension_error(f"{values} columns are not {channels} square maps; for others, set_shape4d.")
    return Layout(channels, height, width, samples), buffers_of(first, *others)
