"""A small network that learns from nothing, on a CPU too, and the data configs for it."""

import functools
import itertools
from collections.abc import Sequence

from convnet.formats.pbtxt.builder import Builder
from convnet.formats.pbtxt.schema import Config
from convnet.formats.pbtxt.writer import set_from
from convnet.training.starter.image_statistics import Survey

SMALLEST_SIDE, LARGEST_SIDE = 8, 64  # of an input whose size is not asked for
LARGEST_UNSTRIDED, LARGEST_LAST_MAP = 48, 8
FIRST_CHANNELS, MOST_CHANNELS = 32, 256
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


def input_size_for(photos: Survey) -> tuple[int, int]:
    side = min(max(photos.side, SMALLEST_SIDE), LARGEST_SIDE)
    return side, side


def starter_model(classes: Sequence[str], photos: Survey, size: tuple[int, int]) -> Config:
    """One convolution, and then stages that halve the image and convolve it twice, until it is small."""
    net, channels = Builder("net"), FIRST_CHANNELS
    set_from(net.model, RECIPE)
    conv = functools.partial(net.conv, kernel_size=3, padding=1, batch_normalize=True, activation="relu")
    preprocessing = {"mean": photos.mean, "std": photos.std, "bit_depth": photos.bit_depth or None}
    x = net.input("input", photos.channels, *size, preprocessing=preprocessing)
    stride = 2 if min(size) > LARGEST_UNSTRIDED else 1
    x, side = conv("conv1", x, channels, stride=stride), -(-min(size) // stride)
    for stage in itertools.count(2):
        if side > 1:
            x, side = net.max_pool(f"pool{stage}", x, 2), side // 2
        channels = min(2 * channels, MOST_CHANNELS)
        x = conv(f"conv{stage}b", conv(f"conv{stage}a", x, channels), channels)
        if side <= LARGEST_LAST_MAP:
            break
    net.fc("output", net.average_pool("features", x), len(classes), activation="softmax", class_name=classes)
    return net.model
