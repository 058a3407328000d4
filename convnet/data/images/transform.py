"""Resizes and crops an image into bytes ordered [channel][y][x]. It imports little, so that a worker starts quickly."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from PIL import Image

from convnet.data.images import resampling
from convnet.data.images.decoding import Box, Upright, explain, read_upright
from convnet.data.images.formats.loading import Source
from convnet.data.images.views import Size, render, view_count, views_of

DRAFT_MARGIN = 4  # A JPEG is decoded at a reduced size only if that is still this many times the size needed.
MAX_ASPECT_RATIO, CROP_TRIES = 4 / 3, 10
LETTERBOX_GRAY = 128
Planes = Sequence[bytes | memoryview]  # a gray plane, or a red, a green and a blue one


class Transform(Protocol):
    """Turns images into rows of bytes. A transform is pickled and sent to the workers."""

    @property
    def views(self) -> int: ...

    @property
    def view_bytes(self) -> int: ...

    def pixels(self, source: Any, choice: Any, /) -> bytes:
        """Returns all views of an image. `choice` holds whatever else differs from row to row."""


class ImageTransform(NamedTuple):
    """Resizes an image to fit `box`, and crops `size` from it.

    `fit` and `interpolation` are names from the schema's Preprocessing, and `bands` is "RGB", "BGR" or "L". With a
    `min_area`, it takes a random resized crop instead. With `ten_crop`, it gives ten views. A nonzero `bit_depth` says
    how many bits 16-bit samples use.
    """

    size: Size
    box: Size
    fit: str = "CROP"
    interpolation: str = "BILINEAR"
    bands: str = "RGB"
    min_area: float = 0.0
    ten_crop: bool = False
    bit_depth: int = 0
    stored_size: Size | None = None  # used only by `StoredTransform`
    crop_rounds_down: bool = False

    @property
    def views(self) -> int:
        return view_count(self.ten_crop)

    @property
    def view_bytes(self) -> int:
        return len(self.bands) * self.size[0] * self.size[1]

    def pixels(self, source: Source, seed: int) -> bytes:
        """Returns all views of a file or a Pillow image. `seed` picks any random crop."""
        views = _views(_read(source, self), self, seed)
        planes = (view["RGB".index(band) if view[1:] else 0] for view in views for band in self.bands)
        return b"".join(planes)


def _resized(image: Upright, box: Box, size: Size, interpolation: str) -> Planes:
    """Returns a region of the image, resized to `size`."""
    left, top = image.left + box[0], image.top + box[1]
    right, bottom = min(image.left + box[2], image.pixels.width), min(image.top + box[3], image.pixels.height)
    if interpolation in resampling.REACHES:
        return _filtered(image.pixels, (left, top, right, bottom), size, interpolation)
    if interpolation == "NEAREST":
        return _planes(image.pixels.resize(size, Image.Resampling.NEAREST, (left, top, right, bottom)))
    x, y = max(right - left - 1, 0) / max(size[0] - 1, 1), max(bottom - top - 1, 0) / max(size[1] - 1, 1)
    mapping = x, 0, left + (1 - x) / 2, 0, y, top + (1 - y) / 2
    return _planes(image.pixels.transform(size, Image.Transform.AFFINE, mapping, Image.Resampling.BILINEAR))


def _planes(image: Image.Image) -> Planes:
    return [plane.tobytes() for plane in image.split()]


def _as_image(plane: bytes | memoryview, size: Size) -> Image.Image:
    return Image.frombuffer("L", size, plane, "raw", "L", 0, 1)


def _filtered(image: Image.Image, box: Box, size: Size, interpolation: str) -> Planes:
    """Resizes a region with an antialiasing filter. Only the pixels that the filter reaches are copied from Pillow."""
    x, y = (resampling.REACHES[interpolation] * max((box[2 + axis] - box[axis]) / size[axis], 1) for axis in (0, 1))
    left, top = max(int(box[0] - x), 0), max(int(box[1] - y), 0)
    reach = left, top, min(math.ceil(box[2] + x), image.width), min(math.ceil(box[3] + y), image.height)
    near = image if reach == (0, 0, *image.size) else image.crop(reach)
    pixels = near.tobytes("raw", "L" if near.mode == "L" else "RGBX")
    within = box[0] - left, box[1] - top, box[2] - left, box[3] - top
    planes, area = memoryview(resampling.scale(pixels, near.size, within, size, interpolation)), size[0] * size[1]
    return [planes[at : at + area] for at in range(0, len(planes), area)]


def decode(transform: Transform, source: Source, choice: Any) -> tuple[bytes, str | None]:
    """Returns the bytes of an image's views; or as many zeros, and the reason why it cannot be read."""
    try:
        return transform.pixels(source, choice), None
    except Exception as error:  # A damaged file can make a decoder raise anything.
        return bytes(transform.views * transform.view_bytes), explain(error)


