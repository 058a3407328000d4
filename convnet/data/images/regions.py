"""Chooses the parts of an image that become its views. The CPU's decoders and the device's both follow it."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

from convnet.data.images.decoding import Box, Extent
from convnet.data.images.views import Size, views_of

MAX_ASPECT_RATIO, CROP_TRIES = 4 / 3, 10

PixelBox = tuple[int, int, int, int]


class Region(NamedTuple):
    """Describes a view: the `box` of the pixels is resized to `size`, placed at `offset`, and perhaps mirrored."""

    box: Box
    size: Size
    offset: Size = (0, 0)
    is_mirrored: bool = False

    def reach(self, image: Size, filter_radius: int) -> tuple[PixelBox, Box]:
        """Returns the pixels that an antialiasing filter reaches, and the box relative to those."""
        (left, top, right, bottom), (width, height) = self.box, self.size
        x, y = filter_radius * max((right - left) / width, 1), filter_radius * max((bottom - top) / height, 1)
        first_x, first_y = max(int(left - x), 0), max(int(top - y), 0)
        reach = first_x, first_y, min(math.ceil(right + x), image[0]), min(math.ceil(bottom + y), image[1])
        return reach, (left - first_x, top - first_y, right - first_x, bottom - first_y)


def crops(image: Extent, size: Size, box: Size, covers: bool, ten_crop: bool, rounds_down: bool) -> list[Region]:
    """Returns crops of `size` from the image, as if it were resized to `box` or, if it `covers`, to cover that."""
    (width, height), whole = size, box
    if covers:
        whole = (
            max(box[0], int(box[1] * image.width / image.height)),
            max(box[1], int(box[0] * image.height / image.width)),
        )
    x, y = image.width / whole[0], image.height / whole[1]
    rounding: Callable[[float], int] = math.floor if rounds_down else round
    return [
        Region(
            _in_pixels(image, (left * x, top * y, (left + width) * x, (top + height) * y)), size, (0, 0), is_mirrored
        )
        for (left, top), is_mirrored in views_of(whole, size, ten_crop, rounding=rounding)
    ]


def letterboxes(image: Extent, size: Size, ten_crop: bool) -> list[Region]:
    """Returns views that hold the whole image at their center."""
    width = max(min(size[0], int(size[1] * image.width / image.height)), 1)
    height = max(min(size[1], int(size[0] * image.height / image.width)), 1)
    box, offset = (
        _in_pixels(image, (0, 0, image.width, image.height)),
        ((size[0] - width) // 2, (size[1] - height) // 2),
    )
    return [Region(box, (width, height), offset, view.is_mirrored) for view in views_of(size, size, ten_crop)]


def random_crop(image: Extent, size: Size, min_area: float, seed: int) -> Region:
    """Returns a random resized crop, as in Inception (Szegedy et al.).

    If no draw fits inside the image, it returns the center, cropped to the nearest allowed aspect ratio.
    """
    width, height, draw = image.width, image.height, random.Random(seed).uniform
    for _ in range(CROP_TRIES):
        area, ratio = width * height * draw(min_area, 1), MAX_ASPECT_RATIO ** draw(-1, 1)
        new_width, new_height = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if new_width <= width and new_height <= height:
            left, top = draw(0, width - new_width), draw(0, height - new_height)
            box = left, top, min(left + new_width, width), min(top + new_height, height)
            return Region(_in_pixels(image, box), size)
    new_width, new_height = min(width, height * MAX_ASPECT_RATIO), min(height, width * MAX_ASPECT_RATIO)
    box = (width - new_width) / 2, (height - new_height) / 2, (width + new_width) / 2, (height + new_height) / 2
    return Region(_in_pixels(image, box), size)


def _in_pixels(image: Extent, box: Box) -> Box:
    """Converts a box that is relative to the image's exact extent."""
    left, top = image.left, image.top
    return left + box[0], top + box[1], min(left + box[2], image.size[0]), min(top + box[3], image.size[1])
