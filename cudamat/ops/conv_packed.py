"""Runs a CPU convolution with fixed filters, which are packed in the order that its microkernels read them."""

import math
from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.conv_gemm import Pass
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window, images
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.launch import HostLaunch, Launch
from cudamat.runtime.memory import Buffer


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


def is_depthwise(x: Buffer, filters: Buffer) -> bool:
    return filters.shape[3] == 1 and filters.shape[0] == x.shape[3]


def can_apply_prologue(job: Pass) -> bool:
    """Returns whether the CPU meets its own conditions for a prologue. It applies only gates."""
    return bool(job.has_fixed_filters and job.prologue and job.prologue.gate) and not is_depthwise(job.x, job.filters)


def forward(
    x: Buffer, filters: Buffer, y: Buffer, window: Window, epilogue: Epilogue, gate: Buffer | None
) -> list[Launch]:
    """Returns a packing launch and the convolution. The first reads only the filters, so it needs to run only once."""
    groups, line_sums = x.shape[3] // filters.shape[3], None
    packed = y.device.temporary((1, loops.packed_length(filters, groups)), FLOAT32)
    if epilogue.pixel_sums and is_depthwise(x, filters):
        line_sums = epilogue.pixel_sums.parts = images(y.device, (*y.shape[:2], 1, y.shape[3]), FLOAT32)
    stage = Stage(x, packed, groups, y, window, epilogue, gate, line_sums)
    convolution = HostLaunch(loops.conv_packed, stage, [y, line_sums])
    convolution.flops = 2 * math.prod(y.shape) * math.prod(filters.shape[1:])
    return [HostLaunch(loops.pack_filters, (filters, groups, packed), [packed]), convolution]
