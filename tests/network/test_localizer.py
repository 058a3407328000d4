"""A localizer's targets, against the boxes that can be seen in the very crops that the network gets."""

import itertools
from pathlib import Path

import h5py
import numpy as np
import pytest
from google.protobuf import text_format

from convnet.data.dataset import Dataset
from convnet.data.device.feed import Feed
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.localizer import fields_of_view
from convnet.formats.pbtxt.network import Network
from cudamat.ops import batches
from cudamat.ops.boxes import ReceptiveField, box_targets
from cudamat.ops.images import images
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.program import Program

MODEL = """
name: "net" seed: 1 localizer: true patch_size: 10 max_iter: 60 print_after: 30 checkpoint_dir: "runs"
default_weight_optimizer { epsilon: 0.003 } default_bias_optimizer { epsilon: 0.03 }
layer { name: "input" num_channels: 2 image_size_y: 9 image_size_x: 10 }
layer { name: "pool" }
layer { name: "boxes" num_channels: 4 loss_function: SQUARED_ERROR }
edge { source: "input" dest: "pool" edge_type: AVERAGE_POOL kernel_size: 3 stride: 2 padding: 1 }
edge { source: "pool" dest: "boxes" edge_type: CONVOLUTIONAL kernel_size_y: 3 kernel_size_x: 2 stride: 2 init_wt: 0.01 }
"""
DATA = """
data_config { layer_name: "input" file_pattern: "places.h5" dataset_name: "places" image_size: 14
  can_translate: true can_flip: true }
data_config { layer_name: "boxes" file_pattern: "boxes.txt" data_type: BOUNDING_BOX noise_layer_name: "input" }
batch_size: 12
"""


@pytest.fixture
def boxes(project, rng):
    """In stored pixels, which are half the photos'. Each pixel of an image holds its own y and x."""
    with h5py.File("places.h5", "w") as file:
        file["places"] = np.tile(np.mgrid[:14, :14].ravel() / 16, (12, 1))
    corners = [rng.uniform(0, 7, (row % 4, 2)) for row in range(12)]
    boxes = [np.hstack([own, own + rng.uniform(1, 7, own.shape)]).round(2) for own in corners]
    Path("boxes.txt").write_text("".join(f"28 28 {' '.join(map(str, 2 * own.ravel()))}\n" for own in boxes))
    return boxes


def test_targets_follow_each_crop_and_mirror(device, boxes):
    network = Network(text_format.Parse(MODEL, schema.Model()))
    (first, _, last), config = network.layers.values(), text_format.Parse(DATA, schema.DatasetConfig())
    feed = Feed(device, Dataset(network, config, [first, last]))
    crops, targets = images(device, (12, 9, 10, 2), FLOAT32), images(device, (12, 1, 1, 16), FLOAT32)
    launches = batches.gather(feed.source(first), crops)
    launches += box_targets(feed.source(last), feed.fields_of_view(last), targets) + batches.count_step(feed.step)
    feed.run(Program(launches, [crops, targets]), 3)

    expected, mirrors = np.zeros((12, 4, 2, 2)), 0
    for case, crop in enumerate(16 * crops.download().astype(float)):
        (top, left), is_mirrored = crop[0, 0], crop[0, 0, 1] > crop[0, 1, 1]
        xmin, ymin, xmax, ymax = boxes[case].T
        xmin, xmax = (left + 1 - xmax, left + 1 - xmin) if is_mirrored else (xmin - left, xmax - left)
        mirrors += is_mirrored
        for row, column in itertools.product(range(2), range(2)) if len(xmin) else ():
            own = np.array([xmin, ymin - top, xmax, ymax - top]) - np.tile([4 * column - 1, 4 * row - 1], 2)[:, None]
            seen = np.clip(own, 0, np.tile([5, 7], 2)[:, None])
            shares = np.prod(seen[2:] - seen[:2], axis=0) / np.prod(own[2:] - own[:2], axis=0)
            expected[case, :, row, column] = own[:, shares.round(6).argmax()] / 10
    assert 0 < mirrors < 12
    np.testing.assert_allclose(targets.download().reshape(expected.shape), expected, atol=1e-6)


def test_it_learns(project, device_name, boxes):
    Path("net.pbtxt").write_text(MODEL)
    Path("train.pbtxt").write_text(DATA)
    project.run("train", "net.pbtxt", "train.pbtxt", device=device_name)
    first, second = np.loadtxt(project.newest("_train.log"))[:, 2]
    assert second < 0.9 * first


def test_an_fc_edge_sees_the_whole_image():
    model = text_format.Parse(MODEL, schema.Model())
    del model.layer[1], model.edge[:]
    model.edge.add(source="input", dest="boxes")
    network = Network(model)
    assert fields_of_view(network, network.outputs[0]) == (1, 1, ReceptiveField(0, 1, 9), ReceptiveField(0, 1, 10), 10)


def test_a_layer_that_cannot_take_boxes_is_named(project, boxes):
    Path("net.pbtxt").write_text(MODEL.replace("num_channels: 4", "num_channels: 5"))
    Path("train.pbtxt").write_text(DATA)
    assert "layer 'boxes' takes boxes" in project.run("train", "net.pbtxt", "train.pbtxt", status=1)
