"""A convolution's tiers, tiles and splits, and an estimate of the time that each takes, in clock cycles."""

from collections.abc import Iterator
from typing import NamedTuple

from cudamat.ops.conv_gemm import Mode, Product
from cudamat.ops.images import ceil_div
from cudamat.runtime.chips import Tier
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.tensor_map import MAX_TAP

SLAB = 64  # the depth of a wgmma step, and the width of a box of the copy engine
FEWEST_WGMMA_CHANNELS = 32  # with fewer, most of a slab is padding and `mma` is faster
MOST_STAGES, MOST_MEASURED_SPLITS = 8, 16
RESERVED_SHARED_BYTES = 1024  # what the driver adds to each block

# (rows, columns), and for `mma` how many of the four warps lie side by side. A warp's width is a multiple of 32.
WGMMA_TILES = [(r, c) for r in (64, 128, 256) for c in (32, 64, 96, 128, 192, 256) if r * c <= 128 * 256]
MMA_TILES = {
    **{(128, 128): 2, (128, 96): 1, (128, 64): 1, (128, 32): 1, (96, 128): 2, (96, 64): 2},
    **{(64, 128): 2, (64, 96): 1, (64, 64): 2, (64, 32): 1, (32, 128): 4, (32, 64): 2, (16, 128): 4},
}
FMA_TILES = [(128, 128), (128, 64), (64, 128), (64, 64)]


class Costs(NamedTuple):
    """One multiprocessor's rates per cycle, then two waits in cycles. Fitted to timings of many tilings on Hopper."""

    products: int
    loaded_bytes: int
    written: int
    step_wait: int
    tile_wait: int


COSTS = {
    Tier.WGMMA: Costs(1800, 50, 6, 300, 1750),
    Tier.MMA: Costs(1400, 50, 10, 400, 500),
    Tier.FMA: Costs(125, 55, 25, 500, 1000),
}
LAUNCH_CYCLES, STAGING_WAIT = 4000, 430
MEMORY_BYTES, SUMMED_BYTES, STAGED = 13, 19, 18  # per multiprocessor and cycle
UNHIDDEN = 0.2  # the share of the shorter of computing and moving that adds to the longer


