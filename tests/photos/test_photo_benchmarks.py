"""Tests the benchmarks that start from images, and PyTorch's counterpart of the newer layers, on the CPU."""

import json

import numpy as np
import pytest
from PIL import Image
from test_benchmarks import figures_of, needs

from convnet.builder import Builder


@pytest.fixture
def samples(tmp_path, rng):
    (tmp_path / "samples").mkdir()
    for number in range(3):
        Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8)).save(tmp_path / "samples" / f"{number}.png")
    return tmp_path / "samples"


@needs("timm")
def test_extraction_agrees_with_the_peer(samples, tmp_path):
    import timm
    from safetensors.torch import save_file

    network = timm.create_model("resnet18")
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": network.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (result,) = figures_of("photos_extract.py", samples, "--model", f"hf:{tmp_path}", "--count", 5, "--device", "cpu")
    assert result["least_cosine"] > 0.9999
    assert min(result["ours_s"], result["torch_s"], result["peak_mib"]) > 0


def test_training_is_timed_through_the_command(samples):
    flags = "--only", "ours", "--count", 4, "--batch-size", 1, "--warm-up", 1, "--device", "cpu"
    (result,) = figures_of("photos_train.py", samples, *flags)
    assert result["ours_images_per_s"] > 0 and result["distinct_photos"] == 3


def test_both_decoders_are_timed(samples):
    (result,) = figures_of("jpeg_decoding.py", samples, "--count", 5, "--side", 100, "--device", "cpu")
    assert min(result["cpu_images_per_s"], result["device_images_per_s"]) > 0 and result["left_to_cpu"] == 0


@needs("torch")
def test_local_edges_and_darknets_activations_agree_with_pytorch(tmp_path):
    net = Builder("net")
    x = net.conv("stem", net.input("input", 3, 7, 6), 4, 2)
    x = net.conv("local", x, 5, 3, edge_type="LOCAL", stride=2, padding=1, padding_bottom=2)
    for activation in ("elu", "selu", "hard_tanh", "ramp", "loggy", "lhtan", "plse", "stair"):
        x = net.add(f"after_{activation}", [x, net.conv(activation, x, 5, 1, activation=activation)])
    net.fc("output", x, 5, activation="softmax")
    net.write(tmp_path / "net.pbtxt")
    (result,) = figures_of("agreement.py", tmp_path / "net.pbtxt", "--batch-size", 8, "--device", "cpu")
    assert max(result["float32"]["loss"]["ours"], result["float32"]["worst"]["ours"]) < 2e-5
