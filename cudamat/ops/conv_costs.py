"""Estimates the clock cycles of a tiled GEMM. The constants are fitted to timings on Hopper, to rank tilings well."""

from typing import TYPE_CHECKING, NamedTuple

from cudamat.ops.conv_gemm import Gemm
from cudamat.ops.conv_patches import SLICE, Patch
from cudamat.ops.images import ceil_div
from cudamat.ops.target import Summed
from cudamat.runtime.chips import Tier
from cudamat.runtime.gpu import Gpu

if TYPE_CHECKING:
    from cudamat.ops.conv_tiling import Tiling


class Costs(NamedTuple):
    """Holds one multiprocessor's throughputs per cycle, and two latencies in cycles."""

    multiply_adds: int
    loaded_bytes: int
    written: int
    step_wait: int
    tile_wait: int


COSTS = {
    Tier.WGMMA: Costs(1800, 50, 6, 300, 1750),
    Tier.MMA: Costs(1400, 50, 10, 400, 500),
    Tier.FMA: Costs(125, 55, 25, 500, 1000),
}
LAUNCH_CYCLES = 4000
# These are throughputs per multiprocessor and cycle: of memory, and of adding up partial sums.
MEMORY_BYTES, SUMMED_BYTES = 13, 19
SEAM_BYTES = 120  # This is the cost of a piece of a cache line that two tiles both write.
UNHIDDEN = 0.2  # The fraction of the shorter of compute time and memory time that does not overlap the longer.
ACTIVATING = 0.22  # The relative cost of a SiLU, a GELU or their kin in an epilogue.

# A staged tiling's multiplying warps read and stage this many elements in a cycle. The other figures are in cycles.
SHARED_READS, STAGED = 2850, 17.5
MIN_STEP, LOAD_LATENCY, GATED_ROW, STAGING_WAIT = 210, 525, 6.8, 160
RELOADING = 1.02  # The slowdown of blocks that all load the same filters again and again.
# Its epilogue takes ROUND cycles for a vector in each thread, plus fractions for each operand and for each warp.
ROUND, FETCHING, CROWDING, WRITING_WAIT = 127, 1.6, 0.113, 290


def tiled_cycles(gpu: Gpu, gemm: Gemm, tiling: "Tiling") -> float:
    target, memory_bytes = gemm.target, MEMORY_BYTES * gpu.chip.multiprocessors
    cycles = (_staged_cycles if tiling.epilogue_warps else _direct_cycles)(gpu, gemm, tiling)
    seams = (tiling.across(gemm) - 1) * target.rows if target.columns % 32 and tiling.tier is Tier.WGMMA else 0
    moving = (gemm.moved_bytes + SEAM_BYTES * seams) / memory_bytes
    cycles = max(cycles, moving) + UNHIDDEN * min(cycles, moving)
    if tiling.splits > 1:
        cycles += summing_cycles(gpu, gemm, tiling.splits)
    if target.summed and not tiling.fuses_sums(gpu, gemm):
        cycles += LAUNCH_CYCLES + (1 if target.summed is Summed.WITH_ITSELF else 2) * target.out.nbytes / memory_bytes
    return cycles


def summing_cycles(gpu: Gpu, gemm: Gemm, parts: int) -> float:
    moved = 2 * parts * 4 * gemm.target.rows * gemm.target.columns
    return LAUNCH_CYCLES + moved / (SUMMED_BYTES * gpu.chip.multiprocessors)


def _staged_cycles(gpu: Gpu, gemm: Gemm, tiling: "Tiling") -> float:
    costs, area, (tiles, steps) = COSTS[Tier.WGMMA], tiling.rows * tiling.columns, tiling.extent(gemm)
    patch, group_rows = Patch.of(gemm) if tiling.has_patches else None, tiling.rows // tiling.groups
    # Each strip of 64 rows reads the filters from shared memory again, which limits a narrow tile.
    per_row = max(tiling.columns / costs.multiply_adds, (64 + tiling.columns) / SHARED_READS)
    step = tiling.rows * per_row * (SLICE * patch.slices if patch else tiling.depth)
    step = max(step, tiling.stage_bytes / costs.loaded_bytes, MIN_STEP) + LOAD_LATENCY / (tiling.stages - 1) ** 2
    multiplying = steps * (step + GATED_ROW * group_rows * bool(gemm.gate)) + area / STAGED + STAGING_WAIT
    # The epilogue's threads write whole rows, eight values each, so some of them may be idle.
    rounds = ceil_div(group_rows, 32 * tiling.epilogue_warps // (tiling.width(gemm) // 8))
    per_round = ROUND * (_arithmetic(gemm) + FETCHING * gemm.target.fetched) * (1 + CROWDING * tiling.epilogue_warps)
    writing = tiling.groups * (rounds * per_round + WRITING_WAIT)
    waves = ceil_div(tiles, tiling.blocks(gpu, gemm))
    reloading = 1 if tiling.kept_bytes else RELOADING
    return reloading * waves * max(multiplying, writing) + min(multiplying, writing) + costs.tile_wait


def _arithmetic(gemm: Gemm) -> float:
    """Returns the relative cost of the epilogue. The costly activations are those whose derivative needs the input."""
    return 1 + ACTIVATING * gemm.target.epilogue.activation.needs_input


def _direct_cycles(gpu: Gpu, gemm: Gemm, tiling: "Tiling") -> float:
    costs, area, cores = COSTS[tiling.tier], tiling.rows * tiling.columns, gpu.chip.multiprocessors
    multiplying = area * tiling.depth / costs.multiply_adds
    if tiling.tier is Tier.WGMMA:
        step = max(multiplying, tiling.stage_bytes / costs.loaded_bytes)
        step_wait, together = max(costs.step_wait - step, 0), tiling.resident
    else:  # The same threads load and multiply, and only other blocks hide their latency.
        step_bytes = (tiling.rows + tiling.columns) * tiling.depth * gemm.im2col.image.dtype.itemsize
        step, step_wait = multiplying + step_bytes / costs.loaded_bytes, costs.step_wait
        is_large = area > 64 * 128
        together = (2 if is_large else 4) if tiling.tier is Tier.MMA else 1 if is_large else 2 if area > 64 * 64 else 3
    tiles, steps = tiling.extent(gemm)
    waves, own_steps = ceil_div(tiles * tiling.splits, cores), ceil_div(steps, tiling.splits)
    arithmetic = _arithmetic(gemm) if tiling.tier is Tier.WGMMA and tiling.splits == 1 else 1
    busy = waves * (own_steps * step + area * (arithmetic + gemm.target.fetched / tiling.splits) / costs.written)
    waiting = ceil_div(waves, together) * (costs.tile_wait + own_steps * step_wait)
    return busy + waiting
