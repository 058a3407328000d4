"""A layer: its shape, its slices and its batch norm's parameters."""

import math
from collections import Counter
from dataclasses import dataclass, field

from convnet.formats.pbtxt.edges.base import Edge, Shape, describe_size
from convnet.formats.pbtxt.schema import Config, enum_name
from convnet.ir.parameters import Parameter
from convnet.support.errors import ConvnetError, suggestion


@dataclass(eq=False)
class Layer:
    """The channels of `shape` are those of all its frames, one frame after another.

    `stored` is `shape`, or its flat form for an input that only FC edges read, which then needs no padding.
    """

    config: Config
    shape: Shape
    stored: Shape
    is_output: bool
    incoming: list[Edge] = field(default_factory=list)
    frames: int = 1
    longest: int | None = None  # for an input that gives the lengths of sequences
    parameters: list[Parameter] = field(init=False)  # gamma, beta, and the running mean and spread; or none

    def __post_init__(self) -> None:
        spread = "running_variance" if self.has_standard_norm else "running_deviation"
        roles = ("gamma", "beta", "running_mean", spread) if self.config.batch_normalize else ()
        self.parameters = [Parameter(self.config, role, (1, 1, 1, self.frame.channels)) for role in roles]

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def label(self) -> str:
        return f"layer '{self.name}'"

    @property
    def frame(self) -> Shape:
        return self.shape._replace(channels=self.shape.channels // self.frames)

    @property
    def stored_frames(self) -> int:
        return self.frames if self.stored == self.shape else 1

    @property
    def size_in_words(self) -> str:
        return describe_size(self.frame, self.frames)

    @property
    def all_parameters(self) -> list[Parameter]:
        """Those of the edges that enter it, and its own."""
        return [*(parameter for edge in self.incoming for parameter in edge.parameters), *self.parameters]

    @property
    def is_input(self) -> bool:
        return not self.incoming

    @property
    def activation(self) -> str:
        return "LINEAR" if self.is_input else enum_name(self.config, "activation")

    @property
    def has_labels(self) -> bool:
        """Whether its target is a class index, or one for each frame."""
        scores = (enum_name(self.config, field) for field in ("loss_function", "performance_metric"))
        is_hinged = self.is_output and any(name.startswith("HINGE") for name in scores)
        return self.activation in ("SOFTMAX", "FRAME_SOFTMAX") or is_hinged

    @property
    def has_softmax(self) -> bool:
        return "SOFTMAX" in self.activation

    @property
    def indexed_frames(self) -> int:
        """How many class indices make a case, where it has any: one, or one for each frame."""
        return self.frames if self.activation == "FRAME_SOFTMAX" or self.config.one_hot else 1

    @property
    def classes(self) -> int:
        """The units that an index chooses among, and that class_name fields name."""
        return self.shape.size // self.indexed_frames

    @property
    def indices(self) -> range | None:
        """What its data may hold, if that is whole numbers: classes, where a frame may have none; or lengths."""
        if self.longest is not None:
            return range(self.longest + 1)
        if self.activation == "FRAME_SOFTMAX" or self.config.one_hot:
            return range(-1, self.classes)
        return range(self.classes) if self.has_labels else None

    @property
    def row(self) -> Shape:
        """Of a case's data or targets, once they are cut."""
        return Shape(1, 1, self.indexed_frames) if self.indices else self.shape

    @property
    def has_standard_norm(self) -> bool:
        return enum_name(self.config, "bn_form") == "STANDARD"


def check_settings(config: Config) -> None:
    if config.dropprob < 0 or (config.dropprob >= 1 and not config.gaussian_dropout):
        raise ConvnetError(f"dropprob is {config.dropprob:g}; it must be at least 0, and below 1.")
    if not 0 <= config.bn_f <= 1:
        raise ConvnetError(f"bn_f is {config.bn_f:g}; it must be from 0 to 1.")
    for name in ("bn_epsilon", "leaky_slope"):
        if not 0 <= getattr(config, name) < math.inf:
            raise ConvnetError(f"{name} is {getattr(config, name):g}; it must be 0 or more.")
    names = Counter(part.name for part in config.layer_slice)
    for part in config.layer_slice:
        if not part.name or names[part.name] > 1:
            raise ConvnetError(f"each layer_slice needs a name of its own; rename '{part.name}'.")
        if part.num_channels < 1:
            raise ConvnetError(f"its layer_slice '{part.name}' needs num_channels.")


def check_indices(layer: Layer) -> None:
    config = layer.config
    if config.one_hot and not (layer.is_input and layer.shape[:2] == (1, 1)):
        raise ConvnetError("only an input layer of 1x1 pixels can be one_hot; remove that.")
    if len(config.class_name) not in (0, layer.classes):
        raise ConvnetError(
            f"it has {layer.classes} units but {len(config.class_name)} class_name fields; give one each, or none."
        )


def slices_of(config: Config) -> dict[str, range]:
    """The channels of each slice, in their order. The layer's own follow them."""
    slices, start = {}, 0
    for part in sorted(config.layer_slice, key=lambda part: part.name.encode()):
        slices[part.name] = range(start, start + part.num_channels)
        start += part.num_channels
    return slices


def slice_of(config: Config, name: str) -> range:
    if name not in (slices := slices_of(config)):
        raise ConvnetError(f"layer '{config.name}' has no layer_slice '{name}'. {suggestion(name, slices)}")
    return slices[name]


def declared_channels(config: Config) -> int:
    """0 leaves them to the edges."""
    return max(config.num_channels, 0) + sum(part.num_channels for part in config.layer_slice)
