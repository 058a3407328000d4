"""Checks a model, orders its layers, and translates them into a graph of ops. It needs no device."""

import functools
import graphlib
import math
from collections import Counter
from collections.abc import Sequence

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.limits import MAX_VALUES, MAX_WEIGHTS, check_count
from convnet.formats.pbtxt.schema import OUTPUT, edge_name, saved_names
from convnet.formats.pbtxt.ties import owners_of, with_settings_of
from convnet.formats.pbtxt.translation import Translation
from convnet.support.errors import MAX_LISTED_CHOICES, ConvnetError, concerning, suggestion


class Network:
    """Holds a model's `graph`, and its `layers` in Toronto ConvNet's breadth-first order, which the logs follow."""

    def __init__(self, model: schema.Model) -> None:
        self.model = model
        self.has_auto_precision = False  # It is no field of the model, so that no file can ever hold it.
        _check_names(model)
        owners, translation = owners_of(model.edge), Translation(model.patch_size, saved_names(model.edge))
        entering: dict[str, list[schema.Edge]] = {layer.name: [] for layer in model.layer}
        leaving: dict[str, list[schema.Edge]] = {layer.name: [] for layer in model.layer}
        for edge in model.edge:
            entering[edge.dest].append(with_settings_of(owners[edge.tied_to], edge) if edge.tied_to else edge)
            leaving[edge.source].append(edge)
        for config in _breadth_first(model):
            translation.add_layer(config, entering[config.name], leaving[config.name])
        self.graph, self.layers = translation.graph, translation.layers
        self._by_any_name = self.layers | {a: layer for layer in self.layers.values() for a in layer.config.alias}
        self.inputs = [layer for layer in self.layers.values() if layer.is_input]
        self.outputs = [layer for layer in self.layers.values() if layer.is_output]
        self.edges = [edge for layer in self.layers.values() for edge in layer.incoming]
        _tie(self.edges, owners)
        _check_lengths(self)
        self.parameters = [parameter for layer in self.layers.values() for parameter in layer.all_parameters]
        if twice := _repeated([parameter.name for parameter in self.parameters]):
            raise ConvnetError(
                f"two edges would both be saved as '{twice}'; remove one, or give it a layer of its own."
            )
        for layer in self.layers.values():
            self.data_owner(layer)
        _check_limits(self)

    def layer(self, name: str) -> Layer:
        """Returns the layer with that name or alias."""
        if name not in self._by_any_name:
            raise ConvnetError(f"the model has no layer '{name}'. {suggestion(name, self._by_any_name)}")
        return self._by_any_name[name]

    def layers_named(self, names: str) -> dict[str, Layer]:
        """Returns the layer of each name in a comma-separated list."""
        parts = [names] if names in self._by_any_name else [name.strip() for name in names.split(",")]
        return {name: self.layer(name) for name in [*filter(None, parts)] or [names]}

    @functools.cached_property
    def last_output(self) -> Layer:
        """Returns the layer with the alias `output`, or else the output that the model lists last."""
        listed = [self.layers[config.name] for config in reversed(self.model.layer)]
        aliased = (layer for layer in listed if OUTPUT in layer.config.alias)
        return next(aliased, None) or next(layer for layer in listed if layer.is_output)

    def inputs_behind(self, layers: Sequence[Layer]) -> list[Layer]:
        return [layer for layer in self.behind(layers) if layer.is_input]

    def behind(self, layers: Sequence[Layer]) -> list[Layer]:
        """Returns those layers, and all that they depend on."""
        needed = {layer.name for layer in layers}
        for layer in reversed(self.layers.values()):
            if layer.name in needed:
                needed.update(edge.config.source for edge in layer.incoming)
        return [layer for layer in self.layers.values() if layer.name in needed]

    def data_owner(self, layer: Layer) -> Layer:
        """Returns the layer whose stream feeds `layer`: itself, or the one that its data is tied to."""
        if not layer.config.tied_data:
            return layer
        with concerning(f"{layer.label}: tied_data"):
            owner = self.layer(layer.config.tied_data)
            is_alike = (layer.is_input and owner.is_input) or (layer.is_output and owner.is_output)
            if owner.config.tied_data or not is_alike:
                raise ConvnetError("tie an input to an input, or an output to an output, that is not tied itself.")
        return owner


def _tie(edges: list[Edge], owners: dict[str, schema.Edge]) -> None:
    untied = {(edge.name, edge.kind): edge for edge in edges if not edge.config.tied_to}
    for edge in edges:
        if edge.config.tied_to:
            with concerning(edge.label):
                edge.tie_to(untied[edge_name(owners[edge.config.tied_to]), edge.kind])


def _check_lengths(network: Network) -> None:
    read_otherwise = {edge.config.source for edge in network.edges if edge.kind != "LENGTHS"}
    for edge in (edge for edge in network.edges if edge.kind == "LENGTHS"):
        source = network.layers[edge.config.source]
        is_changed = source.parameters or source.config.dropprob or source.config.one_hot or source.config.layer_slice
        if not source.is_input or is_changed or source.name in read_otherwise:
            raise ConvnetError(
                f"{edge.label}: lengths must come from a plain input layer that no other type of edge reads."
            )


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _check_limits(network: Network) -> None:
    """Checks the limits that only the shapes show, and the counts of a model that was not read from a file."""
    check_count("layer", len(network.model.layer))
    check_count("edge", len(network.model.edge))
    for layer in network.layers.values():
        if layer.shape.size > MAX_VALUES:
            raise ConvnetError(
                f"{layer.label}: it is {layer.shape}, which needs {4 * layer.shape.size:,} bytes of memory for each "
                f"sample and is over the limit of {MAX_VALUES:,} values; give it fewer channels or pixels."
            )
    for weight in network.parameters:
        if weight.size > MAX_WEIGHTS or math.prod(weight.shape[1:]) > MAX_VALUES:
            raise ConvnetError(
                f"{weight.owner_label}: its weights need {4 * weight.size:,} bytes of memory, and are over the "
                f"limit of {MAX_WEIGHTS:,} in all or {MAX_VALUES:,} for each channel; make its layers smaller."
            )


def _check_names(model: schema.Model) -> None:
    names = [layer.name for layer in model.layer]
    if not model.edge:
        raise ConvnetError("the model has no edges; it needs at least two layers and an edge between them.")
    if "" in names:
        raise ConvnetError(f"layer number {names.index('') + 1} has an empty name; give it one.")
    if twice := _repeated([*names, *(alias for layer in model.layer for alias in layer.alias)]):
        raise ConvnetError(f"two layers are named '{twice}'; rename one.")
    known = set(names)
    for edge in model.edge:
        for end in (edge.source, edge.dest):
            if end not in known:
                raise ConvnetError(
                    f"edge '{edge.source}:{edge.dest}': there is no layer '{end}'. {suggestion(end, names)}"
                )


def _breadth_first(model: schema.Model) -> list[schema.Layer]:
    """Returns the layers as they become ready: the inputs in the model's order, and the others in that of the edges."""
    configs = {layer.name: layer for layer in model.layer}
    sorter = graphlib.TopologicalSorter[str](dict.fromkeys(configs, ()))
    for edge in model.edge:
        sorter.add(edge.dest, edge.source)
    try:
        return [configs[name] for name in sorter.static_order()]
    except graphlib.CycleError as error:
        names = error.args[1]
        shown = names if len(names) <= MAX_LISTED_CHOICES else [*names[: MAX_LISTED_CHOICES - 2], "...", names[-1]]
        raise ConvnetError(f"the edges form a cycle, {' -> '.join(shown)}; remove one of them.") from None
