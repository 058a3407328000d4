"""Normalizes and clips gradients by their L2 norms, before the optimizer's update rule sees them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudamat.cpu import loops
from cudamat.ops.images import THREADS, ceil_div
from cudamat.ops.loss_scale import LossScale
from cudamat.runtime.dtypes import FLOAT64, INT64
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

MIN_SPAN_LENGTH, MAX_SPANS = 4096, 256  # The spans into which one tensor is divided.


class Norms(NamedTuple):
    """Scales a gradient to the norm `wanted`, clips it to `limit`, and then clips the global norm to `joint_limit`.

    Each step is off unless its setting is positive. All gradients must have the same `joint_limit`.
    """

    wanted: float = 0.0
    limit: float = 0.0
    joint_limit: float = 0.0


UNSCALED = Norms()


class Gradient(NamedTuple):
    flat: Buffer
    start: int
    length: int
    norms: Norms


def compute_scales(gradients: Sequence[Gradient], step_values: Buffer, loss_scale: LossScale | None) -> list[Launch]:
    """Returns launches that write each gradient's scale factor into its row of `step_values`.

    With a `loss_scale`, they also undo it, decide whether the step is skipped, and set the next step's scale.
    """
    device, bounds, spans = step_values.device, [0], dict[Buffer, list[tuple[int, int, int]]]()
    for flat, start, length, norms in gradients:
        size = max(ceil_div(length, MAX_SPANS), MIN_SPAN_LENGTH)
        firsts = range(0, length if loss_scale or max(norms) > 0 else 0, size)
        for place, first in enumerate(firsts, bounds[-1]):
            spans.setdefault(flat, []).append((place, start + first, min(size, length - first)))
        bounds.append(bounds[-1] + len(firsts))
    if not spans:
        return []
    squares, launches = device.empty((bounds[-1],), FLOAT64), list[Launch]()
    for flat, own in spans.items():
        arguments = device.array(np.array(own), INT64), flat, squares
        launches.append(_launch("gradient_squares", len(own), arguments, squares))
    settings = device.array(np.append([own.norms[:2] for own in gradients], gradients[0].norms.joint_limit), FLOAT64)
    scaling = loss_scale.argument() if loss_scale else (None,) * 4
    fields = len(gradients), device.array(np.array(bounds), INT64), squares, settings, step_values, *scaling
    return [*launches, _launch("gradient_scales", 1, (fields,), step_values, *scaling)]


def _launch(name: str, blocks: int, arguments: tuple[object, ...], written: Buffer, *others: Buffer | None) -> Launch:
    if not written.device.is_gpu:
        return HostLaunch(getattr(loops, name), arguments, [written, *others])
    return KernelLaunch(specialize(name, THREADS=THREADS), blocks, THREADS, arguments, [written, *others])
