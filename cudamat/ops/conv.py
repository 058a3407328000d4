"""Implements convolution (cross-correlation with zero padding) and its gradients.

Filters are (filters, height, width, channels). A filter as large as the image makes a fully connected layer. Filters
with 1/n of the image's channels make n groups: the i-th run of filters sees only the i-th run of channels. `tf32` lets
float32 operands be rounded for tensor cores. `engine` chooses between our kernels and cuDNN on a GPU.
"""

import itertools
import math

from cudamat.cpu import loops
from cudamat.ops import conv_choice, conv_engines, conv_group_tiles, conv_groups, conv_packed
from cudamat.ops.conv_engines import Engine
from cudamat.ops.conv_gemm import Gemm, Im2col, Mode, Pass, Prologue, Shortcut, Taps
from cudamat.ops.conv_groups import Groups
from cudamat.ops.epilogue import PLAIN, Activation, Epilogue
from cudamat.ops.images import Window, ceil_div, check_images, pixels_of
from cudamat.ops.sums import reduce_partials
from cudamat.ops.target import Scatter, Target
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.launch import HostLaunch, Launch
from cudamat.runtime.memory import Buffer


def forward(
    x: Buffer,
    filters: Buffer,
    y: Buffer,
    window: Window,
    epilogue: Epilogue = PLAIN,
    tf32: bool = False,
    fixed_filters: bool = False,
    engine: Engine = Engine.NATIVE,
    prologue: Prologue | None = None,
    shortcut: Shortcut | None = None,
) -> list[Launch]:
    """Writes the convolution to `y`. `fixed_filters` promises that no launch of the program writes filters or bias."""
    _check("convolution", x, filters, y, window)
    check_images("convolution", filters, dtype=x.dtype)
    epilogue.check("convolution", y)
    job = _checked(Pass(Mode.FORWARD, x, filters, y, window, epilogue, tf32, fixed_filters, prologue, shortcut))
    if fixed_filters and not y.device.is_gpu:
        return conv_packed.forward(x, filters, y, window, epilogue, prologue.gate if prologue else None)
    if not y.device.is_gpu:
        return [HostLaunch(loops.conv_forward, (x, filters, y, window, epilogue), [y])]
    return conv_engines.lower(engine, job, _native)


def can_apply_prologue(job: Pass) -> bool:
    """Returns whether a pass can apply its prologue, whatever epilogue it gets."""
    x, filters, prologue = job.x, job.filters, job.prologue
    if not prologue or job.mode is Mode.INPUT_GRADIENT or job.shortcut:
        return False
    if not (x.device.is_gpu or conv_packed.can_apply_prologue(job)):
        return False
    if not prologue.gate:
        return prologue.activation is not Activation.LEAKY_RELU and conv_group_tiles.suits(job)
    samples, _, _, channels = x.shape
    is_pointwise = _im2col(x, filters, job.window).is_pointwise and filters.shape[1:] == (1, 1, channels)
    is_gate_alone = prologue == Prologue(gate=prologue.gate) and prologue.gate.dtype is x.dtype
    return (
        job.mode is Mode.FORWARD and is_pointwise and is_gate_alone and prologue.gate.shape == (samples, 1, 1, channels)
    )


def can_add_shortcut(job: Pass) -> bool:
    """Returns whether a pass can add its shortcut: on a GPU, in the forward pass of a convolution without groups."""
    if not (job.shortcut and job.x.device.is_gpu) or job.mode is not Mode.FORWARD:
        return False
    (x, filters), is_dense = job.shortcut, job.filters.shape[3] == job.x.shape[3]
    fits = x.shape[:3] == job.y.shape[:3] and filters.shape == (job.y.shape[3], 1, 1, x.shape[3])
    return is_dense and fits and x.dtype is filters.dtype is job.dtype


