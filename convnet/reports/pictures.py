"""Arrays as images inside the page."""

import base64
import io
import math

import numpy as np
from PIL import Image

from convnet.formats.pbtxt.layer import Layer
from convnet.reports.markup import Markup, tag

MOST_PLANES, MOST_SIDE = 16, 256
SMOOTH_SIDE = 100  # a smaller picture shows its pixels


def planes_of(values: np.ndarray, channels: int, is_bgr: bool = False) -> np.ndarray:
    """From (frames x channels, y, x) to (planes, y, x, colours): frames of three channels in colour, the rest grey."""
    if channels != 3:
        return values[..., None]
    frames = values.reshape(-1, 3, *values.shape[1:]).transpose(0, 2, 3, 1)
    return frames[..., ::-1] if is_bgr else frames


def case_picture(layer: Layer, row: np.ndarray, label: str) -> Markup:
    values = row.reshape(layer.shape.channels_first)
    return picture(planes_of(values, layer.frame.channels, layer.config.preprocessing.bgr), label)


def picture(planes: np.ndarray, label: str, is_signed: bool = False) -> Markup:
    """The first planes in a grid, stretched from black to white together. If it `is_signed`, 0 is mid-grey."""
    planes = np.nan_to_num(planes[:MOST_PLANES]).astype(np.float64)
    low, high = planes.min(), planes.max()
    if is_signed:
        low, high = min(low, -high), max(high, -low)
    shares = (planes - low) / (high - low) if high > low else np.full_like(planes, 0.5 * is_signed)
    count, height, width, _ = planes.shape
    across = math.ceil(math.sqrt(count))
    sheet = np.zeros((math.ceil(count / across) * (height + 1) - 1, across * (width + 1) - 1, 4), np.uint8)
    for index, plane in enumerate(np.rint(255 * shares)):
        tile = sheet[index // across * (height + 1) :, index % across * (width + 1) :][:height, :width]
        tile[..., :3], tile[..., 3] = plane, 255
    image, file = Image.fromarray(sheet), io.BytesIO()
    image.thumbnail((MOST_SIDE, MOST_SIDE))
    is_smooth = max(image.size) >= SMOOTH_SIDE
    kind = "jpeg" if is_smooth and count == 1 else "png"
    (image.convert("RGB") if count == 1 else image).save(file, kind, quality=85)
    source = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return tag("img", src=source, alt=label, title=label, class_="smooth" if is_smooth else None)


def as_square(values: np.ndarray) -> np.ndarray:
    """One grey plane of a vector, row by row. Its least value fills the last row."""
    side = math.ceil(math.sqrt(values.size))
    return np.pad(values.ravel(), (0, -values.size % side), "minimum").reshape(1, -1, side, 1)
