"""A model's layers and edges, checked, in order, and with every shape known. Needs no device."""

import functools
import math
from collections import Counter, deque
from collections.abc import Sequence

from convnet.formats.pbtxt.edges import EDGE_TYPES
from convnet.formats.pbtxt.edges.base import Edge, Shape, describe_size
from convnet.formats.pbtxt.edges.recurrent import Preset, Recurrent, recurrent_among
from convnet.formats.pbtxt.layer import Layer, check_indices, check_settings, declared_channels, slice_of, slices_of
from convnet.formats.pbtxt.limits import MOST_VALUES, MOST_WEIGHTS, check_count
from convnet.formats.pbtxt.schema import FINALS, OUTPUT, Config, edge_name, enum_name, saved_names
from convnet.formats.pbtxt.ties import owners_of, with_settings_of
from convnet.ir.parameters import Parameter
from convnet.support.errors import MOST_LISTED, ConvnetError, concerning, suggestion


class Network:
    """`layers` is in the original's breadth-first order, which is also that of the logs' columns."""

    def __init__(self, model: Config) -> None:
        self.model = model
        self.layers: dict[str, Layer] = {}
        _check_names(model)
        self._owners = owners_of(model.edge)
        self._saved_name = saved_names(model.edge)
        entering: dict[str, list[Config]] = {layer.name: [] for layer in model.layer}
        leaving: dict[str, list[Config]] = {layer.name: [] for layer in model.layer}
        for edge in model.edge:
            entering[edge.dest].append(edge)
            leaving[edge.source].append(edge)
        for config in _breadth_first(model, entering, leaving):
            self.layers[config.name] = self._resolve(config, entering[config.name], leaving[config.name])
        self._by_any_name = self.layers | {a: layer for layer in self.layers.values() for a in layer.config.alias}
        self.inputs = [layer for layer in self.layers.values() if layer.is_input]
        self.outputs = [layer for layer in self.layers.values() if layer.is_output]
        self.edges = [edge for layer in self.layers.values() for edge in layer.incoming]
        self._tie_edges()
        self.parameters = [parameter for layer in self.layers.values() for parameter in layer.all_parameters]
        if twice := _repeated([parameter.name for parameter in self.parameters]):
            raise ConvnetError(
                f"two edges would both be saved as '{twice}'; remove one, or give it a layer of its own."
            )
        for layer in self.layers.values():
            self.data_owner(layer)
        _check_limits(self)

    @property
    def shared_parameters(self) -> list[Parameter]:
        return [*{parameter: None for edge in self.edges if edge.config.tied_to for parameter in edge.used_parameters}]

    def layer(self, name: str) -> Layer:
        """By its name, or an alias."""
        if name not in self._by_any_name:
            raise ConvnetError(f"the model has no layer '{name}'. {suggestion(name, self._by_any_name)}")
        return self._by_any_name[name]

    def layers_named(self, names: str) -> dict[str, Layer]:
        """By each of the names between commas."""
        parts = [names] if names in self._by_any_name else [name.strip() for name in names.split(",")]
        return {name: self.layer(name) for name in [*filter(None, parts)] or [names]}

    @functools.cached_property
    def last_output(self) -> Layer:
        """The layer with the alias `output`, or else the output that the model lists last."""
        listed = [self.layers[config.name] for config in reversed(self.model.layer)]
        aliased = (layer for layer in listed if OUTPUT in layer.config.alias)
        return next(aliased, None) or next(layer for layer in listed if layer.is_output)

    def inputs_behind(self, layers: Sequence[Layer]) -> list[Layer]:
        return [layer for layer in self.behind(layers) if layer.is_input]

    def behind(self, layers: Sequence[Layer]) -> list[Layer]:
        """Those layers, and all that they depend on."""
        needed = {layer.name for layer in layers}
        for layer in reversed(self.layers.values()):
            if layer.name in needed:
                needed.update(edge.config.source for edge in layer.incoming)
        return [layer for layer in self.layers.values() if layer.name in needed]

    def data_owner(self, layer: Layer) -> Layer:
        """The layer whose stream feeds `layer`: itself, or the one that its data is tied to."""
        if not layer.config.tied_data:
            return layer
        with concerning(f"{layer.label}: tied_data"):
            owner = self.layer(layer.config.tied_data)
            is_alike = (layer.is_input and owner.is_input) or (layer.is_output and owner.is_output)
            if owner.config.tied_data or not is_alike:
                raise ConvnetError("tie an input to an input, or an output to an output, that is not tied itself.")
        return owner

    def _resolve(self, config: Config, entering: list[Config], leaving: list[Config]) -> Layer:
        label = f"layer '{config.name}'"
        with concerning(label):
            check_settings(config)
        edges = [self._edge(edge, config) for edge in entering]
        presets, edges = [edge for edge in edges if isinstance(edge, Preset)], [e for e in edges if e.is_summed]
        for preset in presets:
            with concerning(preset.label):
                self._check_preset(preset, presets, recurrent_among(edges, config.name))
        with concerning(label):
            if not entering and not leaving:
                raise ConvnetError("no edge enters or leaves it; connect it, or remove it.")
            frame = _common_shape(config, edges) if edges else self._input_shape(config)
            frames = edges[0].frames if edges else max(config.image_size_t, 1)
            shape = frame._replace(channels=frames * frame.channels)
            needs_geometry = config.batch_normalize or config.one_hot
            needs_geometry |= any(e.source_slice or _edge_type(e).needs_geometry for e in leaving)
            stored = shape if edges or needs_geometry else Shape(1, 1, shape.size)
            layer = Layer(config, shape, stored, not leaving, edges + presets, frames)
            check_indices(layer)
        return layer

    def _check_preset(self, preset: Preset, presets: list[Preset], recurrent: Recurrent) -> None:
        if any(other is not preset and other.type_name == preset.type_name for other in presets):
            raise ConvnetError(f"layer '{preset.config.dest}' has another {preset.type_name} edge; remove one.")
        preset.check_for(recurrent)
        if preset.type_name == "LENGTHS":
            source = self.layers[preset.config.source]
            is_changed = (
                source.parameters or source.config.dropprob or source.config.one_hot or source.config.layer_slice
            )
            readers = {enum_name(edge, "edge_type") for edge in self.model.edge if edge.source == source.name}
            if not source.is_input or is_changed or readers != {"LENGTHS"}:
                raise ConvnetError("lengths must come from a plain input layer that no other type of edge reads.")
            source.longest = min(recurrent.frames, source.longest or recurrent.frames)

    def _tie_edges(self) -> None:
        untied = {(edge.name, edge.config.edge_type): edge for edge in self.edges if not edge.config.tied_to}
        for edge in self.edges:
            if edge.config.tied_to:
                with concerning(edge.label):
                    edge.tie_to(untied[edge_name(self._owners[edge.config.tied_to]), edge.config.edge_type])

    def _edge(self, config: Config, dest: Config) -> Edge:
        source = self.layers[config.source]
        with concerning(f"edge '{edge_name(config)}'"):
            shape = source.frame if source.stored == source.shape else source.stored
            frames = source.stored_frames
            if (kind := enum_name(config, "edge_type")) in FINALS:
                (recurrent := recurrent_among(source.incoming, source.name)).check_state(kind)
                shape, frames = Shape(1, 1, recurrent.state_channels), 1
                if config.source_slice:
                    raise ConvnetError("a final state has no slices; give it a layer of its own, and slice that.")
            if config.source_slice:
                shape = shape._replace(channels=len(slice_of(source.config, config.source_slice)))
            channels = len(slice_of(dest, config.dest_slice)) if config.dest_slice else declared_channels(dest)
            if config.tied_to:
                config = with_settings_of(self._owners[config.tied_to], config)
            return _edge_type(config)(config, shape, channels, frames, self._saved_name(config))

    def _input_shape(self, config: Config) -> Shape:
        height, width = (
            size if size > 0 else self.model.patch_size for size in (config.image_size_y, config.image_size_x)
        )
        if min(height, width, declared_channels(config)) < 1:
            raise ConvnetError(
                "no edge enters it, so as an input it needs positive num_channels, image_size_y and image_size_x."
            )
        return Shape(height, width, declared_channels(config))


