"""Describes a layer of a model: its shape, its slices, its data, and its values in the IR."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.parameters import Parameter
from convnet.ir.values import Shape, Value, describe_size
from convnet.support.errors import ConvnetError, suggestion


@dataclass(eq=False)
class Layer:
    """Describes a layer. The channels of `shape` are those of all its frames, one frame after another.

    `stored` is `shape`, or its flat form for an input that only FC edges read, which then needs no padded channels.
    """

    config: schema.Layer
    shape: Shape
    stored: Shape
    is_output: bool
    incoming: list[Edge] = field(default_factory=list)
    frames: int = 1
    longest: int | None = None  # Only an input that gives the lengths of sequences has it.
    parameters: list[Parameter] = field(default_factory=list)  # They are those of its batch norm, if it has one.
    value: Value = field(init=False)  # It is the layer's result, in the `stored` shape.
    by_frame: Value = field(init=False)  # It is that result as edges read it, with the frames in the batch.
    logits: Value = field(init=False)  # It is the input of the activation.
    data: Value = field(init=False)  # It is an input's data or an output's targets. Other layers have none.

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
        """Returns the parameters of the edges that enter it, and its own."""
        return [*(parameter for edge in self.incoming for parameter in edge.parameters), *self.parameters]

    @property
    def is_input(self) -> bool:
        return not self.incoming

    @property
    def activation(self) -> str:
        return "LINEAR" if self.is_input else enum_name(self.config, "activation")

    @property
    def has_labels(self) -> bool:
        """Returns whether its target is a class index, or one for each frame."""
        scores = (enum_name(self.config, field) for field in ("loss_function", "performance_metric"))
        is_hinged = self.is_output and any(name.startswith("HINGE") for name in scores)
        return self.activation in ("SOFTMAX", "FRAME_SOFTMAX") or is_hinged

    @property
    def has_masks(self) -> bool:
        """Returns whether its target is a class index for each pixel."""
        return self.activation == "PIXEL_SOFTMAX"

    @property
    def has_softmax(self) -> bool:
        return "SOFTMAX" in self.activation

    @property
    def indexed_frames(self) -> int:
        """Returns how many class indices make a sample, where it has any: one, or one for each frame."""
        return self.frames if self.activation == "FRAME_SOFTMAX" or self.config.one_hot else 1

    @property
    def classes(self) -> int:
        """Returns the number of units that an index chooses among, and that class_name fields name."""
        return self.shape.channels if self.has_masks else self.shape.size // self.indexed_frames

    @property
    def indices(self) -> range | None:
        """Returns the range of its data, if that is lengths or classes. An ignored frame has -1, and a pixel 255."""
        if self.longest is not None:
            return range(self.longest + 1)
        if self.activation == "FRAME_SOFTMAX" or self.config.one_hot:
            return range(-1, self.classes)
        return range(self.classes) if self.has_labels or self.has_masks else None

    @property
    def row(self) -> Shape:
        """Returns the shape of a sample's data or targets, after any crop."""
        if self.has_masks:
            return self.shape._replace(channels=1)
        return Shape(1, 1, self.indexed_frames) if self.indices else self.shape

    @property
    def loss_skips_activation(self) -> bool:
        """Returns whether the loss's gradient goes straight to the activation's input, as in Toronto ConvNet."""
        return self.has_softmax or self.activation in ("LINEAR", "LOGISTIC", "RECTIFIED_LINEAR")


def check_settings(config: schema.Layer) -> None:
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
    if layer.has_masks and layer.frames > 1:
        raise ConvnetError(f"a PIXEL_SOFTMAX takes one frame, but it has {layer.frames}; use a softmax edge.")
    if len(config.class_name) not in (0, layer.classes):
        raise ConvnetError(
            f"it has {layer.classes} units but {len(config.class_name)} class_name fields; give one each, or none."
        )
    if config.mask_value and not (layer.has_masks and are_mask_values(config.mask_value, layer.classes)):
        raise ConvnetError(
            'mask_value needs a PIXEL_SOFTMAX, and a distinct value for each class, such as "3" or "#804000".'
        )


def are_mask_values(values: Sequence[str], classes: int) -> bool:
    given = [value for value in values if value]
    are_valid = all(re.fullmatch("0|[1-9][0-9]{0,9}|#[0-9a-f]{6}", value) for value in given)
    return are_valid and len(values) == classes and len(set(given)) == len(given)


def slices_of(config: schema.Layer) -> dict[str, range]:
    """Returns the channels of each slice, in their order. The layer's own channels follow them."""
    slices, start = {}, 0
    for part in sorted(config.layer_slice, key=lambda part: part.name.encode()):
        slices[part.name] = range(start, start + part.num_channels)
        start += part.num_channels
    return slices


def slice_of(config: schema.Layer, name: str) -> range:
    if name not in (slices := slices_of(config)):
        raise ConvnetError(f"layer '{config.name}' has no layer_slice '{name}'. {suggestion(name, slices)}")
    return slices[name]


def declared_channels(config: schema.Layer) -> int:
    """Returns the layer's channels, or 0 if it leaves them to its edges."""
    return max(config.num_channels, 0) + sum(part.num_channels for part in config.layer_slice)
