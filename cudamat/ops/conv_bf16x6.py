"""Plans float32 GEMMs on Hopper's tensor cores, with each operand split into three parts. See `conv_bf16x6.cu`."""

from collections.abc import Iterator
from typing import NamedTuple

from cudamat.ops.conv_costs import MEMORY_BYTES, UNHIDDEN, summing_cycles
from cudamat.ops.conv_gemm import Gemm, Lowered, Mode
from cudamat.ops.conv_tiling import BARRIER_BYTES, MAX_STAGES, shared_bytes_per_block, split_factors
from cudamat.ops.images import ceil_div
from cudamat.ops.sums import reduce_partials
from cudamat.ops.target import Summed
from cudamat.runtime.chips import Tier
from cudamat.runtime.dtypes import UINT8
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import KernelLaunch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.tensor_map import LINE, TensorMap

DEPTH = 32  # The depth of a step.
MIN_DEPTH = 24  # A shorter sum gains no speed, and multiply-adds round it so few times that they are more accurate.
# The cycles of one step for each tile of (rows, columns), fitted to timings. Each operand that TMA loads shortens it.
STEP_CYCLES = {
    **{(64, 64): 830, (64, 128): 1430, (128, 32): 1000, (128, 64): 1400, (128, 96): 1720, (128, 128): 2200},
    **{(192, 32): 1320, (192, 64): 1780, (192, 96): 2400},
}
WITH_TMA = 0.88
SPLIT_FACTORS = 2, 3, 4, 6, 8
TILE_WAIT, LAUNCH_WAIT, WRITTEN = 500, 2500, 8  # The waits are in cycles, and `WRITTEN` is in elements per cycle.
MIN_ROWS_TO_SPLIT_FILTERS = 1024  # With fewer rows, splitting the filters in each tile is faster than a launch for it.


