"""Finds the layers of a backbone that still have the layout of its image, from its graph alone."""

from collections.abc import Sequence
from typing import NamedTuple

from convnet.formats.pbtxt.heads import find_head, is_trained
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError

REARRANGING_KINDS = ("FC", "RESHAPE", "TRANSPOSE", "MATMUL", "ATTENTION", "CONSTANT", "REFRAME")
MAX_AREA_RATIO = 0.5  # A map with at most this fraction of the pixels of a stride's first map starts the next stride.
MAX_PREFIX_TOKENS = 16  # the class token, the distillation token and the registers


class Features(NamedTuple):
    """Holds the last of the `maps` at each stride, from the coarsest on, and the `image` that they come from.

    If a transformer follows the coarsest map, `tokens` is its last layer with a token for each of that map's pixels.
    """

    image: Layer
    maps: list[Layer]
    tokens: Layer | None


def features_of(network: Network) -> Features:
    layers = network.behind([network.last_output])
    image, *others = network.inputs_behind([network.last_output])
    if others or image.frames > 1 or min(image.shape[:2]) < 2:
        raise ConvnetError(
            f"a decoder needs a network with one image as its input, but {image.label} is no such input."
        )
    scores = _score_layers(network)
    if not (maps := [layer for layer in _maps_among(layers) if layer not in scores and not layer.is_input]):
        raise ConvnetError("the network has no feature map to put a decoder on; choose one with convolutions.")
    leading = network.behind([maps[-1]])
    tokens = _tokens_after(maps[-1], [layer for layer in layers if layer not in leading and layer not in scores])
    strides, cuts = _by_stride([layer for layer in maps if layer in leading]), _cuts(leading)
    chosen = [next((layer for layer in reversed(own) if layer in cuts), own[-1]) for own in strides]
    return Features(image, chosen[::-1], tokens)


def _score_layers(network: Network) -> list[Layer]:
    """Returns the layers of the old head, which may be a classifier's, a detector's or a segmentation's."""
    if head := find_head(network):
        return head.layers
    output = network.last_output
    is_plain = output.activation in ("LINEAR", "LOGISTIC") and not output.parameters
    return [output] if is_plain and len(output.incoming) == 1 and is_trained(output.incoming[0]) else []


def _maps_among(layers: Sequence[Layer]) -> list[Layer]:
    """Returns the layers with several pixels that come from a map without rearrangement, or have a map's shape."""
    maps: dict[str, Layer] = {}
    for layer in layers:
        follows = any(edge.config.source in maps and edge.kind not in REARRANGING_KINDS for edge in layer.incoming)
        is_restored = not follows and any(layer.shape[:2] == own.shape[:2] for own in maps.values())
        if _area(layer) > 1 and layer.frames == 1 and (layer.is_input or follows or is_restored):
            maps[layer.name] = layer
    return [layer for layer in maps.values() if not any(edge.kind == "PAD" for edge in layer.incoming)]


def _by_stride(maps: Sequence[Layer]) -> list[list[Layer]]:
    """Groups maps, from the finest stride to that of the last map."""
    groups: list[list[Layer]] = []
    for layer in sorted((layer for layer in maps if _area(layer) >= _area(maps[-1])), key=lambda own: -_area(own)):
        if not groups or _area(layer) <= MAX_AREA_RATIO * _area(groups[-1][0]):
            groups.append([])
        groups[-1].append(layer)
    return [sorted(group, key=maps.index) for group in groups]


def _cuts(layers: Sequence[Layer]) -> set[Layer]:
    """Returns the layers that no edge bypasses, such as the outputs of residual blocks."""
    positions = {layer.name: at for at, layer in enumerate(layers)}
    cuts, first_read = set(), len(layers)
    for at, layer in reversed(list(enumerate(layers))):
        if first_read >= at:
            cuts.add(layer)
        first_read = min([first_read, *(positions[edge.config.source] for edge in layer.incoming)])
    return cuts


def _tokens_after(patches: Layer, later: Sequence[Layer]) -> Layer | None:
    if not (attentions := [layer for layer in later if any(e.kind in ("ATTENTION", "MATMUL") for e in layer.incoming)]):
        return None
    for layer in reversed(later):
        is_sequence = 1 in layer.shape[:2] and 0 <= _area(layer) - _area(patches) <= MAX_PREFIX_TOKENS
        if is_sequence and any(layer.shape == own.shape for own in attentions):
            return layer
    if all(_area(layer) == 1 for layer in attentions):  # It is only a pool.
        return None
    raise ConvnetError(
        f"the tokens of {attentions[-1].label} are not the pixels of {patches.label}, so a decoder cannot lay them out "
        "as an image; choose a convolutional network or a plain vision transformer."
    )


def _area(layer: Layer) -> int:
    return layer.shape.height * layer.shape.width
