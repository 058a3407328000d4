"""Checks the augmentation that a training dataset asks for, and works out what the device applies to each input."""

from collections.abc import Mapping

from convnet.data.images.box_rows import BoxRows
from convnet.data.streams.alignment import is_map_beside
from convnet.data.streams.stream import Stream
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import SAMPLE_AUGMENTATION, enum_name
from convnet.support.errors import ConvnetError, concerning
from convnet.support.seeds import key_for
from cudamat.ops.augmentation import Augmentation, Mixing, Policy
from cudamat.runtime.dtypes import UINT8

MAX_JITTER, MIN_ALPHA, MAX_ALPHA = 10, 0.001, 1000


def augmentation_for(network: Network, streams: Mapping[str, Stream], name: str) -> Augmentation:
    """Returns the augmentation of a stream's samples. It moves no pixels if another stream must line up with them."""
    stream, layer = streams[name], network.layers[name]
    config = stream.config
    if not (fields := [field for field in SAMPLE_AUGMENTATION if getattr(config, field)]):
        return Augmentation()
    with concerning(f"data_config '{name}'"):
        _check_range(config, "color_jitter", 0, MAX_JITTER)
        _check_range(config, "random_erasing", 0, 1)
        if not layer.is_input:
            raise ConvnetError(f"{fields[0]} applies to an input's images, not to targets; move it to their stream.")
        _image_size(stream, layer, fields[0])
        policies = [Policy.COLOR_JITTER] if config.color_jitter else []
        if config.trivial_augment:
            is_alone = not any(_lines_up(other, stream) for other in streams.values() if other is not stream)
            policies.insert(0, Policy.TRIVIAL_AUGMENT if is_alone else Policy.TRIVIAL_AUGMENT_IN_PLACE)
        if policies:
            _check_colors(stream, layer, fields[0])
    key, is_bgr = key_for(network.model.seed, "augmentation", name), layer.config.preprocessing.bgr
    return Augmentation(tuple(policies), config.color_jitter, config.random_erasing, layer.frames, is_bgr, key)


def mixing_for(network: Network, streams: Mapping[str, Stream], config: schema.DatasetConfig) -> Mixing | None:
    """Returns how samples are mixed, if they are. Every input and every target must allow it."""
    if not (fields := [field for field in ("mixup", "cutmix") if getattr(config, field)]):
        return None
    for field in fields:
        _check_range(config, field, MIN_ALPHA, MAX_ALPHA)
    _check_range(config, "mix_probability", 0, 1)
    fed = {layer: streams.get(network.data_owner(layer).name) for layer in network.inputs + network.outputs}
    inputs = {layer: stream for layer, stream in fed.items() if stream and layer.is_input}
    for layer, stream in fed.items():
        if stream and (reason := _why_unmixable(layer, stream, [*inputs.values()])):
            raise ConvnetError(f"{fields[0]} cannot apply, because {layer.label} {reason}; remove it.")
    sizes = {_image_size(stream, layer, "cutmix") for layer, stream in inputs.items() if config.cutmix} or {(1, 1)}
    if len(sizes) > 1:
        raise ConvnetError("cutmix pastes the same box into every input, but they differ in size; use mixup instead.")
    if not config.mix_probability:
        return None
    return Mixing(config.mixup, config.cutmix, config.mix_probability, sizes.pop(), key_for(network.model.seed, "mix"))


def describe_steps(augmentation: Augmentation) -> list[str]:
    names = {
        Policy.TRIVIAL_AUGMENT: "TrivialAugment",
        Policy.TRIVIAL_AUGMENT_IN_PLACE: "TrivialAugment without its geometric operations",
        Policy.COLOR_JITTER: f"color jitter of {augmentation.jitter:g}",
    }
    erasing = [f"random erasing in {100 * augmentation.erasing:.3g}% of images"] if augmentation.erasing else []
    return [names[policy] for policy in augmentation.policies] + erasing


def describe_mixing(mixing: Mixing) -> str:
    alphas = {"mixup": mixing.mixup, "CutMix": mixing.cutmix}
    ways = " or ".join(f"{name} with alpha {alpha:g}" for name, alpha in alphas.items() if alpha)
    return f"Mixing of samples: {ways}, in {100 * mixing.probability:.3g}% of steps."


def _check_range(config: schema.DataStreamConfig | schema.DatasetConfig, field: str, low: float, high: float) -> None:
    if not low <= (value := getattr(config, field)) <= high:
        raise ConvnetError(f"{field} is {value:g}; it must be from {low:g} to {high:g}.")


def _image_size(stream: Stream, layer: Layer, field: str) -> tuple[int, int]:
    cropping = stream.croppings[layer.name]
    if min(cropping.height, cropping.width) == 1:
        raise ConvnetError(
            f"{field} needs images, but {layer.label} takes {layer.size_in_words}; give it an image_size_y and an "
            f"image_size_x, or remove {field}."
        )
    return cropping.height, cropping.width


def _check_colors(stream: Stream, layer: Layer, field: str) -> None:
    if stream.dtype is not UINT8:
        cause = "normalize_local makes floats" if stream.rows.dtype is UINT8 else f"{stream.rows.name} is not uint8"
        raise ConvnetError(f"{field} needs images of bytes, but {cause}; change that, or remove {field}.")
    if (colors := stream.croppings[layer.name].channels / layer.frames) not in (1, 3):
        raise ConvnetError(f"{field} needs images of 1 or 3 colors, but these have {colors:g}; remove it.")


def _lines_up(stream: Stream, images: Stream) -> bool:
    """Returns whether a stream's values belong to positions in the `images`."""
    return isinstance(stream.rows, BoxRows) or is_map_beside(stream, images)


def _why_unmixable(layer: Layer, stream: Stream, inputs: list[Stream]) -> str | None:
    if layer.is_input:
        return "takes whole numbers" if layer.indices else None
    if any(_lines_up(stream, images) for images in inputs):
        return "has targets that belong to positions in the image"
    if layer.activation == "FRAME_SOFTMAX":
        return "has a label for each frame"
    scores = (enum_name(layer.config, field) for field in ("loss_function", "performance_metric"))
    return "has a hinge loss" if any(name.startswith("HINGE") for name in scores) else None
