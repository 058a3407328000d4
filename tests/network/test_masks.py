"""Tests that a mask gets its image's flips and crops."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

MODEL = """\
name: "net" seed: 1 max_iter: 8 checkpoint_dir: "runs" default_weight_optimizer { epsilon: 1e-12 }
layer { name: "input" num_channels: 1 image_size_y: 6 image_size_x: 6 }
layer { name: "output" num_channels: 1 loss_function: SQUARED_ERROR }
edge { source: "input" dest: "output" edge_type: CONV_ONETOONE initialization: CONSTANT init_wt: 1 }
"""
SAME, LARGER = (
    'file_pattern: "data.h5" dataset_name: "same"',
    'file_pattern: "data.h5" dataset_name: "larger" image_size: 9',
)
FILES, JITTER = 'file_pattern: "images.txt" data_type: IMAGE_RAW', "jitter_raw_image: true min_scale: 2"


def train(project, rng, image, mask, model=MODEL, **options):
    """The network copies its input, and each mask is its image, so the loss is 0 only if they line up."""
    same = rng.random((8, 36))
    project.store(same=same, square=same.reshape(8, 6, 6), larger=rng.random((8, 81)))
    Image.fromarray(rng.integers(256, size=(20, 30), dtype=np.uint8)).save("a.png")
    Path("images.txt").write_text("a.png\n" * 8)
    Path("net.pbtxt").write_text(model)
    streams = f'data_config {{ layer_name: "output" {mask} }} data_config {{ layer_name: "input" {image} }}'
    Path("train.pbtxt").write_text(f"{streams} batch_size: 4")
    return project.run("train", "net.pbtxt", "train.pbtxt", **options)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        (f"{SAME} can_flip: true", f"{SAME} can_flip: true"),
        (f"{SAME} can_flip: true", SAME),
        (f"{SAME} crop_padding: 2 can_translate: true", SAME),
        (f"{LARGER} can_translate: true can_flip: true", f"{LARGER} can_translate: true can_flip: true"),
        (f"{LARGER} can_translate: true", LARGER),
        (f"{FILES} {JITTER}", f"{FILES} {JITTER}"),
    ],
)
def test_they_line_up(project, rng, device_name, image, mask):
    train(project, rng, image, mask, device=device_name)
    assert np.loadtxt(project.newest("_train.log"), ndmin=2)[-1, -1] < 1e-6


@pytest.mark.parametrize("mask", [f"{SAME} image_size: 6", f"{SAME} can_flip: true", SAME.replace("same", "square")])
def test_the_mask_of_a_flat_layer_lines_up(project, rng, mask):
    flat = MODEL.replace("1 image_size_y: 6 image_size_x: 6", "36").replace("num_channels: 1", "num_channels: 36")
    flat = flat.replace("init_wt: 1 }", 'init_wt: 0 } edge { source: "input" dest: "output" edge_type: IDENTITY }')
    train(project, rng, f"{SAME} image_size: 6 can_flip: true crop_padding: 2 can_translate: true", mask, flat)
    assert np.loadtxt(project.newest("_train.log"), ndmin=2)[-1, -1] < 1e-6


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (SAME, f"{SAME} can_flip: true", "but the images 'input' are not"),
        (f"{LARGER} can_translate: true", f"{LARGER} can_flip: true", "only the targets have can_flip"),
        (f"{LARGER} can_translate: true", SAME, "by 3x3 pixels in the images, and by 0x0 in the targets"),
        (f"{FILES} {JITTER}", FILES, "differ in jitter_raw_image"),
    ],
)
def test_settings_that_would_misalign_them_are_refused(project, rng, image, mask, message):
    assert message in train(project, rng, image, mask, status=1)
