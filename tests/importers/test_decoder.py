"""Tests the segmentation decoder on backbones of each kind."""

import numpy as np
import pytest
from darknet_reference import Darknet, conv
from project import Project
from segmentation_data import COLORS, blocks

import convnet
from convnet.builder import Builder
from convnet.compiler.options import Options
from convnet.data.synthetic import random_dataset
from convnet.formats.hub.model import random_network
from convnet.formats.initialization import starts_untrained
from convnet.formats.pbtxt.decoder import with_decoder
from convnet.formats.pbtxt.ignored import ignored_settings
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.writer import model_text, set_from
from convnet.inference.opening import ModelSource
from convnet.support.errors import ConvnetError
from convnet.training.fine_tuning import NEW_HEAD
from convnet.training.trainer import Trainer
from cudamat.runtime.gpu import DescribedGpu


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Project(capsys)


def taps(network):
    """Returns the backbone's layers that the decoder reads, from the coarsest on."""
    edges = (edge for edge in network.model.edge if edge.dest.startswith("decoder."))
    return [edge.source for edge in edges if not edge.source.startswith("decoder.")]


def residual_network(height, width):
    net = Builder("net", max_iter=60, optimizer={"optimizer_type": "ADAM", "epsilon": 0.02})
    x = net.input("input", 3, height, width, preprocessing={"resize": 40, "mean": [0.5], "std": [0.25]})
    for stage in "ab":
        wide = net.conv(f"{stage}1", x, 8, 1, activation="relu")
        branch = net.conv(f"{stage}2", wide, 8, 3, stride=2, padding=1)
        x = net.add(stage, [branch, net.conv(f"{stage}_shortcut", x, 8, 1, stride=2)], activation="relu")
    net.fc("output", net.fc("hidden", net.average_pool("pool", x), 5, activation="relu"), 4, activation="softmax")
    return net


@pytest.mark.parametrize("size", [(16, 16), (21, 30), (5, 9)])
def test_it_reads_the_blocks_outputs_and_ends_at_the_input_s_size(size):
    old = Network(residual_network(*size).model)
    new = with_decoder(old, 3, ["x", "y", "z"], NEW_HEAD)
    assert taps(new) == ["b", "a", "a1"]
    assert new.last_output.shape == (*size, 3) and new.last_output.has_masks and new.last_output.name == "output"
    assert not {"pool", "hidden"} & new.layers.keys() and "pool" in old.layers
    assert not list(ignored_settings(new.model))
    assert (new.inputs[0].config.preprocessing.resize, new.inputs[0].config.preprocessing.fit) == (0, 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", ["layer4.1.act2", "layer3.1.act2", "layer2.1.act2", "layer1.1.act2", "act1"]),
        ("convnext_atto", ["stages.3.blocks.1", *(f"stages.{stage}.downsample.0" for stage in "321")]),
    ],
)
def test_on_a_hub_s_backbone_only_the_decoder_starts_untrained(name, expected):
    old = random_network(name, (70, 99)).network
    for edge in old.model.edge:
        edge.ClearField("initialization")
    old.model.pretrained_model = "weights.h5"
    new = with_decoder(old, 2, [], {})
    assert taps(new) == expected and new.last_output.shape == (70, 99, 2)
    known = {parameter.name for parameter in old.parameters}
    assert all(starts_untrained(p, new.model) == (p.name not in known) for p in new.parameters if p.belongs_to_edge)


def test_darknet_s_map_of_scores_is_dropped(tmp_path, rng):
    backbone = [conv(4, 3, pad=1, stride=2), ("maxpool", {"stride": 2}), conv(8, 3, pad=1)]
    darknet = Darknet(rng, (3, 20, 28), [*backbone, conv(10, 1, "linear"), ("avgpool", {}), ("softmax", {})])
    new = with_decoder(ModelSource(str(darknet.write(tmp_path))).open().network, 2, [], {})
    assert [new.layers[name].shape for name in taps(new)] == [(5, 7, 8), (10, 14, 4)]


