"""Computes the backward pass of a widening 1x1 convolution and its batch norm together, on a GPU.

Let z = W x be the convolution's result. Batch norm's input gradient is dz = a (dy - mean(dy)) + b (z - mean(z)), with a
and b for each filter. Substituting W x for z gives the gradients from the narrow x and the wide dy alone:

    dW = a G + b W C,  where G = sum(dy (x - mean(x))^T) and C = sum((x - mean(x)) (x - mean(x))^T)
    dx = (a W)^T (dy - mean(dy)) + W^T b W (x - mean(x))

So this pass neither reads z nor writes dz.
"""

from typing import NamedTuple

from cudamat.ops import conv
from cudamat.ops.conv_gemm import Pass, Shortcut
from cudamat.ops.epilogue import TABLE_ROWS, Epilogue
from cudamat.ops.images import THREADS, Window, check_images, images, pixels_of
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

POINTWISE = Window((1, 1))
FILTERS_PER_BLOCK = 4
# The result must be this much larger than the input, to repay the extra passes over the input and the small launches.
MIN_WIDENING, MIN_EXTRA_BYTES = 2, 64 << 20


class Gradients(NamedTuple):
    """Holds the float32 gradients of the parameters, and the factors that they are written with."""

    filters: Buffer
    gamma: Buffer
    beta: Buffer
    filters_scale: float = 1.0
    norm_scale: float = 1.0


class Factors(NamedTuple):
    """Holds the terms of dx = `of_dy` dy + `of_x` x + `bias`."""

    of_dy: Buffer
    of_x: Buffer
    bias: Buffer

    @classmethod
    def like(cls, filters: Buffer) -> "Factors":
        device, (count, _, _, channels) = filters.device, filters.shape
        of_dy, of_x = (images(device, (channels, 1, 1, depth), filters.dtype) for depth in (count, channels))
        return cls(of_dy, of_x, images(device, (1, 1, 1, channels), FLOAT32))


def is_faster(forward: Pass) -> bool:
    """Returns whether this method suits the convolution, and beats separate backward passes."""
    x, z = forward.x, forward.y
    is_widening = z.pitch >= MIN_WIDENING * x.pitch and z.nbytes - x.nbytes >= MIN_EXTRA_BYTES
    return forward.window.is_pointwise and _is_supported(x, forward.filters) and z.dtype is x.dtype and is_widening


def parameter_gradients(
    x: Buffer, filters: Buffer, dy: Buffer, table: Buffer, out: Gradients, factors: Factors, parts: Buffer | None = None
) -> list[Launch]:
    """Writes the gradients of the parameters, and the `factors` for `input_gradient`.

    `table` is that of batch norm's forward pass. `parts` holds the partial `ChannelSums` of dy, if there are any.
    """
    if not _is_supported(x, filters):
        raise ShapeError(f"batch norm: its gradient cannot be joined with that of {filters} on {x}")
    device, (count, _, _, channels) = x.device, filters.shape
    check_images("batch norm", table, (1, 1, TABLE_ROWS, count), FLOAT32)
    check_images("batch norm", out.filters, filters.shape, FLOAT32)

    def matrix(rows: int, columns: int) -> Buffer:
        return images(device, (rows, 1, 1, columns), FLOAT32)

    x_sums, x_products, products = matrix(1, channels), matrix(channels, channels), matrix(count, channels)
    dy_sums, dy_means, of_x = parts or matrix(1, count), matrix(1, count), matrix(channels, channels)
    scaled_filters = images(device, filters.shape, filters.dtype)
    sizes = {"CHANNELS": channels, "PITCH": x.pitch, "FILTERS": count, "FILTER_PITCH": dy.pitch, "THREADS": THREADS}
    by_filter = specialize(
        "conv_norm_gradients",
        In=x.dtype,
        COUNT=float(pixels_of(x)),
        EACH=FILTERS_PER_BLOCK,
        PARTIALS=dy_sums.shape[0],
        SUM_STRIDE=dy_sums.pitch // dy.pitch,
        FILTERS_SCALE=float(out.filters_scale),
        NORM_SCALE=float(out.norm_scale),
        **sizes,
    )
    by_channel = specialize("conv_norm_factors", In=x.dtype, COUNT=float(pixels_of(x)), **sizes)
    sums, written = (x_sums, x_products, dy_sums, products), (*out[:3], factors.of_dy, scaled_filters, dy_means)
    return [
        *conv.bias_gradient(x, x_sums),
        *conv.weight_gradient(x, x, x_products, POINTWISE),
        *([] if parts else conv.bias_gradient(dy, dy_sums)),
        *conv.weight_gradient(x, dy, products, POINTWISE),
        KernelLaunch(by_filter, dy.pitch // FILTERS_PER_BLOCK, THREADS, (filters, table, sums, written), written),
        *conv.weight_gradient(filters, scaled_filters, of_x, POINTWISE),
        KernelLaunch(by_channel, x.pitch, THREADS, (of_x, x_sums, dy_means, *factors), factors[1:]),
    ]


def input_gradient(x: Buffer, dy: Buffer, factors: Factors, dx: Buffer, epilogue: Epilogue) -> list[Launch]:
    """Writes the gradient of x. The epilogue's bias must be that of the `factors`."""
    assert epilogue.bias is factors.bias
    return conv.forward(dy, factors.of_dy, dx, POINTWISE, epilogue, shortcut=Shortcut(x, factors.of_x))


def _is_supported(x: Buffer, filters: Buffer) -> bool:
    """Float32 is left out, because these sums about zero would lose its precision where a mean is large."""
    return x.device.is_gpu and x.dtype.itemsize == 2 and filters.shape[1:] == (1, 1, x.shape[3]) and x.pitch <= THREADS
