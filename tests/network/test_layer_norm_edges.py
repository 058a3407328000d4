"""Tests layer norm in whole networks: training, checkpoints, freezing, the gradient check and ONNX."""

import shutil

import numpy as np
import pytest
from project import assert_same, read, without_record

import convnet

SCALE, SHIFT = "conv:pool:weight", "conv:pool:bias"


@pytest.fixture(autouse=True)
def layer_norm_in_place_of_the_pool(project):
    project.edit("net.pbtxt", "edge_type: MAXPOOL kernel_size: 2", "layer_norm { epsilon: 0.01 }")
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "TANH")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_it_learns_and_its_export_agrees_with_onnx_runtime(project, device_name, precision):
    onnxruntime = pytest.importorskip("onnxruntime")
    if precision != "float32" and device_name == "cpu":
        pytest.skip("the CPU computes in float32")
    assert "warning" not in project.train("--precision", precision, device=device_name)
    saved = read(project.newest())
    assert saved[SCALE].shape == saved[SHIFT].shape == (4, 1)
    assert (saved[SCALE] != 1).all() and (saved[SHIFT] != 0).all()

    project.run("export", "net.pbtxt", "--output", "net.onnx", "--layers", "pool")
    images = project.images.reshape(-1, 2, 6, 5)
    (expected,) = onnxruntime.InferenceSession("net.onnx").run(None, {"input": images})
    actual = convnet.load("net.pbtxt", device=device_name, precision=precision).features(images, ["pool", "output"])
    np.testing.assert_allclose(actual["pool"], expected, atol=1e-4 if precision == "float32" else 0.2, equal_nan=False)
    assert np.mean(actual["output"].argmax(1) == project.labels) > 0.9


def test_the_gradient_check_passes(project, device_name):
    project.edit("net.pbtxt", "layer_norm", "initialization: DENSE_GAUSSIAN init_bias: 0.3 layer_norm")
    printed = project.run("run_grad_check", 0, "net.pbtxt", "check.h5", 4, device=device_name)
    for part in ("input:conv weights", "conv:pool weights", "conv:pool bias"):
        assert f"{part}: passed" in printed


def test_resuming_is_exact(project, device_name):
    project.train("--deterministic", device=device_name)
    uninterrupted = without_record(read(project.newest()))
    shutil.rmtree("runs")
    project.edit("net.pbtxt", "max_iter: 20", "max_iter: 10")
    project.train("--deterministic", device=device_name)
    project.edit("net.pbtxt", "max_iter: 10", "max_iter: 20")
    project.train("--deterministic", "--resume", device=device_name)
    assert_same(without_record(read(project.newest())), uninterrupted)


def test_a_frozen_one_keeps_its_initial_ones_and_zeros(project, device_name):
    project.edit("net.pbtxt", "layer_norm", "block_backprop: true layer_norm")
    project.train(device=device_name)
    saved = read(project.newest())
    assert (saved[SCALE] == 1).all() and (saved[SHIFT] == 0).all()


def test_an_epsilon_of_zero_is_refused(project):
    project.edit("net.pbtxt", "epsilon: 0.01", "epsilon: 0")
    assert "edge 'conv:pool': the epsilon of layer_norm is 0" in project.train(status=1)


def test_a_bound_on_filters_leaves_the_scale_alone(project):
    project.edit("net.pbtxt", "default_weight_optimizer {", "default_weight_optimizer { weight_norm_constraint: 0.1")
    project.edit("net.pbtxt", "layer_norm", "init_wt: 2 layer_norm")
    project.train("--max-iter", 1)
    saved = read(project.newest())
    np.testing.assert_allclose(np.linalg.norm(saved["input:conv:weight"], axis=0), 0.1, rtol=1e-5)
    np.testing.assert_allclose(saved[SCALE], 2, atol=0.1)
