"""Augments each step's batch on the device. Every draw is a function of a key, the step and the sample."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cudamat.cpu import loops
from cudamat.ops import batches
from cudamat.ops.batches import Source
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.ops.images import THREADS, ceil_div, images
from cudamat.ops.launching import image_launch
from cudamat.runtime.dtypes import FLOAT32, INT32, UINT8
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer, Device

MIX_WORDS, ERASURE_WORDS, LEVELS = 6, 6, 256
PART_PIXELS, MAX_PARTS = 4096, 32  # On a GPU, blocks share a large image.
KEY_LIMIT = 2**53  # A loop gets its key as a double.


class Policy(IntEnum):
    """Lists the ways to draw a byte image's adjustment."""

    TRIVIAL_AUGMENT = 0
    TRIVIAL_AUGMENT_IN_PLACE = 1  # It has only the nine operations that move no pixel.
    COLOR_JITTER = 2


class Augmentation(NamedTuple):
    """Describes the random changes of each sample.

    The `policies` adjust the stored bytes, in that order, before the crop. A row has `frames` images of 1 or 3 colors,
    which share their draws. `jitter` is how far COLOR_JITTER's factors may be from 1. With the probability `erasing`,
    standard normal noise replaces a box of the normalized crop.
    """

    policies: tuple[Policy, ...] = ()
    jitter: float = 0.0
    erasing: float = 0.0
    frames: int = 1
    is_bgr: bool = False
    key: int = 0


class Mixing(NamedTuple):
    """Describes how steps mix their samples. `mixup` and `cutmix` are alphas, and `size` is that of CutMix's images."""

    mixup: float = 0.0
    cutmix: float = 0.0
    probability: float = 1.0
    size: tuple[int, int] = (1, 1)
    key: int = 0


def mix_buffer(device: Device) -> Buffer:
    """Returns a temporary for the `Mix` of kernels/augment/mix.h."""
    return device.temporary((1, 1, 1, MIX_WORDS), FLOAT32)


def draw_mix(mixing: Mixing, step: Buffer, mix: Buffer) -> list[Launch]:
    """Writes the step's `mix`, for `gather` and for the losses."""
    alphas = {"MIXUP": float(mixing.mixup), "CUTMIX": float(mixing.cutmix)}
    constants = {**alphas, "PROBABILITY": float(mixing.probability), "HEIGHT": mixing.size[0], "WIDTH": mixing.size[1]}
    return [_keyed_launch("augment_draw_mix", (step, mix), mixing.key, constants, 1, 1)]


def gather(
    source: Source, augmentation: Augmentation, mix: Buffer | None, out: Buffer, epilogue: Epilogue = PLAIN
) -> list[Launch]:
    """Writes the step's batch as `batches.gather` does, with its augmentation. The `mix` comes last."""
    launches: list[Launch] = []
    for policy in augmentation.policies:
        source, adjusting = _adjusted(source, augmentation, policy)
        launches += adjusting
    if not (mix or augmentation.erasing):
        return launches + batches.gather(source, out, epilogue)
    plain, erasures = images(out.device, out.shape, out.dtype), None
    launches += batches.gather(source, plain)
    sizes = {"BATCH": out.shape[0], "HEIGHT": source.cropping.height, "WIDTH": source.cropping.width}
    if augmentation.erasing:
        erasures = out.device.temporary((out.shape[0], 1, 1, ERASURE_WORDS), INT32)
        constants = {**sizes, "PROBABILITY": float(augmentation.erasing), "FIRST_SAMPLE": source.first_sample}
        buffers, blocks = (source.step, erasures), ceil_div(out.shape[0], THREADS)
        launches.append(_keyed_launch("augment_draw_erasures", buffers, augmentation.key, constants, blocks))
    flags = {"IS_FLAT": out.shape[1:3] == (1, 1), "MIXES": mix is not None, "ERASES": erasures is not None}
    return [*launches, image_launch("augment_occlude", (plain, mix, erasures), out, epilogue, {**sizes, **flags})]


def _adjusted(source: Source, augmentation: Augmentation, policy: Policy) -> tuple[Source, list[Launch]]:
    """Returns a source that holds only the step's rows, adjusted by a policy, and the launches that write them."""
    device, (lines, samples), frames = source.rows.device, source.order.shape, augmentation.frames
    channels, height, width = source.cropping[:3]
    colors, size = channels // frames, channels * height * width
    if source.rows.dtype is not UINT8 or source.rows.shape[1:] != (size,) or channels not in (frames, 3 * frames):
        raise ShapeError(
            f"augmentation: rows {source.rows} are not {frames} gray or color {height}x{width} byte images"
        )
    count = min(ceil_div(height * width, PART_PIXELS), MAX_PARTS)
    constants = {
        **{"POLICY": int(policy), "JITTER": float(augmentation.jitter), "IS_BGR": augmentation.is_bgr},
        **{"FRAMES": frames, "COLORS": colors, "HEIGHT": height, "WIDTH": width, "PARTS": count, "THREADS": THREADS},
        **{"BATCH": samples, "LINES": lines, "REPEATS": source.repeats, "FIRST_SAMPLE": source.first_sample},
    }
    inputs, out = [source.rows, source.order, source.step], device.temporary((samples, 1, 1, size), UINT8)
    key, grid, launches = augmentation.key + 1 + policy, (samples * frames, count), []
    if device.is_gpu:
        inputs.append(device.temporary((*grid, colors * LEVELS), INT32))
        launches.append(_keyed_launch("augment_histograms", inputs, key, constants, grid))
    launches.append(_keyed_launch("augment_bytes", [*inputs, out], key, constants, grid))
    return source._replace(
        rows=out.view((samples, size)), order=device.array(np.arange(samples)[None], INT32)
    ), launches


def _keyed_launch(
    name: str,
    buffers: Sequence[Buffer],
    key: int,
    constants: Mapping[str, float],
    grid: int | tuple[int, int],
    threads: int = THREADS,
) -> Launch:
    """Returns a launch that writes its last buffer. A kernel's key is an argument, so that all seeds share a kernel."""
    out, key = buffers[-1], key % KEY_LIMIT
    if out.device.is_gpu:
        return KernelLaunch(specialize(name, **constants), grid, threads, (*buffers, key), [out])
    return HostLaunch(loops.RegisteredLoop(name, {**constants, "KEY": key}), (tuple(buffers), out, PLAIN), [out])
