"""Encodes tensor maps for Hopper's TMA, over 16-bit elements."""

import ctypes
import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from cudamat.runtime.memory import Buffer

MAP_BYTES, ITEMSIZE, MAX_BOX = 128, 2, 256
LINE = 64  # The width of a box with the 128-byte swizzle.
CORNER_RANGE, MAX_STRIDE, MAX_TAP = range(-128, 128), 8, 255  # The limits of a 4-D im2col tensor map.


class Traversal(NamedTuple):
    """Describes how an im2col tensor map traverses an image. Each field is (x, y)."""

    lower: tuple[int, int]  # The first window's corner.
    upper: tuple[int, int]  # The last window's corner, relative to the image's last pixel.
    stride: tuple[int, int]

    @property
    def is_expressible(self) -> bool:
        return all(corner in CORNER_RANGE for corner in self.lower + self.upper) and max(self.stride) <= MAX_STRIDE


class TensorMap(NamedTuple):
    """Describes a tensor to TMA. `sizes` start with the fastest axis.

    `box` is the tile that one copy moves. With a traversal, it is (channels, pixels).
    """

    buffer: Buffer
    sizes: tuple[int, ...]
    box: tuple[int, ...]
    traversal: Traversal | None = None
    is_swizzled: bool = True

    @property
    def box_bytes(self) -> int:
        return ITEMSIZE * math.prod(self.box)

    def encode(self) -> bytes:
        from cudamat.runtime.driver import call, cu

        rank = len(self.sizes)
        strides = [ITEMSIZE * stride for stride in itertools.accumulate(self.sizes[:-1], operator.mul)]
        tensor = (
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            rank,
            self.buffer.address,
            [*map(cu.cuuint64_t, self.sizes)],
            [*map(cu.cuuint64_t, strides)],
        )
        modes = (
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{'128B' if self.is_swizzled else 'NONE'}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if walk := self.traversal:
            steps = [*map(cu.cuuint32_t, (1, *walk.stride, 1))]
            encoded = call("cuTensorMapEncodeIm2col", *tensor, [*walk.lower], [*walk.upper], *self.box, steps, *modes)
        else:
            box, steps = [*map(cu.cuuint32_t, self.box)], [cu.cuuint32_t(1)] * rank
            encoded = call("cuTensorMapEncodeTiled", *tensor, box, steps, *modes)
        words = np.frombuffer(ctypes.string_at(encoded.getPtr(), MAP_BYTES), np.uint64).copy()
        # Drivers up to CUDA 13.1 set a bit that makes TMA fault on some tensors under 128 KiB.
        if ITEMSIZE * math.prod(self.sizes) < 128 << 10 and call("cuDriverGetVersion") <= 13010:
            words[1] &= ~np.uint64(1 << 21)
        return words.tobytes()
