"""Plans convolutions of images with few channels, which read bands of rows from shared memory. See `halo.cuh`."""

from collections.abc import Iterator
from typing import NamedTuple

from cudamat.ops.conv_costs import LAUNCH_CYCLES, summing_cycles
from cudamat.ops.conv_gemm import Gemm, Lowered, Mode
from cudamat.ops.conv_tiling import shared_bytes_per_block
from cudamat.ops.images import ceil_div
from cudamat.ops.sums import reduce_partials
from cudamat.ops.tensor_cores import has_tensor_cores
from cudamat.runtime.chips import Tier
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import Constant, specialize
from cudamat.runtime.launch import KernelLaunch

MAX_CHANNELS, MAX_FILTERS, MAX_STEPS, MIN_POINTS = 64, 96, 40, 64
MAX_BAND_POINTS, MAX_WARPS, MAX_ACCUMULATORS = 1024, 8, 96
# Both limits on accumulators are per thread. This one applies where blocks share a multiprocessor.
MAX_SHARING_ACCUMULATORS = 64
MAX_SHARING_SUMS = 48  # This many channels' sums fit there without cp.async.
RESIDENT = 2  # The maximum number of blocks per multiprocessor.
# The cost model of one multiprocessor: bytes loaded and values written per cycle, cycles to load and to multiply a
# fragment, and the latency of each band.
LOADED_BYTES, WRITTEN, FRAGMENT_CYCLES, MMA_CYCLES, BAND_WAIT = 20, 6.4, 3.3, 1.6, 750
ENOUGH_WARPS = 15


