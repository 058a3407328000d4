"""Runs a CPU convolution with fixed filters, which are packed in the order that its microkernels read them."""

import math

from cudamat.cpu import loops
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.launch import HostLaunch, Launch
from cudamat.runtime.memory import Buffer


def forward(x: Buffer, filters: Buffer, y: Buffer, window: Window, epilogue: Epilogue) -> list[Launch]:
    """Returns a packing launch and the convolution. The first reads only the filters, so it needs to run only once."""
    groups = x.shape[3] // filters.shape[3]
    packed = y.device.temporary((1, loops.packed_length(filters, groups)), FLOAT32)
    convolution = HostLaunch(loops.conv_packed, (x, packed, groups, y, window, epilogue), [y])
    convolution.flops = 2 * math.prod(y.shape) * math.prod(filters.shape[1:])
    return [HostLaunch(loops.pack_filters, (filters, groups, packed), [packed]), convolution]
