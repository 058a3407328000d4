"""What an input layer's `preprocessing` means: how the bytes of an image are scaled."""

import base64

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.schema import Config
from convnet.support.errors import ConvnetError

MAX_RESIZE = 16384
LINE_LENGTH = 16_000  # of base64, within the limit on a config's strings
SCALE_FIELDS = ("mean", "std", "mean_image", "std_image", "unknown_scale")
UNSTATED = "the model does not state it"
TO_TRAIN = "To train, give those flags to `convnet import`, or add mean and std to the layer's `preprocessing`."

Statistics = tuple[np.ndarray, np.ndarray]


def is_image(layer: Layer) -> bool:
    return layer.frame.channels in (1, 3) and layer.shape[:2] != (1, 1)


def takes_images(layer: Layer) -> bool:
    return is_image(layer) and layer.frames == 1


def states_scale(layer: Layer) -> bool:
    """Returns whether the model says what bytes become."""
    settings = layer.config.preprocessing
    return bool(settings.mean and settings.std) if settings.unknown_scale else states_preprocessing(layer.config)


def states_preprocessing(layer: Config) -> bool:
    """Returns whether it has a `preprocessing`, other than one with only a bit depth."""
    return layer.HasField("preprocessing") and [f.name for f, _ in layer.preprocessing.ListFields()] != ["bit_depth"]


def mark_unknown(layer: Layer) -> None:
    """Keeps the defaults of a `preprocessing` from being taken for what the layer's weights expect."""
    layer.config.preprocessing.unknown_scale = layer.config.preprocessing.unknown_scale or UNSTATED


def unknown_scale(layer: Layer, other_remedy: str = "") -> ConvnetError:
    """Returns the error for pixels that are given to a layer which does not state their scale."""
    reason = layer.config.preprocessing.unknown_scale or UNSTATED
    return ConvnetError(
        f"the preprocessing of {layer.label} is not known, because {reason}. Give --mean and --std, for which the "
        "layer gets (pixel / 255 - mean) / std, or a --preset such as imagenet, unit (0 to 1) or bytes (0 to 255). "
        f'In Python, write preprocessing={{"preset": "imagenet"}}.{other_remedy and " "}{other_remedy}'
    )


def statistics_for(layer: Layer, settings: Config) -> Statistics:
    """Returns the mean and the standard deviation in bytes: both per channel, or both per element of the layer."""
    mean, std = (read_statistic(layer, settings, name) for name in ("mean", "std"))
    size = max(mean.size, std.size)
    return mean.repeat(size // mean.size), std.repeat(size // std.size)


def set_statistic(settings: Config, name: str, values: np.ndarray) -> None:
    """Stores the "mean" or the "std" in its shortest form. `values` are for pixels from 0 to 1, a row per channel."""
    settings.ClearField(name)
    settings.ClearField(f"{name}_image")
    if (values == values.flat[0]).all():
        getattr(settings, name).append(values.flat[0])
    elif values.shape[1] > 1 and (values == values[:, :1]).all():
        getattr(settings, name).extend(values[:, 0])
    else:
        text = base64.b64encode(values.astype("<f4").tobytes()).decode()
        getattr(settings, f"{name}_image").extend(
            text[at : at + LINE_LENGTH] for at in range(0, len(text), LINE_LENGTH)
        )


def rescale(settings: Config, old: tuple[int, int], new: tuple[int, int]) -> None:
    """Keeps the same part of an image in view when the layer's height and width change."""
    if settings.resize > 0:
        settings.resize = min(settings.resize * min(new) // min(old), 2**31 - 1)
    for sides in (settings.box, settings.stored_size):
        if len(sides) == 2:
            sides[:] = [
                min(max(side, 0) * now // then, 2**31 - 1) for side, then, now in zip(sides, old, new, strict=True)
            ]


def read_statistic(layer: Layer, settings: Config, name: str) -> np.ndarray:
    if lines := getattr(settings, f"{name}_image"):
        try:
            values = np.frombuffer(base64.b64decode("".join(lines), validate=True), "<f4")
        except ValueError:
            raise ConvnetError(f"{name}_image is damaged; restore it, or give --{name}.") from None
        if len(values) != layer.shape.size:
            raise ConvnetError(
                f"{name}_image has {len(values):,} values, but {layer.label} has {layer.shape.size:,}; keep the size "
                f"that it was trained at, or give --{name}."
            )
    else:
        values, colours = np.array(getattr(settings, name) or [name == "std"], np.float32), layer.frame.channels
        if len(values) not in (1, colours, layer.shape.channels):
            wanted = f"one, or {colours} for {layer.label}" if colours > 1 else f"one, because {layer.label} is grey"
            raise ConvnetError(f"{name} has {len(values)} values; give {wanted}.")
    with np.errstate(over="ignore", invalid="ignore"):
        in_bytes = 255 * values
    if not np.isfinite(in_bytes).all() or (name == "std" and not values.all()):
        raise ConvnetError(f"{name} is {values[:8].tolist()}; it must be finite{' and not 0' * (name == 'std')}.")
    return in_bytes if lines else np.resize(in_bytes, layer.shape.channels)
