"""Networks with ADDER edges, through the commands, against float64."""

from pathlib import Path

import numpy as np
import pytest
from awkward_models import CLASSES, CLIP, IMAGE, REGRESSION, SAME, SLICES, layer, model_of
from pairs import BATCH, Pair, assert_close, streams, write
from project import read
from scipy import stats

import convnet

NORMED = "batch_normalize: true bn_form: STANDARD bn_f: 0.01"
RELU, ADDER = f"{NORMED} activation: RECTIFIED_LINEAR", "ADDER kernel_size: 3 padding: 1"
MODELS = {
    "residual": [
        layer("in", IMAGE),
        layer("stem", f"num_channels: 3 {RELU}", f"in {SAME} has_no_bias: true"),
        layer("a", f"num_channels: 5 {RELU}", f"stem {ADDER} stride: 2"),
        layer("b", f"num_channels: 5 {NORMED}", f"a {ADDER} adaptive_rate: 0.05"),
        layer("projected", f"num_channels: 5 {NORMED}", "stem ADDER kernel_size: 1 stride: 2"),
        layer("sum", "activation: RECTIFIED_LINEAR", "b IDENTITY", "projected IDENTITY"),
        layer("out", CLASSES, "sum FC"),
    ],
    "pooled, with its batch norm apart": [
        layer("in", IMAGE),
        layer("a", f"num_channels: 5 {RELU}", f"in {ADDER}"),
        layer("pool", "", "a MAXPOOL kernel_size: 2 stride: 2 first_maximum_only: true"),
        layer("b", "num_channels: 5", f"pool {ADDER}"),
        layer("normed", RELU, "b IDENTITY"),
        layer("out", CLASSES, "normed FC"),
    ],
    "biased, into an output": [
        layer("in", IMAGE),
        layer("a", "num_channels: 3", f"in {SAME}"),
        layer(
            "out",
            "num_channels: 5 loss_function: SQUARED_ERROR loss_function_weight: 0.001",
            "a ADDER kernel_size_y: 2 kernel_size_x: 3 stride_x: 2 padding_y: 1 shared_bias: true adaptive_rate: 0 "
            "scale_gradients: 0.5",
        ),
    ],
    "tied, sliced and summed": [
        layer("in", IMAGE),
        layer("yuv", "", "in RGBTOYUV"),
        layer("a", f"num_channels: 3 {NORMED}", f"in {ADDER}", "yuv IDENTITY"),
        layer(
            "b",
            f"{SLICES} {NORMED}",
            'a>b10 ADDER tied_to: "in:a" scale_gradients: 3',
            f"a>b2 {SAME} has_no_bias: true",
        ),
        layer("out", CLASSES, "b FC"),
    ],
    "frozen": [
        layer("in", IMAGE),
        layer("a", "num_channels: 3", f"in {SAME}"),
        layer("b", f"num_channels: 5 {NORMED} bn_frozen: true", f"a {ADDER}"),
        layer("out", "num_channels: 5 loss_function: SQUARED_ERROR loss_function_weight: 0.0001", "b FC"),
    ],
    "frames": [
        layer("in", CLIP),
        layer("a", f"num_channels: 3 {NORMED}", f"in {ADDER} adaptive_rate: 0"),
        layer("b", f"num_channels: 5 {NORMED}", "a ADDER kernel_size: 2 kernel_size_t: 3 stride_t: 2 padding_t: 1"),
        layer("out", CLASSES, "b FC"),
    ],
    "clipped, and with no gradient": [
        "max_gradient_norm: 1 ",
        layer("in", IMAGE),
        layer("a", f"num_channels: 5 {NORMED}", f"in {ADDER} weight_optimizer {{ max_gradient_norm: 1.5 }}"),
        layer("idle", f"num_channels: 5 {NORMED}", f"in {ADDER}"),
        layer("out", CLASSES, "a FC"),
        layer("weightless", REGRESSION.replace("0.1", "0"), "idle IDENTITY"),
    ],
}


@pytest.mark.parametrize("name", MODELS)
def test_steps_and_features(project, device_name, way, name):
    pair = Pair(project, device_name, MODELS[name], way)
    pair.train_until(1)
    if not way.endswith("16"):
        pair.train_until(4)
    pair.extract()


@pytest.mark.parametrize("name", MODELS)
def test_types_agree_on_a_gpu(project, monkeypatch, name):
    kernels = Pair(project, "cpu", MODELS[name]).kernels_on_a_described_gpu(monkeypatch)
    assert {"adder", "adder_correction"} <= {kernel.name for kernel in kernels}


def test_a_loaded_model_keeps_its_batch_norms(project, device_name):
    pair = Pair(project, device_name, MODELS["pooled, with its batch norm apart"])
    pair.train_until(2)
    model = convnet.load(project.newest(".pbtxt"), device=device_name, precision="float32")
    features = model.features(pair.data["in"].reshape(-1, 3, 7, 5), "normed")["normed"]
    assert_close(features.reshape(len(features), -1), pair.reference.forward(pair.data)["normed"], 1e-3, "normed")


@pytest.mark.parametrize(("batch", "weight"), [(1, 1e-4), (BATCH, 100)])
def test_the_start_and_the_size_of_a_step(project, device_name, rng, batch, weight):
    """Neither the batch's size nor the loss's changes that."""
    out = f"num_channels: 200 loss_function: SQUARED_ERROR loss_function_weight: {weight}"
    still = "weight_optimizer { epsilon: 1e-6 l2_decay: 0 } bias_optimizer { epsilon: 0 }"
    layers = layer("in", IMAGE), layer("out", out, f"in ADDER kernel_size: 5 shared_bias: true {still}")
    write("rows.h5", {"in": rng.random((BATCH, 105)), "out": np.zeros((BATCH, 600))})
    Path("net.pbtxt").write_text(str(model_of(*layers)))
    Path("train.pbtxt").write_text(f"{streams('rows.h5', ['in', 'out'])} batch_size: {batch}")
    project.run("train", "net.pbtxt", "train.pbtxt", "--max-iter", 1, device=device_name)
    saved = read(project.newest())
    assert stats.kstest(saved["in:out:weight"].ravel(), "norm").pvalue > 1e-4
    assert stats.kstest(saved["in:out:bias"].ravel(), "uniform").pvalue > 1e-4
    assert np.sqrt(np.mean(saved["in:out:weight_gradient_history"] ** 2)) == pytest.approx(0.2e-6, rel=1e-4)
