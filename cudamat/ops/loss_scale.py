"""Implements dynamic loss scaling, which keeps small gradients from vanishing in float16. See `loss_scale.h`."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cudamat.cpu import loops
from cudamat.ops.images import THREADS
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer, Device

MIN_SCALE, MAX_SCALE, GROWTH_INTERVAL = 2.0**-16, 2.0**32, 2000
INITIAL_GRADIENT = 256  # An output's gradient starts near this size, which leaves a factor of 256 below an overflow.
SPAN_WORDS = 4096


class _Protected(NamedTuple):
    spans: Buffer
    live: Buffer
    saved: Buffer
    rounded: Buffer | None


class LossScale:
    """Holds the power of two that multiplies the loss's gradient, and that the optimizer divides by.

    The optimizer skips a step whose gradients are not all finite, sets `skips`, and halves the scale. It doubles the
    scale after GROWTH_INTERVAL `finite_steps` in a row. `gradient` is the typical size of the loss's gradient.
    """

    def __init__(self, device: Device, gradient: float = 1.0) -> None:
        self._initial = 2.0 ** round(math.log2(min(max(INITIAL_GRADIENT / (gradient or 1), 1), MAX_SCALE)))
        self.scale = device.array(np.array([self._initial]), FLOAT32)
        self.skips, self.finite_steps, self.skipped_steps = (device.zeros((1,), INT64) for _ in range(3))
        self._protected: list[_Protected] = []

    def argument(self) -> tuple[Buffer, ...]:
        return self.scale, self.skips, self.finite_steps, self.skipped_steps

    def restart(self) -> None:
        """Goes back to the initial scale. One that is too high falls in a few steps, but a low one takes thousands."""
        self.scale.upload(np.array([self._initial]))
        self.finite_steps.zero()

    def is_exhausted(self) -> bool:
        """Returns whether the scale can fall no further, after waiting for the device."""
        return bool(self.scale.download()[0] <= MIN_SCALE)

    def protect(self, flat: Buffer, ranges: Iterable[tuple[int, int]], rounded: Buffer | None = None) -> None:
        """Makes a skipped step undo its changes to the (start, length) `ranges` of `flat`, and of its 16-bit copy.

        This is for state that changes before the gradients are known.
        """
        words, spans, total = flat.dtype.itemsize // 4, [], 0
        for start, length in ranges:
            for first in range(0, words * length, SPAN_WORDS):
                spans.append((total, words * start + first, min(SPAN_WORDS, words * length - first)))
                total += spans[-1][2]
        if spans:
            table, saved = flat.device.array(np.array(spans), INT64), flat.device.zeros((total,), INT32)
            self._protected.append(_Protected(table, flat, saved, rounded))

    def save(self) -> list[Launch]:
        """Returns the first launches of a step, which copy the protected state."""
        return [_rollback(own._replace(rounded=None), None, [own.saved]) for own in self._protected]

    def restore(self) -> list[Launch]:
        """Returns the last launches of a step, which restore the protected state if the step was skipped."""
        return [_rollback(own, self.skips, [own.live, own.rounded]) for own in self._protected]


def _rollback(own: _Protected, skips: Buffer | None, writes: list[Buffer | None]) -> Launch:
    fields, count = (own.spans, own.live, own.saved, skips), own.spans.shape[0]
    if not own.live.device.is_gpu:
        return HostLaunch(loops.rollback, (fields, count), writes)
    kernel = specialize("rollback", THREADS=THREADS, Rounded=own.rounded.dtype if own.rounded else FLOAT32)
    return KernelLaunch(kernel, count, THREADS, (fields, own.rounded), writes)