class Units(NamedTuple):
    """Holds the sizes that `halo.cuh` derives from a GEMM. `filters` is padded to a multiple of 16."""

    steps: int
    row_bytes: int
    filters: int

    @classmethod
    def of(cls, gemm: Gemm) -> "Units":
        im2col, channels = gemm.im2col, gemm.im2col.image.pitch
        (height, width), stride = im2col.size, im2col.stride[1]
        row_units, last = ceil_div(width * channels, 8), (im2col.grid[1] - 1) * stride
        if channels == 4:
            row_bytes = 16 * ((last + 2 * (row_units - 1)) // (1 if stride % 2 else 2) + 1)
        else:
            row_bytes = 16 * (channels // 8 | 1) * (last + (width - 1) * im2col.dilation[1] + 1)
        filters = gemm.target.rows if gemm.mode is Mode.WEIGHT_GRADIENT else gemm.target.columns
        # Multiples of 32 filters are written in wider vectors, which repays the padding if there is little to multiply.
        multiple = 32 if filters > 32 and im2col.taps == 1 and gemm.mode is not Mode.WEIGHT_GRADIENT else 16
        return cls(ceil_div(height * row_units, 2), row_bytes, ceil_div(filters, multiple) * multiple)


class Banding(NamedTuple):
    """Describes a plan with bands of `rows` output rows.

    `warp_layout` is the number of strips of points per warp or, in a weight gradient, the number of warps side by side.
    """

    rows: int
    warps: int
    warp_layout: int
    blocks: int

    @property
    def family(self) -> object:
        return "halo", self.rows, self.blocks

    def cycles(self, gpu: Gpu, gemm: Gemm) -> float:
        units, points, cores = Units.of(gemm), self.rows * gemm.im2col.grid[1], gpu.chip.multiprocessors
        wide, bands = units.filters // 16, _bands(gemm, self.rows)
        if gemm.mode is Mode.WEIGHT_GRADIENT:
            own, down = ceil_div(units.steps, self.warp_layout), self.warps // self.warp_layout
            turns, busy_turns = ceil_div(points, 16 * down) * self.warps, ceil_div(points, 16) * self.warp_layout
            turn = max(FRAGMENT_CYCLES * (wide + own), MMA_CYCLES * wide * own)
            once = units.filters * units.steps * 16 * (1 / WRITTEN + down / 16)
        else:
            busy_turns = ceil_div(points, 16 * self.warp_layout)
            turns = ceil_div(busy_turns, self.warps) * self.warps
            turn = units.steps * max(FRAGMENT_CYCLES * (wide + self.warp_layout), MMA_CYCLES * wide * self.warp_layout)
            turn += 16 * self.warp_layout * units.filters / WRITTEN
            once = units.filters * units.steps * 32 / LOADED_BYTES
        loading, multiplying = self._stage_bytes(gemm) / LOADED_BYTES, turn * (turns + busy_turns) / 2
        together, rounds = ceil_div(self.blocks, cores), ceil_div(bands, self.blocks)
        hidden = min(together * self.warps / ENOUGH_WARPS, 1) ** 0.5  # Few warps hide less of each other's latency.
        busy = ceil_div(bands, cores) * max(loading, multiplying / hidden) + together * (
            once + min(loading, multiplying)
        )
        if together == 1 and not gpu.chip.has_async_copies:  # Nothing then runs while a band loads.
            busy += (rounds - 1) * min(loading, multiplying)
        splitting = summing_cycles(gpu, gemm, self.blocks) if gemm.mode is Mode.WEIGHT_GRADIENT else 0
        return LAUNCH_CYCLES / 4 + busy + rounds * BAND_WAIT + splitting

    def lower(self, gpu: Gpu, gemm: Gemm) -> Lowered:
        filters, threads, target = Units.of(gemm).filters, 32 * self.warps, gemm.target
        constants: dict[str, Constant] = {"BAND": self.rows, "THREADS": threads, "STAGES": self._stages(gemm)}
        operands, shared_bytes = (gemm.im2col.image, gemm.other), self.shared_bytes(gemm)
        # A block that is too large to share a multiprocessor may use all of its registers.
        resident = self.max_resident(gpu, gemm) if shared_bytes <= shared_bytes_per_block(gpu.chip, RESIDENT) else 1
        constants |= {"BM": filters, "BN": filters, "SPLITS": 1, "RESIDENT_BLOCKS": resident}
        if gemm.mode is Mode.WEIGHT_GRADIENT:
            parts = target.in_parts(self.blocks)
            constants |= gemm._replace(target=parts).constants()
            kernel = specialize("conv_halo_weights", shared_bytes, WARPS_ACROSS=self.warp_layout, **constants)
            launch = KernelLaunch(kernel, self.blocks, threads, (*operands, parts.argument()), [parts.out])
            return Lowered([launch, *reduce_partials(parts.out, self.blocks, target)])
        sums = target.summing(self.blocks)
        constants |= gemm.constants()
        kernel = specialize("conv_halo", shared_bytes, STRIPS=self.warp_layout, SUMMED=sums.summed, **constants)
        arguments = *operands, target.argument(), sums.argument()
        return Lowered([KernelLaunch(kernel, self.blocks, threads, arguments, [target.out, sums.parts])], sums.parts)

    def max_resident(self, gpu: Gpu, gemm: Gemm) -> int:
        """Returns how many blocks fit the registers of a multiprocessor."""
        steps, _, filters = Units.of(gemm)
        if gemm.mode is Mode.WEIGHT_GRADIENT:
            is_large = ceil_div(steps, self.warp_layout) * filters > 2 * MAX_SHARING_ACCUMULATORS
        else:  # Copies that pass through registers leave no room for many channel sums.
            is_large = not gpu.chip.has_async_copies and bool(gemm.target.summed) and filters > MAX_SHARING_SUMS
        return 1 if is_large else RESIDENT

    def shared_bytes(self, gemm: Gemm) -> int:
        (steps, _, filters), stages = Units.of(gemm), self._stages(gemm) * self._stage_bytes(gemm)
        if gemm.mode is Mode.WEIGHT_GRADIENT:
            return max(
                stages,
                4
                * self.warps
                // self.warp_layout
                * filters
                * (16 * self.warp_layout * ceil_div(steps, self.warp_layout) + 8),
            )
        held = filters * (16 * steps + 8) if gemm.mode is Mode.FORWARD else 16 * steps * (filters + 8)
        return max(2 * held + stages, 8 * self.warps * filters)

    def _stages(self, gemm: Gemm) -> int:
        return 1 if self.blocks == _bands(gemm, self.rows) else 2

    def _stage_bytes(self, gemm: Gemm) -> int:
        im2col, units = gemm.im2col, Units.of(gemm)
        halo = ((self.rows - 1) * im2col.stride[0] + (im2col.size[0] - 1) * im2col.dilation[0] + 1) * units.row_bytes
        gradients = ceil_div(self.rows * im2col.grid[1], 16) * 16 * (units.filters + 8) * 2
        return halo + gradients * (gemm.mode is Mode.WEIGHT_GRADIENT)


def bandings(gpu: Gpu, gemm: Gemm) -> Iterator[Banding]:
    """Yields every banding that is worth considering. Most GEMMs have none."""
    if not _is_applicable(gpu, gemm):
        return
    (height, width), cores = gemm.im2col.grid, gpu.chip.multiprocessors
    for rows in sorted({ceil_div(height, bands) for bands in range(1, height + 1)}):
        if rows * width > MAX_BAND_POINTS:
            break
        for warps, warp_layout in _warp_layouts(gemm, rows * width):
            for resident in range(1, RESIDENT + 1):
                banding = Banding(rows, warps, warp_layout, min(_bands(gemm, rows), resident * cores))
                room = shared_bytes_per_block(gpu.chip, resident)
                fits = banding.shared_bytes(gemm) <= room and resident <= banding.max_resident(gpu, gemm)
                if fits and banding.blocks > (resident - 1) * cores:
                    yield banding


def _is_applicable(gpu: Gpu, gemm: Gemm) -> bool:
    im2col, image, units = gemm.im2col, gemm.im2col.image, Units.of(gemm)
    return (
        has_tensor_cores(gpu, image.dtype)
        and gpu.forced_tier is not Tier.WGMMA
        and image.dtype.itemsize == 2
        and not (gemm.gate or gemm.shortcut)
        and (im2col.dilation[1] == 1 if image.pitch == 4 else image.pitch % 8 == 0 and image.pitch <= MAX_CHANNELS)
        and (gemm.mode is Mode.WEIGHT_GRADIENT or gemm.target.columns == gemm.target.out.pitch)
        and units.filters <= MAX_FILTERS
        and units.steps <= MAX_STEPS
        and im2col.grid[0] * im2col.grid[1] >= MIN_POINTS
    )


def _warp_layouts(gemm: Gemm, points: int) -> Iterator[tuple[int, int]]:
    """Yields the pairs of `warps` and `warp_layout` whose accumulators fit the registers."""
    steps, _, filters = Units.of(gemm)
    if gemm.mode is Mode.WEIGHT_GRADIENT:
        for across in {ceil_div(steps, own) for own in range(1, 2 * MAX_ACCUMULATORS // filters + 1)}:
            if across <= MAX_WARPS:
                yield across * min(MAX_WARPS // across, ceil_div(points, 16)), across
        return
    for strips in (1, 2, 4):
        if strips == 1 or strips * filters * (2 + gemm.target.fetched) <= 4 * MAX_SHARING_ACCUMULATORS:
            turns = ceil_div(points, 16 * strips)
            yield ceil_div(turns, ceil_div(turns, MAX_WARPS)), strips


def _bands(gemm: Gemm, rows: int) -> int:
    return gemm.im2col.image.shape[0] * ceil_div(gemm.im2col.grid[0], rows)