class Tiling(NamedTuple):
    tier: Tier
    rows: int
    columns: int
    depth: int
    stages: int
    stage_bytes: int
    resident: int = 1  # blocks per multiprocessor, where the kernel is persistent
    splits: int = 1
    writers: int = 0  # warps that only run the epilogue

    @property
    def family(self) -> object:
        return self.rows, self.columns, self.writers, self.splits > 1

    @property
    def groups(self) -> int:
        """The warpgroups that multiply."""
        return min(self.rows // 64, 2)

    @property
    def threads(self) -> int:
        if self.tier is not Tier.WGMMA:
            return 128 if self.tier is Tier.MMA else 256
        is_large = self.groups == 2 and self.rows * self.columns > 128 * 128
        trades_registers = self.writers % 4 == 0 if self.writers else is_large
        return 128 * self.groups + 32 * self.writers + (128 if trades_registers else 32)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + (2 * self.rows * (self.columns + 8) if self.writers else 0)

    def across(self, product: Product) -> int:
        return ceil_div(product.target.columns, self.columns)

    def takes_sums(self, gpu: Gpu, product: Product) -> bool:
        can_stage = self.writers > 0 and self.across(product) <= gpu.chip.multiprocessors
        return bool(product.target.summed) and (can_stage or 1 < self.splits <= MOST_MEASURED_SPLITS)

    def blocks(self, gpu: Gpu, product: Product) -> int:
        tiles, most = self.extent(product)[0] * self.splits, self.resident * gpu.chip.multiprocessors
        if self.writers and self.takes_sums(gpu, product):
            most -= most % self.across(product)
        return min(tiles, most) if self.tier is Tier.WGMMA else tiles

    def cycles(self, gpu: Gpu, product: Product) -> float:
        cycles = (_staged_cycles if self.writers else _direct_cycles)(gpu, product, self)
        moving = product.moved_bytes / (MEMORY_BYTES * gpu.chip.multiprocessors)
        cycles = max(cycles, moving) + UNHIDDEN * min(cycles, moving)
        if self.splits > 1:
            cycles += summing_cycles(gpu, product, self.splits)
        if product.target.summed and not self.takes_sums(gpu, product):
            summed_bytes = product.target.summed * product.target.out.nbytes
            cycles += LAUNCH_CYCLES + summed_bytes / (MEMORY_BYTES * gpu.chip.multiprocessors)
        return cycles

    def extent(self, product: Product) -> tuple[int, int]:
        """The tiles in one split, and the steps through the whole depth."""
        patches, target = product.patches, product.target
        channels = patches.image.pitch
        length = patches.taps * (ceil_div(channels, SLAB) * SLAB if self.tier is Tier.WGMMA else channels)
        columns, depth = (length, patches.points) if product.mode is Mode.WEIGHT_GRADIENT else (target.columns, length)
        return ceil_div(target.rows, self.rows) * ceil_div(columns, self.columns), ceil_div(depth, self.depth)


def tilings(gpu: Gpu, product: Product, tf32: bool) -> Iterator[Tiling]:
    """Every tiling worth considering."""
    tier = tier_for(gpu, product, tf32)
    for tiling in _wgmma_tilings(gpu, product) if tier is Tier.WGMMA else _panel_tilings(gpu, product, tier):
        tiles, steps = tiling.extent(product)
        filling = {blocks * gpu.chip.multiprocessors // tiles for blocks in (1, 2, 3, 4)}
        for splits in sorted({1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64} | filling):
            if splits == 1 or (1 < splits <= min(steps // 2, max(filling)) and not tiling.writers):
                yield tiling._replace(splits=splits)


def shared_room(gpu: Gpu, resident: int) -> int:
    """The bytes for each of so many blocks on one multiprocessor."""
    return (gpu.chip.shared_bytes + RESERVED_SHARED_BYTES) // resident - RESERVED_SHARED_BYTES


def summing_cycles(gpu: Gpu, product: Product, parts: int) -> float:
    moved = 2 * parts * 4 * product.target.rows * product.target.columns
    return LAUNCH_CYCLES + moved / (SUMMED_BYTES * gpu.chip.multiprocessors)


def tier_for(gpu: Gpu, product: Product, tf32: bool) -> Tier:
    """The forced tier, or else the fastest; but a slower one where that cannot do this product."""
    allowed, image = gpu.allowed_tiers, product.patches.image
    if image.dtype.itemsize == 4:
        return Tier.MMA if tf32 and Tier.MMA in allowed else Tier.FMA
    is_worthwhile = gpu.forced_tier or image.pitch >= FEWEST_WGMMA_CHANNELS
    if allowed[0] is Tier.WGMMA and not (is_worthwhile and _suits_copy_engine(product)):
        return Tier.MMA
    return allowed[0]


def _suits_copy_engine(product: Product) -> bool:
    patches = product.patches
    other_line = {
        Mode.FORWARD: patches.image.pitch,
        Mode.INPUT_GRADIENT: product.target.columns,
        Mode.WEIGHT_GRADIENT: product.other.pitch,
    }[product.mode]
    is_aligned = patches.image.pitch % 8 == 0 and other_line % 8 == 0
    reach = max(size * dilation for size, dilation in zip(patches.size, patches.dilation, strict=True))
    return is_aligned and patches.traversal.is_expressible and reach <= MAX_TAP


def _wgmma_tilings(gpu: Gpu, product: Product) -> Iterator[Tiling]:
    out = product.target.out
    can_stage = product.mode is not Mode.WEIGHT_GRADIENT and out.dtype is product.other.dtype and out.pitch % 8 == 0
    for rows, columns in WGMMA_TILES:
        if product.mode is Mode.WEIGHT_GRADIENT and columns % SLAB:
            continue
        loaded_columns = columns if product.mode is Mode.FORWARD else ceil_div(columns, SLAB) * SLAB
        stage_bytes = (rows + loaded_columns) * SLAB * 2 + 16  # and two barriers
        resident = 2 if rows * columns <= 128 * 64 else 1
        room = shared_room(gpu, resident)
        if room // stage_bytes >= 3:
            yield Tiling(Tier.WGMMA, rows, columns, SLAB, min(room // stage_bytes, MOST_STAGES), stage_bytes, resident)
        if can_stage and columns.bit_count() == 1:
            staged = Tiling(Tier.WGMMA, rows, columns, SLAB, 0, stage_bytes, writers=_writers(rows, columns))
            stages = (gpu.chip.shared_bytes - staged.shared_bytes) // stage_bytes
            yield staged._replace(stages=min(stages, MOST_STAGES))


def _writers(rows: int, columns: int) -> int:
    """As many as there are registers for. The widest instruction compiles only in a block of three warpgroups."""
    if columns == 256:
        return 3 if rows > 64 else 4
    return 4 if rows * columns > 128 * 128 else 8


def _panel_tilings(gpu: Gpu, product: Product, tier: Tier) -> Iterator[Tiling]:
    itemsize = product.patches.image.dtype.itemsize
    depth = 64 // itemsize
    stages = 3 if gpu.chip.capability >= 80 else 2

    def panel_bytes(size: int, transposed: bool) -> int:
        return depth * (size + 8) * itemsize if transposed else size * (depth * itemsize + 16)

    for rows, columns in MMA_TILES if tier is Tier.MMA else FMA_TILES:
        a, b = (
            panel_bytes(rows, product.mode is Mode.WEIGHT_GRADIENT),
            panel_bytes(columns, product.mode is not Mode.FORWARD),
        )
        yield Tiling(tier, rows, columns, depth, stages, a + b)


def _staged_cycles(gpu: Gpu, product: Product, tiling: Tiling) -> float:
    costs, area, (tiles, steps) = COSTS[Tier.WGMMA], tiling.rows * tiling.columns, tiling.extent(product)
    step = max(area * tiling.depth / costs.products, tiling.stage_bytes / costs.loaded_bytes, costs.step_wait)
    multiplying = steps * step + area / STAGED + STAGING_WAIT
    writing = area * (1 + product.target.fetched) / (tiling.writers / 4 * costs.written) + STAGING_WAIT
    waves = ceil_div(tiles, tiling.blocks(gpu, product))
    return waves * max(multiplying, writing) + min(multiplying, writing) + costs.tile_wait


def _direct_cycles(gpu: Gpu, product: Product, tiling: Tiling) -> float:
    costs, area, cores = COSTS[tiling.tier], tiling.rows * tiling.columns, gpu.chip.multiprocessors
    multiplying = area * tiling.depth / costs.products
    if tiling.tier is Tier.WGMMA:
        step = max(multiplying, tiling.stage_bytes / costs.loaded_bytes)
        step_wait, together = max(costs.step_wait - step, 0), tiling.resident
    else:  # the same threads load and multiply, and only other blocks hide their waits
        step_bytes = (tiling.rows + tiling.columns) * tiling.depth * product.patches.image.dtype.itemsize
        step, step_wait = multiplying + step_bytes / costs.loaded_bytes, costs.step_wait
        is_large = area > 64 * 128
        together = (2 if is_large else 4) if tiling.tier is Tier.MMA else 1 if is_large else 2 if area > 64 * 64 else 3
    tiles, steps = tiling.extent(product)
    waves, own_steps = ceil_div(tiles * tiling.splits, cores), ceil_div(steps, tiling.splits)
    busy = waves * (own_steps * step + area * (1 + product.target.fetched / tiling.splits) / costs.written)
    waiting = ceil_div(waves, together) * (costs.tile_wait + own_steps * step_wait)
    return busy + waiting
