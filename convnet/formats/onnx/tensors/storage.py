"""Gives views their layers, and finds where their axes are stored."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convnet.formats.draft import Draft, plain_name
from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.tensors.view import MAX_LISTED_CHANNELS, Order, Selection, View, image_shape
from convnet.ir.values import Shape


class Location(NamedTuple):
    """Says where an `axis` of a view lies: the selection's axis `stored` has the shape (outer, its extent, inner)."""

    view: View
    axis: int
    stored: int
    outer: int
    inner: int
    storage_order: tuple[list[int], list[int], int]

    def view_of(self, selection: Selection, name: str) -> View:
        """Returns a view of a selection that differs from the view's own only along the axis."""
        sizes, perm, position = self.storage_order
        extent = selection.shape[self.stored] // (self.outer * self.inner)
        permuted = View(selection, tuple(sizes), name)
        permuted = permuted.reshaped(permuted.resized(position, extent))
        return (permuted.transposed(perm) or permuted).reshaped(self.view.resized(self.axis, extent))

    def taken(self, indices: Sequence[int]) -> Selection:
        """Returns the selection of some `indices` along the axis."""
        own = self.view.selection.indices[self.stored]
        if isinstance(indices, range) and self.outer == 1 and (self.inner == 1 or indices.step == 1):
            kept = own[indices.start * self.inner :: indices.step][: len(indices) * self.inner]
        elif self.outer == self.inner == 1:
            kept = tuple(own[index] for index in indices)
        else:
            kept = tuple(np.reshape(own, (self.outer, -1, self.inner))[:, list(indices)].ravel().tolist())
        return self.view.selection.with_indices(self.stored, kept)


