"""Builds each step's batch from rows that are stored on the device, so that the host has no work per step."""

import math
from typing import NamedTuple

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import THREADS, blocks_for, check_images, vector_width
from cudamat.runtime.dtypes import FLOAT32, INT32, UINT8
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

MAX_THREAD_PIXELS, MIN_SHARING_LENGTH = 4, 1 << 22


class Cropping(NamedTuple):
    """Describes how a stored [channel][y][x] row is cropped and flipped.

    The crop is at the center or, with `translate`, at a random position. `flip` mirrors half of the samples. The crop
    may extend into `padding` zeros on each side, which are not normalized. Whatever is not random follows the view s %
    views of step s: the center, the corners clockwise from the top left, and from view 5 on their mirror images.
    """

    channels: int
    stored_height: int
    stored_width: int
    height: int
    width: int
    translate: bool = False
    flip: bool = False
    padding: int = 0
    views: int = 1


class Source(NamedTuple):
    """Describes where batches come from, and how they are normalized and augmented.

    Step s takes the `rows` that are listed in line s // repeats % lines of `order`. It subtracts the mean and divides
    by the standard deviation, each of which has a value per channel or per stored element.

    `key` seeds the crops and the noise. With a square matrix `noise`, channel c of each sample gains element c %
    len(noise) of noise @ z, for a standard normal z. Crops and noise are drawn as for a larger batch, in which these
    samples start at index `first_sample`.
    """

    rows: Buffer
    order: Buffer
    step: Buffer
    cropping: Cropping
    mean: Buffer | None = None
    std: Buffer | None = None
    key: int = 0
    noise: Buffer | None = None
    repeats: int = 1
    first_sample: int = 0

    def constants(self) -> dict[str, int]:
        cropping = {name.upper(): value for name, value in self.cropping._asdict().items()}
        return {"BATCH": self.order.shape[1], "REPEATS": self.repeats, "FIRST_SAMPLE": self.first_sample, **cropping}


def gather(source: Source, out: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Writes the step's batch. `out` has the crop's shape, or is flat: (samples, 1, 1, size), in the stored order."""
    rows, order, step, cropping, mean, std, key, noise, *_ = source
    _check(source, out)
    epilogue.check("batch", out)
    per_channel = mean is not None and mean.length == cropping.channels
    if not out.device.is_gpu:
        return [HostLaunch(loops.gather_batch, (source, per_channel, out, epilogue), [out])]
    vector, pixels = vector_width(out), out.shape[1] * out.shape[2]
    # Finding a sample takes a chain of loads, which a thread of a large batch shares among several pixels.
    each = math.gcd(pixels, MAX_THREAD_PIXELS) if out.length >= MIN_SHARING_LENGTH else 1
    kernel = specialize(
        "gather_batch",
        EACH=each,
        In=rows.dtype,
        V=vector,
        OUT_PIXELS=pixels,
        NORMALIZED=mean is not None,
        PER_CHANNEL=per_channel,
        NOISY_COLORS=noise.shape[0] if noise else 0,
        **source.constants(),
        **epilogue.constants(out),
    )
    arguments = rows, order, order.shape[0], step, mean, std, noise, key, epilogue.argument(out)
    return [KernelLaunch(kernel, blocks_for(out, vector * each), THREADS, arguments, [out])]


def one_hot(indices: Buffer, out: Buffer, epilogue: Epilogue = PLAIN) -> list[Launch]:
    """Expands float32 (samples, 1, 1, frames) indices to (samples * frames, 1, 1, classes). A bad index gives zeros."""
    samples, _, _, frames = indices.shape
    check_images("one-hot", indices, (samples, 1, 1, frames), FLOAT32)
    check_images("one-hot", out, (samples * frames, 1, 1, out.shape[3]))
    epilogue.check("one-hot", out)
    if not out.device.is_gpu:
        return [HostLaunch(loops.one_hot, (indices, out, epilogue), [out])]
    kernel = specialize(
        "one_hot", PIXELS=samples * frames, FRAMES=frames, PITCH=indices.pitch, **epilogue.constants(out)
    )
    return [KernelLaunch(kernel, blocks_for(out, vector_width(out)), THREADS, (indices, epilogue.argument(out)), [out])]


def count_step(step: Buffer) -> list[Launch]:
    """Increments the int64 step counter, which selects the batch and the dropout masks."""
    if not step.device.is_gpu:
        return [HostLaunch(loops.count_step, (step,), [step])]
    return [KernelLaunch(specialize("count_step"), 1, 1, (step,), [step])]


def _check(source: Source, out: Buffer) -> None:
    channels, stored_height, stored_width, height, width = source.cropping[:5]
    samples, stored_size = source.order.shape[1], math.prod(source.cropping[:3])
    is_flat = out.shape[1:3] == (1, 1)
    check_images(
        "batch", out, (samples, 1, 1, channels * height * width) if is_flat else (samples, height, width, channels)
    )
    if (
        source.rows.shape[1:] != (stored_size,)
        or source.rows.dtype not in (UINT8, FLOAT32)
        or source.order.dtype is not INT32
    ):
        raise ShapeError(f"batch: rows {source.rows} in the order {source.order} do not fit {source.cropping}")
    padding = source.cropping.padding
    if padding < 0 or height > stored_height + 2 * padding or width > stored_width + 2 * padding:
        raise ShapeError(
            f"batch: a {height}x{width} crop does not fit a {stored_height}x{stored_width} image padded by {padding}"
        )
    if source.noise and (source.noise.length != source.noise.shape[0] ** 2 or channels % source.noise.shape[0]):
        raise ShapeError(f"batch: the noise {source.noise} does not fit {source.cropping}")
    sizes = {statistic and statistic.length for statistic in (source.mean, source.std)}
    if sizes not in ({None}, {channels}, {stored_size}):
        raise ShapeError(f"batch: mean {source.mean} and std {source.std} do not fit {source.cropping}")
