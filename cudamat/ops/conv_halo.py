"""Convolutions of images with few channels, from bands of rows in shared memory. See `halo.cuh`."""

from collections.abc import Iterator
from typing import NamedTuple

from cudamat.ops.conv_gemm import Lowered, Mode, Product
from cudamat.ops.conv_tiling import LAUNCH_CYCLES, shared_room, summing_cycles
from cudamat.ops.images import ceil_div
from cudamat.ops.sums import sum_parts
from cudamat.runtime.chips import Tier
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import Constant, specialise
from cudamat.runtime.launch import KernelLaunch

MOST_CHANNELS, MOST_FILTERS, MOST_STEPS, FEWEST_POINTS = 64, 96, 40, 64
MOST_BAND_POINTS, MOST_WARPS, MOST_SUMS = 1024, 8, 96
MOST_SHARING_SUMS = 64  # both limits are per thread; this one holds where blocks share a multiprocessor
RESIDENT = 2  # the most blocks per multiprocessor
# One multiprocessor's bytes per cycle, cycles for a fragment's load and for its product, and a wait for each band.
LOADED_BYTES, WRITTEN, FRAGMENT_CYCLES, PRODUCT_CYCLES, BAND_WAIT = 20, 6.4, 3.3, 1.6, 750
ENOUGH_WARPS = 15