def test_a_segmentation_network_gets_only_new_scores():
    once = with_decoder(Network(residual_network(16, 16).model), 3, [], {})
    twice = with_decoder(once, 5, [], {})
    assert twice.layers.keys() == once.layers.keys() and twice.last_output.shape == (16, 16, 5)


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_transformer_s_patch_tokens_are_laid_out_as_the_image(project, rng, is_exported):
    net = Builder("vit")
    patches = net.conv("patches", net.input("input", 3, 24, 40), 8, 8, stride=8)
    tokens = net.op("padded", net.op("tokens", patches, "reshape", shape=[8, 15, 1]), "pad", before=[0, 2, 0])
    mixed = net.op("heads", net.conv("qkv", tokens, 24, 1), "attention", heads=2)
    block = net.add("block", [tokens, net.op("faint", mixed, "scale", scale=[1e-6])])
    net.fc("output", net.op("first", block, "slice", size=[0, 1, 0]), 4)
    net.write(name := "vit.pbtxt")
    if is_exported:
        project.run("export", name, "--random-weights", "--output", name := "vit.onnx")
    new = with_decoder(ModelSource(name, random_weights=not is_exported).open().network, 2, [], {})
    assert taps(new) == ["block"] and new.last_output.shape == (24, 40, 2)
    with open("new.pbtxt", "w") as file:
        file.write(model_text(new.model, ""))
    images = rng.standard_normal((2, 3, 24, 40), np.float32)
    found = convnet.load("new.pbtxt", random_weights=True, device="cpu").features(images, ["patches", "decoder.grid"])
    np.testing.assert_allclose(found["decoder.grid"], found["patches"], atol=1e-4)


def test_a_transformer_that_merges_its_tokens_is_refused():
    net = Builder("swin")
    patches = net.conv("patches", net.input("input", 3, 32, 48), 8, 8, stride=8)
    merged = net.op("merged", patches, "reshape", shape=[32, 6, 1])
    mixed = net.op("heads", net.conv("qkv", merged, 24, 1), "attention", heads=2)
    net.fc("output", net.average_pool("pool", mixed), 4)
    with pytest.raises(ConvnetError, match="the tokens of layer 'heads' are not the pixels of layer 'patches'"):
        with_decoder(Network(net.model), 2, [], {})


def test_a_network_without_maps_is_refused():
    net = Builder("net")
    net.fc("output", net.input("input", 3, 8, 8), 4, activation="softmax")
    with pytest.raises(ConvnetError, match="no feature map"):
        with_decoder(Network(net.model), 2, [], {})


def test_it_learns(project, rng, device_name):
    masks = np.array([blocks(rng, 15, 18) for _ in range(8)])
    project.store(images=COLORS[masks].transpose(0, 3, 1, 2), labels=masks)
    with open("net.pbtxt", "w") as file:
        file.write(model_text(with_decoder(Network(residual_network(15, 18).model), 3, [], {}).model, ""))
    project.run("train", "net.pbtxt", "train.pbtxt", device=device_name)
    found = convnet.load("net.pbtxt", device=device_name).predict(COLORS[masks[:, ::-1]])
    assert (found.argmax(1) == masks[:, ::-1]).mean() > 0.95


def test_a_gpu_step_has_one_pass_over_the_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu := DescribedGpu("sm_90a"), "compile", lambda kernels: {})
    network = with_decoder(Network(residual_network(21, 30).model), 11, [], {})
    set_from(network.model, {"precision": "BFLOAT16"})
    network.model.train_dataset.CopyFrom(random_dataset(network, 4, 1, tmp_path))
    names = [kernel.name for kernel in Trainer(network.model, gpu, options=Options(deterministic=True)).program.kernels]
    assert [name for name in names if "loss" in name or "softmax" in name] == ["pixel_loss", "pixel_loss_totals"]
