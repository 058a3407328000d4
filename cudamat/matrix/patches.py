"""Crops, tiles and correlates images. A crop has NaN where it leaves its image."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from cudamat.matrix import errors, float_indices
from cudamat.matrix.operands import count_of, expect, expect_count, new_or, run, shape_of

if TYPE_CHECKING:
    from cudamat.matrix.cudamatrix import CUDAMatrix


def extract_patches(
    images: CUDAMatrix, patches: CUDAMatrix, width_offset: CUDAMatrix, height_offset: CUDAMatrix, flip: CUDAMatrix,
    img_width: int, img_height: int, patch_width: int, patch_height: int,
) -> None:  # fmt: skip
    """Crops each column, an image of [channel][y][x], into a row of `patches`.

    A flip above 0.5 mirrors the image first. A pixel outside the image gives NaN.
    """
    sizes = img_width, img_height, patch_width, patch_height
    _extract(images, patches, (width_offset, height_offset, flip), sizes, by_rows=True)


def extract_patches_col(
    images: CUDAMatrix, patches: CUDAMatrix, width_offset: CUDAMatrix, height_offset: CUDAMatrix, flip: CUDAMatrix,
    img_width: int, img_height: int, patch_width: int, patch_height: int,
) -> None:  # fmt: skip
    """Works like `extract_patches`, but crops into columns."""
    sizes = img_width, img_height, patch_width, patch_height
    _extract(images, patches, (width_offset, height_offset, flip), sizes, by_rows=False)


def generate_translations(
    x: CUDAMatrix, source_w: int, target_w: int, off_x: CUDAMatrix, off_y: CUDAMatrix, target: CUDAMatrix | None = None
) -> CUDAMatrix:
    """Crops each column, a square image of [x][y][channel], at its own offset from the center.

    It returns `target` or a new matrix. A pixel outside the image gives NaN.
    """
    side, crop_side = _sides(source_w, target_w)
    channels, samples = _channels(x, side * side), x.shape[1]
    for offsets in (off_x, off_y):
        expect_count(offsets, samples)
    out = new_or(target, x, (channels * crop_side**2, samples))
    run("translate", out.shape, x, off_x, off_y, out, side, crop_side, channels, (side - crop_side) // 2, cost=32)
    return out


def capsulify(images: CUDAMatrix, output: CUDAMatrix, image_size: int, crop_size: int) -> None:
    """Reorders each column, a square image, into square tiles. Images, tiles and their order are all row by row."""
    side, tile_side = _sides(image_size, crop_size)
    if side % tile_side:
        raise errors.dimension_error(f"Tiles of side {tile_side} do not fill an image of side {side}.")
    shape = side * side, shape_of(images)[1]
    run("split_into_tiles", shape, expect(images, shape), expect(output, shape), side, tile_side, cost=32)


def correlate(mat: CUDAMatrix, kernel: CUDAMatrix, target: CUDAMatrix | None = None) -> CUDAMatrix:
    """Returns the correlation with a centered kernel of odd sides, in `target` or a new matrix. It pads with zeros."""
    if any(side % 2 == 0 or side > extent for side, extent in zip(shape_of(kernel), shape_of(mat), strict=True)):
        raise errors.dimension_error(f"The sides of the kernel, {kernel.shape}, must be odd and within {mat.shape}.")
    out = new_or(target, mat, mat.shape)
    run("correlate", mat.shape, mat, kernel, out, *mat.shape, *kernel.shape, cost=count_of(kernel))
    return out


def _extract(
    images: CUDAMatrix, patches: CUDAMatrix, choices: tuple[CUDAMatrix, ...], sizes: tuple[int, ...], by_rows: bool
) -> None:
    width, height, patch_width, patch_height = _sides(*sizes)
    channels, samples = _channels(images, width * height), images.shape[1]
    for choice in choices:
        expect_count(choice, samples)
    for offsets, side in zip(choices, (width, height), strict=False):
        float_indices.check_given(offsets, side)
    values = patch_width * patch_height * channels
    shape, cropping = (
        (samples, values) if by_rows else (values, samples),
        (width, height, channels, patch_width, patch_height),
    )
    run("extract_patches", shape, images, *choices, expect(patches, shape), cropping, by_rows, cost=32)


def _sides(*sides: int) -> tuple[int, ...]:
    if min(map(operator.index, sides)) < 1:
        raise errors.dimension_error(f"The sides of images must be positive, and cannot be {sides}.")
    return tuple(map(int, sides))


def _channels(images: CUDAMatrix, pixels: int) -> int:
    channels, remainder = divmod(shape_of(images)[0], pixels)
    if remainder:
        raise errors.dimension_error(f"A column of {images.shape[0]} values is no image of {pixels} pixels.")
    return channels
