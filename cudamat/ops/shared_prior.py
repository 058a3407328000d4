"""Implements a prior that pulls the weights of each group toward their mean, and that mean toward 0."""

from typing import NamedTuple

import numpy as np

from cudamat.cpu import loops
from cudamat.ops.images import THREADS, ceil_div
from cudamat.runtime.dtypes import FLOAT32, INT64
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer


class Prior(NamedTuple):
    """Describes a tensor of `lines` sets of weights, `line_stride` apart. In each, `offsets[i]` is in `groups[i]`."""

    offsets: np.ndarray
    groups: np.ndarray
    lines: int
    line_stride: int
    cost: float


def prior_gradient(weights: Buffer, prior_terms: Buffer, prior: Prior, decay: float) -> list[Launch]:
    """Writes decay * (weight - its group's sum / (its group's size + cost / decay)). Other elements are not written."""
    reach = prior.offsets.max() + (prior.lines - 1) * prior.line_stride
    if reach >= weights.length or prior_terms.length != weights.length or decay <= 0 or prior.cost < 0:
        raise ShapeError(f"shared prior: with decay {decay} and cost {prior.cost}, it does not fit {weights}")
    device, sizes = weights.device, np.unique(prior.groups, return_counts=True)[1]
    bounds = device.array(np.concatenate([[0], sizes.cumsum()]), INT64)
    members = device.array(prior.offsets[np.argsort(prior.groups, kind="stable")], INT64)
    numbers = device.array(np.array([decay, prior.cost]), FLOAT32)
    fields = len(sizes), prior.lines, prior.line_stride, bounds, members, weights, numbers, prior_terms
    if not device.is_gpu:
        return [HostLaunch(loops.shared_prior_gradient, (fields,), [prior_terms])]
    blocks = ceil_div(len(sizes) * prior.lines, THREADS)
    return [KernelLaunch(specialize("shared_prior_gradient"), blocks, THREADS, (fields,), [prior_terms])]
