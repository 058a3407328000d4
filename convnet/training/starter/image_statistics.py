"""Estimates the size, the mean and the standard deviation of a set of images, from a random subset."""

import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convnet.data.images.bit_depth import checked_bit_depth
from convnet.data.images.decoding import explain, upright_size
from convnet.data.images.transform import ImageTransform
from convnet.support.errors import ConvnetError

MAX_IMAGES = 200
THUMBNAIL = ImageTransform((64, 64), (64, 64))
MIN_STD = 0.02  # A channel that hardly varies must not be amplified.


class ImageStatistics(NamedTuple):
    """Describes a set of images. `mean` and `std` are of pixel / 255, and have one value if all images are gray."""

    side: int  # the median shorter side
    mean: list[float]
    std: list[float]
    unreadable: dict[str, str]  # the reasons, by path
    bit_depth: int  # of its 16-bit images, or 0

    @property
    def channels(self) -> int:
        return len(self.mean)


def measure_images(paths: Sequence[str], bit_depth: int = 0) -> ImageStatistics:
    thumbnail = THUMBNAIL._replace(bit_depth=checked_bit_depth(paths, bit_depth))
    sides, thumbnails, unreadable = [], [], {}
    for path in sorted(random.Random(0).sample(paths, min(MAX_IMAGES, len(paths)))):
        try:
            size, pixels = upright_size(path), thumbnail.pixels(path, 0)
        except Exception as error:  # A damaged file can make a decoder raise anything.
            unreadable[path] = explain(error)
        else:
            sides.append(min(size))
            thumbnails.append(np.frombuffer(pixels, np.uint8).reshape(3, -1))
    if not sides:
        path, reason = next(iter(unreadable.items()))
        raise ConvnetError(f"cannot read {path}: {reason}. Nor could any other image that was tried; convert them.")
    planes = np.concatenate(thumbnails, axis=1) / 255
    if (planes == planes[0]).all():
        planes = planes[:1]
    mean, std = planes.mean(axis=1), planes.std(axis=1).clip(MIN_STD)
    side = statistics.median_low(sides)
    return ImageStatistics(side, mean.round(3).tolist(), std.round(3).tolist(), unreadable, thumbnail.bit_depth)
