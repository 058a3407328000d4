"""Implements Gaussian dropout."""

from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import THREADS, blocks_for, check_images, pixels_of
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer


class GaussianDropout(NamedTuple):
    """Describes multiplying by Gaussian noise of mean 1, and then clipping to `limit` if that is positive.

    The noise depends on `key` and the counter `step`.
    """

    std: float
    limit: float
    key: int
    step: Buffer


def gaussian_dropout(
    x: Buffer, dy: Buffer | None, out: Buffer, dropout: GaussianDropout, epilogue: Epilogue = PLAIN
) -> list[Launch]:
    """Returns the forward pass or, given `dy`, the backward pass."""
    for operand in filter(None, (x, dy)):
        check_images("dropout", operand, out.shape)
    epilogue.check("dropout", out)
    if not out.device.is_gpu:
        return [HostLaunch(loops.gaussian_dropout, (x, dy, out, dropout, epilogue), [out])]
    kernel = specialize(
        "gaussian_dropout",
        In=x.dtype,
        Gradient=(dy or x).dtype,
        PIXELS=pixels_of(x),
        BACKWARD=dy is not None,
        STD_DEV=float(dropout.std),
        LIMIT=float(dropout.limit),
        **epilogue.constants(out),
    )
    arguments = x, dy, dropout.step, dropout.key, epilogue.argument(out)
    return [KernelLaunch(kernel, blocks_for(out, 4), THREADS, arguments, [out])]
