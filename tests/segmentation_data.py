"""Writes small segmentation data sets, whose images show their masks' classes as colors."""

from pathlib import Path

import numpy as np
from PIL import Image

COLORS = np.array([[20, 20, 20], [230, 30, 30], [30, 30, 230]], np.uint8)
MODEL = """\
name: "net" seed: 3 max_iter: 40 print_after: 10 validate_after: 10 checkpoint_dir: "runs"
default_weight_optimizer { optimizer_type: ADAM epsilon: 0.05 }
layer { name: "input" num_channels: 3 image_size_y: 12 image_size_x: 16 preprocessing { fit: STRETCH } }
layer { name: "conv" num_channels: 6 activation: TANH }
layer { name: "output" num_channels: 3 activation: PIXEL_SOFTMAX }
edge { source: "input" dest: "conv" edge_type: CONVOLUTIONAL kernel_size: 3 padding: 1 shared_bias: true }
edge { source: "conv" dest: "output" edge_type: CONV_ONETOONE }
"""


def blocks(rng, height=12, width=16, classes=3):
    """Returns a mask of 3x4 blocks, which has every class."""
    cells = rng.permutation(np.arange(12) % classes).reshape(3, 4).astype(np.uint8)
    return cells[np.arange(height) * 3 // height][:, np.arange(width) * 4 // width]


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def write_folder(folder, masks, encode=lambda mask: mask, image="images/{}.png", mask="masks/{}.png", **options):
    for number, own in enumerate(masks):
        save(Path(folder, image.format(f"s{number:02}")), COLORS[own % 3])
        save(Path(folder, mask.format(f"s{number:02}")), encode(own), **options)


def mean_iou(predicted, true, classes):
    counts = true != 255
    table = np.bincount(true[counts].astype(int) * classes + predicted[counts], minlength=classes**2)
    table = table.reshape(classes, classes)
    unions = table.sum(0) + table.sum(1) - table.diagonal()
    return (table.diagonal()[unions > 0] / unions[unions > 0]).mean()
