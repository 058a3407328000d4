"""Applies operators to views. Reshapes, transposes and slices add no layer until something needs their result."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convnet.formats.draft import Draft, plain_name
from convnet.formats.onnx.moves import check_size
from convnet.formats.onnx.view import MAX_LISTED_CHANNELS, Selection, View, image_shape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError


class Views:
    """Adds the layers of views to a draft. `batch` is the batch size that the file fixes, or None."""

    def __init__(self, draft: Draft, batch: int | None) -> None:
        self.draft, self.batch = draft, batch
        self._selected: dict[Selection, str] = {}
        self._made: dict[View, dict[Shape, str]] = {}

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

    def existing_layer(self, view: View) -> str | None:
        """Returns a layer that has the view's elements in their order, if there is one already."""
        if not view.order:
            made = self._made.get(view, {}).get(image_shape(view.shape))
            return made or self._selected.get(view.selection)
        return next(iter(self._made.get(view, {}).values()), None)

    def stored(self, view: View) -> str:
        """Returns a layer that has the view's elements in the selection's order and shape."""
        return self._apply(_stored_name(view.name, view), view.selection)

    def layer(self, view: View, shape: Shape | None = None) -> str:
        """Returns a layer that has the view's elements in their order, in `shape` or else in the view's shape."""
        shape, made = shape or image_shape(view.shape), self._made.setdefault(view, {})
        if shape not in made:
            view = view if view.selection in self._selected else view.with_channels_listed()
            if view.order:
                sizes, perm = view.permutation()
                fields = {"perm": perm, "source_shape": sizes, "shape": shape.channels_first}
                made[shape] = self.draft.op(view.name, self.stored(view), "transpose", **fields)
            else:
                name = view.name if view.selection.shape == shape.channels_first else _part(view.name, "selected")
                made[shape] = self.draft.reshape(view.name, self._apply(name, view.selection), shape)
        return made[shape]

    def transposed(self, view: View, perm: Sequence[int]) -> View:
        result = view.transposed(perm)
        if not result:
            return self.transposed(self.of(self.layer(view), view.shape), perm)
        return replace(result, name=_part(view.name, "transposed"))

    def selected(self, name: str, view: View, axis: int, indices: Sequence[int]) -> View:
        """Returns the elements at some `indices` along one axis."""
        if not indices:
            raise ConvnetError("its result is empty.")
        check_size(shape := view.resized(axis, len(indices)), 4)
        if view.selection.is_scaled:
            view = replace(view, selection=self.of(self.stored(view)).selection)
        view = view.with_channels_listed()
        selection, (before, extent, after) = view.selection, view.around(axis).shape
        channels = before * max(extent, len(indices)) * after // selection.pixels
        if not view.order and after % selection.pixels == 0 and channels <= MAX_LISTED_CHANNELS:
            kept = np.reshape(selection.indices[0], (before, extent, -1))[:, list(indices)]
            return View(selection.with_indices(0, tuple(kept.ravel().tolist())), shape, name)
        view, axis = (view, axis) if view.rank <= 4 else (view.around(axis), 1)
        view, perm = self._aligned(view)
        selection = view.selection.with_indices(perm[axis], _take(view.selection.indices[perm[axis]], indices))
        return replace(self.transposed(View(selection, selection.shape, name), perm), shape=shape, name=name)

    def padded(self, name: str, view: View, widths: Sequence[tuple[int, int]], **fields: Any) -> View:
        """Adds elements before and after each axis. Further keywords are fields of PadOp."""
        if not any(map(any, widths)):
            return view
        check_size(shape := [size + sum(pair) for size, pair in zip(view.shape, widths, strict=True)], 4)
        if view.rank > 4:
            for axis, pair in enumerate(widths):
                grown = self.padded(_part(name, f"axis{axis}"), view.around(axis), [(0, 0), pair, (0, 0)], **fields)
                view = grown.reshaped(view.resized(axis, shape[axis]))
            return view
        view, perm = self._aligned(view)
        before, after = np.array([*widths, (0, 0), (0, 0)])[np.argsort(perm)].T.tolist()
        layer = self.draft.op(_stored_name(name, view), self.stored(view), "pad", before=before, after=after, **fields)
        return replace(self.transposed(self.of(layer), perm), shape=tuple(shape), name=name)

    def broadcast(self, name: str, view: View, shape: Sequence[int]) -> View:
        """Repeats the axes that have one element, by padding them with that element."""
        widths = [(0, size - own) for size, own in zip(shape, view.shape, strict=True)]
        return self.padded(name, view, widths, mode="EDGE")

    def softmax(self, name: str, view: View, axis: int) -> View:
        folded, axis = (view, axis) if view.rank <= 4 else (view.around(axis), 1)
        folded, perm = self._aligned(folded)
        layer = self.draft.softmax(_stored_name(name, folded), self.stored(folded), perm[axis])
        return View(self.of(layer).selection, view.shape, name, folded.order)

    def elementwise(self, name: str, views: Sequence[View], make: Callable[[str, list[str]], str]) -> View:
        """Applies an op that keeps the order of the elements. `make` adds its layer, from a name and the sources."""
        first = views[0]
        if any((view.selection.shape, view.order) != (first.selection.shape, first.order) for view in views):
            return self.of(make(name, [self.layer(view) for view in views]), first.shape)
        layer = make(_stored_name(name, first), [self.stored(view) for view in views])
        return replace(first, selection=self.of(layer).selection, name=name)

    def activated(self, name: str, view: View, activation: str, **fields: Any) -> View:
        return self.elementwise(name, [view], lambda own, xs: self.draft.activation(own, xs[0], activation, **fields))

    def summed(self, name: str, views: Sequence[View]) -> View:
        return self.elementwise(name, views, lambda own, sources: self.draft.layer("add", own, sources))

    def scaled(self, name: str, view: View, scale: np.ndarray | float, shift: np.ndarray | float = 0) -> View:
        """Returns scale * x + shift. Part of a layer gets no layer yet, so that parts which are joined share one."""
        shape = np.broadcast_shapes(view.shape, np.shape(scale), np.shape(shift))
        view = self.broadcast(_part(name, "broadcast"), view, shape)
        scale, shift = (_compact(view.as_stored(np.broadcast_to(values, shape))[0]) for values in (scale, shift))
        earlier = view.selection
        check_size(np.broadcast_shapes(scale.shape, shift.shape, earlier.scale.shape, earlier.shift.shape), 8)
        selection = replace(earlier, scale=earlier.scale * scale, shift=earlier.shift * scale + shift)
        result = View(selection, shape, name, view.order)
        if not self.is_layer(view):
            return result
        return self.of(self.stored(result), shape) if selection.is_scaled else self.summed(name, [view])

    def joined(self, name: str, views: Sequence[View], axis: int) -> View:
        if len({(len(view.shape), view.resized(axis, 0)) for view in views}) > 1:
            raise ValueError(f"the shapes are {', '.join(str(view.shape) for view in views)}")
        check_size(shape := views[0].resized(axis, sum(view.shape[axis] for view in views)), 4)
        if axis:
            perm = [axis, *(other for other in range(len(shape)) if other != axis)]
            result = self.joined(_part(name, "sources"), [self.transposed(view, perm) for view in views], 0)
            return self.transposed(result, np.argsort(perm).tolist())
        parts = [view.selection for view in views]
        if any(view.order for view in views) or not self._can_join(parts):
            layers = [self.layer(view) for view in views]
        elif all(map(self.is_layer, views)):
            layers = [part.layer for part in parts]
        else:
            return View(self._join_selections(_part(name, "sources"), parts), shape, name)
        return self.of(self._concat(name, layers), shape)

    def _can_join(self, parts: Sequence[Selection]) -> bool:
        """Returns whether the parts have the same pixels of equally large images, and are scaled only by channel."""
        grids = {(self.draft.shapes[part.layer][:2], part.indices[1:]) for part in parts}
        is_per_channel = all(values[0].size == 1 for part in parts for values in (part.scale, part.shift))
        return len(grids) == 1 and is_per_channel and sum(part.shape[0] for part in parts) <= MAX_LISTED_CHANNELS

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

    def _apply(self, name: str, selection: Selection) -> str:
        if selection not in self._selected:
            own = _part(name, "unscaled") if selection.is_scaled else name
            layer = self.draft.select(own, selection.layer, *selection.indices)
            self._selected[selection] = self.draft.scale(name, layer, selection.scale, selection.shift)
        return self._selected[selection]

    def _aligned(self, view: View) -> tuple[View, Sequence[int]]:
        """Returns the same tensor as a permutation of a selection's three axes, and that permutation."""
        stored, shape = View(view.selection, view.selection.shape, view.name), image_shape(view.shape).channels_first
        for perm in itertools.permutations(range(3)):
            if (permuted := stored.transposed(perm)) and (permuted.shape, permuted.order) == (shape, view.order):
                return view, perm
        return self.of(self.layer(view), view.shape), range(3)


def _take(items: Sequence[int], indices: Sequence[int]) -> Sequence[int]:
    if isinstance(indices, range):
        return items[indices.start :: indices.step][: len(indices)]
    return tuple(items[index] for index in indices)


def _compact(values: np.ndarray) -> np.ndarray:
    """Returns the array with one element along each axis that it is constant on."""
    for axis in range(values.ndim):
        first = values[(slice(None),) * axis + (slice(1),)]
        if not values.strides[axis] or (values == first).all():
            values = first
    return values


def _part(name: str, role: str) -> str:
    return f"{plain_name(name)}.{role}"


def _stored_name(name: str, view: View) -> str:
    """Names a layer that is stored like `view`. If its values are in another order, it cannot take a tensor's name."""
    return _part(name, "nchw") if view.order else name
