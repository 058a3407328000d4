"""Moves values between frames, pixels and channels. A case's frames are images that follow one another in the batch."""

import math
from enum import IntEnum
from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import THREADS, blocks_for, check_images, pixels_of, vector_width
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialise
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer


class Stacking(NamedTuple):
    """A window of `size` frames slides over each case's `frames`, which have `padding` zeros before and after."""

    frames: int
    size: int
    stride: int = 1
    padding: int = 0

    @property
    def stacks(self) -> int:
        return (self.frames + 2 * self.padding - self.size) // self.stride + 1

    @property
    def is_idle(self) -> bool:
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


def stack_frames(x: Buffer, out: Buffer, stacking: Stacking, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """An image for each window, with the channels of its frames side by side."""
    _check_stacks(x, out, stacking)
    return _launches(_Move.STACK_FRAMES, x, out, x.shape[3], stacking, epilogue)


def unstack_frames(x: Buffer, out: Buffer, stacking: Stacking, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """The other way: each frame is the sum of its places in the windows."""
    _check_stacks(out, x, stacking)
    return _launches(_Move.UNSTACK_FRAMES, x, out, out.shape[3], stacking, epilogue)


def repeat_pixels(x: Buffer, out: Buffer, factor: int, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Each becomes a square with that side."""
    check_images("upsample", out, (x.shape[0], x.shape[1] * factor, x.shape[2] * factor, x.shape[3]))
    return _launches(_Move.REPEAT_PIXELS, x, out, x.shape[3], Stacking(factor, factor), epilogue)


def reshape(x: Buffer, out: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Each image keeps its values, in the order [channel][y][x]."""
    if x.shape[0] != out.shape[0] or math.prod(x.shape) != math.prod(out.shape):
        raise ShapeError(f"reshape: {x} does not make {out}")
    return _launches(_Move.RESHAPE, x, out, 1, Stacking(1, 1), epilogue)


def transpose(x: Buffer, out: Buffer) -> list[Launch]:
    """Of images of one pixel: their channels become the images."""
    check_images("transpose", x, (out.shape[3], 1, 1, out.shape[0]))
    return _launches(_Move.TRANSPOSE, x, out, 1, Stacking(1, 1), PLAIN)


def _check_stacks(frames: Buffer, stacks: Buffer, stacking: Stacking) -> None:
    if min(stacking[:3]) < 1 or stacking.padding < 0 or frames.shape[0] % stacking.frames:
        raise ShapeError(f"frames: {frames} cannot be cut by {stacking}")
    check_images("frames", stacks, stacking.stacked(frames.shape))


def _launches(move: _Move, x: Buffer, out: Buffer, run: int, stacking: Stacking, epilogue: Epilogue) -> list[Launch]:
    check_images("rearrange", x)
    epilogue.check("rearrange", out)
    sizes = dict(zip("hwpq", (*x.shape[1:3], *out.shape[1:3]), strict=True))
    how = {"move": move, "pitch": x.pitch, "run": run, "stacks": stacking.stacks, **sizes, **stacking._asdict()}
    if not out.device.is_gpu:
        return [HostLaunch(loops.rearrange, (how, x, out, epilogue), [out])]
    vector, constants = vector_width(out), {name.upper(): value for name, value in how.items()}
    kernel = specialise(
        "rearrange", In=x.dtype, PIXELS=pixels_of(out), V=vector, **constants, **epilogue.constants(out)
    )
    return [KernelLaunch(kernel, blocks_for(out, vector), THREADS, (x, epilogue.argument(out)), [out])]
