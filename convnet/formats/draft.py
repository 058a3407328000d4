"""What every importer writes into: a model that grows a layer at a time, with its weights and its shapes."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convnet.formats.pbtxt.builder import Builder
from convnet.formats.pbtxt.edges import op_for
from convnet.formats.pbtxt.freezing import FIXED
from convnet.formats.pbtxt.layer import Layer, declared_channels, slice_of
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import OUTPUT, Config, enum_name
from convnet.ir.graph import Graph
from convnet.ir.values import Shape, Value
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError, concerning


class Imported(NamedTuple):
    """`shapes` has, by layer, any shape of one sample that the source declares for a result."""

    network: Network
    weights: Weights
    shapes: dict[str, tuple[int, ...]]

    def result_shape(self, layer: Layer) -> tuple[int, ...]:
        return self.shapes.get(layer.name, layer.shape.of_result)


class Draft:
    """Each method adds a layer and returns its name: the one given, made fit for a file and unique.

    The name given stays as an alias. Further keywords are fields of Layer or Edge, as in `Builder`.
    """

    def __init__(self, name: str, reserved: Iterable[str] = ()) -> None:
        """No name is made up that is `reserved` for a later layer."""
        self.builder = Builder(plain_name(name))
        self.shapes: dict[str, Shape] = {}
        self.arrays: dict[str, np.ndarray] = {}  # by the parameter's name, in its shape
        self._configs: dict[str, Config] = {}
        self._taken, self._reserved = {OUTPUT}, set(reserved)

    def input(self, name: str, shape: Shape, **fields: Any) -> str:
        return self.layer("input", name, shape.channels, shape.height, shape.width, **fields)

    def conv(self, name: str, source: str, filters: np.ndarray, bias: np.ndarray | None, **fields: Any) -> str:
        """`filters` is (filters, channels of a group, height, width)."""
        count, _, height, width = filters.shape
        if width != height:
            fields["kernel_size_x"] = width
        name = self.layer("conv", name, source, count, height, has_no_bias=bias is None or None, **fields)
        return self._with_weights(name, source, filters, bias)

    def fc(self, name: str, source: str, matrix: np.ndarray, bias: np.ndarray | None, **fields: Any) -> str:
        """`matrix` has a row for each output, ordered [channel][y][x]."""
        height, width, channels = shape = self.shapes[source]
        if matrix.shape[1:] != (shape.size,):
            raise ConvnetError(f"layer '{name}': its weights of shape {matrix.shape} do not fit an input of {shape}.")
        name = self.layer("fc", name, source, len(matrix), has_no_bias=bias is None or None, **fields)
        return self._with_weights(name, source, matrix.reshape(-1, channels, height, width), bias)

    def affine(self, name: str, source: str, scale: np.ndarray | float, shift: np.ndarray | float) -> str:
        """scale * x + shift, with one value of each or one per channel. Training leaves them as they are."""
        channels = self.shapes[source].channels
        scales, shifts = (np.broadcast_to(np.ravel(values), channels) for values in (scale, shift))
        fields = {"groups": channels, "weight_optimizer": FIXED, "bias_optimizer": FIXED}
        return self.conv(name, source, scales.reshape(-1, 1, 1, 1), shifts, **fields)

    def batch_norm(self, name: str, source: str, statistics: Sequence[np.ndarray], **fields: Any) -> str:
        """From gamma, beta, the mean, and the variance or, in the ORIGINAL `bn_form`, the whole divisor."""
        name = self.layer("batch_norm", name, source, **fields)
        spread = "variance" if enum_name(self._configs[name], "bn_form") == "STANDARD" else "deviation"
        for role, values in zip(("gamma", "beta", "running_mean", f"running_{spread}"), statistics, strict=True):
            self.arrays[f"{name}:{role}"] = np.reshape(values, (1, 1, 1, -1))
        return name

    def activation(self, name: str, source: str, activation: str, **fields: Any) -> str:
        return self.layer("add", name, [source], activation=activation, **fields)

    def layer(self, method: str, name: str, *arguments: Any, **fields: Any) -> str:
        """Through any method of `Builder`. The caller puts any weights into `arrays`."""
        own, model = self._unique(name), self.builder.model
        first_edge = len(model.edge)
        getattr(self.builder, method)(own, *arguments, **fields)
        self._configs[own] = config = model.layer[-1]
        self._taken.add(own)
        self.alias(own, name)
        for edge in model.edge[first_edge:]:
            edge.ClearField("initialization")  # so that it takes its weights from the model's pretrained_model
        with concerning(f"layer '{own}'"):
            self.shapes[own] = self._shape(config, model.edge[first_edge:])
        return own

    def alias(self, layer: str, name: str) -> None:
        """Unless a layer answers to that name already."""
        if name and name not in self._taken:
            self._configs[layer].alias.append(name)
            self._taken.add(name)

    def finish(self, output: str, shapes: dict[str, tuple[int, ...]] | None = None) -> Imported:
        """Checks the whole, and that every weight is there, of its shape and finite."""
        self._configs[output].alias.append(OUTPUT)
        network = Network(self.builder.model)
        weights = Weights(network.parameters)
        for edge in network.edges:
            if (source := network.layers[edge.config.source]).stored != source.shape:  # an input that is kept flat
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

    def _with_weights(self, name: str, source: str, filters: np.ndarray, bias: np.ndarray | None) -> str:
        self.arrays[f"{source}:{name}:weight"] = filters.transpose(0, 2, 3, 1)
        if bias is not None:
            self.arrays[f"{source}:{name}:bias"] = np.reshape(bias, (1, 1, 1, -1))
        return name

    def _shape(self, config: Config, edges: Sequence[Config]) -> Shape:
        channels = declared_channels(config)
        if not edges:
            return Shape(config.image_size_y, config.image_size_x, channels)
        edge, source = edges[0], self.shapes[edges[0].source]
        if edge.source_slice:
            source = source._replace(channels=len(slice_of(self._configs[edge.source], edge.source_slice)))
        filters = len(slice_of(config, edge.dest_slice)) if edge.dest_slice else channels
        x = Value(edge.source, source)
        shape = Graph().add(op_for(edge, x, filters), x).shape
        return shape._replace(channels=channels or shape.channels)


def plain_name(name: str) -> str:
    """HDF5 reads a slash as a folder, a colon ends an edge's source, and a comma parts the layers of --layers."""
    return re.sub(r"[^\w.+-]+", "_", name).strip("_.") or "layer"