class Storage:
    """Adds the layers of views to a draft. `batch` is the batch size that the file fixes, or None."""

    def __init__(self, draft: Draft, batch: int | None) -> None:
        self.draft, self.batch = draft, batch
        # For each layer that pads with a constant, this has its source, its widths before and after, and the constant.
        self.constant_pads: dict[str, tuple[str, list[int], list[int], float]] = {}
        self._selected: dict[Selection, str] = {}
        self._made: dict[tuple[Selection, Order], dict[Shape, str]] = {}

    def of(self, layer: str, shape: Sequence[int] | None = None) -> View:
        """Returns a view of a whole layer, by default in the shape (channels, height, width)."""
        extents = self.draft.shapes[layer].channels_first
        check_size(extents, 4)
        selection = Selection(layer, tuple(map(range, extents)))
        self._selected[selection] = layer
        return View(selection, extents if shape is None else tuple(shape), layer)

    def is_layer(self, view: View) -> bool:
        """Returns whether the view is a whole layer, or just a reshape of one."""
        return not view.order and self._selected.get(view.selection) == view.selection.layer

    def layers_with(self, view: View) -> list[str]:
        """Returns the layers that have the view's elements in their order. One of the view's shape comes first."""
        made = self._made.get((view.selection, view.order), {})
        selected = None if view.order else self._selected.get(view.selection)
        return [*filter(None, [made.get(image_shape(view.shape)), selected, *made.values()])]

    def existing_layer(self, view: View) -> str | None:
        return next(iter(self.layers_with(view)), None)

    def stored(self, view: View) -> str:
        """Returns a layer that has the view's elements in the selection's order and shape."""
        return self._apply(stored_name(view.name, view), view.selection)

    def layer(self, view: View, shape: Shape | None = None) -> str:
        """Returns a layer that has the view's elements in their order, in `shape` or else in the view's shape."""
        shape, made = shape or image_shape(view.shape), self._made.setdefault((view.selection, view.order), {})
        if shape not in made:
            view = view if view.selection in self._selected else view.with_channels_listed()
            if view.order:
                sizes, perm = view.permutation()
                fields: dict[str, Any] = {"perm": perm, "source_shape": sizes, "shape": shape.channels_first}
                made[shape] = self.draft.op(view.name, self.stored(view), "transpose", **fields)
            else:
                name = view.name if view.selection.shape == shape.channels_first else part_name(view.name, "selected")
                made[shape] = self.draft.reshape(view.name, self._apply(name, view.selection), shape)
        return made[shape]

    def transposed(self, view: View, perm: Sequence[int]) -> View:
        result = view.transposed(perm) or self._settled(view).transposed(perm)
        if not result:
            return self.transposed(self.of(self.layer(view), view.shape), perm)
        return replace(result, name=part_name(view.name, "transposed"))

    def like(self, view: View, other: View) -> View:
        """Returns the same tensor, stored as `other` is. The two must have the same size."""
        if (view.selection.shape, view.order) == (other.selection.shape, other.order):
            return view
        sizes, perm = other.permutation()
        permuted = self.transposed(view.reshaped([sizes[axis] for axis in perm]), np.argsort(perm).tolist())
        layer = self.layer(permuted, image_shape(other.selection.shape))
        return View(self.of(layer).selection, view.shape, view.name, other.order)

    def located(self, view: View, axis: int, extent: int = 1) -> Location:
        """Finds an axis among the channels, or as the outermost part of the rows or the columns.

        It rearranges the tensor if the axis lies elsewhere, or would have too many indices to list at that `extent`.
        """
        found = view.storage_order(axis) or (view := self._settled(view)).storage_order(axis)
        if not found:
            return self.located(self.of(self.layer(view), view.shape), axis, extent)
        (sizes, _, position), shape = found, view.selection.shape
        before, size, after = math.prod(sizes[:position]), sizes[position], math.prod(sizes[position + 1 :])
        channels, pixels, extent = shape[0], view.selection.pixels, max(extent, size)
        target: tuple[int, ...]
        for stored in range(3):
            if (before, size) == (math.prod(shape[:stored]), shape[stored]):
                return Location(view, axis, stored, 1, 1, found)
        if after % pixels == 0 and channels // size * extent <= MAX_LISTED_CHANNELS:
            return Location(view, axis, 0, before, after // pixels, found)
        if before % channels or after * extent > MAX_LISTED_CHANNELS:
            target, stored = ((size, after, 1), 0) if before == 1 else ((before, size, after), 1)
        elif before == channels:
            target, stored = shape if after % shape[2] == 0 else (channels, size, after), 1
        else:
            target, stored = (channels, before // channels, size * after), 2
        if target != shape:
            flat = View(view.selection, shape, part_name(view.name, "reshaped"))
            view = replace(view, selection=self.of(self.layer(flat, image_shape(target))).selection)
        return Location(view, axis, stored, 1, target[stored] // size, found)

    def _settled(self, view: View) -> View:
        """Returns the same tensor with each axis stored in one piece. Axes that are channels stay channels."""
        whole = view if view.loops() else view.around(len(view.shape) - 1)
        loops, pixels = whole.loops() or [], view.selection.pixels
        channels = [axis for axis, own in enumerate(loops) if own and all(stride >= pixels for _, stride in own)]
        others = [axis for axis in range(len(whole.shape)) if axis not in channels]
        if not (channels and others and (permuted := whole.transposed(channels + others))):
            return self.of(self.layer(view), view.shape)
        count, width = math.prod(permuted.shape[: len(channels)]), permuted.shape[-1] if others[1:] else 1
        layer = self.layer(
            replace(permuted, name=part_name(view.name, "nchw")), Shape(view.size // count // width, width, count)
        )
        result = self.transposed(self.of(layer, permuted.shape), np.argsort(channels + others).tolist())
        return replace(result, shape=view.shape, name=view.name)

    def _apply(self, name: str, selection: Selection) -> str:
        if selection not in self._selected:
            own = part_name(name, "unscaled") if selection.is_scaled else name
            layer = self.draft.select(own, selection.layer, *selection.indices)
            self._selected[selection] = self.draft.scale(name, layer, selection.scale, selection.shift)
        return self._selected[selection]


def part_name(name: str, role: str) -> str:
    return f"{plain_name(name)}.{role}"


def stored_name(name: str, view: View) -> str:
    """Names a layer that is stored like `view`. If its values are in another order, it cannot take a tensor's name."""
    return part_name(name, "nchw") if view.order else name
