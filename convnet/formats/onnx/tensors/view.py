"""Describes an ONNX tensor by the layer that holds its values, and by the steps that are yet to be applied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from convnet.ir.values import Shape

# A list of channel indices lets several steps share one gather. Beyond this length, the list costs more than it saves.
MAX_LISTED_CHANNELS = 1 << 16

# A size and a stride for each of some nested loops, outermost first, that visit all the elements of an array.
Order = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Selection:
    """Stands for scale * x + shift, where x has the channels, rows and columns of `layer` that `indices` lists.

    Each of the `indices` is a range or a tuple. `scale` and `shift` have three axes, which broadcast against x.
    """

    layer: str
    indices: tuple[Sequence[int], ...]
    scale: np.ndarray = field(default_factory=lambda: np.ones((1, 1, 1)))
    shift: np.ndarray = field(default_factory=lambda: np.zeros((1, 1, 1)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.indices))

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_scaled(self) -> bool:
        return bool((self.scale != 1).any() or self.shift.any())

    def with_indices(self, axis: int, indices: Sequence[int]) -> "Selection":
        """Returns the selection with other indices along one axis. It must not be scaled."""
        return Selection(self.layer, (*self.indices[:axis], indices, *self.indices[axis + 1 :]))


@dataclass(frozen=True, eq=False)
class View:
    """Stands for a tensor with the elements of `selection`. `shape` is that of one sample, so axes omit the batch.

    The elements are taken in the order [channel][y][x], unless there is an `order`. If the view needs a layer of its
    own, that is called `name`.
    """

    selection: Selection
    shape: tuple[int, ...]
    name: str
    order: Order = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        """Counts the axes, including the batch."""
        return len(self.shape) + 1

    def reshaped(self, shape: Sequence[int]) -> "View":
        return replace(self, shape=tuple(shape))

    def resized(self, axis: int, size: int) -> tuple[int, ...]:
        """Returns the shape, with another size along one axis."""
        return *self.shape[:axis], size, *self.shape[axis + 1 :]

    def around(self, axis: int) -> "View":
        """Returns the view with three axes, of which `axis` becomes the middle one."""
        return self.reshaped([math.prod(self.shape[:axis]), self.shape[axis], math.prod(self.shape[axis + 1 :])])

    def loops(self) -> list[list[tuple[int, int]]] | None:
        """Returns the loops that each axis consists of, or None if an axis cuts a loop into unequal parts."""
        remaining, loops_by_axis = list(self.order or [(self.size, 1)]), []
        for extent in self.shape:
            loops = []
            while extent > 1:
                size, stride = remaining.pop(0)
                if size % extent and extent % size:
                    return None
                if size > extent:
                    remaining.insert(0, (size // extent, stride))
                    size, stride = extent, stride * size // extent
                loops.append((size, stride))
                extent //= size
            loops_by_axis.append(loops)
        return loops_by_axis

    def transposed(self, perm: Sequence[int]) -> "View | None":
        """Returns the view with its axes permuted, or None if no `order` can describe that."""
        if (long := [axis for axis in perm if self.shape[axis] > 1]) == sorted(long):
            return self.reshaped([self.shape[axis] for axis in perm])
        if (loops_by_axis := self.loops()) is None:
            return None
        order: list[tuple[int, int]] = []
        for size, stride in (loop for axis in perm for loop in loops_by_axis[axis]):
            is_contiguous = order and order[-1][1] == size * stride
            order.append((order.pop()[0] * size if is_contiguous else size, stride))
        return replace(self, shape=tuple(self.shape[axis] for axis in perm), order=tuple(order) if order[1:] else ())

    def storage_order(self, axis: int) -> tuple[list[int], list[int], int] | None:
        """Returns what `permutation` does, for a shape that has `axis` as one of its axes, and the position of that.

        It returns None if the axis is stored in several pieces.
        """
        around = self.around(axis).loops()
        if around is None or len(around[1]) > 1:
            return None
        before, own, after = around
        if not own:  # An axis of one element may lie anywhere, so it goes where it is likely to be needed as it grows.
            beside = before[-1][1] if before else self.size
            own = [(1, self.size if self.selection.shape[0] == 1 else 1 if self.selection.pixels == 1 else beside)]
        loops = [*before, *own, *after]
        stored = sorted(loops, key=lambda loop: (-loop[1], -loop[0]))
        return [size for size, _ in stored], [stored.index(loop) for loop in loops], stored.index(own[0])

    def permutation(self) -> tuple[list[int], list[int]]:
        """Returns a shape for the selection, and the permutation of that shape's axes which gives the view's order."""
        loops = self.order or ((self.size, 1),)
        stored = sorted(loops, key=lambda loop: -loop[1])
        return [size for size, _ in stored], [stored.index(loop) for loop in loops]

    def as_stored(self, values: np.ndarray) -> np.ndarray:
        """Takes rows that have a value for each element, and gives each the selection's order and shape."""
        shape, perm = self.permutation()
        rows = values.reshape(-1, *(shape[axis] for axis in perm))
        return rows.transpose(0, *(1 + np.argsort(perm))).reshape(-1, *self.selection.shape)

    def with_channels_listed(self) -> "View":
        """Returns the same tensor. If its order only shuffles whole channels, the selection does that instead."""
        (shape, perm), selection = self.permutation(), self.selection
        keeps_pixels = selection.pixels == 1 or (perm[-1] == len(perm) - 1 and shape[-1] % selection.pixels == 0)
        if not self.order or not keeps_pixels or selection.is_scaled or selection.shape[0] > MAX_LISTED_CHANNELS:
            return self
        channels = np.reshape(selection.indices[0], [*shape[:-1], -1]).transpose(perm)
        return View(selection.with_indices(0, tuple(channels.ravel().tolist())), self.shape, self.name)


def image_shape(shape: Sequence[int]) -> Shape:
    """Returns the shape of the layer that holds a tensor. Axes beyond three are merged into the channels."""
    channels, height, width = (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 3 else (*shape, 1, 1, 1)[:3]
    return Shape(height, width, channels)