class Bf16x6(NamedTuple):
    """Describes a float32 GEMM on tensor cores: its tile and its split-K factor."""

    rows: int
    columns: int
    splits: int = 1

    @property
    def family(self) -> object:
        return Bf16x6, self.rows, self.columns, self.splits > 1

    @property
    def resident(self) -> int:
        """Returns the number of blocks per multiprocessor."""
        return 2 if self.rows == self.columns == 64 else 1

    def tiles(self, gemm: Gemm) -> int:
        return ceil_div(gemm.target.rows, self.rows) * ceil_div(gemm.target.columns, self.columns) * self.splits

    def cycles(self, gpu: Gpu, gemm: Gemm) -> float:
        cores, steps = gpu.chip.multiprocessors, ceil_div(_steps(gemm), self.splits)
        writing = self.rows * self.columns * (1 + gemm.target.fetched / self.splits) / WRITTEN
        step = STEP_CYCLES[self.rows, self.columns] * WITH_TMA ** (_can_use_tma(gemm) + _splits_filters_first(gemm))
        tile = steps * step + writing + TILE_WAIT
        busy = ceil_div(self.tiles(gemm), cores) * tile + LAUNCH_WAIT * (1 + _splits_filters_first(gemm))
        moving = gemm.moved_bytes / (MEMORY_BYTES * cores)
        summing = summing_cycles(gpu, gemm, self.splits) if self.splits > 1 else 0
        return max(busy, moving) + UNHIDDEN * min(busy, moving) + summing

    def lower(self, gpu: Gpu, gemm: Gemm) -> Lowered:
        target = gemm.target if self.splits == 1 else gemm.target.in_parts(self.splits)
        constants = gemm._replace(target=target).constants()
        constants |= {"BM": self.rows, "BN": self.columns, "SPLITS": self.splits}
        b_bytes, launches, split_filters = 6 * DEPTH * self.columns, [], None
        if _splits_filters_first(gemm):
            count = ceil_div(target.columns, self.columns) * _steps(gemm)
            split_filters = gpu.temporary((count, b_bytes), UINT8)
            # This launch reads only the filters, so a program with fixed filters runs it only once.
            filters = None, gemm.other, None, gemm.shortcut and gemm.shortcut.filters, None
            kernel = specialize("bf16x6_filters", **constants)
            launches.append(KernelLaunch(kernel, count, 128, (filters, split_filters), [split_filters]))
        stage_bytes, threads = b_bytes + 4 * DEPTH * self.rows + BARRIER_BYTES, 2 * self.rows + 128
        stages = min(shared_bytes_per_block(gpu.chip, self.resident) // stage_bytes, MAX_STAGES)
        constants |= {"STAGES": stages, "THREADS": threads, "RESIDENT_BLOCKS": self.resident, "SUMMED": Summed.NOTHING}
        constants |= {"A_BY_TMA": _can_use_tma(gemm), "B_BY_TMA": bool(launches), "POINTWISE": gemm.im2col.is_pointwise}
        kernel = specialize("conv_bf16x6", stages * stage_bytes, **constants)
        blocks = min(self.tiles(gemm), self.resident * gpu.chip.multiprocessors)
        arguments = _tensor_maps(gemm, self.rows), gemm.operands, split_filters, target.argument()
        launches.append(KernelLaunch(kernel, blocks, threads, arguments, [target.out]))
        return Lowered([*launches, *(reduce_partials(target.out, self.splits, gemm.target) if self.splits > 1 else [])])


def bf16x6_plans(gpu: Gpu, gemm: Gemm) -> Iterator[Bf16x6]:
    """Yields every plan of this kind that is worth considering."""
    if gemm.other.dtype.itemsize != 4 or gpu.allowed_tiers[0] is not Tier.WGMMA or _depth(gemm) < MIN_DEPTH:
        return
    for tile in STEP_CYCLES:
        plan = Bf16x6(*tile)
        if plan.rows == 192 and plan.columns > 64 and not (_can_use_tma(gemm) and _splits_filters_first(gemm)):
            continue  # Its producer has too few registers to copy anything.
        for splits in split_factors(gpu, plan.tiles(gemm), _steps(gemm), SPLIT_FACTORS):
            yield plan._replace(splits=splits)


def _splits_filters_first(gemm: Gemm) -> bool:
    return gemm.mode is not Mode.WEIGHT_GRADIENT and gemm.target.rows >= MIN_ROWS_TO_SPLIT_FILTERS


def _can_use_tma(gemm: Gemm) -> bool:
    """Returns whether TMA can load the rows' operand. A step of the im2col matrix must lie within one tap."""
    im2col = gemm.im2col
    is_by_taps = im2col.taps == 1 or im2col.image.pitch % DEPTH == 0
    return gemm.mode is Mode.WEIGHT_GRADIENT or (is_by_taps and im2col.suits_tma)


def _tensor_maps(gemm: Gemm, rows: int) -> tuple[TensorMap, TensorMap]:
    """Returns `Maps` of `bf16x6_ring.cuh`. A map that the kernel does not use is still a valid one."""
    im2col, image = gemm.im2col, gemm.im2col.image

    def by_pixels(buffer: Buffer, lines: int) -> TensorMap:
        return TensorMap(buffer, (2 * buffer.pitch, im2col.points), (LINE, lines))

    if gemm.mode is Mode.WEIGHT_GRADIENT:
        own = by_pixels(gemm.other, DEPTH)
    elif im2col.is_pointwise or not _can_use_tma(gemm):
        own = by_pixels(image, rows)
    else:
        own = TensorMap(image, (2 * image.pitch, *image.shape[2::-1]), (LINE, rows), im2col.traversal)
    return own, by_pixels(gemm.shortcut.x, rows) if gemm.shortcut else own


def _depth(gemm: Gemm) -> int:
    im2col = gemm.im2col
    return im2col.points if gemm.mode is Mode.WEIGHT_GRADIENT else im2col.taps * im2col.image.pitch


def _steps(gemm: Gemm) -> int:
    return ceil_div(_depth(gemm), DEPTH) + ceil_div(gemm.shortcut_pitch, DEPTH)
