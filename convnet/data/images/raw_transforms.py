"""Crops rows from image files as Toronto ConvNet's streams do. Sizes have the width first."""

import math
import random
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from convnet.data.images.bilinear import covering, resized
from convnet.data.images.decoding import Box, read_whole
from convnet.data.images.formats.refusals import Refused
from convnet.data.images.views import CLOCKWISE, Size, views_of

_latest = threading.local()  # Each thread caches its latest image, since adjacent rows often come from one image.


@dataclass(frozen=True)
class RawTransform:
    """Makes one row of `size` pixels from an image and a choice."""

    size: Size
    colors: int
    bit_depth: int = field(default=0, kw_only=True)
    views = 1

    @property
    def view_bytes(self) -> int:
        return self.colors * self.size[0] * self.size[1]

    def pixels(self, path: str, choice: Any, /) -> bytes:
        raise NotImplementedError

    def _read(self, path: str) -> np.ndarray:
        if getattr(_latest, "key", None) != (self, path):
            _latest.pixels = np.atleast_3d(np.asarray(read_whole(path, self.colors == 1, self.bit_depth)))
            _latest.key = self, path
        return _latest.pixels

    def planar(self, pixels: np.ndarray) -> bytes:
        planes = np.empty((self.colors, *pixels.shape[:2]), np.uint8)
        planes[:] = pixels.transpose(2, 0, 1)  # A gray image is repeated for each color.
        return planes.tobytes()


class Choice(NamedTuple):
    """Selects one row of an image: a `view` of the ten, a `seed` for the jitter, and a `box` in a `stated` size."""

    view: int = 0
    seed: int = 0
    box: Box | None = None
    stated: Size = (0, 0)


class Jitter(NamedTuple):
    min_scale: float
    max_degrees: int

    def draw(self, image: Size, box: Size, seed: int) -> tuple[tuple[int, int, int, int], int]:
        """Returns a random region as (left, top, right, bottom), and its angle in degrees."""
        generator = random.Random(seed)
        scale = min(image[0] / box[0], image[1] / box[1]) / max(generator.uniform(self.min_scale, 1), 1)
        width, height = max(round(box[0] * scale), 1), max(round(box[1] * scale), 1)
        left, top = generator.randint(0, image[0] - width), generator.randint(0, image[1] - height)
        return (left, top, left + width, top + height), generator.randint(-self.max_degrees, self.max_degrees)


@dataclass(frozen=True)
class RawImageTransform(RawTransform):
    """Makes the rows of IMAGE_RAW: an image is resized to cover `raw_size`, and then cropped."""

    raw_size: Size
    jitter: Jitter | None = None
    context: float = 1.0
    centers_on_box: bool = False

    def pixels(self, path: str, choice: Choice) -> bytes:
        image = self._read(path)
        if choice.box:
            image = self._around(image, choice.box, choice.stated)
        if self.jitter:
            (left, top, right, bottom), degrees = self.jitter.draw(_size_of(image), self.raw_size, choice.seed)
            image = _rotated(image[top:bottom, left:right], degrees)
        whole = self.raw_size if self.jitter else covering(_size_of(image), self.raw_size)
        view = views_of(whole, self.size, ten_crop=True, corners=CLOCKWISE)[choice.view]
        crop = resized(image, whole, view.offset, self.size)
        return self.planar(crop[:, ::-1] if view.is_mirrored else crop)

    def _around(self, image: np.ndarray, box: Box, stated: Size) -> np.ndarray:
        size = _size_of(image)
        if size != stated and size == stated[::-1]:
            raise Refused(f"upright, it is {size[0]} by {size[1]} pixels, but bbox_file has those the other way round")
        scaled = [edge * size[at % 2] / stated[at % 2] for at, edge in enumerate(box)]
        center, side = _square(scaled, size, self.context)
        halves = [
            min(side / 2, at, end - at) if self.centers_on_box else side / 2
            for at, end in zip(center, size, strict=True)
        ]
        return _crop(image, *((at - half, at + half) for at, half in zip(center, halves, strict=True)))


@dataclass(frozen=True)
class BoxTransform(RawTransform):
    """Makes the rows of CROPS. The square around a box is moved, and shrunk if necessary, to lie inside the image."""

    context: float
    warps: bool

    def pixels(self, path: str, box: Box) -> bytes:
        image = self._read(path)
        size = _size_of(image)
        center, side = _square(list(box), size, self.context)
        spans = [(box[0], box[2]), (box[1], box[3])]
        if not self.warps:
            side = max(min(_round_half_up(side), *size), 1)
            starts = [
                min(max(_round_half_up(at - side / 2), 0), end - side) for at, end in zip(center, size, strict=True)
            ]
            spans = [(start, start + side) for start in starts]
        return self.planar(resized(_crop(image, *spans), self.size))


@dataclass(frozen=True)
class WindowTransform(RawTransform):
    """Makes the rows of SLIDING_WINDOW. Where a window extends beyond the image, the edge pixels are repeated."""

    def pixels(self, path: str, center: Size) -> bytes:
        x, y = (np.arange(side) + at - side // 2 for at, side in zip(center, self.size, strict=True))
        image = self._read(path)
        left, right = max(x[0], 0), x[-1] + 1
        return self.planar(image[y.clip(0, len(image) - 1), left:right].take(x - left, axis=1, mode="clip"))


def _size_of(image: np.ndarray) -> Size:
    return image.shape[1], image.shape[0]


def _round_half_up(coordinate: float) -> int:
    return math.floor(coordinate + 0.5)


def _square(box: list[float], size: Size, context: float) -> tuple[tuple[float, float], float]:
    """Returns the center and the side of the square around a box."""
    left, top, right, bottom = box
    if left > size[0] or top > size[1] or right < 0 or bottom < 0:
        edges = " ".join(f"{edge:g}" for edge in box)
        raise Refused(f"its box '{edges}' in bbox_file lies outside its {size[0]} by {size[1]} pixels")
    return ((left + right) / 2, (top + bottom) / 2), context * max(right - left, bottom - top)


def _crop(image: np.ndarray, *spans: tuple[float, float]) -> np.ndarray:
    """Crops to the spans of x and y, which are rounded and clipped to the image. At least one pixel is left."""
    slices = []
    for (start, end), size in zip(spans, _size_of(image), strict=True):
        first = min(max(_round_half_up(start), 0), size - 1)
        slices.append(slice(first, max(_round_half_up(end), first + 1)))
    return image[slices[1], slices[0]]


def _rotated(image: np.ndarray, degrees: int) -> np.ndarray:
    """Rotates an image counterclockwise about its center, zoomed so that a square image has no empty corners."""
    if not degrees:
        return image
    cos, sin, size = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), _size_of(image)
    zoom, x, y = abs(sin) + abs(cos), size[0] / 2, size[1] / 2
    cos, sin = cos / zoom, sin / zoom
    mapping = cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y
    source = Image.fromarray(image if image.shape[2] > 1 else image[..., 0])
    return np.atleast_3d(np.asarray(source.transform(size, Image.Transform.AFFINE, mapping, Image.Resampling.BILINEAR)))
