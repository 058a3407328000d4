"""Describes a convolution or one of its gradients as the implicit GEMM of `implicit_gemm.cuh`."""

import math
from enum import IntEnum
from typing import NamedTuple

from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.ops.images import Window
from cudamat.ops.target import Target
from cudamat.runtime.dtypes import DType
from cudamat.runtime.kernel import Constant
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.tensor_map import MAX_TAP, Traversal


class Mode(IntEnum):
    FORWARD = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2


class Prologue(NamedTuple):
    """Describes work that a convolution does on its input as it loads it, so that the result is never stored.

    That is either a batch norm's `table` and an `activation`, or a squeeze-excite `gate` of the shape (N, 1, 1, C).
    """

    table: Buffer | None = None
    activation: Activation = Activation.LINEAR
    gate: Buffer | None = None


class Shortcut(NamedTuple):
    """Describes a 1x1 convolution with a stride of 1, whose result a forward pass adds to its own within one GEMM."""

    x: Buffer
    filters: Buffer


class Pass(NamedTuple):
    """Describes one of a convolution's three passes. `x`, `filters` and `y` are those values, or their gradients."""

    mode: Mode
    x: Buffer
    filters: Buffer
    y: Buffer
    window: Window
    epilogue: Epilogue
    tf32: bool
    has_fixed_filters: bool = False
    prologue: Prologue | None = None
    shortcut: Shortcut | None = None

    @property
    def out(self) -> Buffer:
        return (self.y, self.x, self.filters)[self.mode]

    @property
    def dtype(self) -> DType:
        """Returns the dtype of the operands that are multiplied."""
        return (self.y if self.mode is Mode.INPUT_GRADIENT else self.x).dtype

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.y.shape) * math.prod(self.filters.shape[1:])


class Im2col(NamedTuple):
    """Describes an im2col matrix: a window of `size` on `image` for each point of `grid`, the first at `origin`.

    Each pair is (y, x).
    """

    image: Buffer
    grid: tuple[int, int]
    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    origin: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)

    @property
    def points(self) -> int:
        return self.image.shape[0] * self.grid[0] * self.grid[1]

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def is_pointwise(self) -> bool:
        """Returns whether the windows are just the image's pixels."""
        return self[1:5] == (self.image.shape[1:3], (1, 1), (1, 1), (0, 0))

    @property
    def traversal(self) -> Traversal:
        upper_y, upper_x = (
            self.origin[axis] + (self.grid[axis] - 1) * self.stride[axis] - (self.image.shape[1 + axis] - 1)
            for axis in (0, 1)
        )
        return Traversal(self.origin[::-1], (upper_x, upper_y), self.stride[::-1])

    @property
    def suits_tma(self) -> bool:
        """Returns whether a tensor map can describe the windows."""
        reach = max(size * dilation for size, dilation in zip(self.size, self.dilation, strict=True))
        return self.traversal.is_expressible and reach <= MAX_TAP


class Taps(NamedTuple):
    """Selects the taps that an input gradient uses, of a filter's `total`: `first`, and steps from it."""

    total: int = 1
    first: int = 0
    step_y: int = 0
    step_x: int = 0


class Lowered(NamedTuple):
    """Holds a GEMM's launches, and its partial channel sums if those launches compute them."""

    launches: list[Launch]
    parts: Buffer | None = None


class Gemm(NamedTuple):
    """Describes an implicit GEMM. `other` is the filters or, for a weight gradient, the output's gradient."""

    mode: Mode
    im2col: Im2col
    other: Buffer
    target: Target
    filter_taps: Taps = Taps()
    has_fixed_filters: bool = False  # If set, no launch of the program writes the filters or the bias.
    gate: Buffer | None = None  # See `gate.cuh`.
    shortcut: Shortcut | None = None

    @property
    def shortcut_pitch(self) -> int:
        return self.shortcut.x.pitch if self.shortcut else 0

    @property
    def operands(self) -> tuple[Buffer | None, ...]:
        """Returns `Operands` of `implicit_gemm.cuh`."""
        return self.im2col.image, self.other, *(self.shortcut or (None, None)), self.gate

    @property
    def flops(self) -> int:
        """Returns two operations for each multiply-add, not counting padding channels."""
        im2col, out = self.im2col, self.target.out
        if self.mode is Mode.WEIGHT_GRADIENT:
            return 2 * im2col.points * math.prod(out.shape)
        columns = self.target.columns // out.pitch * out.shape[-1]
        depth = im2col.taps * im2col.image.shape[3] + (self.shortcut.x.shape[3] if self.shortcut else 0)
        return 2 * im2col.points * depth * columns

    @property
    def moved_bytes(self) -> int:
        """Returns the memory traffic if each operand moves once."""
        target = self.target
        written = target.rows * target.columns * target.out.dtype.itemsize
        operands = self.im2col.image, self.other, *(self.shortcut or ())
        return sum(operand.nbytes for operand in operands) + (1 + target.fetched) * written

    def constants(self) -> dict[str, Constant]:
        image, grid, size, stride, origin, dilation = self.im2col
        names = ("IMAGES", "H", "W", "C", "P", "Q", "R", "S", "STRIDE_Y", "STRIDE_X", "ORIGIN_Y", "ORIGIN_X")
        sizes = (*image.shape[:3], image.pitch, *grid, *size, *stride, *origin)
        has_filters = self.mode is not Mode.WEIGHT_GRADIENT
        return {
            "MODE": self.mode,
            "DILATION_Y": dilation[0],
            "DILATION_X": dilation[1],
            "In": image.dtype,
            "SHORTCUT_C": self.shortcut_pitch,
            "HAS_GATE": self.gate is not None,
            **dict(zip(names, sizes, strict=True)),
            **dict(zip(("FILTER_TAPS", "FIRST_TAP", "TAP_STEP_Y", "TAP_STEP_X"), self.filter_taps, strict=True)),
            "FILTERS": self.other.shape[0] if has_filters else self.target.rows,
            "DY_PITCH": 4 if has_filters else self.other.pitch,
            **self.target.constants(),
        }
