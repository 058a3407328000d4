"""Enumerates a convolution's tiers, tiles and split-K factors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cudamat.ops.conv_costs import tiled_cycles
from cudamat.ops.conv_gemm import Gemm, Mode
from cudamat.ops.conv_patches import Patch
from cudamat.ops.images import ceil_div
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime.chips import Chip, Tier
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.tensor_map import LINE

SLAB = LINE  # The depth of a wgmma step.
MIN_WGMMA_CHANNELS = 32  # With fewer, most of a slab is padding and `mma` is faster.
MIN_STAGES, MIN_PATCH_STAGES, MAX_STAGES, MAX_SPLITS_WITH_SUMS = 3, 2, 8, 16
SPLIT_FACTORS = 2, 3, 4, 6, 8, 12, 16, 24, 32, 64
BARRIER_BYTES = 16  # Each stage has two barriers.
RESERVED_SHARED_BYTES = 1024  # The driver adds this to each block.

# Tiles as (rows, columns), and for `mma` how many of the four warps lie side by side. A warp's width is a multiple of
# 32.
WGMMA_TILES = [(r, c) for r in (64, 128, 256) for c in (32, 64, 96, 128, 192, 256) if r * c <= 128 * 256]
MMA_TILES = {
    **{(128, 128): 2, (128, 96): 1, (128, 64): 1, (128, 32): 1, (96, 128): 2, (96, 64): 2},
    **{(64, 128): 2, (64, 96): 1, (64, 64): 2, (64, 32): 1, (32, 128): 4, (32, 64): 2, (16, 128): 4},
}
FMA_TILES = [(128, 128), (128, 64), (64, 128), (64, 64)]


class Tiling(NamedTuple):
    """Describes a tiled GEMM: its tier, its tile, its pipeline stages and its split-K factor."""

    tier: Tier
    rows: int
    columns: int
    depth: int
    stages: int
    stage_bytes: int
    resident: int = 1  # Blocks per multiprocessor, where the kernel is persistent.
    splits: int = 1
    epilogue_warps: int = 0  # Warps that only run the epilogue.
    kept_bytes: int = 0  # The size of a block's filters, if they stay in shared memory for all of its tiles.
    has_patches: bool = False  # See `patches.cuh`.

    @property
    def family(self) -> object:
        return self.rows, self.columns, self.epilogue_warps, self.splits > 1, self.has_patches

    @property
    def groups(self) -> int:
        """Returns the number of warpgroups that multiply."""
        return min(self.rows // 64, 2)

    @property
    def threads(self) -> int:
        if self.tier is not Tier.WGMMA:
            return 128 if self.tier is Tier.MMA else 256
        is_large = self.groups == 2 and self.rows * self.columns > 128 * 128
        trades_registers = self.epilogue_warps % 4 == 0 if self.epilogue_warps else is_large
        return 128 * self.groups + 32 * self.epilogue_warps + (128 if trades_registers else 32)

    @property
    def shared_bytes(self) -> int:
        staged = 2 * self.rows * (self.columns + 8) if self.epilogue_warps else 0
        return self.stages * self.stage_bytes + self.kept_bytes + staged

    def across(self, gemm: Gemm) -> int:
        return ceil_div(gemm.target.columns, self.columns)

    def width(self, gemm: Gemm) -> int:
        """Returns how many of its columns a tile uses. Staged tiles share them evenly, to keep the epilogue busy."""
        even = ceil_div(gemm.target.columns, 16 * self.across(gemm)) * 16
        return min(even, gemm.target.columns) if self.epilogue_warps else self.columns

    def fuses_sums(self, gpu: Gpu, gemm: Gemm) -> bool:
        can_stage = self.epilogue_warps > 0 and self.across(gemm) <= gpu.chip.multiprocessors
        can_fuse = (can_stage or self.tier is Tier.MMA) if self.splits == 1 else self.splits <= MAX_SPLITS_WITH_SUMS
        return bool(gemm.target.summed) and can_fuse

    def blocks(self, gpu: Gpu, gemm: Gemm) -> int:
        tiles, limit = self.extent(gemm)[0] * self.splits, self.resident * gpu.chip.multiprocessors
        if self.kept_bytes or (self.epilogue_warps and self.fuses_sums(gpu, gemm)):
            limit -= limit % self.across(gemm)
        return min(tiles, limit) if self.tier is Tier.WGMMA else tiles

    def cycles(self, gpu: Gpu, gemm: Gemm) -> float:
        return tiled_cycles(gpu, gemm, self)

    def extent(self, gemm: Gemm) -> tuple[int, int]:
        """Returns the number of tiles in one split, and the number of steps through the whole depth."""
        im2col, target = gemm.im2col, gemm.target
        channels = im2col.image.pitch
        taps = 1 if self.has_patches else im2col.taps
        length = taps * (ceil_div(channels, SLAB) * SLAB if self.tier is Tier.WGMMA else channels)
        columns, depth = (length, im2col.points) if gemm.mode is Mode.WEIGHT_GRADIENT else (target.columns, length)
        steps = ceil_div(depth, self.depth) + ceil_div(gemm.shortcut_pitch, self.depth)
        return ceil_div(target.rows, self.rows) * ceil_div(columns, self.columns), steps


def tilings(gpu: Gpu, gemm: Gemm, tf32: bool) -> Iterator[Tiling]:
    """Yields every tiling that is worth considering."""
    tier = tier_for(gpu, gemm, tf32)
    yield from _patch_tilings(gpu, gemm)
    for tiling in _wgmma_tilings(gpu, gemm) if tier is Tier.WGMMA else _panel_tilings(gpu, gemm, tier):
        for splits in [1] if tiling.epilogue_warps else split_factors(gpu, *tiling.extent(gemm), SPLIT_FACTORS):
            yield tiling._replace(splits=splits)


def split_factors(gpu: Gpu, tiles: int, steps: int, candidates: Iterable[int]) -> list[int]:
    """Returns the split-K factors worth considering: 1, the `candidates`, and those that fill the GPU evenly.

    A split has at least two steps, and no more than four blocks share a multiprocessor.
    """
    saturating = {blocks * gpu.chip.multiprocessors // tiles for blocks in (1, 2, 3, 4)}
    limit = min(steps // 2, max(saturating))
    return [1, *(splits for splits in sorted({*candidates, *saturating}) if 1 < splits <= limit)]


def shared_bytes_per_block(chip: Chip, resident: int) -> int:
    """Returns the shared memory that each block may use, if `resident` blocks share a multiprocessor."""
    return (chip.shared_bytes + RESERVED_SHARED_BYTES) // resident - RESERVED_SHARED_BYTES


def tier_for(gpu: Gpu, gemm: Gemm, tf32: bool) -> Tier:
    """Returns the forced tier or else the fastest, or a slower one if that tier cannot run this GEMM."""
    allowed, image = gpu.allowed_tiers, gemm.im2col.image
    if not has_tensor_cores(gpu, image.dtype):
        return Tier.FMA
    if image.dtype.itemsize == 4:
        return Tier.MMA if tf32 else Tier.FMA
    is_worthwhile = gpu.forced_tier or image.pitch >= MIN_WGMMA_CHANNELS or _is_widening(gemm)
    if allowed[0] is Tier.WGMMA and not (is_worthwhile and _can_use_tma(gemm)):
        return Tier.MMA
    return allowed[0]


def _is_widening(gemm: Gemm) -> bool:
    """Returns whether the GEMM is a 1x1 convolution whose time goes into writing, which `wgmma` has warps for."""
    return gemm.mode is not Mode.WEIGHT_GRADIENT and gemm.im2col.taps == 1 and gemm.target.columns > SLAB


def _can_use_tma(gemm: Gemm) -> bool:
    im2col = gemm.im2col
    other_line = {
        Mode.FORWARD: im2col.image.pitch,
        Mode.INPUT_GRADIENT: gemm.target.columns,
        Mode.WEIGHT_GRADIENT: gemm.other.pitch,
    }[gemm.mode]
    is_aligned = im2col.image.pitch % 8 == other_line % 8 == gemm.shortcut_pitch % 8 == 0
    return is_aligned and im2col.suits_tma


def _wgmma_tilings(gpu: Gpu, gemm: Gemm) -> Iterator[Tiling]:
    for rows, columns in WGMMA_TILES:
        if gemm.mode is Mode.WEIGHT_GRADIENT and columns % SLAB:
            continue
        filter_bytes = _filter_bytes(gemm, columns)
        stage_bytes = rows * SLAB * 2 + filter_bytes + BARRIER_BYTES
        resident = 2 if rows * columns <= 128 * 64 else 1
        room = shared_bytes_per_block(gpu.chip, resident)
        if room // stage_bytes >= MIN_STAGES:
            yield Tiling(Tier.WGMMA, rows, columns, SLAB, min(room // stage_bytes, MAX_STAGES), stage_bytes, resident)
        if _can_stage(gemm):
            staged = Tiling(
                Tier.WGMMA, rows, columns, SLAB, 0, stage_bytes, epilogue_warps=_epilogue_warps(gemm, rows, columns)
            )
            yield _filled(gpu, staged)
            _, steps = staged.extent(gemm)
            kept = _filled(
                gpu, staged._replace(stage_bytes=stage_bytes - filter_bytes, kept_bytes=steps * filter_bytes)
            )
            if kept.stages >= MIN_STAGES and _can_keep_filters(gpu, gemm, kept):
                yield kept


def _patch_tilings(gpu: Gpu, gemm: Gemm) -> Iterator[Tiling]:
    has_wgmma = gpu.allowed_tiers[0] is Tier.WGMMA and gemm.other.dtype.itemsize == 2
    if not (has_wgmma and _can_stage(gemm) and (patch := Patch.of(gemm))):
        return
    for rows, columns in WGMMA_TILES:
        stage_bytes, warps = rows // 64 * patch.nbytes + BARRIER_BYTES, _epilogue_warps(gemm, rows, columns)
        kept_bytes = patch.filter_blocks * _filter_bytes(gemm, columns)
        tiling = _filled(gpu, Tiling(Tier.WGMMA, rows, columns, SLAB, 0, stage_bytes, 1, 1, warps, kept_bytes, True))
        if tiling.stages >= MIN_PATCH_STAGES and _can_keep_filters(gpu, gemm, tiling):
            yield tiling


def _can_stage(gemm: Gemm) -> bool:
    out = gemm.target.out
    return gemm.mode is not Mode.WEIGHT_GRADIENT and out.dtype is gemm.other.dtype and out.pitch % 8 == 0


def _can_keep_filters(gpu: Gpu, gemm: Gemm, tiling: Tiling) -> bool:
    """Returns whether each block can keep the same columns, and has several tiles to use their filters for."""
    return tiling.across(gemm) <= gpu.chip.multiprocessors < tiling.extent(gemm)[0]


def _filter_bytes(gemm: Gemm, columns: int) -> int:
    """Returns the shared memory for one step of a tile's columns. A transposed operand is loaded in whole boxes."""
    return (columns if gemm.mode is Mode.FORWARD else ceil_div(columns, SLAB) * SLAB) * SLAB * 2


