"""Applies operators to views. Reshapes, transposes and slices add no layer until something needs their result."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.tensors.storage import Storage, part_name, stored_name
from convnet.formats.onnx.tensors.view import MAX_LISTED_CHANNELS, Selection, View, image_shape
from convnet.support.errors import ConvnetError


class Views(Storage):
    """Applies operators to views where they are stored, so that a permutation is carried and not run."""

    def constant(self, name: str, values: np.ndarray) -> View:
        """Returns a view of a new layer that gives every sample the same `values`."""
        shape, source = image_shape(values.shape).channels_first, next(iter(self.draft.shapes))
        return self.of(self.draft.op(name, source, "constant", values.reshape(shape), shape=shape), values.shape)

    def selected(self, name: str, view: View, axis: int, indices: Sequence[int]) -> View:
        """Returns the elements at some `indices` along one axis."""
        if not indices:
            raise ConvnetError("its result is empty.")
        if len(indices) == view.shape[axis] and all(index == own for own, index in enumerate(indices)):
            return view
        check_size(view.resized(axis, len(indices)), 4)
        if view.selection.is_scaled:
            view = replace(view, selection=self.of(self.stored(view)).selection)
        location = self.located(view if view.storage_order(axis) else view.with_channels_listed(), axis, len(indices))
        return location.view_of(location.taken(indices), name)

    def padded(self, name: str, view: View, widths: Sequence[tuple[int, int]], **fields: Any) -> View:
        """Adds elements before and after each axis. Further keywords are fields of PadOp."""
        if not any(map(any, widths)):
            return view
        check_size(shape := [size + sum(pair) for size, pair in zip(view.shape, widths, strict=True)], 4)
        first = int(len(shape) > 1 and shape[0] == 1)  # It may stand for the batch.
        for skipped in dict.fromkeys([0, first]):
            if len(shape) - skipped <= 3 and (perm := _alignment(view.reshaped(view.shape[skipped:]))):
                before, after = np.array([*widths[skipped:], (0, 0), (0, 0)])[np.argsort(perm)].T.tolist()
                fields |= {"before": before, "after": after}
                layer = self.draft.op(stored_name(name, view), self.stored(view), "pad", **fields)
                if "mode" not in fields:
                    self.constant_pads[layer] = self.stored(view), before, after, fields.get("value") or 0
                return replace(self.transposed(self.of(layer), perm), shape=tuple(shape), name=name)
        for axis, pair in enumerate(widths):
            if any(pair):
                view = self._padded_along(part_name(name, f"axis{axis}"), view, axis, pair, fields)
        return replace(view, name=name)

    def _padded_along(self, name: str, view: View, axis: int, widths: tuple[int, int], fields: dict[str, Any]) -> View:
        extent, mode = view.shape[axis], fields.get("mode", "constant").lower()
        location = self.located(view, axis, extent + sum(widths))
        if location.outer == 1 and (
            location.inner == 1 or mode in ("constant", "wrap") or (mode, extent) == ("edge", 1)
        ):
            before, after = (np.outer(widths, np.arange(3) == location.stored) * location.inner).tolist()
            fields = (
                fields
                | {"before": before, "after": after}
                | ({"mode": "wrap"} if mode != "constant" and location.inner > 1 else {})
            )
            layer = self.draft.op(name, self.stored(location.view), "pad", **fields)
            return location.view_of(self.of(layer).selection, name)
        if mode != "constant":
            return self.selected(name, location.view, axis, np.pad(range(extent), widths, mode).tolist())
        # The axis lies within the channels, so one more channel holds the fill, and the selection repeats it.
        layer = self.draft.op(name, self.stored(location.view), "pad", after=[1, 0, 0], **fields)
        fill = view.size // location.view.selection.pixels
        own = np.arange(fill).reshape(location.outer, extent, location.inner)
        channels = np.pad(own, [(0, 0), widths, (0, 0)], constant_values=fill)
        return location.view_of(self.of(layer).selection.with_indices(0, tuple(channels.ravel().tolist())), name)

    def broadcast(self, name: str, view: View, shape: Sequence[int]) -> View:
        """Repeats the axes that have one element, by padding them with that element."""
        widths = [(0, size - own) for size, own in zip(shape, view.shape, strict=True)]
        return self.padded(name, view, widths, mode="EDGE")

    def elementwise(self, name: str, views: Sequence[View], make: Callable[[str, list[str]], str]) -> View:
        """Applies an op that keeps the order of the elements. `make` adds its layer, from a name and the sources."""
        natural = image_shape(views[0].shape).channels_first
        simplest = min(views, key=lambda view: (len(view.order), view.selection.shape != natural))
        layer = make(stored_name(name, simplest), [self.stored(self.like(view, simplest)) for view in views])
        return View(self.of(layer).selection, views[0].shape, name, simplest.order)

    def activated(self, name: str, view: View, activation: str, **fields: Any) -> View:
        return self.elementwise(name, [view], lambda own, xs: self.draft.activation(own, xs[0], activation, **fields))

    def summed(self, name: str, views: Sequence[View]) -> View:
        return self.elementwise(name, views, lambda own, sources: self.draft.layer("add", own, sources))

    def scaled(self, name: str, view: View, scale: np.ndarray | float, shift: np.ndarray | float = 0) -> View:
        """Returns scale * x + shift. Part of a layer gets no layer yet, so that parts which are joined share one."""
        shape = np.broadcast_shapes(view.shape, np.shape(scale), np.shape(shift))
        view = self.broadcast(part_name(name, "broadcast"), view, shape)
        scale, shift = (_compact(view.as_stored(np.broadcast_to(values, shape))[0]) for values in (scale, shift))
        earlier = view.selection
        check_size(np.broadcast_shapes(scale.shape, shift.shape, earlier.scale.shape, earlier.shift.shape), 8)
        selection = replace(earlier, scale=earlier.scale * scale, shift=earlier.shift * scale + shift)
        result = View(selection, shape, name, view.order)
        if not self.is_layer(view):
            return result
        return self.of(self.stored(result), shape) if selection.is_scaled else self.summed(name, [view])

    def joined(self, name: str, views: Sequence[View], axis: int) -> View:
        """Concatenates along one axis. The result is stored as the largest part is."""
        if len({(len(view.shape), view.resized(axis, 0)) for view in views}) > 1:
            raise ValueError(f"the shapes are {', '.join(str(view.shape) for view in views)}")
        check_size(views[0].resized(axis, extent := sum(view.shape[axis] for view in views)), 4)
        if not views[1:]:
            return views[0]
        location = self.located(max(views, key=lambda view: view.size), axis, extent)
        stored, outer, inner = location.stored, location.outer, location.inner
        parts = []
        for view in views:
            sized = location.view.selection.with_indices(stored, range(outer * view.shape[axis] * inner))
            parts.append(self.like(view, location.view_of(sized, name)))
        own = part_name(name, "sources") if outer > 1 else stored_name(name, location.view)
        selection = self._joined_pixels(own, parts, stored) if stored else self._joined_channels(own, parts)
        if outer > 1:
            if selection.is_scaled:
                selection = self.of(self._apply(own, selection)).selection
            ends = list(itertools.accumulate(part.selection.shape[0] for part in parts))
            blocks = [block.reshape(outer, -1) for block in np.split(np.array(selection.indices[0]), ends[:-1])]
            selection = selection.with_indices(0, tuple(np.hstack(blocks).ravel().tolist()))
        return location.view_of(selection, name)

    def _joined_channels(self, name: str, views: Sequence[View]) -> Selection:
        parts = [view.selection for view in views]
        if self._can_join(parts) and any(self._selected.get(part) != part.layer for part in parts):
            return self._join_selections(part_name(name, "sources"), parts)
        return self.of(self._concat(name, [self.stored(view) for view in views])).selection

    def _joined_pixels(self, name: str, views: Sequence[View], stored: int) -> Selection:
        """Joins rows or columns. Parts of one layer are a selection, and other parts are padded and added."""
        parts = [view.selection for view in views]
        sources = {(part.layer, *map(tuple, part.with_indices(stored, ()).indices)) for part in parts}
        if len(sources) == 1 and not any(part.is_scaled for part in parts):
            return parts[0].with_indices(stored, tuple(index for part in parts for index in part.indices[stored]))
        if not views[1:]:
            return parts[0]
        halves = views[: len(views) // 2], views[len(views) // 2 :]
        first, second = (self._joined_pixels(part_name(name, "half"), half, stored) for half in halves)
        layers = []
        for half, side, other in ((first, "after", second), (second, "before", first)):
            widths: dict[str, Any] = {side: [other.shape[axis] * (axis == stored) for axis in range(3)]}
            layers.append(
                self.draft.op(part_name(name, "padded"), self._apply(part_name(name, "half"), half), "pad", **widths)
            )
        return self.of(self.draft.layer("add", name, layers)).selection

    def _can_join(self, parts: Sequence[Selection]) -> bool:
        """Returns whether the parts have the same pixels, are scaled only by channel, and leave no channel unused.

        Unused channels do no harm if all parts come from one layer, because that needs no concatenation.
        """
        grids = {(self.draft.shapes[part.layer][:2], part.indices[1:]) for part in parts}
        is_per_channel = all(values[0].size == 1 for part in parts for values in (part.scale, part.shift))
        layers, channels = {part.layer for part in parts}, sum(part.shape[0] for part in parts)
        uses_all = len(layers) == 1 or channels >= sum(self.draft.shapes[layer].channels for layer in layers)
        return len(grids) == 1 and is_per_channel and uses_all and channels <= MAX_LISTED_CHANNELS

    def _join_selections(self, name: str, parts: Sequence[Selection]) -> Selection:
        """Returns one selection from the concatenation of the parts' whole layers, which saves a layer for each."""
        layers = list(dict.fromkeys(part.layer for part in parts))
        starts = [0, *itertools.accumulate(self.draft.shapes[layer].channels for layer in layers)]
        channels = tuple(starts[layers.index(part.layer)] + channel for part in parts for channel in part.indices[0])
        scale = np.concatenate([np.broadcast_to(part.scale, (part.shape[0], 1, 1)) for part in parts])
        shift = np.concatenate([np.broadcast_to(part.shift, (part.shape[0], 1, 1)) for part in parts])
        return Selection(self._concat(name, layers), (channels, *parts[0].indices[1:]), scale, shift)

    def _concat(self, name: str, layers: Sequence[str]) -> str:
        return self.draft.layer("concat", name, layers) if layers[1:] else layers[0]


def _alignment(view: View) -> Sequence[int] | None:
    """Returns the permutation of the selection's three axes that gives the view, if there is one."""
    stored, shape = View(view.selection, view.selection.shape, view.name), image_shape(view.shape).channels_first
    for perm in itertools.permutations(range(3)):
        if (permuted := stored.transposed(perm)) and (permuted.shape, permuted.order) == (shape, view.order):
            return perm
    return None


def _compact(values: np.ndarray) -> np.ndarray:
    """Returns the array with one element along each axis that it is constant on."""
    for axis in range(values.ndim):
        first = values[(slice(None),) * axis + (slice(1),)]
        if not values.strides[axis] or (values == first).all():
            values = first
    return values
