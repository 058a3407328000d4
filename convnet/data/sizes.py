"""Works out the image sizes that a stream's config states or leaves to the layer. Heights come first."""

import math

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.preprocessing import MAX_RESIZE
from convnet.formats.pbtxt.schema import for_axis
from convnet.support.errors import ConvnetError
from cudamat.runtime.dtypes import UINT8


class DecodedRows:
    """Describes rows that are decoded from image files or videos. The config and the layer alone give their shape."""

    dtype, count, is_random = UINT8, 0, False

    def __init__(self, config: schema.DataStreamConfig, layer: Layer, frames: int = 1) -> None:
        self.channels, height, width = _image_shape(config, layer)
        self.row_shape, self.image_size = [frames * self.channels, height, width], (height, width)
        self.name, self.width = f"'{config.file_pattern}'", math.prod(self.row_shape)


def frames_per_row(config: schema.DataStreamConfig) -> int:
    return max(config.seq_length, 1) if config.is_sequence and not config.pick_first else 1


def image_size(config: schema.DataStreamConfig, layer: Layer) -> tuple[int, int]:
    """Returns the image size of a stored row."""
    default = config.gpu_image_size_y or layer.shape.height, config.gpu_image_size_x or layer.shape.width
    return _size(config, "image_size", default)


def raw_image_size(config: schema.DataStreamConfig, layer: Layer) -> tuple[int, int]:
    """Returns the size of the box that an image is resized to cover."""
    stored = image_size(config, layer)
    raw = _size(config, "raw_image_size", stored)
    if raw[0] < stored[0] or raw[1] < stored[1]:
        raise ConvnetError(
            f"raw_image_size is {raw[0]}x{raw[1]}, too small to crop {stored[0]}x{stored[1]} from; raise it, or lower "
            "image_size."
        )
    return raw


def _image_shape(config: schema.DataStreamConfig, layer: Layer) -> tuple[int, int, int]:
    """Returns the channels, height and width of one decoded image or frame."""
    channels, size = layer.shape.channels // frames_per_row(config), image_size(config, layer)
    if layer.has_masks:
        raise ConvnetError(f"{layer.label} takes class indices, not pixels; give it a MASKS or HDF5 stream.")
    if layer.indices:
        raise ConvnetError(f"{layer.label} takes class labels, not pixels; give it a TXT or HDF5 stream.")
    if size == (1, 1) and channels > 3:
        raise ConvnetError(f"{layer.label} is flat, so it does not say how large the images are; set image_size.")
    colors = config.num_colors if config.HasField("num_colors") or channels != 1 else 1
    if colors not in (1, 3):
        raise ConvnetError(f"num_colors is {colors}; images and videos have 3, or 1 for gray.")
    return colors, *size


def _size(config: schema.DataStreamConfig, field: str, default: tuple[int, int]) -> tuple[int, int]:
    height, width = for_axis(config, field, "y") or default[0], for_axis(config, field, "x") or default[1]
    if not (0 < height <= MAX_RESIZE and 0 < width <= MAX_RESIZE):
        raise ConvnetError(f"{field} is {height}x{width}; each side must be from 1 to {MAX_RESIZE}.")
    return height, width
