"""Edits a model's layers and edges to put a segmentation decoder on its backbone. See docs/guides/segmentation.md."""

import copy
import itertools
from collections.abc import Mapping, Sequence

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.feature_maps import Features, features_of
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.new_head import OUTPUT_FIELDS, keep_only, unused_name
from convnet.formats.pbtxt.preprocessing import states_preprocessing, stretch_images
from convnet.formats.pbtxt.schema import OUTPUT
from convnet.formats.pbtxt.writer import set_from
from convnet.support.tasks import SEGMENTATION

DECODER = "decoder"  # The names of a decoder's layers start with this and a dot.
CHANNELS_PER_STRIDE, MAX_CHANNELS = 16, 128
MAX_LAST_STRIDE = 6  # A decoder doubles its maps until their stride is at most this.
MAX_STEP = 3  # It also adds a level between feature maps whose sides differ by more than this factor.
HIDDEN_LAYER = {"activation": "RECTIFIED_LINEAR", "batch_normalize": True, "bn_form": "STANDARD", "bn_f": 0.9}
# A batch norm follows these edges, so small initial weights would only raise their effective learning rate.
HIDDEN_EDGE = {"initialization": "KAIMING_NORMAL", "init_wt": None, "has_no_bias": True, "bias_optimizer": None}

Size = tuple[int, int]


def with_decoder(network: Network, count: int, names: Sequence[str], edge_fields: Mapping[str, object]) -> Network:
    """Returns a copy with a PIXEL_SOFTMAX for `count` classes, at the input's size, in place of the old head.

    The new edges with weights get `edge_fields`, and so start untrained. Layers that the decoder does not need are left
    out. Images are stretched to the input, because a crop would leave their borders without a prediction.
    """
    features, model = features_of(network), copy.deepcopy(network.model)
    keep_only(model, {layer.name for layer in network.behind([features.tokens or features.maps[0]])})
    image = next(layer for layer in model.layer if layer.name == features.image.name)
    if states_preprocessing(image):  # A preprocessing that is not stated stays so, because that has a meaning.
        stretch_images(image.preprocessing)
    decoder, size = _Decoder(model, edge_fields), features.image.shape[:2]
    (own_size, x), *finer = _levels(features, decoder.patch_grid(features) if features.tokens else "")
    if finer:
        x = decoder.conv("top", x, _channels(size, finer[0][0]), 1)
    for number, (own_size, skip) in enumerate(finer):
        parts = [decoder.layer(f"{number}.resized", x, {"resize": {"size": own_size}})]
        if skip:
            parts.append(decoder.conv(f"{number}.lateral", skip, _channels(size, own_size), 1))
        x = decoder.layer(f"{number}.sum", parts, {"edge_type": "IDENTITY"}) if skip else parts[0]
        x = decoder.conv(f"{number}.conv", x, _channels(size, finer[min(number + 1, len(finer) - 1)][0]), 3)
    scores = {"edge_type": "CONV_ONETOONE", "initialization": "DENSE_GAUSSIAN_SQRT_FAN_IN", **edge_fields}
    x = decoder.layer("scores", x, scores, num_channels=count)
    output = unused_name(model, OUTPUT)
    if own_size == size:
        model.layer[-1].name = model.edge[-1].dest = output
    else:
        model.layer.add(name=output)
        set_from(model.edge.add(), {"source": x, "dest": output, "resize": {"size": size}})
    set_from(model.layer[-1], OUTPUT_FIELDS[SEGMENTATION] | {"class_name": names})
    return Network(model)


class _Decoder:
    """Adds layers to a model. Each method returns the new layer's name."""

    def __init__(self, model: schema.Model, edge_fields: Mapping[str, object]) -> None:
        self._model, self._edge_fields = model, edge_fields

    def layer(self, name: str, sources: str | Sequence[str], edge: Mapping[str, object], **fields: object) -> str:
        name = unused_name(self._model, f"{DECODER}.{name}")
        set_from(self._model.layer.add(), {"name": name, **fields})
        for source in [sources] if isinstance(sources, str) else sources:
            set_from(self._model.edge.add(), {"source": source, "dest": name, **edge})
        return name

    def conv(self, name: str, source: str, channels: int, side: int) -> str:
        edge = {"edge_type": "CONVOLUTIONAL", "kernel_size": side, "padding": side // 2}
        learning = dict.fromkeys(("gamma_optimizer", "beta_optimizer"), self._edge_fields.get("bias_optimizer"))
        fields = {"num_channels": channels, **HIDDEN_LAYER, **learning}
        return self.layer(name, source, {**edge, **self._edge_fields, **HIDDEN_EDGE}, **fields)

    def patch_grid(self, features: Features) -> str:
        """Lays a transformer's patch tokens out as an image. Its class token and registers come before them."""
        assert features.tokens
        (height, width, _), (rows, columns, channels) = features.maps[0].shape, features.tokens.shape
        x, prefix = features.tokens.name, rows * columns - height * width
        if prefix:
            x = self.layer("patches", x, {"slice": {"start": [0, prefix, 0] if rows > 1 else [0, 0, prefix]}})
        return self.layer("grid", x, {"reshape": {"shape": [channels, height, width]}})


def _levels(features: Features, patch_grid: str) -> list[tuple[Size, str]]:
    """Returns the size of each of the decoder's levels from the coarsest on, and the layer that it reads, if any."""
    levels = [(layer.shape[:2], layer.name) for layer in features.maps]
    levels[0] = levels[0][0], patch_grid or levels[0][1]
    filled = []
    for (size, name), (finer, is_read) in itertools.pairwise([*levels, (features.image.shape[:2], "")]):
        filled.append((size, name))
        while finer[0] * finer[1] > size[0] * size[1] * (MAX_STEP if is_read else MAX_LAST_STRIDE) ** 2:
            filled.append((size := (2 * size[0], 2 * size[1]), ""))
    return filled


def _channels(image: Size, level: Size) -> int:
    stride = max(round(image[0] / level[0]), 1)
    return min(CHANNELS_PER_STRIDE << (stride - 1).bit_length(), MAX_CHANNELS)
