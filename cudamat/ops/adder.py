"""Implements adder layers (Chen et al., 2020): minus the L1 distance between each patch and each filter.

Padding counts as zeros. Both gradients are the paper's surrogates. Filters have a convolution's layout, and are always
float32.
"""

from cudamat.cpu import loops
from cudamat.ops import conv
from cudamat.ops.conv_gemm import Gemm, Im2col, Mode
from cudamat.ops.epilogue import PLAIN, Epilogue, pointwise
from cudamat.ops.images import Window, ceil_div, check_images, images, pixels_of
from cudamat.ops.sums import reduce_partials
from cudamat.ops.target import Target
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.gpu import Gpu
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.tuning import choose

THREADS, MAX_COLUMNS, STAGED_DEPTH = 128, 16, 576


def forward(x: Buffer, filters: Buffer, y: Buffer, window: Window, epilogue: Epilogue = PLAIN) -> list[Launch]:
    _check(x, filters, y, window)
    epilogue.check("adder", y)
    if not y.device.is_gpu:
        return [HostLaunch(loops.adder_forward, (x, filters, y, window, epilogue), [y])]
    im2col = Im2col(x, (y.shape[1], y.shape[2]), window.size, window.stride, (-window.padding[0], -window.padding[1]))
    return _launches(Gemm(Mode.FORWARD, im2col, filters, Target(y, pixels_of(y), y.pitch, epilogue)), None)


def input_gradient(
    x: Buffer, dy: Buffer, filters: Buffer, dx: Buffer, window: Window, epilogue: Epilogue = PLAIN
) -> list[Launch]:
    """Writes the sum of dy * clip(filter - x, -1, 1) to `dx`."""
    _check(x, filters, dy, window)
    check_images("adder", dy, dtype=x.dtype)
    check_images("adder", dx, x.shape, x.dtype)
    epilogue.check("adder", dx)
    if not dx.device.is_gpu:
        return [HostLaunch(loops.adder_input_gradient, (x, dy, filters, dx, window, epilogue), [dx])]
    return [
        launch
        for gemm in conv.phase_gradients(dy, filters, dx, window, epilogue)
        for launch in (_launches(gemm, x) if gemm.im2col.taps else reduce_partials(None, 0, gemm.target))
    ]


def weight_gradient(
    x: Buffer, dy: Buffer, filters: Buffer, dw: Buffer, window: Window, scale: float = 1.0
) -> list[Launch]:
    """Writes `scale` times the sum of dy * (x - filter) to `dw`.

    That is a convolution's weight gradient, minus the filter times the sum of dy. Those two terms cancel where x and
    the filter are far from 0. Float32 sums have 16 bits to spare over 16-bit operands, and float32 operands are first
    centered on the first pixel.
    """
    _check(x, filters, dy, window)
    check_images("adder", dw, filters.shape, FLOAT32)
    device, launches, pivot = x.device, list[Launch](), None
    conv_dw, dy_sums = images(device, dw.shape, FLOAT32), images(device, (1, *dy.shape[1:]), FLOAT32)
    if x.dtype is FLOAT32:
        pivot, centered = x.view((1, 1, 1, x.shape[3]), x.pitch), images(device, x.shape, FLOAT32)
        launches, x = pointwise(x, centered, Epilogue(scale=-1, bias=pivot)), centered
    launches += conv.weight_gradient(x, dy, conv_dw, window) + conv.bias_gradient(dy, dy_sums)
    sizes = *x.shape[1:3], *dy.shape[1:3], *window.size, *window.stride, *window.padding, x.shape[3], x.pitch, dy.pitch
    fields = *sizes, conv_dw, dy_sums, filters, pivot, dw
    if not device.is_gpu:
        return [*launches, HostLaunch(loops.adder_correction, (fields, scale), [dw])]
    kernel = specialize("adder_correction", THREADS=THREADS, SCALE=float(scale))
    return [*launches, KernelLaunch(kernel, pixels_of(dw), THREADS, (fields,), [dw])]


def _check(x: Buffer, filters: Buffer, y: Buffer, window: Window) -> None:
    if window.dilation != (1, 1):
        raise ShapeError("adder: its window cannot be dilated")
    check_images("adder", x)
    check_images("adder", filters, (filters.shape[0], *window.size, x.shape[3]), FLOAT32)
    check_images("adder", y, (x.shape[0], *window.positions(*x.shape[1:3]), filters.shape[0]))


def _launches(gemm: Gemm, x: Buffer | None) -> list[Launch]:
    """Picks the rows per thread. More rows reuse more filter loads, but every multiprocessor must still get blocks."""
    image, target, gpu = gemm.im2col.image, gemm.target, gemm.other.device
    assert isinstance(gpu, Gpu)
    columns, vector = min(target.columns, MAX_COLUMNS), 4 if image.pitch % 8 else 8
    sizes = {"BN": columns, "SPLITS": 1, "STAGE": min(gemm.im2col.taps * image.pitch, STAGED_DEPTH) // vector}

    def blocks(thread_rows: int) -> int:
        return ceil_div(target.rows, thread_rows * THREADS) * ceil_div(target.columns, columns)

    def candidate(thread_rows: int) -> list[Launch]:
        kernel = specialize(
            "adder",
            THREADS=THREADS,
            EACH=thread_rows,
            BM=thread_rows * THREADS,
            RESIDENT_BLOCKS=2 if x and thread_rows == 4 else 4,
            CLIPS_EXACTLY=image.dtype is FLOAT32,
            **sizes,
            **gemm.constants(),
        )
        launch = KernelLaunch(
            kernel, blocks(thread_rows), THREADS, (image, gemm.other, x, target.argument()), [target.out]
        )
        launch.flops = gemm.flops
        return [launch]

    counts = [thread_rows for thread_rows in (4, 2) if blocks(thread_rows) >= 1.9 * gpu.chip.multiprocessors] + [1]
    return candidate(counts[choose(("adder", gpu.chip, gemm.constants()), len(counts), lambda i: candidate(counts[i]))])
