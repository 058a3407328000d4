"""Implements pooling in two or three dimensions. Windows are clipped to the image, and means use the clipped area."""

import math

from cudamat.images.descriptions import ConvDesc
from cudamat.images.geometry import expect_shape4d, geometry_of
from cudamat.matrix import errors
from cudamat.matrix.cudamatrix import CUDAMatrix
from cudamat.matrix.operands import run, summing


def MaxPool(images: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc) -> None:
    """Computes each window's maximum. NaN is skipped, and a window without candidates gives -2e38."""
    _pool("max_pool", images, targets, conv_desc, [images, targets])


def AvgPool(images: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc) -> None:
    """Computes the mean of the part of each window that is inside the image. An empty window gives 0."""
    area = conv_desc.kernel_size_x * conv_desc.kernel_size_y * (conv_desc.kernel_size_t or 1)
    _pool(summing("average_pool", area), images, targets, conv_desc, [images, targets])


def MaxPoolUndo(
    images: CUDAMatrix, grad: CUDAMatrix, maxes: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc,
    scaleTargets: float = 0,
) -> None:  # fmt: skip
    """Computes the gradient. Every pixel that equals its window's maximum gets the whole gradient."""
    _pool(
        "pool_gradient", images, grad, conv_desc, [images, maxes, grad, targets], scaleTargets, alike=(targets, maxes)
    )


def AvgPoolUndo(avgGrads: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc, scaleTargets: float = 0) -> None:
    """Computes the images' gradient."""
    _pool("pool_gradient", targets, avgGrads, conv_desc, [None, None, avgGrads, targets], scaleTargets)


def MaxPoolRprop(
    images: CUDAMatrix, R_images: CUDAMatrix, maxes: CUDAMatrix, targets: CUDAMatrix, conv_desc: ConvDesc,
    scaleTargets: float = 0,
) -> None:  # fmt: skip
    """Computes, for each window, the sum of `R_images` over the pixels that equal its maximum."""
    operands = [images, R_images, maxes, targets]
    _pool("max_pool_tangent", images, targets, conv_desc, operands, scaleTargets, alike=(R_images, maxes))


def _pool(
    routine: str, images: CUDAMatrix, outputs: CUDAMatrix, desc: ConvDesc, operands: list, *scales: float,
    alike: tuple[CUDAMatrix, CUDAMatrix] | None = None,
) -> None:  # fmt: skip
    """Runs a routine whose last operand is the target.

    `alike` must have the shapes of the images and of the outputs.
    """
    g = geometry_of(images, outputs, desc, desc.num_input_channels, has_time=True)
    if g.t.size != g.t.count and (g.t.kernel, g.t.stride, g.t.padding) == (1, 1, 0):
        raise errors.dimension_error(f"Images {images.shape4d} and outputs {outputs.shape4d} differ in channels.")
    if alike:
        expect_shape4d("second images", alike[0], images.shape4d)
        expect_shape4d("maxes", alike[1], outputs.shape4d)
    cost = min(g.x.kernel * g.y.kernel * g.t.kernel, 1024)
    run(routine, (g.samples, math.prod(operands[-1].shape4d[1:])), *operands, g.words, *scales, cost=cost)
