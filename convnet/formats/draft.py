"""Collects what an importer reads: a model that grows a layer at a time, with its weights and its shapes."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.builder import Builder
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import OUTPUT, enum_name
from convnet.ir.values import Shape
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError

MAX_LISTED_CONSTANTS = 4096  # More constants than this go into the checkpoint, not into the model file.


class Imported(NamedTuple):
    """Holds a network with its weights. `shapes` has the sample shapes that the source declares, by layer."""

    network: Network
    weights: Weights
    shapes: dict[str, tuple[int, ...]]
    channels_last: frozenset[str] = frozenset()  # It names the inputs that the source declares as NHWC.
    # For each output whose first axis is not just the batch, this has the axis that is (outer, batch, the rest), and
    # `outer`. Its shape in `shapes` includes that axis, as it is for one sample.
    batch_places: Mapping[str, tuple[int, int]] = MappingProxyType({})

    def result_shape(self, layer: Layer) -> tuple[int, ...]:
        return self.shapes.get(layer.name, layer.shape.result_shape)


class Draft:
    """Builds a model. Each method adds a layer and returns its name: the one given, made unique and safe for files.

    The name given stays as an alias. Further keywords are fields of Layer or Edge, as in `Builder`.
    """

    def __init__(self, name: str, reserved: Iterable[str] = ()) -> None:
        """Starts a model. The names that it makes up avoid those `reserved` for later layers."""
        self.builder = Builder(plain_name(name))
        self.shapes: dict[str, Shape] = {}
        self.arrays: dict[str, np.ndarray] = {}  # It holds each parameter's values, by name and in its shape.
        self.configs: dict[str, schema.Layer] = {}
        self._taken, self._reserved = {OUTPUT}, set(reserved)

    def input(self, name: str, shape: Shape, **fields: Any) -> str:
        return self.layer("input", name, shape.channels, shape.height, shape.width, **fields)

    def conv(self, name: str, source: str, filters: np.ndarray, bias: np.ndarray | None, **fields: Any) -> str:
        """Adds a convolution. `filters` is (filters, channels of a group, height, width)."""
        count, _, height, width = filters.shape
        if width != height:
            fields["kernel_size_x"] = width
        name = self.layer("conv", name, source, count, height, has_no_bias=bias is None or None, **fields)
        return self._with_weights(name, source, filters, bias)

    def fc(self, name: str, source: str, matrix: np.ndarray, bias: np.ndarray | None, **fields: Any) -> str:
        """Adds a fully connected layer. `matrix` has a row for each output, ordered [channel][y][x]."""
        height, width, channels = shape = self.shapes[source]
        if matrix.shape[1:] != (shape.size,):
            raise ConvnetError(f"layer '{name}': its weights of shape {matrix.shape} do not fit an input of {shape}.")
        name = self.layer("fc", name, source, len(matrix), has_no_bias=bias is None or None, **fields)
        return self._with_weights(name, source, matrix.reshape(-1, channels, height, width), bias)

    def select(self, name: str, source: str, *indices: Sequence[int]) -> str:
        """Keeps the listed channels, rows and columns. It adds no layer if that would change nothing."""
        whole, ranges = [*map(range, self.shapes[source].channels_first)], [*map(_as_range, indices)]
        if ranges == whole:
            return source
        if len(even := [*filter(None, ranges)]) == len(ranges):
            start, step = [own.start for own in even], [own.step for own in even]
            # A size of 0 runs to the end of the axis, at any input size.
            size = [len(own) * (own != full[own.start :: own.step]) for own, full in zip(even, whole, strict=True)]
            return self.op(name, source, "slice", start=start, size=size, step=step)
        listed = zip(("channels", "rows", "columns"), indices, ranges, whole, strict=True)
        fields: dict[str, Any] = {field: own for field, own, kept, full in listed if kept != full}
        return self.op(name, source, "gather", **fields)

    def reshape(self, name: str, source: str, shape: Shape) -> str:
        """Gives the values another shape. It adds no layer if they have that shape already."""
        return source if shape == self.shapes[source] else self.op(name, source, "reshape", shape=shape.channels_first)

    def scale(self, name: str, source: str, scale: np.ndarray | float, shift: np.ndarray | float = 0) -> str:
        """Computes x * scale + shift, for scalars or arrays of three axes. It adds no layer if that is x."""
        scale, shift = np.asarray(scale, float), np.asarray(shift, float)
        if not all((np.abs(values) <= np.finfo(np.float32).max).all() for values in (scale, shift)):
            raise ConvnetError(f"layer '{name}': its scale or shift is damaged, or beyond the range of float32.")
        if (scale == 1).all() and not shift.any():
            return source
        if all(values.size <= MAX_LISTED_CONSTANTS and values.shape[1:] in ((), (1, 1)) for values in (scale, shift)):
            return self.op(name, source, "scale", scale=_listed(scale, 1), shift=_listed(shift, 0))
        name = self.op(name, source, "scale", per_element=True)
        for role, values in (("weight", scale), ("bias", shift)):
            full = np.broadcast_to(values, (1, *self.shapes[source].channels_first))
            self.arrays[f"{source}:{name}:{role}"] = full.transpose(0, 2, 3, 1)
        return name

    def softmax(self, name: str, source: str, axis: int) -> str:
        """Normalizes along the channels, the height or the width, for an `axis` of 0, 1 or 2."""
        return self.op(name, source, "softmax", axis=("CHANNELS", "HEIGHT", "WIDTH")[axis])

    def op(
        self,
        name: str,
        source: str | Sequence[str],
        kind: str,
        weight: np.ndarray | None = None,
        bias: np.ndarray | None = None,
        **fields: Any,
    ) -> str:
        """Adds a typed op. Its `weight` has a value for each channel, or is channels first with three or four axes."""
        name = self.layer("op", name, source, kind, **fields)
        return self._with_weights(name, source if isinstance(source, str) else source[0], weight, bias)

    def batch_norm(self, name: str, source: str, statistics: Sequence[np.ndarray], **fields: Any) -> str:
        """Adds a batch norm from gamma, beta, the mean, and the variance or, in the ORIGINAL form, the divisor."""
        name = self.layer("batch_norm", name, source, **fields)
        spread = "variance" if enum_name(self.configs[name], "bn_form") == "STANDARD" else "deviation"
        for role, values in zip(("gamma", "beta", "running_mean", f"running_{spread}"), statistics, strict=True):
            self.arrays[f"{name}:{role}"] = np.reshape(values, (1, 1, 1, -1))
        return name

    def activation(self, name: str, source: str, activation: str, **fields: Any) -> str:
        return self.layer("add", name, [source], activation=activation, **fields)

    def layer(self, method: str, name: str, *arguments: Any, **fields: Any) -> str:
        """Adds a layer through any method of `Builder`. The caller puts any weights into `arrays`."""
        own, model = self._unique(name), self.builder.model
        first_edge = len(model.edge)
        getattr(self.builder, method)(own, *arguments, **fields)
        self.configs[own] = model.layer[-1]
        self._taken.add(own)
        self.alias(own, name)
        for edge in model.edge[first_edge:]:
            edge.ClearField("initialization")  # The weights then come from the model's pretrained_model.
        self.shapes[own] = self.builder.shape_of(own)
        return own

    def alias(self, layer: str, name: str) -> None:
        """Gives a layer another name, unless that is taken."""
        if name and name not in self._taken:
            self.configs[layer].alias.append(name)
            self._taken.add(name)

    def release(self, name: str, layer: str) -> None:
        """Frees a name or an alias of a layer. A layer that loses its name gets one that ends in ".nchw"."""
        self._taken.discard(name)
        if name != layer:
            self.configs[layer].alias.remove(name)
            return
        self._taken.add(new := self._unique(f"{layer}.nchw"))
        self.configs[new], self.shapes[new] = self.configs.pop(layer), self.shapes[layer]
        self.configs[new].name = new
        for edge in self.builder.model.edge:
            edge.source, edge.dest = (new if own == layer else own for own in (edge.source, edge.dest))
        for key in [key for key in self.arrays if layer in key.split(":")[:-1]]:
            *owners, role = key.split(":")
            self.arrays[":".join([*(new if own == layer else own for own in owners), role])] = self.arrays.pop(key)

    def keep_only(self, layers: Iterable[str]) -> None:
        """Removes the layers that those do not need, because a layer that nothing reads would be an output."""
        model, needed = self.builder.model, set(layers)
        for index in reversed(range(len(model.edge))):
            if model.edge[index].dest in needed:
                needed.add(model.edge[index].source)
            else:
                del model.edge[index]
        for index in reversed(range(len(model.layer))):
            if (name := model.layer[index].name) not in needed:
                self._taken -= {*self.configs.pop(name).alias}
                del model.layer[index]

    def finish(self, output: str, shapes: dict[str, tuple[int, ...]] | None = None) -> Imported:
        """Builds the network, and checks that every parameter has finite values of the right shape."""
        self.configs[output].alias.append(OUTPUT)
        network = Network(self.builder.model)
        weights = Weights(network.parameters)
        for edge in network.edges:
            if (source := network.layers[edge.config.source]).stored != source.shape:  # The input is stored flat.
                name = edge.parameters[0].name
                self.arrays[name] = self.arrays[name].transpose(0, 3, 1, 2).reshape(-1, *source.stored)
        for parameter in network.parameters:
            with np.errstate(over="ignore"):
                values = weights[parameter.name] = np.asarray(self.arrays[parameter.name], np.float32)
            if values.shape != parameter.shape:
                raise ConvnetError(
                    f"{parameter.owner_label}: its {parameter.role} has the shape {values.shape}, channels last, where "
                    f"{parameter.shape} is needed; the weights do not belong to this network."
                )
            if not np.isfinite(values).all() or (parameter.role == "running_variance" and values.min() < 0):
                raise ConvnetError(f"{parameter.owner_label}: its {parameter.role} is damaged; get the weights again.")
        return Imported(network, weights, shapes or {})

    def _unique(self, name: str) -> str:
        plain = plain_name(name)
        choices = itertools.chain([plain], (f"{plain}_{number}" for number in itertools.count(2)))
        return next(own for own in choices if own not in self._taken and (own == name or own not in self._reserved))

    def _with_weights(self, name: str, source: str, weight: np.ndarray | None, bias: np.ndarray | None) -> str:
        if weight is not None:
            filters = weight.reshape(1, -1, 1, 1) if weight.ndim == 1 else weight if weight.ndim == 4 else weight[None]
            self.arrays[f"{source}:{name}:weight"] = filters.transpose(0, 2, 3, 1)
        if bias is not None:
            self.arrays[f"{source}:{name}:bias"] = np.reshape(bias, (1, 1, 1, -1))
        return name


def _as_range(indices: Sequence[int]) -> range | None:
    """Returns the indices as a range, or None if they are not evenly spaced."""
    step = (indices[1] - indices[0] if indices[1:] else 1) or 1
    spaced = range(indices[0], indices[0] + step * len(indices), step)
    return spaced if isinstance(indices, range) or tuple(spaced) == tuple(indices) else None


def _listed(values: np.ndarray, default: float) -> list[float]:
    """Returns the shortest list that gives each channel its value."""
    first, *others = values.ravel().tolist()
    return [first, *others] if (values != first).any() else [first] * (first != default)


def plain_name(name: str) -> str:
    """Returns a name without the separators of HDF5 (slash), of edge names (colon) and of --layers (comma)."""
    return re.sub(r"[^\w.+-]+", "_", name).strip("_.") or "layer"
