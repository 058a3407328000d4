"""ONNX tensors as views of our layers, so that reshapes, transposes and slices cost nothing until a layer is needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convnet.formats.draft import Draft, plain_name
from convnet.formats.onnx.moves import check_size
from convnet.formats.pbtxt.freezing import FIXED
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError

# An element of a view is scale * layer[at] + shift, where `at` counts in the order [channel][y][x].
UNIT = np.dtype([("at", np.int32), ("scale", np.float32), ("shift", np.float32)])
MOST_FIXED_WEIGHTS = 1 << 24


@dataclass(frozen=True, eq=False)
class View:
    """`shape` is that of one case. Without `units`, the elements are the layer's, in their order.

    `name` is for the layer that may have to be made of it.
    """

    layer: str
    shape: tuple[int, ...]
    units: np.ndarray | None = None
    name: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        """With the batch."""
        return len(self.shape) + 1

    def spelt_out(self) -> np.ndarray:
        """Its units, not to be changed."""
        if self.units is not None:
            return self.units
        check_size(self.shape, UNIT.itemsize)
        units = np.zeros(self.size, UNIT)
        units["at"], units["scale"] = np.arange(self.size), 1
        return units.reshape(self.shape)

    def reshaped(self, shape: Sequence[int]) -> "View":
        return replace(self, shape=tuple(shape), units=None if self.units is None else self.units.reshape(shape))


def image_shape(shape: Sequence[int]) -> Shape:
    """Of a layer whose units are in that order."""
    channels, height, width = (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 3 else (*shape, 1, 1, 1)[:3]
    return Shape(height, width, channels)


class Views:
    """Makes layers of views. `batch` is the size that the file fixes, or None."""

    def __init__(self, draft: Draft, batch: int | None) -> None:
        self.draft, self.batch = draft, batch
        self._made: dict[View, dict[Shape, str]] = {}

    def of(self, layer: str, rank: int = 4) -> View:
        """Below rank 4, the last axes have one element."""
        height, width, channels = self.draft.shapes[layer]
        check_size((channels, height, width), 4)
        return View(layer, (channels, height, width)[: rank - 1], name=layer)

    def picking(self, layer: str, units: np.ndarray, name: str) -> View:
        if not units.size:
            raise ConvnetError("its result is empty.")
        is_whole = units.size == self.draft.shapes[layer].size and _is_unscaled(units)
        is_in_order = is_whole and np.array_equal(units["at"].ravel(), np.arange(units.size))
        return View(layer, units.shape, None if is_in_order else units, name)

    def transposed(self, view: View, order: Sequence[int]) -> View:
        """`order` leaves the batch out."""
        return self.picking(view.layer, view.spelt_out().transpose(order), f"{plain_name(view.name)}.transposed")

    def is_channels_last(self, view: View) -> bool:
        height, width, _ = self.draft.shapes[view.layer]
        if view.units is None or view.shape[:-1] != (height, width):
            return False
        return bool((view.units["at"] % (height * width) == np.arange(height * width).reshape(height, width, 1)).all())

    def layer(self, view: View, shape: Shape | None = None) -> str:
        """One with the view's elements in their order, in that shape or else the view's."""
        shape = shape or image_shape(view.shape)
        if view.units is None and self.draft.shapes[view.layer] == shape:
            return view.layer
        made = self._made.setdefault(view, {})
        if shape not in made:
            made[shape] = self._by_channel(view, shape) or self._by_unit(view, shape)
        return made[shape]

    def any_layer(self, view: View) -> str:
        """Likewise, in whichever shape costs least."""
        if layer := self.made_of(view):
            return layer
        source = self.draft.shapes[view.layer]
        for shape in (image_shape(view.shape), source._replace(channels=view.size // (source.height * source.width))):
            if shape.size == view.size and (layer := self._by_channel(view, shape)):
                return self._made.setdefault(view, {}).setdefault(shape, layer)
        return self.layer(view, Shape(1, 1, view.size))

    def made_of(self, view: View) -> str | None:
        """Any such layer that there is already."""
        return view.layer if view.units is None else next(iter(self._made.get(view, {}).values()), None)

    def whole(self, view: View) -> View:
        """The same values, as some order of all the units of a layer, unscaled."""
        if view.units is None:
            return view
        source, at = self.draft.shapes[view.layer], view.units["at"].ravel()
        if view.size != source.size or np.bincount(at).max() > 1 or np.array_equal(at, np.arange(view.size)):
            return View(self.any_layer(view), view.shape, name=view.name)
        if _is_unscaled(view.units):
            return view
        ordered, order = np.empty(view.size, UNIT), view.units.copy()
        ordered[at], order["scale"], order["shift"] = view.units.ravel(), 1, 0
        layer = self.layer(View(view.layer, ordered.shape, ordered, _reordered(view.name)), source)
        return View(layer, view.shape, order, view.name)

    def each(self, name: str, views: Sequence[View], make: Callable[[str, list[str]], str]) -> View:
        """For what does not depend on the elements' order. `make` adds a layer, from a name and its sources."""
        first, *others = wholes = [self.whole(view) for view in views]
        shape = self.draft.shapes[first.layer]
        if not all(self.draft.shapes[view.layer] == shape and _same_order(view, first) for view in others):
            return View(make(name, [self.layer(view) for view in wholes]), first.shape, name=name)
        layer = make(name if first.units is None else _reordered(name), [view.layer for view in wholes])
        return replace(first, layer=layer, name=name)

    def activated(self, name: str, view: View, activation: str, **fields: Any) -> View:
        return self.each(name, [view], lambda own, given: self.draft.activation(own, given[0], activation, **fields))

    def summed(self, name: str, views: Sequence[View]) -> View:
        return self.each(name, views, lambda own, sources: self.draft.layer("add", own, sources))

    def scaled(self, name: str, view: View, scale: np.ndarray | float, shift: np.ndarray | float = 0) -> View:
        """scale * x + shift. Part of a layer gets no layer yet, so that parts which are joined again share one."""
        shape = np.broadcast_shapes(view.shape, np.shape(scale), np.shape(shift))
        is_layer = view.units is None and shape == view.shape and image_shape(shape) == self.draft.shapes[view.layer]
        if is_layer and len(shape) <= 3 and all(_is_per_channel(values, shape) for values in (scale, shift)):
            return View(self.draft.affine(name, view.layer, scale, shift), shape, name=name)
        check_size(shape, UNIT.itemsize)
        units = np.broadcast_to(view.spelt_out(), shape).copy()
        units["scale"], units["shift"] = units["scale"] * np.float64(scale), units["shift"] * np.float64(scale) + shift
        result = self.picking(view.layer, units, name)
        return self.whole(result) if view.units is None else result

    def joined(self, name: str, views: Sequence[View], axis: int) -> View:
        """`axis` leaves the batch out."""
        if len({(len(view.shape), view.shape[:axis], view.shape[axis + 1 :]) for view in views}) > 1:
            raise ValueError(f"the shapes are {', '.join(str(view.shape) for view in views)}")
        shape = (*views[0].shape[:axis], sum(view.shape[axis] for view in views), *views[0].shape[axis + 1 :])
        check_size(shape, 4)
        if len({self.draft.shapes[view.layer][:2] for view in views}) > 1:
            is_by_channel = axis == 0 and len(shape) > 1
            layers = [self.layer(view, None if is_by_channel else Shape(1, 1, view.size)) for view in views]
            views = [View(layer, view.shape) for layer, view in zip(layers, views, strict=True)]
        layers = [view.layer for view in views]
        if axis == 0 and all(view.units is None for view in views):
            return View(self.draft.layer("concat", name, layers) if layers[1:] else layers[0], shape, name=name)
        check_size(shape, UNIT.itemsize)
        layers = list(dict.fromkeys(layers))
        starts = dict(zip(layers, np.cumsum([0] + [self.draft.shapes[layer].size for layer in layers]), strict=False))
        parts = [view.spelt_out().copy() for view in views]
        for view, part in zip(views, parts, strict=True):
            part["at"] += starts[view.layer]
        layer = self.draft.layer("concat", f"{plain_name(name)}.sources", layers) if layers[1:] else layers[0]
        return self.picking(layer, np.concatenate(parts, axis), name)

    def fixed_conv(self, name: str, source: str, filters: np.ndarray, shifts: np.ndarray, **fields: Any) -> str:
        """`shifts` has the result's shape, channels first. Training leaves all as it is."""
        first = shifts[:, :1, :1]
        if not shifts.any():
            return self.draft.conv(name, source, filters, None, weight_optimizer=FIXED, **fields)
        is_shared = bool((shifts == first).all())
        fields |= {"weight_optimizer": FIXED, "bias_optimizer": FIXED, "shared_bias": is_shared}
        layer = self.draft.conv(name, source, filters, first, **fields)
        if not is_shared:
            self.draft.arrays[f"{source}:{layer}:bias"] = shifts.transpose(1, 2, 0)[None]
        return layer

    def _by_channel(self, view: View, shape: Shape) -> str | None:
        """A convolution, if each channel is a multiple of the same grid of pixels in some channel of the source."""
        source, units = self.draft.shapes[view.layer], view.spelt_out().reshape(shape.channels, *shape[:2])
        scales, (picked, pixels) = units["scale"][:, 0, 0], np.divmod(units["at"], source.height * source.width)
        grid = pixels[np.argmax(scales != 0)]
        rows, columns = _line(grid[:, 0] // source.width, source.height), _line(grid[0] % source.width, source.width)
        if not rows or not columns or (units["scale"] != scales[:, None, None]).any():
            return None
        is_on_grid = (picked == picked[:, :1, :1]) & (pixels == np.array(rows)[:, None] * source.width + columns)
        if not is_on_grid[scales != 0].all():
            return None
        is_depthwise = np.array_equal(picked[:, 0, 0], np.arange(source.channels))
        window = [
            max(line.start, extent - line.step * len(line)) + 1
            for line, extent in ((rows, source.height), (columns, source.width))
        ]
        filters = _zero_weights(view, shape.channels, 1 if is_depthwise else source.channels, *window)
        filters[np.arange(shape.channels), 0 if is_depthwise else picked[:, 0, 0], rows.start, columns.start] = scales
        fields = axis_fields("stride", rows.step, columns.step, 1) | (
            {"groups": shape.channels} if is_depthwise else {}
        )
        return self.fixed_conv(view.name, view.layer, filters, units["shift"], **fields)

    def _by_unit(self, view: View, shape: Shape) -> str:
        """A weight for each pair of units. For an image, a padded window then spreads them over the pixels."""
        rows, columns, count = shape
        matrix = _zero_weights(view, view.size, self.draft.shapes[view.layer].size)
        units = view.spelt_out().reshape(count, rows, columns)
        matrix[np.arange(units.size), units["at"].ravel()] = units["scale"].ravel()
        name = view.name if rows * columns == 1 else f"{plain_name(view.name)}.flat"
        flat = self.draft.fc(name, view.layer, matrix, units["shift"], weight_optimizer=FIXED, bias_optimizer=FIXED)
        if rows * columns == 1:
            return flat
        filters = _zero_weights(view, count, units.size, rows, columns)
        channel, y, x = np.indices(units.shape).reshape(3, -1)
        filters[channel, np.arange(units.size), rows - 1 - y, columns - 1 - x] = 1
        return self.fixed_conv(
            view.name, flat, filters, np.zeros(units.shape), padding_y=rows - 1, padding_x=columns - 1
        )


def axis_fields(field: str, y: int, x: int, usual: int) -> dict[str, int]:
    """The fewest fields of an edge that set something for both axes."""
    return {f"{field}_y": y, f"{field}_x": x} if y != x else {field: y} if y != usual else {}


def _line(places: np.ndarray, extent: int) -> range | None:
    """Those places, if they rise in even steps."""
    step = int(places[1] - places[0]) if len(places) > 1 else 1
    line = range(places[0], extent, max(step, 1))[: len(places)]
    return line if np.array_equal(line, places) else None


def _zero_weights(view: View, *shape: int) -> np.ndarray:
    if math.prod(shape) > MOST_FIXED_WEIGHTS:
        raise ConvnetError(
            f"'{view.name}' of shape {view.shape} has its pixels moved, or scaled one by one, which is supported only "
            "for small tensors; export the model without that step."
        )
    return np.zeros(shape, np.float32)


def _is_per_channel(values: np.ndarray | float, shape: Sequence[int]) -> bool:
    return np.size(values) == 1 or np.shape(values) == (shape[0], *(1 for _ in shape[1:]))


def _is_unscaled(units: np.ndarray) -> bool:
    return bool((units["scale"] == 1).all() and not units["shift"].any())


def _same_order(a: View, b: View) -> bool:
    return a.units is b.units if a.units is None or b.units is None else np.array_equal(a.units, b.units)


def _reordered(name: str) -> str:
    """For a layer with a tensor's values in another order, which must not answer to its name."""
    return f"{plain_name(name)}.nchw"