def _read(source: Source, transform: ImageTransform) -> Upright:
    min_side = math.ceil(max(transform.box) * (transform.min_area**-0.5 if transform.min_area else DRAFT_MARGIN))
    is_filtered = transform.interpolation not in ("NEAREST", "CORNER_BILINEAR")
    return read_upright(source, transform.bands == "L", transform.bit_depth, min_side if is_filtered else 0)


def _views(image: Upright, transform: ImageTransform, seed: int) -> list[Planes]:
    if transform.min_area:
        return [
            _resized(image, _random_region(image, transform.min_area, seed), transform.size, transform.interpolation)
        ]
    width, height = transform.size
    whole = _resized_size(image, transform)
    x, y = image.width / whole[0], image.height / whole[1]

    def crop_at(offset: Size) -> Planes:
        if transform.fit == "LETTERBOX":
            return _letterbox(image, transform)
        left, top = offset
        box = left * x, top * y, (left + width) * x, (top + height) * y
        return _resized(image, box, transform.size, transform.interpolation)

    rounding: Callable[[float], int] = math.floor if transform.crop_rounds_down else round
    views = views_of(whole, transform.size, transform.ten_crop, rounding=rounding)
    return render(views, crop_at, lambda crop: _mirrored(crop, transform.size))


def _mirrored(view: Planes, size: Size) -> Planes:
    return [_as_image(plane, size).transpose(Image.Transpose.FLIP_LEFT_RIGHT).tobytes() for plane in view]


def _resized_size(image: Upright, transform: ImageTransform) -> Size:
    """Returns the size that the whole image would have after resizing. Only its crops are ever computed."""
    if transform.fit != "CROP":
        return transform.size if transform.fit == "LETTERBOX" else transform.box
    width, height = transform.box
    return max(width, int(height * image.width / image.height)), max(height, int(width * image.height / image.width))


def _letterbox(image: Upright, transform: ImageTransform) -> Planes:
    width, height = transform.size
    new_width = max(min(width, int(height * image.width / image.height)), 1)
    new_height = max(min(height, int(width * image.height / image.width)), 1)
    fitted = _resized(image, (0, 0, image.width, image.height), (new_width, new_height), transform.interpolation)
    canvases = [Image.new("L", transform.size, LETTERBOX_GRAY) for _ in fitted]
    for canvas, plane in zip(canvases, fitted, strict=True):
        canvas.paste(_as_image(plane, (new_width, new_height)), ((width - new_width) // 2, (height - new_height) // 2))
    return [canvas.tobytes() for canvas in canvases]


def _random_region(image: Upright, min_area: float, seed: int) -> Box:
    """Returns a random region, as in Inception (Szegedy et al.).

    If no draw fits inside the image, it returns the center, cropped to the nearest allowed aspect ratio.
    """
    width, height, draw = image.width, image.height, random.Random(seed).uniform
    for _ in range(CROP_TRIES):
        area, ratio = width * height * draw(min_area, 1), MAX_ASPECT_RATIO ** draw(-1, 1)
        new_width, new_height = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if new_width <= width and new_height <= height:
            left, top = draw(0, width - new_width), draw(0, height - new_height)
            return left, top, min(left + new_width, width), min(top + new_height, height)
    new_width, new_height = min(width, height * MAX_ASPECT_RATIO), min(height, width * MAX_ASPECT_RATIO)
    return (width - new_width) / 2, (height - new_height) / 2, (width + new_width) / 2, (height + new_height) / 2
