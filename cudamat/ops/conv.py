"""Convolution (cross-correlation with zero padding) and its gradients. Filters are (filters, height, width, channels).

A filter as large as the image makes a fully connected layer. Filters with 1/n of the image's channels make n groups:
the i-th run of filters sees only the i-th run of channels. `tf32` lets float32 operands be rounded for tensor cores.
"""

import itertools

from cudamat.cpu import loops
from cudamat.ops.conv_choice import multiply
from cudamat.ops.conv_product import Mode, Patches, Product, Taps
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import Window, ceil_div, check_images, pixels_of
from cudamat.ops.sums import Scatter, Target, sum_parts
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.launch import HostLaunch, Launch
from cudamat.runtime.memory import Buffer


def forward(
    x: Buffer, filters: Buffer, y: Buffer, window: Window, epilogue: Epilogue = PLAIN, tf32: bool = False
) -> list[Launch]:
    _check("convolution", x, filters, y, window)
    check_images("convolution", filters, dtype=x.dtype)
    epilogue.check("convolution", y)
    if not y.device.is_gpu:
        return [HostLaunch(loops.conv_forward, (x, filters, y, window, epilogue), [y])]
    return multiply(
        Product(Mode.FORWARD, _patches(x, y, window), filters, Target(y, pixels_of(y), y.pitch, epilogue)), tf32
    )


def input_gradient(
    dy: Buffer, filters: Buffer, dx: Buffer, window: Window, epilogue: Epilogue = PLAIN, tf32: bool = False
) -> list[Launch]:
    _check("input gradient", dx, filters, dy, window)
    check_images("input gradient", filters, dtype=dy.dtype)
    epilogue.check("input gradient", dx)
    if not dx.device.is_gpu:
        return [HostLaunch(loops.conv_input_gradient, (dy, filters, dx, window, epilogue), [dx])]
    if _is_fully_connected(dx, window):
        target = Target(dx, dx.shape[0], dx.length // dx.shape[0], epilogue)
        return multiply(Product(Mode.INPUT_GRADIENT, Patches(dy, (1, 1), (1, 1)), filters, target), tf32)
    phases = itertools.product(*(range(min(window.stride[axis], dx.shape[1 + axis])) for axis in (0, 1)))
    return [launch for y, x in phases for launch in _phase_gradient(dy, filters, dx, window, (y, x), epilogue, tf32)]


def weight_gradient(
    x: Buffer, dy: Buffer, dw: Buffer, window: Window, epilogue: Epilogue = PLAIN, tf32: bool = False
) -> list[Launch]:
    """Summed over the batch, in float32, and in the same order on every run."""
    _check("weight gradient", x, dw, dy, window)
    check_images("weight gradient", dy, dtype=x.dtype)
    check_images("weight gradient", dw, dtype=FLOAT32)
    epilogue.check("weight gradient", dw)
    if not dw.device.is_gpu:
        return [HostLaunch(loops.conv_weight_gradient, (x, dy, dw, window, epilogue), [dw])]
    target = Target(dw, dw.shape[0], dw.length // dw.shape[0], epilogue)
    return multiply(Product(Mode.WEIGHT_GRADIENT, _patches(x, dy, window), dy, target), tf32)


def bias_gradient(dy: Buffer, db: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Sums `dy` over the batch, and over its pixels too if `db` has only one."""
    check_images("bias gradient", dy)
    Epilogue(bias=db).check("bias gradient", dy)
    epilogue.check("bias gradient", db)
    if not db.device.is_gpu:
        return [HostLaunch(loops.bias_gradient, (dy, db, epilogue), [db])]
    return sum_parts(dy, dy.length // db.length, Target(db, 1, db.length, epilogue))


def _check(op: str, x: Buffer, filters: Buffer, y: Buffer, window: Window) -> None:
    check_images(op, x)
    check_images(op, filters)
    groups, remainder = divmod(x.shape[3], filters.shape[3])
    if remainder or filters.shape[0] % groups:
        raise ShapeError(f"{op}: the filters {filters} do not cut themselves and the channels of {x} into equal groups")
    check_images(op, filters, (filters.shape[0], *window.size, filters.shape[3]))
    check_images(op, y, (x.shape[0], *window.positions(*x.shape[1:3]), filters.shape[0]))


def _is_fully_connected(x: Buffer, window: Window) -> bool:
    return window.size == x.shape[1:3] and window.padding == (0, 0)


def _patches(x: Buffer, y: Buffer, window: Window) -> Patches:
    if _is_fully_connected(x, window):
        return Patches(x.view((x.shape[0], 1, 1, x.length // x.shape[0])), (1, 1), (1, 1))
    return Patches(x, (y.shape[1], y.shape[2]), window.size, window.stride, (-window.padding[0], -window.padding[1]))


def _phase_gradient(
    dy: Buffer, filters: Buffer, dx: Buffer, window: Window, phase: tuple[int, int], epilogue: Epilogue, tf32: bool
) -> list[Launch]:
    """The gradient of the pixels at `phase` modulo the stride.

    They all meet the same taps, a stride apart, so theirs is a dense convolution of `dy` with those taps in reverse.
    """

    def along(axis: int) -> tuple[int, int, int, int]:
        size, stride, padding = (field[axis] for field in (window.size, window.stride, window.padding))
        nearest_window, first_tap = divmod(phase[axis] + padding, stride)
        taps = ceil_div(size - first_tap, stride)
        return (
            ceil_div(dx.shape[1 + axis] - phase[axis], stride),
            taps,
            nearest_window - taps + 1,
            first_tap + stride * (taps - 1),
        )

    grid, taps, origin, last_tap = zip(along(0), along(1), strict=True)
    scatter = Scatter(grid, phase, window.stride) if window.stride != (1, 1) else None
    target = Target(dx, dx.shape[0] * grid[0] * grid[1], dx.pitch, epilogue, scatter)
    if min(taps) < 1:
        return sum_parts(None, 0, target)
    height, width = window.size
    used = Taps(height * width, last_tap[0] * width + last_tap[1], -window.stride[0] * width, -window.stride[1])
    return multiply(Product(Mode.INPUT_GRADIENT, Patches(dy, grid, taps, (1, 1), origin), filters, target, used), tf32)
