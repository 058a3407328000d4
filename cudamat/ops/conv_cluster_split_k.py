"""Small forward products with fixed filters on Hopper, as at a batch of 1. See `conv_cluster_split_k.cu`."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cudamat.ops.conv_gemm import Lowered, Product
from cudamat.ops.conv_launch import tensor_maps
from cudamat.ops.conv_tiling import SLAB, shared_room, tier_for
from cudamat.ops.images import ceil_div
from cudamat.runtime.chips import Tier
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialise
from cudamat.runtime.launch import KernelLaunch

ROWS, THREADS = 64, 160
WIDTHS, SPLITS = (32, 64), (1, 2, 4, 8)
RESIDENT = 2  # blocks fit a multiprocessor, so that the next kernel's can wait beside this one's
MOST_WAVES, MOST_STEPS = 1.5, 12  # of a block; beyond either, a tiling is faster
# Fitted to timings: cycles for a block, each of its steps and its columns, for a cluster's exchange, and for each of a
# cluster's blocks where so many run that some must share a multiprocessor.
BLOCK, STEP, COLUMN, EXCHANGE, CROWDING, CROWDED_SHARE = 1090, 215, 29, 935, 165, 0.76


class Burst(NamedTuple):
    columns: int
    splits: int
    stages: int

    @property
    def family(self) -> object:
        return self

    @property
    def shared_bytes(self) -> int:
        return self.stages * (2 * SLAB * (ROWS + self.columns) + 16) + 4 * ROWS * (self.columns + 16) + 16

    def blocks(self, product: Product) -> int:
        return ceil_div(product.target.rows, ROWS) * ceil_div(product.target.columns, self.columns) * self.splits

    def cycles(self, gpu: Gpu, product: Product) -> float:
        waves = self.blocks(product) / gpu.chip.multiprocessors
        cycles = BLOCK + STEP * _steps(product, self.splits) + COLUMN * self.columns + EXCHANGE * (self.splits > 1)
        return math.ceil(waves) * (cycles + CROWDING * self.splits * (waves > CROWDED_SHARE))

    def lower(self, gpu: Gpu, product: Product) -> Lowered:
        sizes = {"BM": ROWS, "BN": self.columns, "STAGES": self.stages, "SPLITS": self.splits}
        sizes["POINTWISE"] = product.patches.is_pointwise
        kernel = specialise("conv_cluster_split_k", self.shared_bytes, **sizes, **product.constants())
        arguments = *tensor_maps(product, ROWS, self.columns), product.target.argument()
        return Lowered([KernelLaunch(kernel, self.blocks(product), THREADS, arguments, [product.target.out])])


def bursts(gpu: Gpu, product: Product) -> Iterator[Burst]:
    """Every burst worth considering, which for a large product is none."""
    if not product.has_fixed_filters or tier_for(gpu, product, False) is not Tier.WGMMA:
        return
    room, most_blocks = shared_room(gpu, RESIDENT), MOST_WAVES * gpu.chip.multiprocessors
    for columns, splits in itertools.product(WIDTHS, SPLITS):
        burst = Burst(columns, splits, _steps(product, splits))
        if splits <= _steps(product) and burst.stages <= MOST_STEPS and burst.blocks(product) <= most_blocks:
            while burst.shared_bytes > room:
                burst = burst._replace(stages=burst.stages - 1)
            yield burst


def _steps(product: Product, splits: int = 1) -> int:
    return ceil_div(product.patches.taps * ceil_div(product.patches.image.pitch, SLAB), splits)
