"""Gives the sizes of the 8 x 8 patches in which `wgmma` can read a convolution's windows. See `patches.cuh`."""

from typing import NamedTuple

from cudamat.ops.conv_gemm import Gemm, Mode
from cudamat.ops.images import ceil_div
from cudamat.runtime.tensor_map import LINE, MAX_BOX, TensorMap

SIDE, SLICE, ALIGNMENT = 8, 16, 1024
NARROW_CHANNELS, MIN_WIDE_CHANNELS = 4, 32


class Patch(NamedTuple):
    """Describes one patch of a GEMM's image: how TMA loads it, and the slices that multiply each block of channels."""

    image: TensorMap
    slices: int
    filter_blocks: int  # The filters have this many lines each.

    @classmethod
    def of(cls, gemm: Gemm) -> "Patch | None":
        """Returns None if the GEMM cannot be divided into patches."""
        image, grid, size, stride, origin, dilation = gemm.im2col
        samples, height, width, _ = image.shape
        if gemm.mode is Mode.WEIGHT_GRADIENT or gemm.shortcut or size == (1, 1) or grid[0] % SIDE or grid[1] % SIDE:
            return None
        rows, columns = ((SIDE - 1) * stride[axis] + (size[axis] - 1) * dilation[axis] + 1 for axis in (0, 1))
        if image.pitch >= MIN_WIDE_CHANNELS and stride[1] == 1:
            tensor = TensorMap(image, (image.pitch, width, height, samples), (LINE, columns, rows, 1))
            taps = gemm.im2col.taps
            patch = cls(tensor, taps * ceil_div(min(image.pitch, LINE), SLICE), taps * ceil_div(image.pitch, LINE))
        elif (image.pitch, stride[1], dilation[1], width % 2, gemm.mode) == (NARROW_CHANNELS, 2, 1, 0, Mode.FORWARD):
            run = ceil_div((origin[1] % 2 + size[1]) * image.pitch, SLICE)
            box = 2 * (SIDE - 1) * image.pitch + run * SLICE, rows, 1
            tensor = TensorMap(image, (width * image.pitch, height, samples), box, is_swizzled=False)
            patch = cls(tensor, size[0] * run, ceil_div(size[0] * run * SLICE, LINE))
        else:
            return None
        return patch if max(patch.image.box) <= MAX_BOX else None

    @property
    def is_narrow(self) -> bool:
        return not self.image.is_swizzled

    @property
    def nbytes(self) -> int:
        return ceil_div(self.image.box_bytes, ALIGNMENT) * ALIGNMENT
