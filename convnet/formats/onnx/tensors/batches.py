"""Tracks where the batch lies in a tensor, and what a tensor or a constant has for one sample.

A `View` has the batch as its first axis. Exporters also move the batch, as in (T, N, C), and merge it with other axes,
as in (N * windows, T, C). Such a tensor is `Batched`. Nothing here lets one sample's values reach another sample.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.tensors.view import View
from convnet.support.errors import ConvnetError

ROUNDING = 1e-5
TRIAL_BATCHES = (2, 5)  # What depends on a dynamic batch is evaluated at these sizes, and must give the same network.


@dataclass
class ByBatch:
    """Holds a constant that depends on the size of a dynamic batch, as its value for each of TRIAL_BATCHES."""

    arrays: list[np.ndarray]

    @property
    def ndim(self) -> int:
        return self.arrays[0].ndim


def by_batch(arrays: Sequence[np.ndarray]) -> np.ndarray | ByBatch:
    is_fixed = all(_are_equal(arrays[0], other) for other in arrays[1:])
    return arrays[0] if is_fixed else ByBatch(list(arrays))


def at_trial(node: Node, trial: int) -> Node:
    """Returns the node with the constants that it has at one of the trial batches."""
    return replace(node, operands=[own.arrays[trial] if isinstance(own, ByBatch) else own for own in node.operands])


class FixedBatchError(Exception):
    """Says that a file with a dynamic batch works at only one batch size, because a Reshape states it."""

    def __init__(self, size: int) -> None:
        self.size = size


@dataclass(frozen=True)
class Batched:
    """Stands for a tensor whose `axis` has the shape (outer, batch, the rest). `view` is the tensor of one sample.

    The view has all of the tensor's axes. A file that takes only one sample cannot mix any, so there `axis` is None.
    """

    view: View
    axis: int | None
    outer: int = 1

    @staticmethod
    def of(value: "View | Batched", batch: int | None) -> "Batched":
        if isinstance(value, Batched):
            return value
        return Batched(value.reshaped((1, *value.shape)), None if batch == 1 else 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def place(self) -> tuple[int, ...]:
        """Returns what tensors must share for their samples to meet: the axis from the back, and how it is divided."""
        return () if self.axis is None else (self.axis - self.ndim, self.outer, self.shape[self.axis])

    def simplified(self) -> "View | Batched":
        """Returns a plain view if the first axis is the batch."""
        return self.view.reshaped(self.shape[1:]) if not self.axis and self.shape[:1] == (1,) else self

    def shape_at(self, batch: int) -> tuple[int, ...]:
        return tuple(size * batch if axis == self.axis else size for axis, size in enumerate(self.shape))

    def with_rank(self, ndim: int) -> "Batched":
        """Adds leading axes, as broadcasting does."""
        added = max(ndim - self.ndim, 0)
        axis = None if self.axis is None else self.axis + added
        return Batched(self.view.reshaped((1,) * added + self.shape), axis, self.outer)

    def reshaped(self, shape: Sequence[int], batch: int) -> "Batched":
        """Gives the tensor another `shape` at some `batch` size. The batch must lie within one of the new axes."""
        if self.axis is None:
            return Batched(self.view.reshaped(shape), None)
        before = math.prod(self.shape[: self.axis]) * self.outer
        for axis, size in enumerate(shape):
            outer, rest = divmod(before, math.prod(shape[:axis]))
            if not rest and size % (outer * batch) == 0:
                return Batched(self.view.reshaped([*shape[:axis], size // batch, *shape[axis + 1 :]]), axis, outer)
        raise ConvnetError(f"as a reshape of {self.shape_at(batch)} to {tuple(shape)}, {MIXES_SAMPLES}")

    def one_sample(self, name: str, constant: np.ndarray | ByBatch, axis: int | None) -> np.ndarray:
        """Returns one sample's part of a constant whose `axis`, if it has one, meets the axis with the batch."""
        parts = constant.arrays if isinstance(constant, ByBatch) else [constant]
        if self.axis is not None and axis is not None and -constant.ndim <= axis and parts[0].shape[axis] > 1:
            parts = [_first_sample(array, axis % array.ndim, self.outer, self.shape[self.axis]) for array in parts]
        if isinstance(result := by_batch(parts), ByBatch):
            raise ConvnetError(f"'{name}' depends on the batch size, so a sample's result would depend on it too.")
        return result

    def along_batch(self, indices: Sequence[int], batch: int) -> tuple[list[int], int]:
        """Takes `indices` along the axis with the batch, and returns those within a sample and the new `outer`."""
        inner = self.shape[self.axis or 0] // self.outer
        blocks, samples, within = np.unravel_index(np.array(indices, int), (self.outer, batch, inner))
        run = int(np.argmax(samples != 0))
        if run and len(samples) % (batch * run) == 0:
            own, samples = (values.reshape(-1, batch, run) for values in (blocks * inner + within, samples))
            if (samples == np.arange(batch)[:, None]).all() and (own == own[:, :1]).all():
                return own[:, 0].ravel().tolist(), len(own)
        raise ConvnetError(MIXES_SAMPLES)


def is_data(value: object) -> bool:
    return isinstance(value, View | Batched)


def batch_sizes(batch: int | None) -> tuple[int, ...]:
    """Returns the sizes at which shapes are evaluated, for a file that fixes `batch` or leaves it dynamic."""
    return (batch,) if batch else TRIAL_BATCHES


def repeated_sample(value: object, batch: int | None) -> np.ndarray | None:
    """Returns one sample of a float constant whose first axis is the batch, if all of its samples are equal."""
    arrays = value.arrays if isinstance(value, ByBatch) else [value] if isinstance(value, np.ndarray) else []
    if [array.shape[:1] for array in arrays] != [(size,) for size in batch_sizes(batch)] or arrays[0].dtype.kind != "f":
        return None
    sample = np.asarray(arrays[0][0])
    return sample if sample.size and all(_are_equal(sample, own) for array in arrays for own in array) else None


def _first_sample(array: np.ndarray, axis: int, outer: int, extent: int) -> np.ndarray:
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    if array.shape[axis] % extent == 0:
        samples = np.moveaxis(array.reshape(*before, outer, -1, extent // outer, *after), axis + 1, 0)
        if all(_are_equal(samples[0], other) for other in samples[1:]):
            return samples[0].reshape(*before, extent, *after)
    raise ConvnetError(MIXES_SAMPLES)


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Compares constants. A matmul on constants rounds differently for each sample and batch size, which is ignored."""
    if np.array_equal(a, b):
        return True
    if a.shape != b.shape or a.dtype.kind != "f":
        return False
    typical = np.median(sizes) if (sizes := np.abs(a[np.isfinite(a)])).size else 0
    return np.allclose(a, b, ROUNDING, ROUNDING * typical, equal_nan=True)