def input_gradient(
    dy: Buffer,
    filters: Buffer,
    dx: Buffer,
    window: Window,
    epilogue: Epilogue = PLAIN,
    tf32: bool = False,
    engine: Engine = Engine.NATIVE,
) -> list[Launch]:
    _check("input gradient", dx, filters, dy, window)
    check_images("input gradient", filters, dtype=dy.dtype)
    epilogue.check("input gradient", dx)
    if not dx.device.is_gpu:
        return [HostLaunch(loops.conv_input_gradient, (dy, filters, dx, window, epilogue), [dx])]
    job = Pass(Mode.INPUT_GRADIENT, dx, filters, dy, window, epilogue, tf32)
    return conv_engines.lower(engine, job, _native)


def weight_gradient(
    x: Buffer,
    dy: Buffer,
    dw: Buffer,
    window: Window,
    epilogue: Epilogue = PLAIN,
    tf32: bool = False,
    engine: Engine = Engine.NATIVE,
    prologue: Prologue | None = None,
) -> list[Launch]:
    """Writes the filters' gradient, summed over the batch in float32 and in the same order on every run."""
    _check("weight gradient", x, dw, dy, window)
    check_images("weight gradient", dy, dtype=x.dtype)
    check_images("weight gradient", dw, dtype=FLOAT32)
    epilogue.check("weight gradient", dw)
    job = _checked(Pass(Mode.WEIGHT_GRADIENT, x, dw, dy, window, epilogue, tf32, prologue=prologue))
    if not dw.device.is_gpu:
        return [HostLaunch(loops.conv_weight_gradient, (x, dy, dw, window, epilogue), [dw])]
    return conv_engines.lower(engine, job, _native)