def _filled(gpu: Gpu, tiling: Tiling) -> Tiling:
    """Returns a tiling that has no stages yet, with as many as fit."""
    return tiling._replace(stages=min((gpu.chip.shared_bytes - tiling.shared_bytes) // tiling.stage_bytes, MAX_STAGES))


def _epilogue_warps(gemm: Gemm, rows: int, columns: int) -> int:
    """Returns as many epilogue warps as the registers allow. The widest wgmma compiles only with three warpgroups."""
    if columns == 256:
        return 3 if rows > 64 else 4
    return 4 if rows * columns > 128 * (96 if gemm.gate else 128) else 8


def _panel_tilings(gpu: Gpu, gemm: Gemm, tier: Tier) -> Iterator[Tiling]:
    itemsize = gemm.im2col.image.dtype.itemsize
    depth = 64 // itemsize
    stages = 3 if gpu.chip.has_async_copies else 1

    def panel_bytes(size: int, transposed: bool) -> int:
        return depth * (size + 8) * itemsize if transposed else size * (depth * itemsize + 16)

    for rows, columns in MMA_TILES if tier is Tier.MMA else FMA_TILES:
        a, b = (
            panel_bytes(rows, gemm.mode is Mode.WEIGHT_GRADIENT),
            panel_bytes(columns, gemm.mode is not Mode.FORWARD),
        )
        yield Tiling(tier, rows, columns, depth, stages, a + b)
