"""Describes where the result of a GEMM or a reduction goes on the GPU, and which channel sums it can fuse."""

from enum import IntEnum
from typing import NamedTuple

from cudamat.ops.epilogue import PLAIN, Epilogue, Extent
from cudamat.ops.images import pixels_of
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.kernel import Constant
from cudamat.runtime.memory import Buffer


class Scatter(NamedTuple):
    """Describes a `grid` of pixels that takes every `step`-th pixel of the output from `first` on. Each is (y, x)."""

    grid: tuple[int, int]
    first: tuple[int, int]
    step: tuple[int, int]


class Summed(IntEnum):
    """Lists what each channel's values are multiplied by, for the second of its `ChannelSums`."""

    NOTHING = 0
    WITH_ITSELF = 1
    WITH_PAIRED = 2
    WITH_SAVED = 3  # The paired image is the operand of the activation's backward pass, which is loaded anyway.


class Summing(NamedTuple):
    """Holds the operands of `channel_sums.cuh`."""

    summed: Summed = Summed.NOTHING
    paired: Buffer | None = None
    parts: Buffer | None = None

    def argument(self) -> tuple[object, ...]:
        return self.paired, self.parts


class Target(NamedTuple):
    """Describes where a rows x columns matrix goes: through `epilogue` into `out`. Columns include the padding."""

    out: Buffer
    rows: int
    columns: int
    epilogue: Epilogue = PLAIN
    scatter: Scatter | None = None
    patched_width: int = 0  # If not 0, the rows go through a grid of this width in patches.

    def constants(self) -> dict[str, Constant]:
        """Returns the constants of `output_position.cuh`."""
        grid, first, step = self.scatter or Scatter((1, 1), (0, 0), (1, 1))
        names = (
            "GRID_HEIGHT",
            "GRID_WIDTH",
            "OUT_TOP",
            "OUT_LEFT",
            "OUT_STEP_Y",
            "OUT_STEP_X",
            "OUT_HEIGHT",
            "OUT_WIDTH",
        )
        image = self.out.shape[1:3] if self.scatter else (1, 1)
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "SCATTER": self.scatter is not None,
            "PATCHED_WIDTH": self.patched_width,
            **dict(zip(names, grid + first + step + image, strict=True)),
            **self.epilogue.constants(self.out),
        }

    def argument(self) -> tuple[object, ...]:
        return self.epilogue.argument(self.out)

    @property
    def summed(self) -> Summed:
        """Returns the sums that the kernel may fuse. Float32 needs the cancellation guard of `channel_sums.cu`."""
        sums, backward, out = self.epilogue.sums, self.epilogue.backward, self.out
        is_whole = (self.rows, self.columns) == (pixels_of(out), out.pitch)
        if not sums or out.dtype.itemsize != 2 or not is_whole:
            return Summed.NOTHING
        if not sums.paired:
            return Summed.WITH_ITSELF
        return Summed.WITH_SAVED if backward and backward.operand is sums.paired else Summed.WITH_PAIRED

    @property
    def fetched(self) -> int:
        """Returns how many output-sized images the epilogue reads."""
        epilogue, backward = self.epilogue, self.epilogue.backward
        terms = (epilogue.addend_extent(self.out) is Extent.PER_ELEMENT) + bool(epilogue.residual)
        return terms + bool(backward and not backward.has_relu_mask) + (self.summed is Summed.WITH_PAIRED)

    def summing(self, count: int) -> Summing:
        """Returns the operands for fusing those sums, with a temporary for `count` partial sums."""
        if not (self.summed and self.epilogue.sums):
            return Summing()
        parts = self.out.device.temporary((count, 2 * self.out.pitch), FLOAT32)
        return Summing(self.summed, self.epilogue.sums.paired, parts)

    def in_parts(self, count: int) -> "Target":
        """Returns a float32 temporary for `count` partial sums of this matrix, one below the other."""
        parts = self.out.device.temporary((count * self.rows, self.columns), FLOAT32)
        return Target(parts, self.rows, self.columns)