def bias_gradient(dy: Buffer, db: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Sums `dy` over the batch, and over its pixels too if `db` has only one."""
    check_images("bias gradient", dy)
    Epilogue(bias=db).check("bias gradient", dy)
    epilogue.check("bias gradient", db)
    if not db.device.is_gpu:
        return [HostLaunch(loops.bias_gradient, (dy, db, epilogue), [db])]
    return reduce_partials(dy, dy.length // db.length, Target(db, 1, db.length, epilogue))


def phase_gradients(dy: Buffer, filters: Buffer, dx: Buffer, window: Window, epilogue: Epilogue) -> list[Gemm]:
    """Returns an input gradient as one GEMM for each phase of the stride. Some may have no taps."""
    phases = itertools.product(*(range(min(window.stride[axis], dx.shape[1 + axis])) for axis in (0, 1)))
    return [_phase_gradient(dy, filters, dx, window, (y, x), epilogue) for y, x in phases]


def _native(job: Pass) -> list[Launch]:
    by_gemms = (_forward_gemms, _input_gradient_gemms, _weight_gradient_gemms)[job.mode]
    return conv_group_tiles.lower(job) if conv_group_tiles.suits(job) else by_gemms(job)


def _forward_gemms(job: Pass) -> list[Launch]:
    _, x, filters, y, window, epilogue, tf32, fixed_filters, prologue, shortcut = job
    groups, target = Groups.of(x, filters), Target(y, pixels_of(y), y.pitch, epilogue)
    gate = prologue.gate if prologue else None
    gemm = Gemm(Mode.FORWARD, _im2col(x, filters, window), filters, target, gate=gate, shortcut=shortcut)
    # Grouped filters are rearranged by a launch, so the GEMM's own filters are not fixed.
    return _lower_gemms([gemm._replace(has_fixed_filters=fixed_filters and groups.number == 1)], groups, tf32)


def _input_gradient_gemms(job: Pass) -> list[Launch]:
    _, dx, filters, dy, window, epilogue, tf32, *_ = job
    if _is_fully_connected(dx, filters, window):
        target = Target(dx, dx.shape[0], dx.length // dx.shape[0], epilogue)
        return conv_choice.lower_gemm(Gemm(Mode.INPUT_GRADIENT, Im2col(dy, (1, 1), (1, 1)), filters, target), tf32)
    gemms = phase_gradients(dy, filters, dx, window, epilogue)
    launches = _lower_gemms([gemm for gemm in gemms if gemm.im2col.taps], Groups.of(dx, filters), tf32)
    untouched = [gemm.target for gemm in gemms if not gemm.im2col.taps]
    return launches + [launch for target in untouched for launch in reduce_partials(None, 0, target)]


def _weight_gradient_gemms(job: Pass) -> list[Launch]:
    _, x, dw, dy, window, epilogue, tf32, *_ = job
    target = Target(dw, dw.shape[0], dw.length // dw.shape[0], epilogue)
    return _lower_gemms([Gemm(Mode.WEIGHT_GRADIENT, _im2col(x, dw, window), dy, target)], Groups.of(x, dw), tf32)


def _checked(job: Pass) -> Pass:
    if job.prologue and not can_apply_prologue(job):
        raise ShapeError(f"convolution: {job.filters} cannot apply {job.prologue} to {job.x}")
    if job.shortcut and not can_add_shortcut(job):
        raise ShapeError(f"convolution: {job.filters} cannot add {job.shortcut} to {job.y}")
    return job


def _check(op: str, x: Buffer, filters: Buffer, y: Buffer, window: Window) -> None:
    check_images(op, x)
    check_images(op, filters)
    groups, remainder = divmod(x.shape[3], filters.shape[3])
    if remainder or filters.shape[0] % groups:
        raise ShapeError(f"{op}: the filters {filters} and the channels of {x} do not split into equal groups")
    check_images(op, filters, (filters.shape[0], *window.size, filters.shape[3]))
    check_images(op, y, (x.shape[0], *window.positions(*x.shape[1:3]), filters.shape[0]))


def _lower_gemms(gemms: list[Gemm], groups: Groups, tf32: bool) -> list[Launch]:
    if gemms and groups.number > 1:
        return conv_groups.lower_gemms(gemms, groups, tf32)
    return [launch for gemm in gemms for launch in conv_choice.lower_gemm(gemm, tf32)]


def _is_fully_connected(x: Buffer, filters: Buffer, window: Window) -> bool:
    is_plain = window.padding == window.padding_after == (0, 0) and window.dilation == (1, 1)
    return is_plain and filters.shape[1:] == x.shape[1:]


def _im2col(x: Buffer, filters: Buffer, window: Window) -> Im2col:
    if _is_fully_connected(x, filters, window):
        return Im2col(x.view((x.shape[0], 1, 1, x.length // x.shape[0])), (1, 1), (1, 1))
    origin = -window.padding[0], -window.padding[1]
    return Im2col(x, window.positions(*x.shape[1:3]), window.size, window.stride, origin, window.dilation)


def _phase_gradient(
    dy: Buffer, filters: Buffer, dx: Buffer, window: Window, phase: tuple[int, int], epilogue: Epilogue
) -> Gemm:
    """Returns the GEMM for the gradient of the pixels at `phase` modulo the stride.

    Those pixels all meet the same evenly spaced taps, if any, so their gradient is a convolution of `dy` with those
    taps reversed.
    """

    def along(axis: int) -> tuple[int, int, int, int, int, int]:
        stride, dilation, position = window.stride[axis], window.dilation[axis], phase[axis] + window.padding[axis]
        met = [tap for tap in range(window.size[axis]) if (position - tap * dilation) % stride == 0]
        last_tap, common = max(met, default=0), math.gcd(stride, dilation)
        pixels, origin = ceil_div(dx.shape[1 + axis] - phase[axis], stride), (position - last_tap * dilation) // stride
        return pixels, len(met), origin, dilation // common, last_tap, stride // common

    grid, taps, origin, spacing, last_tap, tap_step = zip(along(0), along(1), strict=True)
    scatter = Scatter(grid, phase, window.stride) if window.stride != (1, 1) else None
    target = Target(dx, dx.shape[0] * grid[0] * grid[1], dx.pitch, epilogue, scatter)
    height, width = window.size
    used = Taps(height * width, last_tap[0] * width + last_tap[1], -tap_step[0] * width, -tap_step[1])
    return Gemm(Mode.INPUT_GRADIENT, Im2col(dy, grid, taps, (1, 1), origin, spacing), filters, target, used)
