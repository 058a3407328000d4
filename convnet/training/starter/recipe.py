"""Measures a set of images, and builds a small network for them that trains from scratch, even on a CPU."""

import functools
import itertools
import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convnet.data.images.bit_depth import checked_bit_depth
from convnet.data.images.decoding import explain, upright_size
from convnet.data.images.transform import ImageTransform
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.builder import Builder
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError

MAX_IMAGES = 200
THUMBNAIL = ImageTransform((64, 64), (64, 64))
MIN_STD = 0.02  # A channel that hardly varies must not be amplified.
MIN_SIDE, MAX_SIDE = 8, 64  # of the default input size
MAX_UNSTRIDED_SIDE, MAX_FINAL_SIDE = 48, 8
FIRST_CHANNELS, MAX_CHANNELS = 32, 256
OPTIMIZER = {"optimizer_type": "ADAMW", "epsilon": 0.003, "epsilon_decay": "COSINE", "warmup_epochs": 1}
RECIPE = {
    "precision": "BFLOAT16",
    "checkpoint_dir": "runs",
    "max_epochs": 30,
    "print_after_epochs": 1,
    "validate_after_epochs": 1,
    "default_weight_optimizer": OPTIMIZER | {"l2_decay": 0.05},
    "default_bias_optimizer": OPTIMIZER,
}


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


def input_size_for(images: ImageStatistics) -> tuple[int, int]:
    side = min(max(images.side, MIN_SIDE), MAX_SIDE)
    return side, side


def starter_model(classes: Sequence[str], images: ImageStatistics, size: tuple[int, int]) -> schema.Model:
    """Returns one convolution followed by stages that each halve the image and convolve it twice, until it is small."""
    net, channels = Builder("net"), FIRST_CHANNELS
    set_from(net.model, RECIPE)
    conv = functools.partial(net.conv, kernel_size=3, padding=1, batch_normalize=True, activation="relu")
    preprocessing = {"mean": images.mean, "std": images.std, "bit_depth": images.bit_depth or None}
    x = net.input("input", images.channels, *size, preprocessing=preprocessing)
    stride = 2 if min(size) > MAX_UNSTRIDED_SIDE else 1
    x, side = conv("conv1", x, channels, stride=stride), -(-min(size) // stride)
    for stage in itertools.count(2):
        if side > 1:
            x, side = net.max_pool(f"pool{stage}", x, 2), side // 2
        channels = min(2 * channels, MAX_CHANNELS)
        x = conv(f"conv{stage}b", conv(f"conv{stage}a", x, channels), channels)
        if side <= MAX_FINAL_SIDE:
            break
    net.fc("output", net.average_pool("features", x), len(classes), activation="softmax", class_name=classes)
    return net.model
