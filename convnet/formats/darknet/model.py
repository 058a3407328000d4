"""Imports a Darknet classifier from a .cfg and its .weights. See docs/guides/importing.md."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from convnet.formats.darknet.cfg import MAX_INTEGER, Section, read_sections
from convnet.formats.darknet.weights import WeightsFile
from convnet.formats.draft import Draft, Imported
from convnet.formats.pbtxt import limits
from convnet.formats.pbtxt.edges import fraction_for
from convnet.formats.pbtxt.freezing import freeze
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError, concerning, suggestion
from convnet.support.notices import warn

PREPROCESSING = {"fit": "LETTERBOX", "interpolation": "CORNER_BILINEAR"}
DIVISOR_FLOOR = 1e-6
ACTIVATIONS: dict[str, dict[str, Any]] = {
    **{
        name: {"activation": name}
        for name in ("relu", "logistic", "loggy", "tanh", "ramp", "elu", "selu", "lhtan", "plse", "stair")
    },
    "hardtan": {"activation": "HARD_TANH"},
    "leaky": {"activation": "LEAKY_RELU", "leaky_slope": 0.1},
    "relie": {"activation": "LEAKY_RELU", "leaky_slope": 0.01},
}
# Darknet ignores these activations and keys, but they change the result in the forks that they come from.
FORK_ACTIVATIONS = ("mish", "hard_mish", "swish", "gelu", "relu6", "revleaky", "normalize_channels")
FORK_KEYS = """dilation stride_x stride_y antialiasing maxpool_depth groups group_id share_index weights_type sway
    rotate stretch stretch_sway coordconv deform""".split()  # noqa: SIM905
TRAINING_KEYS = """learning_rate dontsave smooth flip angle saturation exposure shift noloss type scale ratio noobj
    thresh""".split()  # noqa: SIM905
SHORT_NAMES = {"convolutional": "conv", "normalization": "lrn"}


def read_darknet(cfg: Path, weights: Path | None = None, input_size: tuple[int, int] | None = None) -> Imported:
    """Returns the network and its weights, which by default are in the .weights file of the same name."""
    net, *sections = read_sections(cfg)
    if weights is None:
        weights = cfg.with_suffix(".weights")
        if not weights.exists():
            raise ConvnetError(f"there is no {weights.name} beside {cfg}; name the weights with --weights.")
    file, draft = WeightsFile(weights), Draft(cfg.stem)
    # A dry run counts the weights, so that a file of the wrong length is refused before anything is allocated.
    if not any(_build(Draft(cfg.stem), file, net, sections, input_size).results):
        raise ConvnetError(f"{cfg} has no layers; is the file whole?")
    file.load(cfg)
    layers = _build(draft, file, net, sections, input_size)
    for section in (net, *sections):
        for note in section.notes:
            warn(note)
    with concerning(weights):
        output = next(layer for layer in reversed(layers.results) if layer)
        imported = draft.finish(output, {layer: (draft.shapes[layer].size,) for layer in layers.vectors})
    imported.weights.origin = weights
    return imported


def _build(
    draft: Draft, file: WeightsFile, net: Section, sections: list[Section], input_size: tuple[int, int] | None
) -> "_Layers":
    with concerning(f"{net.location}: [net]"):
        layers = _Layers(draft, file, net, input_size)
    for number, section in enumerate(sections):
        with concerning(f"{section.location}: [{section.kind}], layer {number}"):
            layers.add(section)
    return layers


class _Layers:
    """Converts sections to layers. Each kind's method takes a name and the section, and returns its last layer."""

    def __init__(self, draft: Draft, file: WeightsFile, net: Section, input_size: tuple[int, int] | None) -> None:
        self._draft, self._file = draft, file
        self.results: list[str | None] = []  # The last layer of each section. A cost has none.
        self.vectors: set[str] = set()  # The layers to which Darknet gives no height and width.
        if "inputs" in net and not any(net.integer(key, 0, 0) for key in ("height", "width", "channels")):
            if input_size:
                raise ConvnetError("its input is a flat vector, which has no size to replace; remove --input-size.")
            self._input = draft.input("input", Shape(1, 1, net.integer("inputs")))
            self.vectors.add(self._input)
        else:
            shape = Shape(*(input_size or (net.integer("height"), net.integer("width"))), net.integer("channels"))
            self._input = draft.input("input", shape, preprocessing=PREPROCESSING if shape.channels in (1, 3) else None)
        self._methods: dict[str, Callable[[str, Section], str | None]] = {
            "convolutional": self._convolutional,
            "connected": self._connected,
            "local": self._local,
            "batchnorm": self._batchnorm,
            "activation": lambda name, section: self._activate(name, section, self._previous(), "linear"),
            "maxpool": self._maxpool,
            "avgpool": lambda name, _: draft.layer("average_pool", name, self._image()),
            "crop": self._crop,
            "dropout": self._dropout,
            "softmax": self._softmax,
            "cost": lambda *_: None,
            "shortcut": self._shortcut,
            "route": self._route,
            "normalization": self._normalization,
        }

    def add(self, section: Section) -> None:
        if section.kind not in self._methods:
            raise ConvnetError(f"it is not supported. A classifier's sections are: {', '.join(self._methods)}.")
        number, skips_weights = len(self.results), section.flag("dontload")
        if skips_weights and section.kind in ("convolutional", "connected", "local", "batchnorm"):
            raise ConvnetError(
                f"{section.quote('dontload')} leaves it untrained, which is not supported; for a new head, import the "
                "original network with --classes."
            )
        name = f"{SHORT_NAMES.get(section.kind, section.kind)}{number}"
        self.results.append(result := self._methods[section.kind](name, section))
        limits.check_count("layer", len(self._draft.shapes))
        if result:
            self._draft.alias(result, name)
            self._draft.alias(result, str(number))
        if section.flag("stopbackward"):
            freeze(self._draft.builder.model, {layer.name for layer in self._draft.builder.model.layer})
        for key in section.unread_keys():
            if key in FORK_KEYS and section.word(key) != ("1" if key in ("dilation", "groups") else "0"):
                raise ConvnetError(f"{section.quote(key)} belongs to a fork of Darknet, and is not supported.")
            if meant := section.intended_key(key):
                raise ConvnetError(f"Darknet would ignore {section.quote(key)}; write '{meant}', or remove the line.")
            if key not in (*TRAINING_KEYS, "dontloadscales"):
                section.note(f"{section.quote(key)} is ignored in [{section.kind}], as it is by Darknet.")

    def _convolutional(self, name: str, section: Section) -> str:
        x, count, size, groups = self._image(), *(section.integer(key, 1) for key in ("filters", "size", "groups"))
        padding, channels = section.integer("padding", 0, 0), self._draft.shapes[x].channels
        for key in ("binary", "xnor", *["flipped"] * (groups > 1)):
            if section.flag(key):
                raise ConvnetError(f"{section.quote(key)} is not supported{' with groups' * (key == 'flipped')}.")
        if channels % groups or count % groups:
            raise ConvnetError(f"{section.quote('groups')} must divide its {channels} channels and {count} filters.")
        bias, statistics = self._file.take(count), self._statistics(section, count)
        if section.flag("flipped"):
            filters = self._file.take(channels, size, size, count).transpose(3, 0, 1, 2)
        else:
            filters = self._file.take(count, channels // groups, size, size)
        fields = {"stride": section.integer("stride", 1), "padding": size // 2 if section.flag("pad") else padding}
        fields |= {"groups": groups} if groups > 1 else {}
        x = self._draft.conv(f"{name}.product", x, filters, None if statistics else bias, **fields)
        return self._activate(name, section, self._normalize(f"{name}.norm", x, bias, statistics))

    def _connected(self, name: str, section: Section) -> str:
        x, count, take = self._previous(), section.integer("output", 1), self._file.take
        bias, inputs = take(count), self._draft.shapes[x].size
        matrix = take(inputs, count).T if self._file.has_transposed_matrices else take(count, inputs)
        statistics = self._statistics(section, count)
        x = self._draft.fc(f"{name}.product", x, matrix, None if statistics else bias)
        return self._activate(name, section, self._normalize(f"{name}.norm", x, bias, statistics))

    def _local(self, name: str, section: Section) -> str:
        x, count, size, stride = self._image(), *(section.integer(key, 1) for key in ("filters", "size", "stride"))
        (height, width, channels), pad = self._draft.shapes[x], section.integer("pad", 0, 0)
        if pad and size != 2 * pad + 1:
            raise ConvnetError(f"{section.quote('pad')} needs size={2 * pad + 1}; Darknet itself breaks on any other.")
        rows, columns = ((extent + 2 * pad - size) // stride + 1 for extent in (height, width))
        if min(rows, columns) < 1:
            raise ConvnetError(f"{section.quote('size')} does not fit a {height}x{width} image.")
        bias = self._file.take(count, rows, columns)
        filters = self._file.take(rows, columns, count, channels, size, size)
        fields = {"edge_type": "LOCAL", "stride": stride, "padding": pad}
        y = self._draft.layer("conv", f"{name}.product", x, count, size, **fields)
        self._draft.arrays[f"{x}:{y}:weight"] = filters.transpose(2, 4, 5, 0, 1, 3).reshape(count, size, size, -1)
        self._draft.arrays[f"{x}:{y}:bias"] = bias.transpose(1, 2, 0)[None]
        return self._activate(name, section, y)

    def _batchnorm(self, name: str, _: Section) -> str:
        channels = self._draft.shapes[x := self._image()].channels
        return self._normalize(name, x, np.broadcast_to(0, channels), list(self._file.take(3, channels)))

    def _maxpool(self, name: str, section: Section) -> str:
        size = section.integer("size", stride := section.integer("stride", 1))
        before = (padding := section.integer("padding", size - 1, 0)) // 2
        ends = dict.fromkeys(("padding_bottom", "padding_right"), padding - before) if padding % 2 else {}
        return self._draft.layer("max_pool", name, self._image(), size, stride=stride, padding=before or None, **ends)

    def _crop(self, name: str, section: Section) -> str:
        x, kept = self._image(), []
        for key, extent in zip(("crop_height", "crop_width"), self._draft.shapes[x], strict=False):
            if (size := section.integer(key, 1)) > extent:
                raise ConvnetError(f"{section.quote(key)} is more than its input's {extent}.")
            kept.append(range((extent - size) // 2, (extent + size) // 2))
        x = self._draft.select(f"{name}.centre", x, range(self._draft.shapes[x].channels), *kept)
        return x if section.flag("noadjust") else self._draft.scale(name, x, 2, -1)

    def _dropout(self, name: str, section: Section) -> str:
        if not 0 <= np.float32(probability := section.real("probability", 0.5)) < 1:
            raise ConvnetError(f"{section.quote('probability')} must be at least 0, and below 1.")
        return self._like(self._previous(), self._draft.layer("dropout", name, self._previous(), probability))

    def _softmax(self, name: str, section: Section) -> str:
        draft, x, groups = self._draft, self._previous(), section.integer("groups", 1)
        if "tree" in section or section.flag("spatial"):
            raise ConvnetError(f"{section.quote('tree' if 'tree' in section else 'spatial')} is not supported.")
        if (temperature := section.real("temperature", 1)) != 1:
            if abs(temperature) < 1 / MAX_INTEGER:
                raise ConvnetError(f"{section.quote('temperature')} is too near 0 to divide by.")
            x = draft.scale(f"{name}.tempered", x, 1 / temperature)
        if groups == 1:
            return self._as_vector(draft.activation(name, x, "SOFTMAX"))
        if draft.shapes[x].size % groups:
            raise ConvnetError(f"{section.quote('groups')} must divide its {draft.shapes[x].size} inputs.")
        shape = draft.shapes[x]
        x = draft.reshape(f"{name}.groups", x, Shape(shape.size // groups, 1, groups))
        return self._as_vector(draft.reshape(name, draft.softmax(f"{name}.grouped", x, 1), shape))

    def _shortcut(self, name: str, section: Section) -> str:
        draft, x = self._draft, self._image()
        other = self._image(self._referred(section, "from", section.integer("from", None, -MAX_INTEGER)))
        own, theirs = draft.shapes[x], draft.shapes[other]
        down, up = theirs.width // own.width, own.width // theirs.width
        if (down, up) != (theirs.height // own.height, own.height // theirs.height):
            raise ConvnetError(f"it cannot add {theirs} to {own}; heights and widths must be in the same ratio.")
        # The two overlap in the channels that both have, and in the pixels of the smaller image, which are evenly
        # spaced in the larger one.
        channels, counts = range(min(own.channels, theirs.channels)), (own if down else theirs)[:2]
        own_step, their_step = (1, down) if down else (up, 1)

        def term(role: str, layer: str, step: int, factor: float) -> str:
            """Returns a layer of the result's shape with `factor` times the overlap, and zeros elsewhere."""
            pixels = (range(0, step * count, step) for count in counts)
            layer = draft.select(f"{name}.{role}_overlap", layer, channels, *pixels)
            layer = draft.scale(f"{name}.{role}", layer, factor)
            if draft.shapes[layer] == own:
                return layer
            spare = (extent - own_step * (count - 1) - 1 for extent, count in zip(own, counts, strict=False))
            after, interior = [own.channels - len(channels), *spare], [0, own_step - 1, own_step - 1]
            return draft.op(f"{name}.{role}_padded", layer, "pad", after=after, interior=interior if up > 1 else None)

        alpha, terms = section.real("alpha", 1), [term("beta", other, their_step, section.real("beta", 1))]
        if Shape(*counts, len(channels)) == own:
            x = draft.scale(f"{name}.alpha", x, alpha)
        elif alpha != 1:  # Darknet scales only the overlap.
            terms.append(term("alpha", x, own_step, alpha - 1))
        x = draft.layer("add", f"{name}.sum", [x, *terms])
        return self._activate(name, section, x, "linear")

    def _route(self, name: str, section: Section) -> str:
        draft, parts = self._draft, [self._referred(section, "layers", n) for n in section.integers("layers")]
        if len(parts) == 1:
            return self._like(parts[0], draft.layer("add", name, parts))
        if len({draft.shapes[part][:2] for part in parts}) == 1 and self.vectors.isdisjoint(parts):
            return draft.layer("concat", name, parts)
        parts = [draft.reshape(f"{name}.flat{i}", x, Shape(1, 1, draft.shapes[x].size)) for i, x in enumerate(parts)]
        return self._as_vector(draft.layer("concat", name, parts))

    def _normalization(self, name: str, section: Section) -> str:
        """Computes x * (kappa + alpha * sum)^-beta, which is kappa^-beta times a response norm.

        An even window has its extra channel on the other side in Darknet, so the channels are reversed around it.
        """
        draft, x = self._draft, self._image()
        height, width, channels = draft.shapes[x]
        size = min(section.integer("size", 5), 2 * channels - 1)
        alpha, beta, kappa = section.real("alpha", 0.0001), section.real("beta", 0.75), section.real("kappa", 1)
        if kappa <= 0:
            raise ConvnetError(f"{section.quote('kappa')} is not supported; it must be above 0.")
        indices = range(channels)[:: 1 if size % 2 else -1], range(height), range(width)
        x = draft.select(f"{name}.reversed", x, *indices)
        fields = {"add_scale": alpha / kappa, "frac_of_filters_response_norm": fraction_for(size, channels)}
        x = draft.layer("response_norm", f"{name}.norm", x, 1, beta=beta, **fields)
        x = draft.select(f"{name}.restored", x, *indices)
        with np.errstate(over="ignore"):
            return draft.scale(name, x, np.power(kappa, -beta))

    def _statistics(self, section: Section, count: int) -> list[np.ndarray]:
        """Returns the scale, mean and variance of the section's batch norm, or nothing if it has none."""
        if not section.flag("batch_normalize"):
            return []
        if section.flag("dontloadscales"):
            return [np.broadcast_to(value, count) for value in (1, 0, 0)]
        return list(self._file.take(3, count))

    def _normalize(self, name: str, x: str, bias: np.ndarray, statistics: list[np.ndarray]) -> str:
        if not statistics:
            return x
        scale, mean, variance = statistics
        with np.errstate(invalid="ignore"):  # The draft refuses the NaN of a negative variance.
            divisor = np.sqrt(variance) + DIVISOR_FLOOR if self._file.is_loaded else variance
        return self._draft.batch_norm(name, x, (scale, bias, mean, divisor), bn_form="ORIGINAL")

    def _activate(self, name: str, section: Section, x: str, default: str = "logistic") -> str:
        if (word := section.word("activation", default)) == "linear":
            return x
        if word.startswith(FORK_ACTIVATIONS):
            raise ConvnetError(f"{section.quote('activation')} belongs to a fork of Darknet, and is not supported.")
        if word not in ACTIVATIONS:
            raise ConvnetError(
                f"{section.quote('activation')} is unknown, and Darknet would silently use relu. Write the activation "
                "that the weights were trained with, in lower case and with no comment after it. "
                + suggestion(re.split("[#;]", word)[0], ["linear", *ACTIVATIONS])
            )
        return self._like(x, self._draft.activation(name, x, **ACTIVATIONS[word]))

    def _previous(self) -> str:
        if not (layer := self.results[-1] if self.results else self._input):
            raise ConvnetError("it follows a [cost], which has no output; remove that.")
        return layer

    def _image(self, layer: str | None = None) -> str:
        if (layer := layer or self._previous()) in self.vectors:
            raise ConvnetError(f"it needs an image, but '{layer}' is a flat vector.")
        return layer

    def _referred(self, section: Section, key: str, number: int) -> str:
        if not -len(self.results) <= number < len(self.results) or not (layer := self.results[number]):
            raise ConvnetError(f"in {section.quote(key)}, {number} is no earlier layer with an output; correct it.")
        return layer

    def _as_vector(self, layer: str) -> str:
        self.vectors.add(layer)
        return layer

    def _like(self, source: str, layer: str) -> str:
        return self._as_vector(layer) if source in self.vectors else layer