class Units(NamedTuple):
    """What `halo.cuh` derives from a product. `filters` is padded to 16."""

    steps: int
    row_bytes: int
    filters: int

    @classmethod
    def of(cls, product: Product) -> "Units":
        patches, channels = product.patches, product.patches.image.pitch
        (height, width), stride = patches.size, patches.stride[1]
        row_units, last = ceil_div(width * channels, 8), (patches.grid[1] - 1) * stride
        if channels == 4:
            row_bytes = 16 * ((last + 2 * (row_units - 1)) // (1 if stride % 2 else 2) + 1)
        else:
            row_bytes = 16 * (channels // 8 | 1) * (last + (width - 1) * patches.dilation[1] + 1)
        filters = product.target.rows if product.mode is Mode.WEIGHT_GRADIENT else product.target.columns
        return cls(ceil_div(height * row_units, 2), row_bytes, ceil_div(filters, 16) * 16)


class Banding(NamedTuple):
    """`share` is a warp's strips of points or, in a weight gradient, the warps that lie side by side."""

    rows: int
    warps: int
    share: int
    blocks: int

    @property
    def family(self) -> object:
        return "halo", self.rows, self.blocks

    def cycles(self, gpu: Gpu, product: Product) -> float:
        units, points, cores = Units.of(product), self.rows * product.patches.grid[1], gpu.chip.multiprocessors
        wide, bands = units.filters // 16, _bands(product, self.rows)
        if product.mode is Mode.WEIGHT_GRADIENT:
            own, down = ceil_div(units.steps, self.share), self.warps // self.share
            turns, busy_turns = ceil_div(points, 16 * down) * self.warps, ceil_div(points, 16) * self.share
            turn = max(FRAGMENT_CYCLES * (wide + own), PRODUCT_CYCLES * wide * own)
            once = units.filters * units.steps * 16 * (1 / WRITTEN + down / 16)
        else:
            busy_turns = ceil_div(points, 16 * self.share)
            turns = ceil_div(busy_turns, self.warps) * self.warps
            turn = units.steps * max(FRAGMENT_CYCLES * (wide + self.share), PRODUCT_CYCLES * wide * self.share)
            turn += 16 * self.share * units.filters / WRITTEN
            once = units.filters * units.steps * 32 / LOADED_BYTES
        loading, multiplying = self._stage_bytes(product) / LOADED_BYTES, turn * (turns + busy_turns) / 2
        together, rounds = ceil_div(self.blocks, cores), ceil_div(bands, self.blocks)
        hidden = min(together * self.warps / ENOUGH_WARPS, 1) ** 0.5  # few warps hide less of each other's waits
        busy = ceil_div(bands, cores) * max(loading, multiplying / hidden) + together * (
            once + min(loading, multiplying)
        )
        splitting = summing_cycles(gpu, product, self.blocks) if product.mode is Mode.WEIGHT_GRADIENT else 0
        return LAUNCH_CYCLES / 4 + busy + rounds * BAND_WAIT + splitting

    def lower(self, gpu: Gpu, product: Product) -> Lowered:
        filters, threads, target = Units.of(product).filters, 32 * self.warps, product.target
        constants: dict[str, Constant] = {"BAND": self.rows, "THREADS": threads, "STAGES": self._stages(product)}
        constants |= {"BM": filters, "BN": filters, "SPLITS": 1, "RESIDENT_BLOCKS": self.most_resident(product)}
        operands, shared_bytes = (product.patches.image, product.other), self.shared_bytes(product)
        if product.mode is Mode.WEIGHT_GRADIENT:
            parts = target.in_parts(self.blocks)
            constants |= product._replace(target=parts).constants()
            kernel = specialise("conv_halo_weights", shared_bytes, WARPS_ACROSS=self.share, **constants)
            launch = KernelLaunch(kernel, self.blocks, threads, (*operands, parts.argument()), [parts.out])
            return Lowered([launch, *sum_parts(parts.out, self.blocks, target)])
        sums = target.summing(self.blocks)
        constants |= product.constants()
        kernel = specialise("conv_halo", shared_bytes, STRIPS=self.share, SUMMED=sums.summed, **constants)
        arguments = *operands, target.argument(), sums.argument()
        return Lowered([KernelLaunch(kernel, self.blocks, threads, arguments, [target.out, sums.parts])], sums.parts)

    def most_resident(self, product: Product) -> int:
        """How many blocks the registers of a multiprocessor hold."""
        steps, _, filters = Units.of(product)
        is_large = (
            product.mode is Mode.WEIGHT_GRADIENT and ceil_div(steps, self.share) * filters > 2 * MOST_SHARING_SUMS
        )
        return 1 if is_large else RESIDENT

    def shared_bytes(self, product: Product) -> int:
        (steps, _, filters), stages = Units.of(product), self._stages(product) * self._stage_bytes(product)
        if product.mode is Mode.WEIGHT_GRADIENT:
            return max(
                stages, 4 * self.warps // self.share * filters * (16 * self.share * ceil_div(steps, self.share) + 8)
            )
        held = filters * (16 * steps + 8) if product.mode is Mode.FORWARD else 16 * steps * (filters + 8)
        return max(2 * held + stages, 8 * self.warps * filters)

    def _stages(self, product: Product) -> int:
        return 1 if self.blocks == _bands(product, self.rows) else 2

    def _stage_bytes(self, product: Product) -> int:
        patches, units = product.patches, Units.of(product)
        halo = ((self.rows - 1) * patches.stride[0] + (patches.size[0] - 1) * patches.dilation[0] + 1) * units.row_bytes
        gradients = ceil_div(self.rows * patches.grid[1], 16) * 16 * (units.filters + 8) * 2
        return halo + gradients * (product.mode is Mode.WEIGHT_GRADIENT)


def bandings(gpu: Gpu, product: Product) -> Iterator[Banding]:
    """Every banding worth considering, which for most products is none."""
    if not _suits(gpu, product):
        return
    (height, width), cores = product.patches.grid, gpu.chip.multiprocessors
    for rows in sorted({ceil_div(height, bands) for bands in range(1, height + 1)}):
        if rows * width > MOST_BAND_POINTS:
            break
        for warps, share in _teams(product, rows * width):
            for resident in range(1, RESIDENT + 1):
                banding = Banding(rows, warps, share, min(_bands(product, rows), resident * cores))
                room = shared_room(gpu, resident)
                fits = banding.shared_bytes(product) <= room and resident <= banding.most_resident(product)
                if fits and banding.blocks > (resident - 1) * cores:
                    yield banding


def _suits(gpu: Gpu, product: Product) -> bool:
    patches, image, units = product.patches, product.patches.image, Units.of(product)
    return (
        Tier.MMA in gpu.allowed_tiers
        and gpu.forced_tier is not Tier.WGMMA
        and image.dtype.itemsize == 2
        and (patches.dilation[1] == 1 if image.pitch == 4 else image.pitch % 8 == 0 and image.pitch <= MOST_CHANNELS)
        and (product.mode is Mode.WEIGHT_GRADIENT or product.target.columns == product.target.out.pitch)
        and units.filters <= MOST_FILTERS
        and units.steps <= MOST_STEPS
        and patches.grid[0] * patches.grid[1] >= FEWEST_POINTS
    )


def _teams(product: Product, points: int) -> Iterator[tuple[int, int]]:
    """Pairs of `warps` and `share` whose sums fit the registers."""
    steps, _, filters = Units.of(product)
    if product.mode is Mode.WEIGHT_GRADIENT:
        for across in {ceil_div(steps, own) for own in range(1, 2 * MOST_SUMS // filters + 1)}:
            if across <= MOST_WARPS:
                yield across * min(MOST_WARPS // across, ceil_div(points, 16)), across
        return
    for strips in (1, 2, 4):
        if strips == 1 or strips * filters * (2 + product.target.fetched) <= 4 * MOST_SHARING_SUMS:
            turns = ceil_div(points, 16 * strips)
            yield ceil_div(turns, ceil_div(turns, MOST_WARPS)), strips


def _bands(product: Product, rows: int) -> int:
    return product.patches.image.shape[0] * ceil_div(product.patches.grid[0], rows)
