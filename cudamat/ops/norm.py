"""Implements cross-map response normalization."""

from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import ceil_div, check_images, pixels_of, vector_width
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

THREADS, TILE_ELEMENTS = 128, 2048


class ResponseNorm(NamedTuple):
    """Describes y = x * (1 + add_scale * sum of x^2)^-power.

    Channel j sums `size` channels from j - size // 2 on or, if `blocked`, the block of `size` channels that holds it.
    """

    size: int
    add_scale: float
    power: float
    blocked: bool = False


def forward(x: Buffer, y: Buffer, norm: ResponseNorm, epilogue: Epilogue = PLAIN) -> list[Launch]:
    return _launches(x, None, y, norm, epilogue)


def backward(x: Buffer, dy: Buffer, dx: Buffer, norm: ResponseNorm, epilogue: Epilogue = PLAIN) -> list[Launch]:
    check_images("response norm", dy, x.shape, x.dtype)
    return _launches(x, dy, dx, norm, epilogue)


def _launches(x: Buffer, dy: Buffer | None, out: Buffer, norm: ResponseNorm, epilogue: Epilogue) -> list[Launch]:
    check_images("response norm", x, out.shape)
    epilogue.check("response norm", out)
    if norm.size < 1:
        raise ShapeError(f"response norm: the window has {norm.size} channels; it needs 1 or more")
    norm = norm._replace(size=min(norm.size, 2 * x.shape[3]))  # From this size on, every window covers every channel.
    gpu = out.device
    if not isinstance(gpu, Gpu):
        return [HostLaunch(loops.response_norm, (x, dy, out, norm, epilogue), [out])]
    vector, tile = vector_width(x, out), max(TILE_ELEMENTS // x.pitch, 1)
    shared_bytes = 2 * 4 * tile * (x.pitch + x.pitch // vector | 1)
    if shared_bytes > gpu.chip.shared_bytes:
        raise ShapeError(f"response norm: {x.shape[3]} channels do not fit the shared memory of {gpu.chip.name}")
    threads = THREADS if x.pitch <= TILE_ELEMENTS else 4 * THREADS
    kernel = specialize(
        "response_norm",
        shared_bytes,
        In=x.dtype,
        V=vector,
        PIXELS=pixels_of(x),
        TILE=tile,
        THREADS=threads,
        SIZE=norm.size,
        ADD_SCALE=float(norm.add_scale),
        POWER=float(norm.power),
        BLOCKED=norm.blocked,
        BACKWARD=dy is not None,
        **epilogue.constants(out),
    )
    return [KernelLaunch(kernel, ceil_div(pixels_of(x), tile), threads, (x, dy, epilogue.argument(out)), [out])]
