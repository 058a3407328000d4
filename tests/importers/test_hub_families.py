"""Compares a network of each family with a float64 reference. benchmarks/hub_variants.py checks all of the names."""

import functools
from pathlib import Path

import h5py
import hub_reference as convolutional
import hub_transformers as transformers
import numpy as np
import pytest
from hub_reference import Source, assert_close
from PIL import Image

import convnet
from convnet import ConvnetError
from convnet.cli import main
from convnet.formats.hub.model import random_network, read_hub

pytest.importorskip("safetensors.numpy")

CONVOLUTIONAL = {
    "tf_efficientnetv2": convolutional.tf_efficientnetv2,
    "mobilenetv3": convolutional.mobilenetv3,
    "mobilenetv4": convolutional.mobilenetv4,
    "regnety": convolutional.regnety,
    "resnet": convolutional.resnet,
    "seresnet": functools.partial(convolutional.resnet, excites=True),
    "convnext": convolutional.convnext,
    "convnextv2": functools.partial(convolutional.convnext, version="v2"),
    "transformers resnet": convolutional.transformers_resnet,
}
TRANSFORMERS = {
    "timm vit": transformers.timm_vit,
    "timm registers": functools.partial(transformers.timm_vit, registers=2),
    "vit": transformers.vit,
    "vit pooler": functools.partial(transformers.vit, classifies=False),
    "dinov2": transformers.dinov2,
    "dinov2 registers": functools.partial(transformers.dinov2, registers=3),
    "clip": transformers.clip,
}
FAMILIES = CONVOLUTIONAL | TRANSFORMERS
ODD_SIZE = (35, 50)


@pytest.fixture
def photos(tmp_path, rng, monkeypatch):
    """Makes the working folder, with reddish and bluish images in a folder for each class."""
    monkeypatch.chdir(tmp_path)
    for name, color in (("blue", (0, 0, 120)), ("red", (120, 0, 0))):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(16):
            Image.fromarray((rng.integers(0, 128, (36, 36, 3)) + color).astype(np.uint8)).save(folder / f"{number}.png")
    return sorted(Path("photos").glob("*/*"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_output_at_another_size(tmp_path, rng, device_name, family):
    source = Source(FAMILIES[family], rng, ODD_SIZE)
    network = convnet.load(source.write(tmp_path), device=device_name, input_size=ODD_SIZE, precision="float32")
    assert_close(network.predict(source.x), source.y)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["mobilenetv3", "convnextv2", "dinov2 registers", "clip"])
def test_16_bits_give_about_the_same(tmp_path, rng, device_name, family, precision):
    source = Source(FAMILIES[family], rng)
    network = convnet.load(source.write(tmp_path), device=device_name, precision=precision)
    assert_close(network.predict(source.x), source.y, 0.03 if precision == "float16" else 0.2)


@pytest.mark.parametrize("size", [(32, 32), (16, 24), (8, 8)])
@pytest.mark.parametrize("family", ["timm vit", "dinov2"])
def test_positions_are_kept_or_shrunk(tmp_path, rng, family, size):
    source = Source(FAMILIES[family], rng, size)
    network = convnet.load(source.write(tmp_path), device="cpu", input_size=None if size == (32, 32) else size)
    assert_close(network.predict(source.x), source.y)


@pytest.mark.parametrize(("size", "patches"), [((7, 32), "0"), ((4096, 4096), "262,144")])
def test_too_few_or_too_many_patches_are_refused(tmp_path, rng, size, patches):
    with pytest.raises(ConvnetError, match=f"has {patches} patches of 8 pixels"):
        read_hub(Source(transformers.vit, rng).write(tmp_path), size)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_import_and_an_export_give_the_same_output(tmp_path, rng, monkeypatch, family):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    source = Source(FAMILIES[family], rng)
    assert main(["import", source.write(tmp_path / "net"), "--input-size", "32"]) == 0
    assert main(["export", "net.pbtxt", "--output", "net.onnx"]) == 0
    session = onnxruntime.InferenceSession("net.onnx", providers=["CPUExecutionProvider"])
    assert_close(session.run(None, {"input": source.x})[0], source.y)


@pytest.mark.parametrize("family", ["seresnet", "convnext", "dinov2", "clip", "timm vit"])
def test_fine_tuning_learns_and_keeps_a_frozen_backbone(tmp_path, rng, photos, device_name, family):
    name, is_frozen = Source(FAMILIES[family], rng).write(tmp_path / "net"), family in TRANSFORMERS
    assert main(["import", name, "--classes", "photos", *["--freeze"] * is_frozen]) == 0
    assert main(["train", "net.pbtxt", "photos", "--batch-size", "8", "--device", device_name]) == 0
    before, after = (convnet.load(model, device=device_name, precision="float32") for model in (name, "net.pbtxt"))
    assert (after.predict(photos).argmax(1) == np.repeat([0, 1], 16)).mean() >= 0.9
    old, new = (network.features(photos, ["embedding"])["embedding"] for network in (before, after))
    assert np.allclose(old, new, atol=1e-5) == is_frozen


def test_training_through_attention_is_refused(tmp_path, rng, photos, capsys):
    assert main(["import", Source(transformers.dinov2, rng).write(tmp_path / "net"), "--classes", "photos"]) == 0
    assert main(["train", "net.pbtxt", "photos", "--device", "cpu"]) != 0
    assert "import the model with --freeze" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "width"), [("clip", 6), ("vit pooler", 16), ("dinov2 registers", 32)])
def test_the_embedding_is_extracted_by_default(tmp_path, rng, photos, family, width):
    name = Source(FAMILIES[family], rng).write(tmp_path / "net")
    assert main(["extract", name, "photos", "--output", "features.h5", "--device", "cpu"]) == 0
    expected = convnet.load(name, device="cpu").features(photos, ["embedding"])["embedding"]
    with h5py.File("features.h5") as file:
        (features,) = (values[:] for values in file.values() if values.dtype == np.float32)
    assert_close(np.sort(features, 0), np.sort(expected.reshape(32, width), 0))


def test_a_backbone_has_no_classes_to_print(tmp_path, rng, photos, capsys):
    assert main(["predict", Source(transformers.clip, rng).write(tmp_path / "net"), str(photos[0])]) != 0
    assert "is a backbone's embedding" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "count"),
    [  # These are the numbers of parameters that timm reports.
        ("efficientnet_b0", 5_288_548),
        ("tf_efficientnet_b3.ns_jft_in1k", 12_233_232),
        ("efficientnet_lite2", 6_092_072),
        ("mobilenetv2_100", 3_504_872),
        ("mobilenetv3_large_100", 5_483_032),
        ("regnetx_016", 9_190_136),
        ("convnext_atto", 3_695_520),
        ("vit_tiny_patch16_224", 5_717_416 - 192),  # The class token is added to its position.
    ],
)
def test_a_name_alone_gives_a_network_of_the_right_size(name, count):
    network = random_network(name).network
    assert sum(parameter.size for parameter in network.parameters if parameter.is_trainable) == count
    assert (network.inputs[0].shape, network.last_output.shape.size) == ((224, 224, 3), 1000)


def test_a_random_backbone_follows_its_seed():
    first, same, other = (random_network("regnety_002", (32, 32), 0, seed) for seed in (1, 1, 2))
    assert first.network.last_output.shape.size == 368
    name = first.network.parameters[0].name
    assert np.array_equal(first.weights[name], same.weights[name])
    assert not np.array_equal(first.weights[name], other.weights[name])
