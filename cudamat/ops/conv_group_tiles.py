"""Plans depthwise and narrowly grouped convolutions on tensor cores. See `group_tiles.cuh`."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cudamat.ops import conv_groups
from cudamat.ops.conv_gemm import Mode, Pass, Prologue
from cudamat.ops.conv_tiling import shared_bytes_per_block
from cudamat.ops.images import ceil_div, images, pixels_of
from cudamat.ops.target import Target
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime import tuning
from cudamat.runtime.chips import Chip
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import Constant, specialize
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

MAX_WARPS, MAX_RESIDENT_THREADS, MAX_RESIDENT_BLOCKS, MAX_STRIDE = 12, 1024, 8, 4
# A multiprocessor has four register files, each of which serves its own warps. A thread holds its filters or their
# gradients, and some more.
REGISTERS_PER_LANE, MAX_HELD_REGISTERS, SPARE_REGISTERS = 512, 144, 56
MAX_GROUP = 64  # Its eight warps always fit a multiprocessor, and a wider group fills a dense GEMM's tiles.
TILE_HEIGHTS = (2, 4, 8, 16)
MAX_TIMED = 3


class Costs(NamedTuple):
    """Holds one multiprocessor's cycles for each kind of work, and its latencies, fitted to timings on Hopper."""

    copied_line: float  # For each 128 bytes.
    split_sector: float  # The further cost of a slab that starts within a 32-byte sector, as a fraction.
    split_line: float  # The bytes that are wasted for each pixel of a slab that is not the whole pixel.
    mma: float
    written_vector: float
    held_register: float  # For each warp.
    tile_wait: float
    fragment_wait: float
    exposed: float  # The fraction of a tile's work that a block cannot overlap with its own waiting.


COSTS = {  # The key says whether they are for the weight gradient.
    False: Costs(3.6, 0.29, 30, 1.1, 2.1, 4.4, 1200, 22, 0.68),
    True: Costs(3.0, 0.33, 41, 1.0, 1.5, 9.4, 970, 8, 0.35),
}


