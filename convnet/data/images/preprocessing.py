"""Turns an input layer's `preprocessing` into the transform that resizes and crops an image."""

from convnet.data.images.stored_transform import StoredTransform
from convnet.data.images.transform import ImageTransform
from convnet.data.images.views import Size
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.preprocessing import MAX_RESIZE, UNSTATED, read_statistic, states_scale
from convnet.formats.pbtxt.schema import enum_name
from convnet.support.errors import ConvnetError


def transform_for(
    layer: Layer, settings: schema.Preprocessing, ten_crop: bool = False, min_area: float = 0.0
) -> ImageTransform:
    """Returns how images are resized and cropped. With a `min_area`, the crop is random."""
    height, width, channels = layer.shape
    if layer.frames > 1:
        raise ConvnetError(f"{layer.label} takes {layer.frames} frames at a time, so it cannot take single images.")
    if channels not in (1, 3):
        raise ConvnetError(
            f"{layer.label} has the shape {layer.shape}; to take images, it needs 1 or 3 channels, and their size."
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
    transform = ImageTransform(size, box, fit, interpolation, bands, min_area, ten_crop, settings.bit_depth)
    transform = transform._replace(crop_rounds_down=settings.crop_rounds_down)
    if interpolation == "HALF_PIXEL_BILINEAR" and (min_area or fit == "LETTERBOX"):
        return transform._replace(interpolation="BILINEAR")
    if min_area or (stored == size and interpolation != "HALF_PIXEL_BILINEAR"):
        return transform
    return StoredTransform(*transform._replace(stored_size=stored if stored != size else None))


def describe(layer: Layer, settings: schema.Preprocessing) -> str:
    """Returns a sentence that tells a user what the preprocessing does."""
    if not states_scale(layer):
        return f"The preprocessing is not known, because {settings.unknown_scale or UNSTATED}."
    scale = " and ".join(_shown(layer, settings, name) for name in ("mean", "std"))
    if layer.frames > 1 or layer.shape.channels not in (1, 3):
        return f"Bytes are divided by 255, and normalized with {scale}."
    transform = transform_for(layer, settings)
    size, box = (f"{height}x{width}" for width, height in (transform.size, transform.box))
    scaled = {"CROP": f"scaled to cover {box}", "STRETCH": f"stretched to {box}", "LETTERBOX": f"fitted into {box}"}
    return (
        f"Images are {scaled[transform.fit]} ({transform.interpolation.lower()}) and cropped to {size}, in "
        f"{'gray' if transform.bands == 'L' else transform.bands}, with {scale}."
    )


def _shown(layer: Layer, settings: schema.Preprocessing, name: str) -> str:
    values = read_statistic(layer, settings, name)
    if getattr(settings, f"{name}_image"):
        return f"a {name} for each pixel"
    return f"{name} {','.join(f'{value / 255:.4g}' for value in values[: 3 if len(set(values)) == 1 else None])}"


def _size(settings: schema.Preprocessing, field: str, minimum: Size) -> Size | None:
    """Returns the field's width and height, if it is set."""
    if not (sides := list(getattr(settings, field))):
        return None
    if len(sides) != 2 or not (minimum[1] <= sides[0] <= MAX_RESIZE and minimum[0] <= sides[1] <= MAX_RESIZE):
        raise ConvnetError(
            f"{field} is {sides}; give a height and a width, from {minimum[1]}x{minimum[0]} to {MAX_RESIZE}."
        )
    return sides[1], sides[0]
