"""Runs the benchmark scripts on small batches. Those that compare with PyTorch skip without it."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from segmentation_data import blocks, write_folder

from convnet.builder import Builder

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}: the benchmarks extra")


def launch(script, *arguments):
    return subprocess.run([sys.executable, BENCHMARKS / script, *map(str, arguments)], capture_output=True, text=True)


def figures_of(script, *arguments):
    process = launch(script, *arguments)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture
def one_batch_of_cifar(tmp_path, rng):
    """Writes images in which each class has its own color."""
    path, colors = tmp_path / "cifar10.h5", rng.integers(200, size=(10, 3, 1, 1))
    with h5py.File(path, "w") as file:
        for split in ("train", "test"):
            file[f"{split}_labels"] = labels = rng.integers(10, size=256)
            file[split] = (colors[labels] + rng.integers(50, size=(256, 3, 32, 32))).astype(np.uint8)
        file["pixel_mean"], file["pixel_std"] = [125.0] * 3, [60.0] * 3
    return path


def test_segmentation_trains_the_unet_on_masks(tmp_path, rng, device_name):
    for split in ("train", "test"):
        write_folder(tmp_path / split, [blocks(rng) for _ in range(8)])
    flags = "--camvid", tmp_path, "--epochs", 2, "--input-size", 16, 16, "--device", device_name
    (result,) = figures_of("segmentation.py", "unet", *flags)
    assert 0 < result["mean_iou"] < 1


def test_run_prints_a_line_for_each_workload(device_name):
    names = ["lenet", "resnet20", "adder-resnet20", "char-lstm", "resnet50-infer-1"]
    names += ["timm:mobilenetv3_small_050:train:8", "timm:regnetx_002:infer:8"]
    results = figures_of("run.py", *names, "--batch-size", 4, "--device", device_name)
    assert [result["workload"] for result in results] == names
    assert all(min(result["ms"], result["first_step_s"], result["peak_mib"]) > 0 for result in results)


def test_run_takes_an_engine():
    results = figures_of("run.py", "lenet", "inception-infer-1", "--engine", "Native", "--device", "cpu")
    assert [(result["engine"], result["cudnn_launches"]) for result in results] == [("native", 0)] * 2
    process = launch("run.py", "lenet", "--engine", "cudnn", "--device", "cpu")
    assert process.returncode and process.stderr.startswith("error: lenet: the engine cudnn does not run on the CPU")


@pytest.mark.parametrize(
    "workload", [["lenet"], ["char-lstm", "--batch-size", 4], ["mobilenetv3-infer-1"]], ids=lambda words: words[0]
)
def test_startup_times_both_states_of_the_cache(workload, device_name):
    (result,) = figures_of("startup.py", *workload, "--repeats", 1, "--device", device_name)
    assert min(result["empty_cache_s"], result["warm_cache_s"]) > 0


def test_resnet20_learns_by_its_recipe(one_batch_of_cifar, device_name):
    flags = "--cifar10", one_batch_of_cifar, "--max-iter", 120, "--batch-size", 16, "--device", device_name
    (result,) = figures_of("converge.py", "resnet20", *flags)
    assert result["steps"] == 120
    assert result["accuracy"] > 0.4  # chance is 0.1


def test_the_adder_network_learns_by_its_recipe(one_batch_of_cifar, gpu):
    flags = "--cifar10", one_batch_of_cifar, "--max-iter", 400, "--batch-size", 16, "--device", "cuda"
    (result,) = figures_of("converge.py", "adder-resnet20", *flags)
    assert result["accuracy"] > 0.4


def test_the_character_model_is_measured_on_the_last_tenth(tmp_path, device_name):
    (tmp_path / "text").write_text("aaab" * 450 + "c" * 200)
    flags = "--text", tmp_path / "text", "--max-iter", 3, "--batch-size", 4, "--device", device_name
    (result,) = figures_of("converge.py", "char-lstm", *flags)
    assert result["accuracy"] == 0 and result["loss"] > np.log(3)
    assert "name a text with --text" in launch("converge.py", "char-lstm").stderr


def test_epochs_are_timed_against_the_bare_step(one_batch_of_cifar):
    (result,) = figures_of("epochs.py", "resnet20", "--cifar10", one_batch_of_cifar, "--epochs", 2, "--device", "cpu")
    assert result["ms"] == pytest.approx(1e3 * result["epoch_s"], rel=0.01)
    assert result["share_of_bare_rate"] == pytest.approx(result["bare_ms"] / result["ms"], rel=0.02)


def test_an_unknown_workload_is_refused_with_the_choices():
    process = launch("run.py", "resnet18")
    assert process.returncode == 2
    assert "there is no workload 'resnet18'; choose from lenet, resnet20" in process.stderr


def test_a_seed_that_no_model_can_hold_is_refused():
    process = launch("converge.py", "resnet20", "--seed", 2**31, "--device", "cpu")
    assert process.returncode and "Traceback" not in process.stderr
    assert "--seed must be from -2147483648 to 2147483647" in process.stderr


@needs("timm")
@needs("transformers")
def test_resnets_agree_with_timm_in_every_module():
    lines = figures_of("hub_variants.py", "resnet*", "resnext*", "wide_resnet*", "--device", "cpu")
    assert lines and all(line["passes"] for line in lines)


@needs("torch")
def test_gradients_agree_with_pytorch(tmp_path, device_name):
    net, halves = Builder("net"), [{"name": "low", "num_channels": 3}, {"name": "high", "num_channels": 5}]
    x = net.input("input", 3, 11, 9)
    x = net.conv("stem", x, 0, 3, padding=1, batch_normalize=True, activation="relu", layer_slice=halves)
    y = net.conv("wide", x, 8, 3, padding=2, dilation=2, groups=2, batch_normalize=True, bn_form="ORIGINAL")
    z = net.conv("part", x, 4, 2, source_slice="low", padding_bottom=1, padding_right=1, activation="gelu")
    x = net.concat("both", [net.add("sum", [y, x], activation="leaky_relu"), z])
    x = net.average_pool("mean", net.max_pool("max", x, 2, ceil_mode=True), 3, stride=2, padding=1)
    x = net.fc("hidden", x, 16, batch_normalize=True, activation="tanh")
    net.fc("output", x, 5, activation="softmax", label_smoothing=0.1)
    net.write(tmp_path / "net.pbtxt")
    (result,) = figures_of("agreement.py", tmp_path / "net.pbtxt", "--batch-size", 8, "--device", device_name)
    assert result["tensors"] == 13
    assert max(result["float32"]["loss"]["ours"], result["float32"]["worst"]["ours"]) < 2e-5


@needs("torch")
def test_adder_and_recurrent_gradients_agree_with_pytorch(tmp_path, device_name):
    net = Builder("net")
    x = net.input("input", 3, 6, 5, image_size_t=4)
    x = net.adder("adder", x, 5, 3, padding=1, stride=2, batch_normalize=True, activation="tanh")
    y = net.recurrent("lstm", net.input("words", 7, one_hot=True, image_size_t=4), 6, num_stacks=2)
    x = net.add("sum", [net.recurrent("gru", x, 6, "GRU", bidirectional=True), y])
    net.conv("output", x, 7, 1, activation="frame_softmax")
    net.write(tmp_path / "net.pbtxt")
    (result,) = figures_of("agreement.py", tmp_path / "net.pbtxt", "--batch-size", 3, "--device", device_name)
    assert result["tensors"] == 21
    assert max(result["float32"]["loss"]["ours"], result["float32"]["worst"]["ours"]) < 5e-5


@needs("torch")
@pytest.mark.parametrize("workload", ["lenet", "adder-resnet20", "char-lstm"])
def test_the_peer_is_timed_beside_us(workload):
    results = figures_of("peer.py", workload, "--batch-size", 2, "--device", "cpu")
    assert [result["mode"] for result in results] == ["convnet", "eager"]
    assert all(result["ms"] > 0 and result["device"] == "cpu" for result in results)


@needs("timm")
@pytest.mark.parametrize("workload", ["timm:regnetx_002:train:2", "timm:regnetx_002:infer:1"])
def test_the_peer_runs_timms_networks(workload):
    (result,) = figures_of("peer.py", workload, "--modes", "eager", "--device", "cpu")
    assert result["ms"] > 0


OUR_LINE = '{"workload": "lenet", "ms": 0.1, "device": "cuda:0 (Card)", "precision": "bfloat16"}\n'
INFERENCE_LINE = OUR_LINE.replace("lenet", "resnet50-infer-1")
PEER_LINES = '{"workload": "lenet", "mode": "eager", "ms": 1.5}\n{"workload": "lenet", "mode": "graph", "ms": 0.25}\n'


@needs("matplotlib")
def test_the_chart_compares_us_with_the_peers_best_mode(tmp_path):
    (tmp_path / "times").write_text(f"{OUR_LINE}warning: not a figure\n{PEER_LINES}{INFERENCE_LINE}")
    assert launch("chart.py", tmp_path / "times", "--output", tmp_path / "speed.svg").returncode == 0
    chart = (tmp_path / "speed.svg").read_text()
    assert all(words in chart for words in ("lenet: 2.50x", "(Card, bfloat16)", "PyTorch, eager", "0.250"))


@needs("matplotlib")
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("", "there are no figures"),
        (OUR_LINE, "lenet has only convnet; add the output of `peer.py lenet`"),
        (OUR_LINE + '{"workload": "lenet", "accuracy": 0.9}', "line 2: this is not a line of run.py"),
        (OUR_LINE + OUR_LINE.replace("Card", "Other") + PEER_LINES, "draw one device"),
    ],
)
def test_the_chart_refuses_figures_that_cannot_be_compared(tmp_path, lines, message):
    (tmp_path / "times").write_text(lines)
    process = launch("chart.py", tmp_path / "times", "--output", tmp_path / "speed.svg")
    assert process.stderr.startswith("error: ") and message in process.stderr
    assert not (tmp_path / "speed.svg").exists()


def test_streaming_is_timed_at_two_sizes_and_beside_resident_data(tmp_path):
    net = Builder("net")
    net.fc("classes", net.input("image", 1, 8, 8), 10, activation="softmax")
    net.write(model := tmp_path / "net.pbtxt")
    results = figures_of("streaming.py", model, "--batch-size", 2, "--chunks", 2, "--device", "cpu")
    modes = [(result["mode"], result["rows"]) for result in results]
    assert modes[:3] == [("streamed", 80), ("streamed", 800), ("resident", 800)]
    assert all(result["images_per_s"] > 0 for result in results)
