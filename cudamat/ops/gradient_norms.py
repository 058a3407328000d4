"""Scales whole gradients by their L2 norms, before the optimizer's rule sees them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudamat.cpu import loops
from cudamat.ops.images import THREADS, ceil_div
from cudamat.runtime.dtypes import FLOAT64, INT64
from cudamat.runtime.kernel import specialise
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

SHORTEST_SPAN, MOST_SPANS = 4096, 256  # of one tensor


class Norms(NamedTuple):
    """A gradient is scaled to the norm `wanted`, and then down to `limit`; and then all together down to `joint_limit`.

    Each is off unless it is positive. All gradients have the same `joint_limit`.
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


def settle(gradients: Sequence[Gradient], paces: Buffer) -> list[Launch]:
    """Leaves each one's scale in its pace."""
    device, bounds, spans = paces.device, [0], dict[Buffer, list[tuple[int, int, int]]]()
    for flat, start, length, norms in gradients:
        size = max(ceil_div(length, MOST_SPANS), SHORTEST_SPAN)
        firsts = range(0, length if max(norms) > 0 else 0, size)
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
    fields = len(gradients), device.array(np.array(bounds), INT64), squares, settings, paces
    return [*launches, _launch("gradient_scales", 1, (fields,), paces)]


def _launch(name: str, blocks: int, arguments: tuple[object, ...], written: Buffer) -> Launch:
    if not written.device.is_gpu:
        return HostLaunch(getattr(loops, name), arguments, [written])
    return KernelLaunch(specialise(name, THREADS=THREADS), blocks, THREADS, arguments, [written])
