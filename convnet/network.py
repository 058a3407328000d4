"""A model's layers and edges, checked, in order, and with every shape known. Needs no device."""

from collections import Counter, deque
from dataclasses import dataclass, field

from convnet.config.schema import Config, enum_name
from convnet.edges import EDGE_TYPES
from convnet.edges.base import Edge, Shape
from convnet.errors import ConvnetError, concerning, suggestion
from convnet.parameters import Parameter


@dataclass(eq=False)
class Layer:
    """`stored` is `shape`, or its flat form for an input that only FC edges read, which then needs no padding."""

    config: Config
    shape: Shape
    stored: Shape
    is_output: bool
    incoming: list[Edge] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def label(self) -> str:
        return f"layer '{self.name}'"

    @property
    def is_input(self) -> bool:
        return not self.incoming

    @property
    def activation(self) -> str:
        return "LINEAR" if self.is_input else enum_name(self.config, "activation")

    @property
    def has_labels(self) -> bool:
        """Whether its target is a class index."""
        return self.activation == "SOFTMAX"


class Network:
    """`layers` is in the original's breadth-first order, which is also that of the logs' columns."""

    def __init__(self, model: Config) -> None:
        self.model = model
        self.layers: dict[str, Layer] = {}
        _check_names(model)
        entering: dict[str, list[Config]] = {layer.name: [] for layer in model.layer}
        leaving: dict[str, list[Config]] = {layer.name: [] for layer in model.layer}
        for edge in model.edge:
            entering[edge.dest].append(edge)
            leaving[edge.source].append(edge)
        for config in _breadth_first(model, entering, leaving):
            self.layers[config.name] = self._resolve(config, entering[config.name], leaving[config.name])
        self.inputs = [layer for layer in self.layers.values() if layer.is_input]
        self.outputs = [layer for layer in self.layers.values() if layer.is_output]
        self.edges = [edge for layer in self.layers.values() for edge in layer.incoming]
        self.parameters: list[Parameter] = [parameter for edge in self.edges for parameter in edge.parameters]
        if twice := _repeated([parameter.name for parameter in self.parameters]):
            raise ConvnetError(f"two edges would both be saved as '{twice}'; remove one.")
        for layer in self.layers.values():
            self.data_owner(layer)

    def layer(self, name: str) -> Layer:
        if name not in self.layers:
            raise ConvnetError(f"the model has no layer '{name}'. {suggestion(name, self.layers)}")
        return self.layers[name]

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
        edges = []
        for edge in entering:
            with concerning(f"edge '{edge.source}:{edge.dest}'"):
                edges.append(_edge_type(edge)(edge, self.layers[edge.source].stored, max(config.num_channels, 0)))
        with concerning(f"layer '{config.name}'"):
            if not entering and not leaving:
                raise ConvnetError("no edge enters or leaves it; connect it, or remove it.")
            if not 0 <= config.dropprob < 1:
                raise ConvnetError(f"dropprob is {config.dropprob:g}; it must be at least 0, and below 1.")
            shape = _common_shape(config, edges) if edges else self._input_shape(config)
        is_flat = not edges and not any(_edge_type(edge).needs_geometry for edge in leaving)
        return Layer(config, shape, Shape(1, 1, shape.size) if is_flat else shape, not leaving, edges)

    def _input_shape(self, config: Config) -> Shape:
        height, width = (
            size if size > 0 else self.model.patch_size for size in (config.image_size_y, config.image_size_x)
        )
        if min(height, width, config.num_channels) < 1:
            raise ConvnetError(
                "no edge enters it, so as an input it needs positive num_channels, image_size_y and image_size_x."
            )
        return Shape(height, width, config.num_channels)


def _edge_type(config: Config) -> type[Edge]:
    return EDGE_TYPES[enum_name(config, "edge_type")]


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _check_names(model: Config) -> None:
    names = [layer.name for layer in model.layer]
    if not model.edge:
        raise ConvnetError("the model has no edges; it needs at least two layers and an edge between them.")
    if "" in names:
        raise ConvnetError(f"layer number {names.index('') + 1} has an empty name; give it one.")
    if twice := _repeated(names):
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
        path = stuck[:1]
        while path.count(path[-1]) < 2:
            path.append(next(edge.source for edge in entering[path[-1]] if waiting[edge.source]))
        cycle = " -> ".join(reversed(path[path.index(path[-1]) :]))
        raise ConvnetError(f"the edges form a cycle, {cycle}; remove one of them.")
    configs = {layer.name: layer for layer in model.layer}
    return [configs[name] for name in order]


def _common_shape(config: Config, edges: list[Edge]) -> Shape:
    first = edges[0]
    for edge in edges:
        if config.num_channels and edge.shape.channels != config.num_channels:
            raise ConvnetError(
                f"num_channels is {config.num_channels}, but {edge.label} gives {edge.shape.channels}; make them equal."
            )
        if edge.shape != first.shape:
            raise ConvnetError(
                f"{first.label} gives {first.shape}, but {edge.label} gives {edge.shape}; "
                "edges into one layer are summed, so change a kernel, stride or padding."
            )
    return first.shape
