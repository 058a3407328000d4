"""Resizes and crops an image."""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from PIL import Image

from convnet.data.images import resampling
from convnet.data.images.decoding import Box, Upright, explain, read_upright
from convnet.data.images.formats.loading import Source
from convnet.data.images.views import Size, render, view_count, views_of

DRAFT_MARGIN = 4  # a JPEG is decoded at a fraction of its size only while it stays so many times the size needed
WIDEST_CROP, CROP_TRIES = 4 / 3, 10
GREY = 128
Planes = Sequence[bytes | memoryview]  # a grey plane, or a red, a green and a blue one


class Cutter(Protocol):
    """How photos become rows of bytes. It is sent to other processes."""

    @property
    def views(self) -> int: ...

    @property
    def view_bytes(self) -> int: ...

    def pixels(self, source: Any, choice: Any, /) -> bytes:
        """Returns all views of an image. `choice` is what else differs from row to row."""


class Cut(NamedTuple):
    """`fit` and `interpolation` are names from the schema's Preprocessing; `bands` is "RGB", "BGR" or "L".

    With a `least_area`, a random part of the photo is taken. With `ten_crop`, it gives ten views. A `bit_depth`
    other than 0 says how many bits 16-bit samples use.
    """

    size: Size
    box: Size
    fit: str = "CROP"
    interpolation: str = "BILINEAR"
    bands: str = "RGB"
    least_area: float = 0.0
    ten_crop: bool = False
    bit_depth: int = 0
    stored_size: Size | None = None  # used only by `StoredCut`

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


def _resized(photo: Upright, box: Box, size: Size, interpolation: str) -> Planes:
    left, top = photo.left + box[0], photo.top + box[1]
    right, bottom = min(photo.left + box[2], photo.pixels.width), min(photo.top + box[3], photo.pixels.height)
    if interpolation in resampling.REACHES:
        return _averaged(photo.pixels, (left, top, right, bottom), size, interpolation)
    if interpolation == "NEAREST":
        return _planes(photo.pixels.resize(size, Image.Resampling.NEAREST, (left, top, right, bottom)))
    x, y = max(right - left - 1, 0) / max(size[0] - 1, 1), max(bottom - top - 1, 0) / max(size[1] - 1, 1)
    mapping = x, 0, left + (1 - x) / 2, 0, y, top + (1 - y) / 2
    return _planes(photo.pixels.transform(size, Image.Transform.AFFINE, mapping, Image.Resampling.BILINEAR))


def _planes(image: Image.Image) -> Planes:
    return [plane.tobytes() for plane in image.split()]


def _as_image(plane: bytes | memoryview, size: Size) -> Image.Image:
    return Image.frombuffer("L", size, plane, "raw", "L", 0, 1)


def _averaged(photo: Image.Image, box: Box, size: Size, interpolation: str) -> Planes:
    """Only the pixels that the filter reaches are copied out of Pillow."""
    x, y = (resampling.REACHES[interpolation] * max((box[2 + axis] - box[axis]) / size[axis], 1) for axis in (0, 1))
    left, top = max(int(box[0] - x), 0), max(int(box[1] - y), 0)
    reach = left, top, min(math.ceil(box[2] + x), photo.width), min(math.ceil(box[3] + y), photo.height)
    near = photo if reach == (0, 0, *photo.size) else photo.crop(reach)
    pixels = near.tobytes("raw", "L" if near.mode == "L" else "RGBX")
    within = box[0] - left, box[1] - top, box[2] - left, box[3] - top
    planes, area = memoryview(resampling.scale(pixels, near.size, within, size, interpolation)), size[0] * size[1]
    return [planes[at : at + area] for at in range(0, len(planes), area)]


def decode(cut: Cutter, source: Source, choice: Any) -> tuple[bytes, str | None]:
    """Returns the bytes of an image's views; or as many zeros, and the reason why it cannot be read."""
    try:
        return cut.pixels(source, choice), None
    except Exception as error:  # a damaged file can make a decoder raise anything
        return bytes(cut.views * cut.view_bytes), explain(error)


def _read(source: Source, cut: Cut) -> Upright:
    min_side = math.ceil(max(cut.box) * (cut.least_area**-0.5 if cut.least_area else DRAFT_MARGIN))
    averages = cut.interpolation not in ("NEAREST", "CORNER_BILINEAR")
    return read_upright(source, cut.bands == "L", cut.bit_depth, min_side if averages else 0)


def _views(photo: Upright, cut: Cut, seed: int) -> list[Planes]:
    if cut.least_area:
        return [_resized(photo, _random_part(photo, cut.least_area, seed), cut.size, cut.interpolation)]
    width, height = cut.size
    whole = _resized_size(photo, cut)
    x, y = photo.width / whole[0], photo.height / whole[1]

    def crop_at(offset: Size) -> Planes:
        if cut.fit == "LETTERBOX":
            return _letterbox(photo, cut)
        left, top = offset
        box = left * x, top * y, (left + width) * x, (top + height) * y
        return _resized(photo, box, cut.size, cut.interpolation)

    views = views_of(whole, cut.size, cut.ten_crop, rounding=round)  # This is torchvision's rounding.
    return render(views, crop_at, lambda crop: _mirrored(crop, cut.size))


def _mirrored(view: Planes, size: Size) -> Planes:
    return [_as_image(plane, size).transpose(Image.Transpose.FLIP_LEFT_RIGHT).tobytes() for plane in view]


def _resized_size(photo: Upright, cut: Cut) -> Size:
    """Returns the size that the whole image would have after resizing. Only its crops are ever computed."""
    if cut.fit != "CROP":
        return cut.size if cut.fit == "LETTERBOX" else cut.box
    width, height = cut.box
    return max(width, int(height * photo.width / photo.height)), max(height, int(width * photo.height / photo.width))


def _letterbox(photo: Upright, cut: Cut) -> Planes:
    width, height = cut.size
    across = max(min(width, int(height * photo.width / photo.height)), 1)
    down = max(min(height, int(width * photo.height / photo.width)), 1)
    fitted = _resized(photo, (0, 0, photo.width, photo.height), (across, down), cut.interpolation)
    canvases = [Image.new("L", cut.size, GREY) for _ in fitted]
    for canvas, plane in zip(canvases, fitted, strict=True):
        canvas.paste(_as_image(plane, (across, down)), ((width - across) // 2, (height - down) // 2))
    return [canvas.tobytes() for canvas in canvases]


def _random_part(photo: Upright, least_area: float, seed: int) -> Box:
    """As in Szegedy et al.'s Inception: if no draw fits, the centre, cut to the nearest shape allowed."""
    width, height, draw = photo.width, photo.height, random.Random(seed).uniform
    for _ in range(CROP_TRIES):
        area, ratio = width * height * draw(least_area, 1), WIDEST_CROP ** draw(-1, 1)
        across, down = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if across <= width and down <= height:
            left, top = draw(0, width - across), draw(0, height - down)
            return left, top, min(left + across, width), min(top + down, height)
    across, down = min(width, height * WIDEST_CROP), min(height, width * WIDEST_CROP)
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2
