"""Renders arrays as images that are embedded in the page."""

import base64
import io
import math

import numpy as np
from PIL import Image

from convnet.formats.pbtxt.layer import Layer
from convnet.reports.markup import Markup, tag

MAX_PLANES, MAX_SIDE = 16, 256
SMOOTH_SIDE = 100  # A smaller picture is enlarged without smoothing.


def planes_of(values: np.ndarray, channels: int, is_bgr: bool = False) -> np.ndarray:
    """Converts (frames x channels, y, x) to (planes, y, x, colors). Only three-channel frames are in color."""
    if channels != 3:
        return values[..., None]
    frames = values.reshape(-1, 3, *values.shape[1:]).transpose(0, 2, 3, 1)
    return frames[..., ::-1] if is_bgr else frames


def sample_picture(layer: Layer, row: np.ndarray, label: str) -> Markup:
    values = row.reshape(layer.shape.channels_first)
    return picture(planes_of(values, layer.frame.channels, layer.config.preprocessing.bgr), label)


def picture(planes: np.ndarray, label: str, is_signed: bool = False) -> Markup:
    """Renders the first planes in a grid, on one scale from black to white. If `is_signed`, 0 is mid-gray."""
    planes = np.nan_to_num(planes[:MAX_PLANES]).astype(np.float64)
    low, high = planes.min(), planes.max()
    if is_signed:
        low, high = min(low, -high), max(high, -low)
    fractions = (planes - low) / (high - low) if high > low else np.full_like(planes, 0.5 * is_signed)
    count, height, width, _ = planes.shape
    columns = math.ceil(math.sqrt(count))
    sheet = np.zeros((math.ceil(count / columns) * (height + 1) - 1, columns * (width + 1) - 1, 4), np.uint8)
    for index, plane in enumerate(np.rint(255 * fractions)):
        tile = sheet[index // columns * (height + 1) :, index % columns * (width + 1) :][:height, :width]
        tile[..., :3], tile[..., 3] = plane, 255
    image = Image.fromarray(sheet)
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    is_smooth = max(image.size) >= SMOOTH_SIDE
    image_format = "jpeg" if is_smooth and count == 1 else "png"
    return embedded(image.convert("RGB") if count == 1 else image, label, image_format, is_smooth)


def embedded(image: Image.Image, label: str, image_format: str = "png", is_smooth: bool = False) -> Markup:
    image.save(file := io.BytesIO(), image_format, quality=85)
    source = f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"
    return tag("img", src=source, alt=label, title=label, class_="smooth" if is_smooth else None)


def as_square(values: np.ndarray) -> np.ndarray:
    """Returns a vector as one gray plane, row by row. The vector's minimum pads the last row."""
    side = math.ceil(math.sqrt(values.size))
    return np.pad(values.ravel(), (0, -values.size % side), "minimum").reshape(1, -1, side, 1)
