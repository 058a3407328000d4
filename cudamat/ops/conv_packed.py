"""Runs a CPU convolution with fixed filters, which are packed in the order that its microkernels read them."""

import math
from enum import IntEnum
from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.conv_gemm import Pass
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window, images
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.launch import HostLaunch, Launch
from cudamat.runtime.memory import Buffer

# With fewer channels, Winograd's transforms cost more than they save. With fewer pixels, its larger filters do.
MIN_WINOGRAD_CHANNELS, MIN_WINOGRAD_SIDE = 32, 6


class Method(IntEnum):
    DIRECT = 0
    DEPTHWISE = 1
    WINOGRAD = 2


class Stage(NamedTuple):
    """Holds the arguments of a packed convolution."""

    x: Buffer
    packed: Buffer
    groups: int
    y: Buffer
    window: Window
    epilogue: Epilogue
    gate: Buffer | None
    line_sums: Buffer | None
    method: Method


def method_for(x: Buffer, filters: Buffer, window: Window) -> Method:
    """Returns the fastest method. It ignores the batch's size, so that a sample is summed alike in any batch."""
    count, _, _, channels = filters.shape
    if channels == 1 and count == x.shape[3]:
        return Method.DEPTHWISE
    is_plain_3x3 = window.size == (3, 3) and window.stride == window.dilation == (1, 1) and channels == x.shape[3]
    is_large = (
        min(count, channels) >= MIN_WINOGRAD_CHANNELS and min(window.positions(*x.shape[1:3])) >= MIN_WINOGRAD_SIDE
    )
    return Method.WINOGRAD if is_plain_3x3 and is_large else Method.DIRECT


def can_apply_prologue(job: Pass) -> bool:
    """Returns whether a packed convolution can apply the prologue, which must be a gate."""
    is_direct = method_for(job.x, job.filters, job.window) is Method.DIRECT
    return bool(job.has_fixed_filters and is_direct and job.prologue and job.prologue.gate)


def forward(
    x: Buffer, filters: Buffer, y: Buffer, window: Window, epilogue: Epilogue, gate: Buffer | None
) -> list[Launch]:
    """Returns a packing launch and the convolution. The first reads only the filters, so it needs to run only once."""
    groups, method, line_sums = x.shape[3] // filters.shape[3], method_for(x, filters, window), None
    packed = y.device.temporary((1, loops.packed_length(filters, groups, method)), FLOAT32)
    if epilogue.pixel_sums and method is Method.DEPTHWISE:
        line_sums = epilogue.pixel_sums.parts = images(y.device, (*y.shape[:2], 1, y.shape[3]), FLOAT32)
    stage = Stage(x, packed, groups, y, window, epilogue, gate, line_sums, method)
    convolution = HostLaunch(loops.PackedConvolutions("conv_packed"), [stage], [y, line_sums])
    convolution.flops = 2 * math.prod(y.shape) * math.prod(filters.shape[1:])
    return [HostLaunch(loops.pack_filters, (filters, groups, method, packed), [packed]), convolution]
