"""What an input layer's `preprocessing` means: how an image is resized and cropped, and how its bytes are scaled."""

import base64

import numpy as np

from convnet.config.schema import Config, enum_name
from convnet.errors import ConvnetError
from convnet.layer import Layer
from convnet.photos.decoding import Cut, Size
from convnet.photos.stored_cuts import StoredCut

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


def cut_for(layer: Layer, settings: Config, ten_crop: bool = False, min_area: float = 0.0) -> Cut | StoredCut:
    """Returns how images are resized and cropped. With a `min_area`, the crop is random."""
    height, width, channels = layer.shape
    if layer.frames > 1:
        raise ConvnetError(f"{layer.label} takes {layer.frames} frames at a time, so it cannot take single images.")
    if channels not in (1, 3):
        raise ConvnetError(
            f"{layer.label} has the shape {layer.shape}; to take photos, it needs 1 or 3 channels, and their size."
        )
    side = min(height, width)
    resize = settings.resize or side
    if not side <= resize <= MAX_RESIZE:
        raise ConvnetError(f"resize is {resize}; for {layer.label} it must be from {side} to {MAX_RESIZE}.")
    fit, bands = enum_name(settings, "fit"), "L" if channels == 1 else "BGR" if settings.bgr else "RGB"
    size, interpolation = (width, height), enum_name(settings, "interpolation")
    stored = _size(settings, "stored_size", size) or size
    box = _size(settings, "box", stored) or (width * resize // side, height * resize // side)
    if fit == "LETTERBOX":
        box = stored = size
    elif box[0] < stored[0] or box[1] < stored[1]:
        raise ConvnetError(f"stored_size is {list(settings.stored_size)}; give a box that is at least as large.")
    cut = Cut(size, box, fit, interpolation, bands, min_area, ten_crop, settings.bit_depth)
    if interpolation == "HALF_PIXEL_BILINEAR" and (min_area or fit == "LETTERBOX"):
        return cut._replace(interpolation="BILINEAR")
    is_plain = min_area or (stored == size and interpolation != "HALF_PIXEL_BILINEAR")
    return cut if is_plain else StoredCut(cut, stored)


def statistics_for(layer: Layer, settings: Config) -> Statistics:
    """Returns the mean and the standard deviation in bytes: both per channel, or both per element of the layer."""
    mean, std = (_statistic(layer, settings, name) for name in ("mean", "std"))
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


def describe(layer: Layer, settings: Config) -> str:
    if not states_scale(layer):
        return f"The preprocessing is not known, because {settings.unknown_scale or UNSTATED}."
    scale = " and ".join(_shown(layer, settings, name) for name in ("mean", "std"))
    if layer.frames > 1 or layer.shape.channels not in (1, 3):
        return f"Bytes are divided by 255, and normalised with {scale}."
    cut = cut_for(layer, settings)
    cut = cut.cut if isinstance(cut, StoredCut) else cut
    size, box = (f"{height}x{width}" for width, height in (cut.size, cut.box))
    scaled = {"CROP": f"scaled to cover {box}", "STRETCH": f"stretched to {box}", "LETTERBOX": f"fitted into {box}"}
    return (
        f"Photos are {scaled[cut.fit]} ({cut.interpolation.lower()}) and cut to {size}, in "
        f"{'grey' if cut.bands == 'L' else cut.bands}, with {scale}."
    )


def _shown(layer: Layer, settings: Config, name: str) -> str:
    values = _statistic(layer, settings, name)
    if getattr(settings, f"{name}_image"):
        return f"a {name} for each pixel"
    return f"{name} {','.join(f'{value / 255:.4g}' for value in values[: 3 if len(set(values)) == 1 else None])}"


def _size(settings: Config, field: str, least: Size) -> Size | None:
    """Returns the field's width and height, if it is set."""
    if not (sides := list(getattr(settings, field))):
        return None
    if len(sides) != 2 or not (least[1] <= sides[0] <= MAX_RESIZE and least[0] <= sides[1] <= MAX_RESIZE):
        raise ConvnetError(
            f"{field} is {sides}; give a height and a width, from {least[1]}x{least[0]} to {MAX_RESIZE}."
        )
    return sides[1], sides[0]


def _statistic(layer: Layer, settings: Config, name: str) -> np.ndarray:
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
