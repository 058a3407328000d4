"""Sums of equal parts on the GPU, in a fixed order: what finishes a split product, and bias gradients."""

from typing import NamedTuple

from cudamat.ops.epilogue import ChannelSums
from cudamat.ops.images import THREADS, block_shape, ceil_div, pixels_of, vector_width
from cudamat.ops.target import Target
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialise
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

LOADS_PER_THREAD = 8  # in flight together; more parts than this are shared among threads
FEWEST_SUMMED_PIXELS = 4  # for each thread of `channel_sums`, which loads so many at once


class SummingBlocks(NamedTuple):
    """The threads of a kernel that goes through an image for its channel sums. See `block_sums.cuh`."""

    vector: int
    across: int
    down: int
    grid: tuple[int, int]

    @classmethod
    def of(cls, image: Buffer, vector: int, fewest_pixels: int = 1) -> "SummingBlocks":
        """Each thread gets at least `fewest_pixels`."""
        gpu, (across, down, columns) = image.device, block_shape(image.pitch // vector, 16)
        assert isinstance(gpu, Gpu)
        count = min(ceil_div(pixels_of(image), down * fewest_pixels), ceil_div(3 * gpu.chip.multiprocessors, columns))
        return cls(vector, across, down, (count, columns))

    @property
    def threads(self) -> int:
        return self.across * self.down

    def constants(self) -> dict[str, int]:
        return {"V": self.vector, "ACROSS": self.across, "DOWN": self.down}

    def parts_for(self, image: Buffer) -> Buffer:
        return image.device.temporary((self.grid[0], 2 * image.pitch), FLOAT32)


def sum_parts(parts: Buffer | None, count: int, target: Target) -> list[Launch]:
    """target = the sum of the `count` matrices that lie one after another in `parts`."""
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
    sizes = {"PARTS": count, "GROUPS": groups, "ACROSS": across, "DOWN": down, "V": vector}
    kernel = specialise("reduce_partials", In=parts.dtype if parts else FLOAT32, **sizes, **written.constants())
    launch = KernelLaunch(kernel, (blocks, groups), across * down, (parts, written.argument()), [written.out])
    return [launch, *(sum_parts(written.out, groups, target) if groups > 1 else [])]


def sum_parts_measuring(parts: Buffer, count: int, target: Target) -> tuple[list[Launch], Buffer | None]:
    """`sum_parts` of a few float32 parts, and the parts of the target's channel sums."""
    blocks = SummingBlocks.of(target.out, 4)
    sums = target.summing(blocks.grid[0])
    constants = {"PARTS": count, "SUMMED": sums.summed, **blocks.constants(), **target.constants()}
    kernel, arguments = (
        specialise("reduce_partials_with_sums", **constants),
        (parts, target.argument(), sums.argument()),
    )
    return [KernelLaunch(kernel, blocks.grid, blocks.threads, arguments, [target.out, sums.parts])], sums.parts


def sums_apart(out: Buffer, sums: ChannelSums) -> Launch:
    """What an op that writes `out` leaves to a later kernel, if it does not fill `sums` itself."""
    return channel_sums(sums.paired, out) if sums.paired else channel_sums(out, None)


def channel_sums(x: Buffer, dy: Buffer | None) -> Launch:
    """On a GPU, the sums that no other kernel took. It writes their parts."""
    vector = vector_width(x, dy or x)
    blocks = SummingBlocks.of(x, vector, FEWEST_SUMMED_PIXELS)
    parts, sizes = blocks.parts_for(x), {"PIXELS": pixels_of(x), "PITCH": x.pitch, **blocks.constants()}
    kernel = specialise("channel_sums", In=x.dtype, Gradient=(dy or x).dtype, HAS_DY=dy is not None, **sizes)
    return KernelLaunch(kernel, blocks.grid, blocks.threads, (x, dy, parts), [parts])
