"""Reduces partial sums on the GPU in a fixed order, for split-K, bias gradients and batch norm's channel sums."""

from typing import NamedTuple

from cudamat.ops.epilogue import ChannelSums, Epilogue, pointwise
from cudamat.ops.images import THREADS, block_shape, ceil_div, pixels_of, vector_width
from cudamat.ops.target import Target
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

LOADS_PER_THREAD = 8  # Loads in flight at once. More partial sums than this are divided among threads.
MIN_SUMMED_PIXELS = 4  # Per thread of a kernel that takes sums, which loads this many at once.


class SummingBlocks(NamedTuple):
    """Describes the launch geometry of a kernel that computes an image's channel sums. See `block_sums.cuh`."""

    vector: int
    across: int
    down: int
    grid: tuple[int, int]

    @classmethod
    def of(cls, image: Buffer, vector: int, min_pixels: int = 1) -> "SummingBlocks":
        """Returns a geometry in which each thread gets at least `min_pixels`."""
        gpu, (across, down, columns) = image.device, block_shape(image.pitch // vector, 16)
        assert isinstance(gpu, Gpu)
        count = min(ceil_div(pixels_of(image), down * min_pixels), ceil_div(3 * gpu.chip.multiprocessors, columns))
        return cls(vector, across, down, (count, columns))

    @property
    def threads(self) -> int:
        return self.across * self.down

    def constants(self) -> dict[str, int]:
        return {"V": self.vector, "ACROSS": self.across, "DOWN": self.down}

    def parts_for(self, image: Buffer) -> Buffer:
        return image.device.temporary((self.grid[0], 2 * image.pitch), FLOAT32)


def reduce_partials(parts: Buffer | None, count: int, target: Target) -> list[Launch]:
    """Writes to `target` the sum of the `count` consecutive matrices in `parts`."""
    device = target.out.device
    assert isinstance(device, Gpu)
    vector = 8 if parts and parts.dtype.itemsize == 2 and target.out.pitch % 8 == 0 else 4
    items = target.rows * target.columns // vector
    enough_blocks = 4 * device.chip.multiprocessors
    down = 1
    while (
        down * LOADS_PER_THREAD < count and down < THREADS // min(items, 8) and items * down < enough_blocks * THREADS
    ):
        down *= 2
    across = min(items, max(THREADS // down, 1))
    across = ceil_div(items, ceil_div(items, across))
    blocks = ceil_div(items, across)
    groups = min(enough_blocks // blocks, count // (down * LOADS_PER_THREAD))
    groups = groups if groups >= 4 else 1

    written = target.in_parts(groups) if groups > 1 else target
    sizes = {"PARTIALS": count, "GROUPS": groups, "ACROSS": across, "DOWN": down, "V": vector}
    kernel = specialize("reduce_partials", In=parts.dtype if parts else FLOAT32, **sizes, **written.constants())
    launch = KernelLaunch(kernel, (blocks, groups), across * down, (parts, written.argument()), [written.out])
    return [launch, *(reduce_partials(written.out, groups, target) if groups > 1 else [])]


def reduce_partials_with_sums(parts: Buffer, count: int, target: Target) -> tuple[list[Launch], Buffer | None]:
    """Returns `reduce_partials` of a few matrices, and the target's partial channel sums, which it fuses."""
    geometry = (4, 1) if count > 1 else (vector_width(target.out), MIN_SUMMED_PIXELS)
    blocks = SummingBlocks.of(target.out, *geometry)
    sums = target.summing(blocks.grid[0])
    constants = {"PARTIALS": count, "SUMMED": sums.summed, **blocks.constants(), **target.constants()}
    kernel = specialize("reduce_partials_with_sums", In=parts.dtype, **constants)
    arguments = parts, target.argument(), sums.argument()
    return [KernelLaunch(kernel, blocks.grid, blocks.threads, arguments, [target.out, sums.parts])], sums.parts


def pointwise_with_sums(x: Buffer, out: Buffer, epilogue: Epilogue) -> list[Launch]:
    """Returns the launches of `pointwise`, and fuses the epilogue's channel sums where it can."""
    launches, target = pointwise(x, out, epilogue), Target(out, pixels_of(out), out.pitch, epilogue)
    if target.summed and epilogue.sums:
        launches, epilogue.sums.parts = reduce_partials_with_sums(x, 1, target)
    return launches


def unfused_sums(out: Buffer, sums: ChannelSums) -> Launch:
    """Returns the separate kernel that computes `sums`, if the op that writes `out` does not fuse them."""
    return channel_sums(sums.paired, out) if sums.paired else channel_sums(out, None)


def channel_sums(x: Buffer, dy: Buffer | None) -> Launch:
    """Returns a GPU launch that writes partial channel sums, where no other kernel has fused them."""
    vector = vector_width(x, dy or x)
    blocks = SummingBlocks.of(x, vector, MIN_SUMMED_PIXELS)
    parts, sizes = blocks.parts_for(x), {"PIXELS": pixels_of(x), "PITCH": x.pitch, **blocks.constants()}
    kernel = specialize("channel_sums", In=x.dtype, Gradient=(dy or x).dtype, HAS_DY=dy is not None, **sizes)
    return KernelLaunch(kernel, blocks.grid, blocks.threads, (x, dy, parts), [parts])
