"""Plans small forward GEMMs with fixed filters on Hopper, as at a batch size of 1. See `conv_cluster_split_k.cu`."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cudamat.ops.conv_gemm import Gemm, Lowered
from cudamat.ops.conv_launch import tensor_maps
from cudamat.ops.conv_tiling import SLAB, shared_bytes_per_block, tier_for
from cudamat.ops.images import ceil_div
from cudamat.runtime.chips import Tier
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import KernelLaunch

ROWS, THREADS = 64, 160
WIDTHS, SPLITS = (32, 64), (1, 2, 4, 8)
RESIDENT = 2  # Blocks per multiprocessor, so that the next kernel's block can wait beside this one's.
MAX_WAVES, MAX_STEPS = 1.5, 12  # Beyond this many waves, or steps per block, a tiling is faster.
# Cycle costs, fitted to timings: per block, per step and per column of a block, and per cluster's reduction. CROWDING
# is charged for each block of a cluster when so many run that some must share a multiprocessor.
BLOCK, STEP, COLUMN, EXCHANGE, CROWDING, CROWDED_FRACTION = 1090, 215, 29, 935, 165, 0.76


class ClusterSplitK(NamedTuple):
    """Describes a GEMM whose depth is split among the `splits` blocks of a cluster."""

    columns: int
    splits: int
    stages: int

    @property
    def family(self) -> object:
        return self

    @property
    def shared_bytes(self) -> int:
        return self.stages * (2 * SLAB * (ROWS + self.columns) + 16) + 4 * ROWS * (self.columns + 16) + 16

    def blocks(self, gemm: Gemm) -> int:
        return ceil_div(gemm.target.rows, ROWS) * ceil_div(gemm.target.columns, self.columns) * self.splits

    def cycles(self, gpu: Gpu, gemm: Gemm) -> float:
        waves = self.blocks(gemm) / gpu.chip.multiprocessors
        cycles = BLOCK + STEP * _steps(gemm, self.splits) + COLUMN * self.columns + EXCHANGE * (self.splits > 1)
        return math.ceil(waves) * (cycles + CROWDING * self.splits * (waves > CROWDED_FRACTION))

    def lower(self, gpu: Gpu, gemm: Gemm) -> Lowered:
        sizes = {"BM": ROWS, "BN": self.columns, "STAGES": self.stages, "SPLITS": self.splits}
        sizes |= {"POINTWISE": gemm.im2col.is_pointwise, "KEEPS_FILTERS": False}
        kernel = specialize("conv_cluster_split_k", self.shared_bytes, **sizes, **gemm.constants())
        arguments = tensor_maps(gemm, ROWS, self.columns), gemm.gate, gemm.target.argument()
        return Lowered([KernelLaunch(kernel, self.blocks(gemm), THREADS, arguments, [gemm.target.out])])


def cluster_plans(gpu: Gpu, gemm: Gemm) -> Iterator[ClusterSplitK]:
    """Yields every plan of this kind that is worth considering. A large GEMM has none."""
    if not gemm.has_fixed_filters or tier_for(gpu, gemm, False) is not Tier.WGMMA:
        return
    room, max_blocks = shared_bytes_per_block(gpu.chip, RESIDENT), MAX_WAVES * gpu.chip.multiprocessors
    for columns, splits in itertools.product(WIDTHS, SPLITS):
        plan = ClusterSplitK(columns, splits, _steps(gemm, splits))
        if splits <= _steps(gemm) and plan.stages <= MAX_STEPS and plan.blocks(gemm) <= max_blocks:
            while plan.shared_bytes > room:
                plan = plan._replace(stages=plan.stages - 1)
            yield plan


def _steps(gemm: Gemm, splits: int = 1) -> int:
    own = gemm.im2col.taps * ceil_div(gemm.im2col.image.pitch, SLAB)
    return ceil_div(own + ceil_div(gemm.shortcut_pitch, SLAB), splits)