def _edge_type(config: Config) -> type[Edge]:
    return EDGE_TYPES[enum_name(config, "edge_type")]


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _check_limits(network: Network) -> None:
    """What only the shapes show, and the counts of a network that came from no config."""
    check_count("layer", len(network.model.layer))
    check_count("edge", len(network.model.edge))
    for layer in network.layers.values():
        if layer.shape.size > MOST_VALUES:
            raise ConvnetError(
                f"{layer.label}: it is {layer.shape}, which needs {4 * layer.shape.size:,} bytes of memory for each "
                f"case and is over the limit of {MOST_VALUES:,} values; give it fewer channels or pixels."
            )
    for weight in network.parameters:
        if weight.size > MOST_WEIGHTS or math.prod(weight.shape[1:]) > MOST_VALUES:
            raise ConvnetError(
                f"{weight.owner_label}: its weights need {4 * weight.size:,} bytes of memory, and are over the "
                f"limit of {MOST_WEIGHTS:,} in all or {MOST_VALUES:,} for each channel; make its layers smaller."
            )


def _check_names(model: Config) -> None:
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


def _breadth_first(model: Config, entering: dict[str, list[Config]], leaving: dict[str, list[Config]]) -> list[Config]:
    waiting = {name: len(edges) for name, edges in entering.items()}
    queue, order = deque(name for name, count in waiting.items() if not count), []
    while queue:
        order.append(queue.popleft())
        for edge in leaving[order[-1]]:
            waiting[edge.dest] -= 1
            if not waiting[edge.dest]:
                queue.append(edge.dest)
    if stuck := [name for name, count in waiting.items() if count]:
        name, path = stuck[0], dict[str, int]()
        while name not in path:
            path[name] = len(path)
            name = next(edge.source for edge in entering[name] if waiting[edge.source])
        names = [name, *reversed([*path][path[name] :])]
        cycle = " -> ".join(names if len(names) <= MOST_LISTED else [*names[: MOST_LISTED - 2], "...", name])
        raise ConvnetError(f"the edges form a cycle, {cycle}; remove one of them.")
    configs = {layer.name: layer for layer in model.layer}
    return [configs[name] for name in order]


