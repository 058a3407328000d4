"""Implements max and average pooling. Windows are clipped to the image, so padding is never the maximum."""

from enum import IntEnum

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN, TABLE_ROWS, Epilogue
from cudamat.ops.images import THREADS, Window, blocks_for, check_images, images, vector_width
from cudamat.ops.sums import SummingBlocks
from cudamat.runtime.dtypes import FLOAT32, INT32, UINT8, DType
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import Kernel, specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer


class Kind(IntEnum):
    """Lists what a window can compute, which decides which of its pixels get the gradient."""

    AVERAGE = 0  # The mean of the pixels inside the image.
    EVERY_MAXIMUM = 1
    FIRST_MAXIMUM = 2
    PADDED_AVERAGE = 3  # The mean with the padding counted as zeros.


def positions(window: Window, height: int, width: int) -> tuple[int, int]:
    result = window.positions(height, width)
    for padding in (window.padding, window.padding_after):
        if any(pixels >= size for pixels, size in zip(padding, window.size, strict=True)):
            raise ShapeError(f"a pool's padding {padding} must be smaller than its window {window.size}")
    if window.dilation != (1, 1):
        raise ShapeError("a pool cannot be dilated")
    return result


def saves_argmax(y: Buffer, kind: Kind) -> bool:
    """Returns whether the forward pass saves the argmax of each window for the backward pass."""
    return kind is Kind.FIRST_MAXIMUM and y.device.is_gpu


def needs_values(y: Buffer, kind: Kind) -> bool:
    """Returns whether the backward pass finds the maxima again, from `x` and `y` as they were before any epilogue."""
    return kind in (Kind.EVERY_MAXIMUM, Kind.FIRST_MAXIMUM) and not saves_argmax(y, kind)


def argmax_for(y: Buffer, window: Window) -> Buffer:
    """Returns a temporary in which FIRST_MAXIMUM on a GPU saves the argmax of each window."""
    return images(y.device, y.shape, _argmax_dtype(window))


def forward(
    x: Buffer,
    y: Buffer,
    window: Window,
    kind: Kind,
    argmax_indices: Buffer | None = None,
    positive_only: bool = False,
    epilogue: Epilogue = PLAIN,
    table: Buffer | None = None,
) -> list[Launch]:
    """Writes the pooled `x` to `y`.

    With `positive_only`, a maximum of 0 or less gets no argmax, so that the backward pass includes a ReLU's. With batch
    norm's `table`, the pool first applies that table and a ReLU. Both options need a pool that saves its argmax.
    """
    if table:
        assert saves_argmax(y, kind)
        check_images("pool", table, (1, 1, TABLE_ROWS, x.shape[3]), FLOAT32)
    _check("pool", x, y, window, kind, argmax_indices)
    epilogue.check("pool", y)
    if not y.device.is_gpu:
        return [HostLaunch(loops.pool_forward, (x, y, window, kind, epilogue), [y])]
    kernel, vector = _kernel("pool_forward", x, y, x, y, window, kind, positive_only, epilogue, table is not None)
    arguments = x, table, argmax_indices, epilogue.argument(y)
    return [KernelLaunch(kernel, blocks_for(y, vector), THREADS, arguments, [y, argmax_indices])]


def backward(
    dy: Buffer,
    dx: Buffer,
    window: Window,
    kind: Kind,
    x: Buffer | None = None,
    y: Buffer | None = None,
    argmax_indices: Buffer | None = None,
    epilogue: Epilogue = PLAIN,
    table: Buffer | None = None,
) -> list[Launch]:
    """Writes the input's gradient to `dx`. A max pool needs `argmax_indices` or, if it `needs_values`, `x` and `y`.

    Given the `table` of batch norm's backward pass, a pool that saved its argmax continues back through that batch
    norm, whose input was `x`.
    """
    if table:
        assert x and saves_argmax(dy, kind)
        check_images("pool gradient", x, dx.shape, dy.dtype)
        check_images("pool gradient", table, (1, 1, TABLE_ROWS, x.shape[3]), FLOAT32)
    _check("pool gradient", dx, dy, window, kind, argmax_indices)
    epilogue.check("pool gradient", dx)
    if needs_values(dy, kind):
        assert x and y
        check_images("pool gradient", x, dx.shape, dy.dtype)
        check_images("pool gradient", y, dy.shape, dy.dtype)
    if not dx.device.is_gpu:
        return [HostLaunch(loops.pool_backward, (dy, x, y, dx, window, kind, epilogue), [dx])]
    kernel, vector = _kernel("pool_backward", dx, dy, dy, dx, window, kind, False, epilogue, table is not None)
    arguments = dy, x, y, argmax_indices, table, epilogue.argument(dx)
    return [KernelLaunch(kernel, blocks_for(dx, vector), THREADS, arguments, [dx])]


def gradient_sums(dy: Buffer, x: Buffer, window: Window, argmax_indices: Buffer) -> tuple[list[Launch], Buffer]:
    """Computes partial `ChannelSums`, paired with `x`, of what FIRST_MAXIMUM's backward pass would write."""
    _check("pool gradient", x, dy, window, Kind.FIRST_MAXIMUM, argmax_indices)
    check_images("pool gradient", x, dtype=dy.dtype)
    blocks = SummingBlocks.of(dy, vector_width(dy))
    sizes, parts = {"ACROSS": blocks.across, "DOWN": blocks.down}, blocks.parts_for(dy)
    kernel, _ = _kernel("pool_sums", x, dy, dy, x, window, Kind.FIRST_MAXIMUM, False, PLAIN, False, **sizes)
    return [KernelLaunch(kernel, blocks.grid, blocks.threads, (dy, x, argmax_indices, parts), [parts])], parts


def _argmax_dtype(window: Window) -> DType:
    return UINT8 if window.size[0] * window.size[1] < 256 else INT32


def _check(op: str, large: Buffer, small: Buffer, window: Window, kind: Kind, argmax_indices: Buffer | None) -> None:
    check_images(op, large)
    check_images(op, small, (large.shape[0], *positions(window, *large.shape[1:3]), large.shape[3]))
    if saves_argmax(small, kind):
        assert argmax_indices
        check_images(op, argmax_indices, small.shape, _argmax_dtype(window))


def _kernel(
    name: str,
    large: Buffer,
    small: Buffer,
    source: Buffer,
    out: Buffer,
    window: Window,
    kind: Kind,
    positive_only: bool,
    epilogue: Epilogue,
    normalized: bool = False,
    **others: int,
) -> tuple[Kernel, int]:
    vector = vector_width(source, out)
    names = (
        "IMAGES",
        "H",
        "W",
        "P",
        "Q",
        "R",
        "S",
        "STRIDE_Y",
        "STRIDE_X",
        "PAD_Y",
        "PAD_X",
        "PAD_BOTTOM",
        "PAD_RIGHT",
    )
    sizes = (*large.shape[:3], *small.shape[1:3], *window.size, *window.stride, *window.padding, *window.padding_after)
    kernel = specialize(
        name,
        In=source.dtype,
        ArgmaxIndex=_argmax_dtype(window),
        V=vector,
        KIND=kind,
        NORMALIZED=normalized,
        POSITIVE_ONLY=positive_only,
        **dict(zip(names, sizes, strict=True)),
        **epilogue.constants(out),
        **others,
    )
    return kernel, vector