class Axis(NamedTuple):
    """Describes the rows or the columns of a pass, as `Axis` in `group_tiles.cuh` does."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    spread: int
    dilation: int
    origin: int

    def halo(self, tile: int) -> int:
        last = (tile - 1) * self.stride + (self.taps - 1) * self.dilation + self.origin % self.spread
        return last // self.spread + 1

    def even_tile(self, limit: int) -> int:
        """Returns the smallest tile that needs no more tiles than one with `limit` pixels of each phase."""
        pixels = ceil_div(self.outputs, self.spread)
        return ceil_div(pixels, ceil_div(pixels, limit)) * self.spread


class Problem(NamedTuple):
    """Holds all that a plan depends on."""

    mode: Mode
    images: int
    rows: Axis
    columns: Axis
    pitch: int
    group: int
    epilogue_registers: int

    @classmethod
    def of(cls, job: Pass) -> "Problem":
        window = job.window

        def along(axis: int) -> Axis:
            x, y, taps = job.x.shape[1 + axis], job.y.shape[1 + axis], window.size[axis]
            stride, dilation, padding = window.stride[axis], window.dilation[axis], window.padding[axis]
            if job.mode is Mode.INPUT_GRADIENT:
                return Axis(y, x, taps, 1, stride, dilation, padding - (taps - 1) * dilation)
            return Axis(x, y, taps, stride, 1, dilation, -padding)

        target = _target(job)
        registers = 0 if job.mode is Mode.WEIGHT_GRADIENT else 16 * bool(target.summed) + 32 * bool(target.fetched)
        return cls(job.mode, job.x.shape[0], along(0), along(1), job.x.pitch, job.filters.shape[3], registers)

    @property
    def is_weight_gradient(self) -> bool:
        return self.mode is Mode.WEIGHT_GRADIENT

    @property
    def steps(self) -> int:
        """Returns how many fragments of the input a strip loads for each row."""
        return ceil_div(self.columns.taps * ceil_div(self.group, 8), 2)

    @property
    def held_registers(self) -> int:
        return self.rows.taps * self.steps * (4 if self.is_weight_gradient else 2)


class Plan(NamedTuple):
    """Describes a block's channels, its strips, its tile, and how many blocks share a multiprocessor."""

    slab: int
    strips: int
    images: int
    height: int
    width: int
    resident: int = 1

    @property
    def warps(self) -> int:
        return self.slab // 8 * self.strips

    def tiles_per_image(self, problem: Problem) -> int:
        return ceil_div(problem.rows.outputs, self.height) * ceil_div(problem.columns.outputs, self.width)

    def tiles(self, problem: Problem) -> int:
        return ceil_div(problem.images, self.images) * self.tiles_per_image(problem)

    def grid(self, chip: Chip, problem: Problem) -> tuple[int, int]:
        """Returns the slabs, and the fewest blocks for each that finish in the fewest rounds."""
        slabs, tiles = ceil_div(problem.pitch, self.slab), self.tiles(problem)
        return slabs, ceil_div(tiles, ceil_div(tiles, max(self.resident * chip.multiprocessors // slabs, 1)))

    def halo_pixels(self, problem: Problem) -> int:
        columns = problem.columns
        width = ceil_div(columns.halo(self.width), columns.stride) * columns.stride
        return self.images * problem.rows.halo(self.height) * width

    def shared_bytes(self, problem: Problem) -> int:
        slot_bytes, halo = 16 * (self.slab // 8 | 1), self.halo_pixels(problem)
        if problem.is_weight_gradient:
            return 2 * slot_bytes * (halo + self.height * 16 * self.strips)
        return max(slot_bytes * (halo + self.images * self.height * self.width), 64 * 32 * self.warps)

    def cycles(self, chip: Chip, problem: Problem) -> float:
        costs, (slabs, blocks) = COSTS[problem.is_weight_gradient], self.grid(chip, problem)
        rounds, together = ceil_div(self.tiles(problem), blocks), ceil_div(slabs * blocks, chip.multiprocessors)
        rows, pixels = problem.rows.halo(self.height), self.images * self.height * self.width
        lines = (self.halo_pixels(problem) + pixels) * (2 * self.slab + costs.split_line * (slabs > 1)) / 128
        lines *= 1 + costs.split_sector * (self.slab % 16 > 0 and slabs > 1)
        mmas = self.height * problem.rows.taps * problem.steps / problem.rows.spread
        computing = self.warps * mmas * costs.mma + pixels * self.slab / 8 * costs.written_vector
        busy = math.hypot(lines * costs.copied_line, computing)
        waiting = costs.tile_wait + rows * problem.steps * costs.fragment_wait + costs.exposed * busy
        once = together * self.warps * problem.held_registers * costs.held_register
        return once + rounds * math.hypot(together * busy, waiting)


def all_plans(chip: Chip, problem: Problem) -> Iterator[Plan]:
    bundle, rows, columns = max(problem.group, 8), problem.rows, problem.columns
    registers = problem.held_registers + SPARE_REGISTERS + problem.epilogue_registers
    max_warps = min(REGISTERS_PER_LANE // (ceil_div(registers, 8) * 8) * 4, MAX_RESIDENT_THREADS // 32)
    bundles = problem.pitch // bundle
    slabs = {ceil_div(bundles, count) * bundle for count in range(1, bundles + 1)}
    heights = {rows.even_tile(max(height // rows.spread, 1)) for height in TILE_HEIGHTS}
    for slab, strips, height in itertools.product(sorted(slabs), (1, 2, 4), sorted(heights)):
        width = columns.even_tile(16 * strips)
        count = min(16 * strips // (width // columns.spread), problem.images)
        plan = Plan(slab, strips, count, height, width)
        has_idle_strips = strips > 1 and count * width // columns.spread <= 8 * strips
        if plan.warps > MAX_WARPS or has_idle_strips or slab < min(24, problem.pitch):
            continue
        for resident in range(min(max_warps // plan.warps, MAX_RESIDENT_BLOCKS), 0, -1):
            if plan.shared_bytes(problem) <= shared_bytes_per_block(chip, resident):
                yield plan._replace(resident=resident)
                break


@functools.cache
def shortlist(chip: Chip, problem: Problem) -> list[Plan]:
    """Returns the plans worth timing, best first."""
    return sorted(all_plans(chip, problem), key=lambda plan: plan.cycles(chip, problem))[:MAX_TIMED]


def suits(job: Pass) -> bool:
    """Returns whether these kernels can run a pass. Its epilogue makes no difference."""
    gpu, (filters, _, _, group), problem = job.out.device, job.filters.shape, Problem.of(job)
    assert isinstance(gpu, Gpu)
    return (
        has_tensor_cores(gpu, job.dtype)
        and job.dtype.itemsize == 2
        and (problem.is_weight_gradient or job.out.dtype is job.dtype)
        and group < job.x.shape[3] == filters
        and problem.pitch % 8 == 0
        and (8 % group == 0 or group % 8 == 0)
        and group <= MAX_GROUP
        and max(job.window.stride) <= MAX_STRIDE
        and problem.held_registers <= MAX_HELD_REGISTERS
        and bool(shortlist(gpu.chip, problem))
    )


def lower(job: Pass) -> list[Launch]:
    """Returns the launches of a pass that these kernels suit. They fuse all the sums that its epilogue requests."""
    gpu, problem = job.out.device, Problem.of(job)
    assert isinstance(gpu, Gpu)
    plans = shortlist(gpu.chip, problem)
    lower_plan = _weight_gradient if problem.is_weight_gradient else _convolution
    key = gpu.chip, problem, job.dtype, job.prologue, job.epilogue.constants(job.out), plans
    chosen = tuning.choose(key, len(plans), lambda number: lower_plan(gpu, job, problem, plans[number]))
    launches = lower_plan(gpu, job, problem, plans[chosen])
    launches[0].flops = job.flops
    return launches


def _table(job: Pass) -> Buffer | None:
    return job.prologue.table if job.prologue else None


def _target(job: Pass) -> Target:
    return Target(job.out, pixels_of(job.out), job.out.pitch, job.epilogue)


def _convolution(gpu: Gpu, job: Pass, problem: Problem, plan: Plan) -> list[Launch]:
    grid, epilogue, out = plan.grid(gpu.chip, problem), job.epilogue, job.out
    sums, pixel_sums = _target(job).summing(grid[1]), None
    if epilogue.sums:
        epilogue.sums.parts = sums.parts
    if epilogue.pixel_sums:
        shape = problem.images, plan.tiles_per_image(problem) * plan.strips, 1, out.shape[3]
        pixel_sums = epilogue.pixel_sums.parts = images(gpu, shape, FLOAT32)
    kernel = specialize(
        "conv_groups_mma",
        plan.shared_bytes(problem),
        CHANNELS=out.shape[3],
        FILTER_PITCH=job.filters.pitch,
        IS_GRADIENT=job.mode is Mode.INPUT_GRADIENT,
        HAS_FIXED_FILTERS=job.has_fixed_filters,
        SUMMED=sums.summed,
        SUMS_PIXELS=pixel_sums is not None,
        **_constants(job, problem, plan),
        **epilogue.constants(out),
    )
    source = job.x if job.mode is Mode.FORWARD else job.y
    arguments = source, _table(job), job.filters, epilogue.argument(out), sums.argument(), pixel_sums
    return [KernelLaunch(kernel, grid, 32 * plan.warps, arguments, [out, sums.parts, pixel_sums])]


def _weight_gradient(gpu: Gpu, job: Pass, problem: Problem, plan: Plan) -> list[Launch]:
    grid, dw = plan.grid(gpu.chip, problem), job.filters
    count = grid[1] * plan.strips
    parts = gpu.temporary((count * pixels_of(dw) // dw.shape[0] * problem.group, problem.pitch), FLOAT32)
    kernel = specialize("conv_groups_mma_weights", plan.shared_bytes(problem), **_constants(job, problem, plan))
    launch = KernelLaunch(kernel, grid, 32 * plan.warps, (job.x, _table(job), job.y, parts), [parts])
    return [launch, *conv_groups.sum_packed_filters(parts, count, conv_groups.Groups.of(job.x, dw), dw, job.epilogue)]


def _constants(job: Pass, problem: Problem, plan: Plan) -> dict[str, Constant]:
    """Returns the constants of `group_tiles.cuh`."""
    constants: dict[str, Constant] = {"In": job.dtype, "IMAGES": problem.images, "PITCH": problem.pitch}
    for axis, suffix, sizes in ((problem.rows, "Y", "HPR"), (problem.columns, "X", "WQS")):
        names = *sizes, *(f"{name}_{suffix}" for name in ("STRIDE", "SPREAD", "DILATION", "ORIGIN"))
        constants |= dict(zip(names, axis, strict=True))
    constants |= {"HAS_PROLOGUE": bool(job.prologue), "PROLOGUE_ACTIVATION": (job.prologue or Prologue()).activation}
    of_plan = "SLAB", "STRIPS", "TILE_IMAGES", "TILE_HEIGHT", "TILE_WIDTH", "RESIDENT_BLOCKS"
    return constants | dict(zip(of_plan, plan, strict=True)) | {"GROUP": problem.group}