def _common_shape(config: Config, edges: list[Edge]) -> Shape:
    first, slices, declared = edges[0], slices_of(config), declared_channels(config)
    for edge in edges:
        name = edge.config.dest_slice
        wanted = len(slices[name]) if name else declared
        if wanted and edge.shape.channels != wanted:
            whose = f" of the slice '{name}'" if name else ", with the slices'," if slices else ""
            raise ConvnetError(
                f"num_channels{whose} is {wanted}, but {edge.label} gives {edge.shape.channels}; make them equal."
            )
        is_as_large = (edge.frames, *edge.shape[:2]) == (first.frames, *first.shape[:2])
        if not is_as_large or (not declared and edge.shape != first.shape):
            remedy = "change a kernel, stride or padding"
            if is_as_large:
                remedy = "match their channels with a 1x1 convolution, or join them with a layer_slice for each"
            raise ConvnetError(
                f"{first.label} gives {describe_size(first.shape, first.frames)}, but {edge.label} gives "
                f"{describe_size(edge.shape, edge.frames)}; "
                f"edges into one layer are {'joined' if slices else 'summed'}, so {remedy}."
            )
    if "" not in (fed := {edge.config.dest_slice for edge in edges}):
        if unfed := [name for name in slices if name not in fed]:
            raise ConvnetError(f"no edge enters its slice '{unfed[0]}'; add one with that dest_slice, or remove it.")
        if config.num_channels > 0:
            raise ConvnetError("num_channels adds channels beside its slices, but no edge enters those; remove it.")
    return first.shape._replace(channels=declared or first.shape.channels)
