"""Runs a large two-dimensional convolution on Hopper's tensor cores, through NHWC copies of its operands.

These are the kernels of `cudamat.ops.conv`, so each new shape is compiled once.
"""

import functools
import math
from typing import NamedTuple

from cudamat.images.geometry import Axis, Geometry
from cudamat.ops import conv
from cudamat.ops.conv_gemm import Mode
from cudamat.ops.images import Window, ceil_div, images, pitch_of
from cudamat.ops.launching import submit_kernels
from cudamat.ops.toronto_layout import TorontoImages
from cudamat.runtime.chips import Tier
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer, Device

MIN_MULTIPLY_ADDS = 4e9  # Below this, the host's work and the compilation cost more than tensor cores save.
MIN_CHANNELS = 16  # With fewer, most of a tile is padding.
MAX_COPIED_VALUES = 1 << 29
WRITTEN = {Mode.INPUT_GRADIENT: 0, Mode.WEIGHT_GRADIENT: 1, Mode.FORWARD: 2}  # Positions among the operands.


def is_worth_copying(device: Device, g: Geometry, multiply_adds: int) -> bool:
    """Returns whether a convolution is large, two-dimensional and on Hopper. Others are GEMMs on im2col patches."""
    has_wgmma = isinstance(device, Gpu) and device.allowed_tiers[0] is Tier.WGMMA
    return has_wgmma and multiply_adds >= MIN_MULTIPLY_ADDS and g.t == (1, 1, 1, 1, 0)


class NhwcConvolution(NamedTuple):
    """Describes a pass by its window on the NHWC copies, and by its `operands`: images, filters and outputs."""

    mode: Mode
    window: Window
    operands: tuple[TorontoImages, TorontoImages, TorontoImages]

    @classmethod
    def of(cls, mode: Mode, g: Geometry, channels: int, count: int) -> "NhwcConvolution":
        """Returns the pass for `count` filters on `channels` channels. With few channels, the stride is folded in."""
        axes = (_folded(axis, axis.stride if channels < MIN_CHANNELS else 1) for axis in (g.y, g.x))
        fold, origin, grid, taps, stride, padding, end_padding = zip(*axes, strict=True)
        sizes, counts, kernel, *_ = zip(g.y, g.x, strict=True)
        x = TorontoImages(g.samples, sizes, channels, grid, fold, origin)
        filters, y = TorontoImages(count, kernel, channels, taps, fold), TorontoImages(g.samples, counts, count, counts)
        return cls(mode, Window(taps, stride, padding, end_padding), (x, filters, y))

    def fits(self, device: Device) -> bool:
        """Returns whether the copies are within their limit, and the GEMM is wide enough for a tile."""
        shapes = [operand.nhwc_shape for operand in self.operands]
        copied = sum(math.prod(shape[:3]) * pitch_of(device, shape[3]) for shape in shapes)
        columns = shapes[0 if self.mode is Mode.INPUT_GRADIENT else 2][3]
        return columns >= MIN_CHANNELS and copied <= MAX_COPIED_VALUES

    def run(self, flat: tuple[Buffer, Buffer, Buffer], alpha: float, beta: float) -> None:
        """Computes the operand that the mode names, but for pixels that are not in its copy."""
        launches, copies = _lowered(self, flat[0].device)
        operands = list(zip(self.operands, flat, copies, strict=True))
        result, out, out_copy = operands.pop(WRITTEN[self.mode])
        loads = [operand.to_nhwc(source, copy) for operand, source, copy in operands]
        out = out.unshared()  # Other threads run between the launches.
        out.refresh()
        submit_kernels([*loads, *launches, result.from_nhwc(out_copy, out, alpha, beta)])
        out.write_back()


def _folded(axis: Axis, fold: int) -> tuple[int, int, int, int, int, int, int]:
    """Returns the fold, and the copy's origin, size, taps, stride, padding and end padding along an axis.

    The copy leaves out the pixels before the first window and after the last.
    """
    fold = fold if fold <= axis.kernel else 1
    taps, stride = ceil_div(axis.kernel, fold), axis.stride // fold
    span = (axis.count - 1) * stride + taps
    padding = min(max(axis.padding, 0) // fold, span - 1)
    origin = padding * fold - axis.padding
    size = max(min(ceil_div(axis.size - origin, fold), span - padding), 1)
    return fold, origin, size, taps, stride, padding, span - padding - size


@functools.lru_cache(256)
def _lowered(job: NhwcConvolution, device: Device) -> tuple[list[Launch], tuple[Buffer, ...]]:
    """Returns the pass's launches, and the copies that they work on. None of their buffers has memory."""
    x, filters, y = copies = tuple(images(device, operand.nhwc_shape, FLOAT32) for operand in job.operands)
    if job.mode is Mode.FORWARD:
        return conv.forward(x, filters, y, job.window), copies
    if job.mode is Mode.INPUT_GRADIENT:
        return conv.input_gradient(y, filters, x, job.window), copies
    return conv.weight_gradient(x, y, filters, job.window), copies
