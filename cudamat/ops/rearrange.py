"""Moves values between frames, pixels and channels. A sample's frames are consecutive images of the batch.

Every op here is a gather: each value of the result reads its own sources, so that gradients need no atomic sums.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import THREADS, blocks_for, check_images, images, pixels_of, vector_width
from cudamat.runtime.dtypes import INT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer


class Stacking(NamedTuple):
    """Describes a window of `size` frames that slides over a sample's `frames`, with `padding` zeros at each end."""

    frames: int
    size: int
    stride: int = 1
    padding: int = 0

    @property
    def stacks(self) -> int:
        return (self.frames + 2 * self.padding - self.size) // self.stride + 1

    @property
    def is_identity(self) -> bool:
        return self.size == 1 and self.stacks == self.frames and not self.padding

    def stacked(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0] // self.frames * self.stacks, *shape[1:3], shape[3] * self.size

    def unstacked(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0] // self.stacks * self.frames, *shape[1:3], shape[3] // self.size


class _Move(IntEnum):
    STACK_FRAMES = 0
    UNSTACK_FRAMES = 1
    REPEAT_PIXELS = 2
    RESHAPE = 3
    TRANSPOSE = 4
    GATHER = 5


_ONE_FRAME = Stacking(1, 1)
_NO_SOURCE = -2  # Unlike -1, it is not followed by a valid offset, so it ends a run of channels.


