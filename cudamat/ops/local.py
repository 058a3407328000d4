"""Implements locally connected layers: convolution with separate filters at each position. They are not tuned.

Filters are (filters, height, width, positions * channels), where the positions are the output's, row by row.
"""

from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.conv_gemm import Mode
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import THREADS, Window, blocks_for, check_images, pixels_of
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer


class _Local(NamedTuple):
    """Mirrors the struct of `local.h`."""

    samples: int
    h: int
    w: int
    channels: int
    p: int
    q: int
    filters: int
    r: int
    s: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int
    x_pitch: int
    y_pitch: int
    filter_pitch: int


def forward(x: Buffer, filters: Buffer, y: Buffer, window: Window, epilogue: Epilogue = PLAIN) -> list[Launch]:
    return _launches(Mode.FORWARD, _layer(x, filters, y, window), x, filters, y, epilogue)


def input_gradient(dy: Buffer, filters: Buffer, dx: Buffer, window: Window, epilogue: Epilogue = PLAIN) -> list[Launch]:
    return _launches(Mode.INPUT_GRADIENT, _layer(dx, filters, dy, window), dy, filters, dx, epilogue)


def weight_gradient(x: Buffer, dy: Buffer, dw: Buffer, window: Window, epilogue: Epilogue = PLAIN) -> list[Launch]:
    return _launches(Mode.WEIGHT_GRADIENT, _layer(x, dw, dy, window), x, dy, dw, epilogue)


def _layer(x: Buffer, filters: Buffer, y: Buffer, window: Window) -> _Local:
    if window.dilation != (1, 1):
        raise ShapeError("local: its window cannot be dilated")
    check_images("local", x)
    rows, columns = window.positions(*x.shape[1:3])
    check_images("local", filters, (filters.shape[0], *window.size, rows * columns * x.shape[3]))
    check_images("local", y, (x.shape[0], rows, columns, filters.shape[0]))
    sizes = *x.shape, *y.shape[1:], *window.size, *window.stride, *window.padding, x.pitch, y.pitch, filters.pitch
    return _Local._make(sizes)


def _launches(
    kind: Mode, layer: _Local, first: Buffer, second: Buffer, out: Buffer, epilogue: Epilogue
) -> list[Launch]:
    check_images("local", second, dtype=first.dtype)
    epilogue.check("local", out)
    if not out.device.is_gpu:
        return [HostLaunch(loops.local, (kind, layer, first, second, out, epilogue), [out])]
    sizes = {name.upper(): size for name, size in layer._asdict().items()}
    kernel = specialize("local", In=first.dtype, PASS=kind, PIXELS=pixels_of(out), **sizes, **epilogue.constants(out))
    return [KernelLaunch(kernel, blocks_for(out, 4), THREADS, (first, second, epilogue.argument(out)), [out])]
