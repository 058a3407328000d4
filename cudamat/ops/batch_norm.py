"""Implements batch norm. Each pass computes a table of per-channel coefficients, which `affine` then applies.

See `batch_norm.h` for the arithmetic.
"""

from enum import IntEnum
from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN, TABLE_ROWS, Epilogue, check_relu_mask
from cudamat.ops.images import THREADS, block_shape, ceil_div, check_images, images, pixels_of, vector_width
from cudamat.ops.sums import channel_sums
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

LOADS_IN_FLIGHT = 4  # Per thread.


class Pass(IntEnum):
    TRAINING = 0
    INFERENCE = 1
    BACKWARD = 2


class BatchNorm(NamedTuple):
    """Holds batch norm's parameters and running statistics, each a float32 (1, 1, 1, channels).

    Each step keeps the fraction `keep_fraction` of the running statistics. `running_spread` is the unbiased variance if
    `standard`, and otherwise the square root of epsilon plus the biased variance.
    """

    gamma: Buffer
    beta: Buffer
    running_mean: Buffer
    running_spread: Buffer
    epsilon: float
    keep_fraction: float
    standard: bool


class _Settings(NamedTuple):
    """Mirrors the settings struct of `batch_norm.h`."""

    kind: Pass
    standard: bool = False
    values: float = 1.0
    epsilon: float = 0.0
    keep_fraction: float = 0.0
    gradient_scale: float = 1.0


def table_for(x: Buffer) -> Buffer:
    """Returns a temporary for the coefficients of x's channels."""
    return images(x.device, (1, 1, TABLE_ROWS, x.shape[3]), FLOAT32)


def training_table(x: Buffer, norm: BatchNorm, table: Buffer, parts: Buffer | None = None) -> list[Launch]:
    """Fills `table` from the batch's statistics, and updates the running statistics.

    `parts` holds the partial sums of x's `ChannelSums`, if the op that wrote x computed them.
    """
    if pixels_of(x) < 2:
        raise ShapeError("batch norm needs two or more values of each channel to train on; raise batch_size.")
    settings = _Settings(Pass.TRAINING, norm.standard, pixels_of(x), norm.epsilon, norm.keep_fraction)
    return _finalize(settings, x, None, parts, norm[:4], (table, norm.running_mean, norm.running_spread))


def inference_table(norm: BatchNorm, table: Buffer) -> list[Launch]:
    """Fills `table` from the running statistics."""
    settings = _Settings(Pass.INFERENCE, norm.standard, epsilon=norm.epsilon)
    return _finalize(settings, None, None, None, norm[:4], (table, None, None))


def backward_table(
    x: Buffer,
    dy: Buffer | None,
    forward_table: Buffer,
    table: Buffer,
    gradients: tuple[Buffer, Buffer],
    scale: float,
    parts: Buffer | None = None,
) -> list[Launch]:
    """Writes `scale` times the `gradients` of gamma and beta, and the table for dx = affine(dy, second=x).

    A GPU needs no `dy` if `parts` holds its partial sums.
    """
    assert dy or parts
    check_images("batch norm", dy or x, x.shape)
    check_images("batch norm", forward_table, table.shape, FLOAT32)
    scales, _, means, inverses = (
        forward_table.view((1, 1, 1, x.shape[3]), x.pitch, row * x.pitch) for row in range(TABLE_ROWS)
    )
    settings = _Settings(Pass.BACKWARD, values=pixels_of(x), gradient_scale=scale)
    return _finalize(settings, x, dy, parts, (scales, means, inverses, inverses), (table, *gradients))


def affine(
    x: Buffer,
    table: Buffer,
    out: Buffer,
    epilogue: Epilogue = PLAIN,
    second: Buffer | None = None,
    second_table: Buffer | None = None,
    *,
    relu_mask: Buffer | None = None,
) -> list[Launch]:
    """Computes out = epilogue(scale * x + shift + second_scale * second).

    On a GPU, `second` may have a table of its own, whose scale and shift then apply to it. `relu_mask` gets a bit mask
    of the positive results.
    """
    for operand in filter(None, (x, second)):
        check_images("batch norm", operand, out.shape)
    for coefficients in filter(None, (table, second_table)):
        check_images("batch norm", coefficients, (1, 1, TABLE_ROWS, out.shape[3]), FLOAT32)
    assert not second_table or (second and out.device.is_gpu)
    epilogue.check("batch norm", out)
    if relu_mask:
        check_relu_mask("batch norm", relu_mask, out)
    gpu = out.device
    if not isinstance(gpu, Gpu):
        return [HostLaunch(loops.affine, (x, second, table, out, epilogue), [out])]
    vector = vector_width(x, out)
    across, down, columns = block_shape(out.pitch // vector, THREADS)
    thread_pixels = max(min(pixels_of(out) // down * columns // (3 * gpu.chip.multiprocessors), LOADS_IN_FLIGHT), 1)
    thread_pixels = 1 << thread_pixels.bit_length() - 1
    kernel = specialize(
        "affine",
        In=x.dtype,
        Second=(second or x).dtype,
        V=vector,
        PIXELS=pixels_of(out),
        ACROSS=across,
        DOWN=down,
        EACH=thread_pixels,
        HAS_SECOND=second is not None,
        HAS_SECOND_TABLE=second_table is not None,
        WRITES_RELU_MASK=relu_mask is not None,
        **epilogue.constants(out),
    )
    grid = ceil_div(pixels_of(out), down * thread_pixels), columns
    arguments = x, second, table, second_table, relu_mask, epilogue.argument(out)
    return [KernelLaunch(kernel, grid, across * down, arguments, [out, relu_mask])]


def _finalize(
    settings: _Settings,
    x: Buffer | None,
    dy: Buffer | None,
    parts: Buffer | None,
    inputs: tuple[Buffer, ...],
    outputs: tuple[Buffer, Buffer | None, Buffer | None],
) -> list[Launch]:
    table = outputs[0]
    channels = (x or table).shape[3]
    check_images("batch norm", table, (1, 1, TABLE_ROWS, channels), FLOAT32)
    for vector in filter(None, inputs + outputs[1:]):
        check_images("batch norm", vector, (1, 1, 1, channels), FLOAT32)
    if not table.device.is_gpu:
        return [HostLaunch(loops.batch_norm_finalize, (settings, x, dy, inputs, outputs), outputs)]
    summing = [channel_sums(x, dy)] if x and not parts else []
    parts, pivots = (summing[0].writes[0], x) if summing else (parts, None)
    count = parts.shape[0] if parts else 0
    threads = min(max(1 << (count // 2).bit_length(), 32), 1024)
    kernel = specialize(
        "batch_norm_finalize",
        Pivot=(pivots or table).dtype,
        PARTIALS=count,
        THREADS=threads,
        CHANNELS=channels,
        PITCH=table.pitch,
        PASS=settings.kind,
        STANDARD=settings.standard,
        **dict(zip(("COUNT", "EPSILON", "RUNNING_DECAY", "GRADIENT_SCALE"), map(float, settings[2:]), strict=True)),
    )
    first_pixel = pivots and pivots.view((pivots.pitch,))
    return [*summing, KernelLaunch(kernel, table.pitch // 4, threads, (parts, first_pixel, inputs, outputs), outputs)]
