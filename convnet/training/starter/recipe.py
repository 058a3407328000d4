"""Builds a small network that trains from scratch, even on a CPU."""

import functools
import itertools
from collections.abc import Sequence

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.builder import Builder
from convnet.formats.pbtxt.writer import set_from
from convnet.training.starter.image_statistics import ImageStatistics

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
