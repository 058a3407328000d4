"""Interprets an input layer's `preprocessing`, which says how an image's bytes are normalized."""

import base64

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError

MAX_RESIZE = 16384
LINE_LENGTH = 16_000  # Each line of base64 must stay within the limit on a config's strings.
SCALE_FIELDS = ("mean", "std", "mean_image", "std_image", "unknown_scale")
UNSTATED = "the model does not state it"
TRAINING_REMEDY = "To train, give those flags to `convnet import`, or add mean and std to the layer's `preprocessing`."

Statistics = tuple[np.ndarray, np.ndarray]


def is_image(layer: Layer) -> bool:
    return layer.frame.channels in (1, 3) and layer.shape[:2] != (1, 1)


def takes_images(layer: Layer) -> bool:
    return is_image(layer) and layer.frames == 1


def states_scale(layer: Layer) -> bool:
    """Returns whether the model states how pixel values are normalized."""
    settings = layer.config.preprocessing
    return bool(settings.mean and settings.std) if settings.unknown_scale else states_preprocessing(layer.config)


def states_preprocessing(layer: schema.Layer) -> bool:
    """Returns whether a layer has a `preprocessing` with anything other than only a bit depth."""
    return layer.HasField("preprocessing") and [f.name for f, _ in layer.preprocessing.ListFields()] != ["bit_depth"]


def stretch_images(settings: schema.Preprocessing) -> None:
    """Makes the layer see whole images, by stretching them to its size in place of any crop."""
    schema.clear(settings, "resize", "box", "stored_size", "crop_rounds_down")
    settings.fit = schema.Preprocessing.STRETCH


def mark_unknown(layer: Layer) -> None:
    """Marks the normalization as unknown, so that the defaults are not mistaken for what the weights expect."""
    layer.config.preprocessing.unknown_scale = layer.config.preprocessing.unknown_scale or UNSTATED


def unknown_scale(layer: Layer, other_remedy: str = "") -> ConvnetError:
    """Returns the error for pixels that are given to a layer which does not state their scale."""
    reason = layer.config.preprocessing.unknown_scale or UNSTATED
    return ConvnetError(
        f"the preprocessing of {layer.label} is not known, because {reason}. Give --mean and --std, for which the "
        "layer gets (pixel / 255 - mean) / std, or a --preset such as imagenet, unit (0 to 1) or bytes (0 to 255). "
        f'In Python, write preprocessing={{"preset": "imagenet"}}.{other_remedy and " "}{other_remedy}'
    )


def statistics_for(layer: Layer, settings: schema.Preprocessing) -> Statistics:
    """Returns the mean and standard deviation for pixels from 0 to 255, both per channel or both per element."""
    mean, std = (read_statistic(layer, settings, name) for name in ("mean", "std"))
    size = max(mean.size, std.size)
    return mean.repeat(size // mean.size), std.repeat(size // std.size)


def set_statistic(settings: schema.Preprocessing, name: str, values: np.ndarray) -> None:
    """Stores the "mean" or the "std" in its shortest form. `values` are for pixels from 0 to 1, a row per channel."""
    schema.clear(settings, name, f"{name}_image")
    if (values == values.flat[0]).all():
        getattr(settings, name).append(values.flat[0])
    elif values.shape[1] > 1 and (values == values[:, :1]).all():
        getattr(settings, name).extend(values[:, 0])
    else:
        text = base64.b64encode(values.astype("<f4").tobytes()).decode()
        getattr(settings, f"{name}_image").extend(
            text[start : start + LINE_LENGTH] for start in range(0, len(text), LINE_LENGTH)
        )


def rescale(settings: schema.Preprocessing, old: tuple[int, int], new: tuple[int, int]) -> None:
    """Keeps the same part of an image in view when the layer's height and width change."""
    if settings.resize > 0:
        settings.resize = min(settings.resize * min(new) // min(old), 2**31 - 1)
    for sides in (settings.box, settings.stored_size):
        if len(sides) == 2:
            sides[:] = [
                min(max(side, 0) * new_side // old_side, 2**31 - 1)
                for side, old_side, new_side in zip(sides, old, new, strict=True)
            ]


def read_statistic(layer: Layer, settings: schema.Preprocessing, name: str) -> np.ndarray:
    """Returns the "mean" or the "std" for pixels from 0 to 255, per channel or per element."""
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
        values, colors = np.array(getattr(settings, name) or [name == "std"], np.float32), layer.frame.channels
        if len(values) not in (1, colors, layer.shape.channels):
            wanted = f"one, or {colors} for {layer.label}" if colors > 1 else f"one, because {layer.label} is grey"
            raise ConvnetError(f"{name} has {len(values)} values; give {wanted}.")
    with np.errstate(over="ignore", invalid="ignore"):
        in_bytes = 255 * values
    if not np.isfinite(in_bytes).all() or (name == "std" and not values.all()):
        raise ConvnetError(f"{name} is {values[:8].tolist()}; it must be finite{' and not 0' * (name == 'std')}.")
    return in_bytes if lines else np.resize(in_bytes, layer.shape.channels)
