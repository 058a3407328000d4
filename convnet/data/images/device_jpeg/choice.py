"""Chooses between the device's JPEG decoder and the CPU's decoders. See docs/internals/jpeg.md."""

import os
import random
from collections.abc import Sequence

import numpy as np
from PIL import features

from convnet.data.images import resampling
from convnet.data.images.device_jpeg import native
from convnet.data.images.device_jpeg.worker import SCAN_BYTES, buffer_bytes
from convnet.data.images.transform import ImageTransform, Transform
from convnet.support.errors import ConvnetError
from cudamat.runtime.memory import Device

VARIABLE = "CONVNET_DECODER"
MIN_IMAGES = 128  # Fewer images do not repay the decoder's memory and kernels.
SAMPLED_FILES = 16
MAX_WORKER_FRACTION = 1 / 8  # of the memory that is free for this process


def suits_device(transform: Transform, paths: Sequence[str], may_be_gpu: bool) -> bool:
    """Returns whether a device should decode these files, if it is one that `can_decode` them.

    It needs no open device. The device matches Pillow only if Pillow uses libjpeg-turbo.
    """
    choice = _forced_choice()
    is_supported = type(transform) is ImageTransform and transform.interpolation in resampling.REACHES
    if choice == "cpu" or not (is_supported and features.check_feature("libjpeg_turbo")):
        return False
    return choice == "device" or (may_be_gpu and len(paths) >= MIN_IMAGES and _are_mostly_baseline(paths))


def can_decode(device: Device, transform: Transform, ranks_on_device: int = 1) -> bool:
    return _forced_choice() == "device" or (
        device.is_gpu and affordable_workers(device, transform, ranks_on_device) > 0
    )


def affordable_workers(device: Device, transform: Transform, ranks_on_device: int) -> int:
    assert isinstance(transform, ImageTransform)
    budget = min(device.free_bytes() / ranks_on_device, device.pool.limit - device.pool.used) * MAX_WORKER_FRACTION
    return int(budget / sum(buffer_bytes(transform.min_side)))


def _forced_choice() -> str:
    if (choice := os.environ.get(VARIABLE, "").strip().lower()) not in ("", "cpu", "device"):
        raise ConvnetError(f"{VARIABLE} is '{choice}'; set it to cpu or device.")
    return choice


def _are_mostly_baseline(paths: Sequence[str]) -> bool:
    """Returns whether the device takes at least half of a sample. Other files are slower through its fallback."""
    reader, scratch = native.Reader(), np.empty(SCAN_BYTES, np.uint8)
    sample = random.Random(0).sample(paths, SAMPLED_FILES)
    return 2 * sum(any(reader.read([path], scratch)[0]) for path in sample) >= SAMPLED_FILES
