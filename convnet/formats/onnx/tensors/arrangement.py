"""Describes how a tensor's axes lie in the channels, rows and columns of a layer.

An op needs only some axes in a certain place: a layer norm needs its axis in the channels, and takes the pixels in any
order. A converter therefore starts from the arrangement that its input has already, and changes as little as it can.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.tensors.storage import part_name
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.ir.values import Shape


class Part(NamedTuple):
    """Stands for `size` indices that lie `step` apart on an axis. An axis of one element has no part."""

    axis: int
    step: int
    size: int


Parts = tuple[Part, ...]  # They are nested, outermost first.


def whole(shape: Sequence[int], axes: Iterable[int]) -> Parts:
    """Returns one part for each of the axes."""
    return tuple(Part(axis, 1, shape[axis]) for axis in axes if shape[axis] > 1)


def within(parts: Parts, axes: Collection[int]) -> Parts:
    return tuple(part for part in parts if part.axis in axes)


def without(parts: Parts, axes: Collection[int]) -> Parts:
    return tuple(part for part in parts if part.axis not in axes)


def count(parts: Parts) -> int:
    return math.prod(part.size for part in parts)


def arranged_array(values: np.ndarray, groups: Sequence[Parts]) -> np.ndarray:
    """Returns a constant with an axis for each group of parts, which has one element if the constant is broadcast."""
    kept = [group if any(values.shape[part.axis] > 1 for part in group) else () for group in groups]
    check_size(shape := [count(group) for group in kept], 4)
    parts = [part for group in kept for part in group]
    logical = _logical(parts)
    values = values.reshape([part.size if values.shape[part.axis] > 1 else 1 for part in logical])
    values = np.broadcast_to(values, [part.size for part in logical])
    return values.transpose([logical.index(part) for part in parts]).reshape(shape)


class Arrangement(NamedTuple):
    """Lists the parts of a tensor's axes that make up a layer's channels, its rows and its columns."""

    channels: Parts
    rows: Parts = ()
    columns: Parts = ()

    @classmethod
    def plain(cls, shape: Sequence[int]) -> "Arrangement":
        """Returns the arrangement that keeps the tensor's own order, as `image_shape` does."""
        first = max(len(shape) - 2, 1) if shape else 0
        return cls(whole(shape, range(first)), *(whole(shape, [axis]) for axis in range(first, len(shape))))

    @classmethod
    def of(cls, view: View) -> "Arrangement":
        """Returns the arrangement in which a view is stored or, failing that, the plain one."""
        return cls.exact(view) or cls.plain(view.shape)

    @classmethod
    def exact(cls, view: View) -> "Arrangement | None":
        """Returns the arrangement in which a view is stored, or None if its axes cut across those of its layer."""
        _, height, width = view.selection.shape
        axis_strides = [math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape))]
        # A cut is a stride in the tensor's own order at which an axis, a loop, the rows or the channels begin.
        cuts, stored_strides, start = {view.size, *axis_strides}, {}, 1
        for size, stride in reversed(view.order or ((view.size, 1),)):
            bounds = [bound for bound in (width, height * width) if stride < bound < stride * size]
            cuts |= {start, *(start * bound // stride for bound in bounds)}
            stored_strides[start], start = stride, start * size
        found = {}
        for low, high in itertools.pairwise(sorted(cuts)):
            if high % low:
                return None
            axis = next(axis for axis, stride in enumerate(axis_strides) if stride <= low)
            start = max(start for start in stored_strides if start <= low)
            found[stored_strides[start] * low // start] = Part(axis, low // axis_strides[axis], high // low)
        ranges = itertools.pairwise([view.size, height * width, width, 1])
        result = cls(*(tuple(found[s] for s in sorted(found)[::-1] if low <= s < high) for high, low in ranges))
        return result if tuple(map(count, result)) == view.selection.shape else None

    @property
    def pixels(self) -> Parts:
        return self.rows + self.columns

    @property
    def parts(self) -> Parts:
        return self.channels + self.pixels

    def rearranged(self, channels: Parts, pixels: Parts) -> "Arrangement":
        """Returns an arrangement of those parts. Pixels that keep their order also keep their rows and columns."""
        if pixels == self.pixels:
            return self._replace(channels=channels)
        split = max(
            (index + 1 for index, part in enumerate(pixels) if part.axis != pixels[-1].axis), default=len(pixels)
        )
        return Arrangement(channels, pixels[:split], pixels[split:])

    def with_channels(self, axes: Collection[int]) -> "Arrangement":
        """Returns the nearest arrangement whose channels are just those axes."""
        return self.rearranged(within(self.parts, axes), without(self.parts, axes))

    def separating(self, axes: Collection[int]) -> "Arrangement":
        """Returns the nearest arrangement in which those axes share the channels, rows and columns with no others."""
        is_mixed = [bool(within(group, axes) and without(group, axes)) for group in self]
        if is_mixed[0]:
            return self.rearranged(without(self.parts, axes), within(self.parts, axes))
        return self.splitting_pixels(axes) if any(is_mixed) else self

    def splitting_pixels(self, axes: Collection[int]) -> "Arrangement":
        """Returns the arrangement with those axes' pixels in the rows and the others in the columns, or vice versa."""
        rows, columns = within(self.pixels, axes), without(self.pixels, axes)
        return Arrangement(self.channels, *((columns, rows) if columns + rows == self.pixels else (rows, columns)))

    def without(self, axes: Collection[int]) -> "Arrangement":
        return Arrangement(*(without(group, axes) for group in self))

    def layer(self, views: Views, view: View) -> str:
        """Returns a layer that holds the view in this arrangement, less the axes along which the view is broadcast."""
        own = self.without([axis for axis, size in enumerate(view.shape) if size == 1])
        channels, height, width = extents = tuple(map(count, own))
        logical = _logical(own.parts)
        moved = views.transposed(view.reshaped([part.size for part in logical]), [*map(logical.index, own.parts)])
        if not moved.order and moved.selection is view.selection and view.selection.shape == extents:
            return views.stored(view)
        return views.layer(view if list(own.parts) == logical else moved, Shape(height, width, channels))

    def view(self, views: Views, layer: str, shape: Sequence[int]) -> View:
        """Returns the tensor of that shape which a layer holds in this arrangement."""
        parts = self.parts
        stored = views.of(layer, [part.size for part in parts])
        return views.transposed(stored, [*map(parts.index, _logical(parts))]).reshaped(shape)

    def result(self, views: Views, name: str, shape: Sequence[int], make: Callable[[str], str]) -> View:
        """Returns the tensor `name`. `make` adds the layer that holds it in this arrangement, given a name for it."""
        check_size(shape, 4)
        is_in_order = list(self.parts) == _logical(self.parts)
        return replace(self.view(views, make(name if is_in_order else part_name(name, "nchw")), shape), name=name)


def _logical(parts: Iterable[Part]) -> list[Part]:
    """Returns the parts in the tensor's own order."""
    return sorted(parts, key=lambda part: (part.axis, -part.step))