def stack_frames(x: Buffer, out: Buffer, stacking: Stacking, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Writes an image for each window, with the channels of its frames side by side."""
    _check_stacks(x, out, stacking)
    return _launches(_Move.STACK_FRAMES, x, out, x.shape[3], epilogue, stacking)


def unstack_frames(x: Buffer, out: Buffer, stacking: Stacking, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Computes the gradient of `stack_frames`: each frame is the sum of its copies in the windows."""
    _check_stacks(out, x, stacking)
    return _launches(_Move.UNSTACK_FRAMES, x, out, out.shape[3], epilogue, stacking, is_sum=True)


def repeat_pixels(x: Buffer, out: Buffer, factor: int, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Turns each pixel into a square of `factor` by `factor` pixels."""
    check_images("upsample", out, (x.shape[0], x.shape[1] * factor, x.shape[2] * factor, x.shape[3]))
    return _launches(_Move.REPEAT_PIXELS, x, out, x.shape[3], epilogue, Stacking(factor, factor))


def reshape(x: Buffer, out: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Gives each image another shape, and keeps its values in the order [channel][y][x]."""
    _check_sizes("reshape", x, out)
    return _launches(_Move.RESHAPE, x, out, 1, epilogue)


def transpose(x: Buffer, out: Buffer) -> list[Launch]:
    """Swaps the batch and the channels of images that have one pixel."""
    check_images("transpose", x, (out.shape[3], 1, 1, out.shape[0]))
    return _launches(_Move.TRANSPOSE, x, out, 1, PLAIN)


def gather(
    x: Buffer, out: Buffer, indices: Sequence[np.ndarray], epilogue: Epilogue = PLAIN, fill: float = 0.0
) -> list[Launch]:
    """Copies the channels, rows and columns of `x` that the arrays of `indices` list. The index -1 gives `fill`.

    Slices, pads and broadcasts are all of this form.
    """
    pairs = _index_pairs(x, out, indices)
    return _gather(x, out, [(targets, sources) for sources, targets in pairs], _strides(x), epilogue, fill)


def gather_backward(dy: Buffer, dx: Buffer, indices: Sequence[np.ndarray], epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Computes the gradient of `gather`: each value of `dx` is the sum over its copies in `dy`."""
    return _gather(dy, dx, _index_pairs(dx, dy, indices), _strides(dy), epilogue)


def permute(
    x: Buffer, out: Buffer, shape: Sequence[int], order: Sequence[int], epilogue: Epilogue = PLAIN
) -> list[Launch]:
    """Reshapes each image to `shape`, puts those axes in `order`, and reshapes the result to that of `out`."""
    _check_sizes("permute", x, out)
    steps = [stride * np.arange(extent) for extent, stride in zip(_extents(x), _strides(x), strict=True)]
    offsets = sum(np.ix_(*steps), np.zeros((), int)).reshape(shape).transpose(order).reshape(_extents(out))
    steps = [offsets[:, 0, 0], offsets[0, :, 0], offsets[0, 0, :]]
    if not np.array_equal(sum(np.ix_(*steps)), offsets):
        # The offsets are not a sum over the axes of `out`. They always are for an image of one pixel.
        flat = images(out.device, (out.shape[0], 1, 1, offsets.size), x.dtype)
        return permute(x, flat, shape, order) + reshape(flat, out, epilogue)
    return _gather(x, out, [(np.arange(len(step)), step) for step in steps], (1, 1, 1), epilogue)


def multiply(x: Buffer, factors: Buffer, out: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Computes epilogue(x * factors). Like a bias, `factors` is float32, and (1, 1, 1, C) or (1, H, W, C)."""
    check_images("multiply", x, out.shape)
    Epilogue(bias=factors).check("multiply", out)
    return _launches(_Move.REPEAT_PIXELS, x, out, x.shape[3], epilogue, factors=factors)


def _extents(image: Buffer) -> tuple[int, int, int]:
    """Returns the numbers of channels, rows and columns."""
    return image.shape[3], image.shape[1], image.shape[2]


def _strides(image: Buffer) -> tuple[int, int, int]:
    """Returns the distances in memory between channels, between rows and between columns."""
    return 1, image.shape[2] * image.pitch, image.pitch


def _index_pairs(x: Buffer, out: Buffer, indices: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns, for each axis of a `gather`, the indices in `x` that are copied and their indices in `out`."""
    check_images("gather", out, (x.shape[0], len(indices[1]), len(indices[2]), len(indices[0])))
    if any(own.max() >= extent for own, extent in zip(indices, _extents(x), strict=True)):
        raise ShapeError(f"gather: an index lies outside {x}")
    return [(own[own >= 0], np.flatnonzero(own >= 0)) for own in indices]


def _gather(
    x: Buffer,
    out: Buffer,
    pairs: Sequence[tuple[np.ndarray, np.ndarray]],
    strides: Sequence[int],
    epilogue: Epilogue,
    fill: float = 0.0,
) -> list[Launch]:
    """Builds the table of `rearrangement.h`. For each axis, `pairs` has indices in `out`, and their sources in `x`."""
    channels, height, width = _extents(out)
    starts = height + width, 0, height
    entries = np.concatenate([start + targets for start, (targets, _) in zip(starts, pairs, strict=True)])
    offsets = np.concatenate([stride * sources for stride, (_, sources) in zip(strides, pairs, strict=True)])
    counts = np.bincount(entries, minlength=height + width + channels)
    table = np.full(len(counts), _NO_SOURCE)
    table[entries] = offsets

    of_channels = table[-channels:]
    run_starts = 1 + np.flatnonzero(np.diff(of_channels) != (of_channels[1:] >= 0))
    run = int(np.gcd.reduce(run_starts, initial=channels)) if counts[-channels:].max() <= 1 else 1
    if out.device.is_gpu:
        # The kernel loads a run in vectors, so it must start at a multiple of its length.
        of_runs, of_pixels = of_channels[::run], offsets[entries < height + width]
        run = int(np.gcd.reduce(np.concatenate([[run, x.pitch], of_runs[of_runs >= 0], of_pixels])))

    if is_sum := bool(counts.max() > 1):
        bounds = len(counts) + 1 + np.concatenate([[0], counts.cumsum()])
        table = np.concatenate([bounds, offsets[np.argsort(entries, kind="stable")]])
    on_device = out.device.array(table, INT32)
    return _launches(_Move.GATHER, x, out, run, epilogue, is_sum=is_sum, table=on_device, fill=fill)


def _check_sizes(op: str, x: Buffer, out: Buffer) -> None:
    if x.shape[0] != out.shape[0] or math.prod(x.shape) != math.prod(out.shape):
        raise ShapeError(f"{op}: {x} does not make {out}")


def _check_stacks(frames: Buffer, stacks: Buffer, stacking: Stacking) -> None:
    if min(stacking[:3]) < 1 or stacking.padding < 0 or frames.shape[0] % stacking.frames:
        raise ShapeError(f"frames: {frames} cannot be cut by {stacking}")
    check_images("frames", stacks, stacking.stacked(frames.shape))


def _launches(
    move: _Move,
    x: Buffer,
    out: Buffer,
    run: int,
    epilogue: Epilogue,
    stacking: Stacking = _ONE_FRAME,
    is_sum: bool = False,
    table: Buffer | None = None,
    fill: float = 0.0,
    factors: Buffer | None = None,
) -> list[Launch]:
    check_images("rearrange", x)
    epilogue.check("rearrange", out)
    how = {"move": move, "pitch": x.pitch, "run": run, "is_sum": is_sum, "stacks": stacking.stacks}
    how |= dict(zip("hwpq", (*x.shape[1:3], *out.shape[1:3]), strict=True)) | stacking._asdict()
    factor_pixels = pixels_of(factors) if factors else 0
    if not out.device.is_gpu:
        return [HostLaunch(loops.rearrange, (how, x, table, fill, factors, factor_pixels, out, epilogue), [out])]
    vector, constants = vector_width(out), {name.upper(): value for name, value in how.items()}
    # The fill is passed as its bits, because a float constant cannot be infinite.
    constants |= {"FACTOR_PIXELS": factor_pixels, "FILL_BITS": int(np.float32(fill).view(np.uint32))}
    kernel = specialize(
        "rearrange", In=x.dtype, PIXELS=pixels_of(out), V=vector, **constants, **epilogue.constants(out)
    )
    return [KernelLaunch(kernel, blocks_for(out, vector), THREADS, (x, table, factors, epilogue.argument(out)), [out])]
