"""What an input layer's `preprocessing` means: how a photo is cut, and how its bytes are normalised."""

import numpy as np

from convnet.config.schema import Config, enum_name
from convnet.errors import ConvnetError
from convnet.layer import Layer
from convnet.photos.decoding import Cut

MOST_RESIZE = 16384


def cut_for(layer: Layer, settings: Config) -> Cut:
    height, width, channels = layer.shape
    if channels not in (1, 3):
        raise ConvnetError(
            f"{layer.label} has the shape {layer.shape}; to take photos, it needs 1 or 3 channels, and their size."
        )
    side = min(height, width)
    resize = settings.resize or side
    if not side <= resize <= MOST_RESIZE:
        raise ConvnetError(f"resize is {resize}; for {layer.label} it must be from {side} to {MOST_RESIZE}.")
    fit, bands = enum_name(settings, "fit"), "L" if channels == 1 else "BGR" if settings.bgr else "RGB"
    box = (width, height) if fit == "LETTERBOX" else (width * resize // side, height * resize // side)
    return Cut((width, height), box, fit, enum_name(settings, "interpolation"), bands)


def statistics_for(layer: Layer, settings: Config) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and deviation, in bytes."""
    channels, results = layer.shape.channels, []
    for name, usual in (("mean", 0), ("std", 1)):
        values = np.array(getattr(settings, name) or [usual], np.float32)
        if len(values) not in (1, channels):
            raise ConvnetError(f"{name} has {len(values)} values; give one, or {channels} for {layer.label}.")
        if not np.isfinite(255 * values).all() or (name == "std" and not values.all()):
            raise ConvnetError(f"{name} is {values.tolist()}; it must be finite{' and not 0' * (name == 'std')}.")
        results.append(np.resize(255 * values, channels))
    return results[0], results[1]


def describe(layer: Layer, settings: Config) -> str:
    cut = cut_for(layer, settings)
    size, box = (f"{height}x{width}" for width, height in (cut.size, cut.box))
    scaled = {"CROP": f"scaled to cover {box}", "STRETCH": f"stretched to {box}", "LETTERBOX": f"fitted into {box}"}
    mean, deviation = (",".join(f"{value / 255:.4g}" for value in values) for values in statistics_for(layer, settings))
    return (
        f"Photos are {scaled[cut.fit]} ({cut.interpolation.lower()}) and cut to {size}, in "
        f"{'grey' if cut.bands == 'L' else cut.bands}, with mean {mean} and std {deviation}."
    )
