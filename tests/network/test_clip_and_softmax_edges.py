"""Tests clip and softmax in whole networks: their gradients, their ONNX form, and their results in every precision."""

import numpy as np
import pytest

import convnet

# Each replaces the pool, and follows a 4x4x3 layer.
EDGES = [
    "clip { min: -0.3 max: 0.6 }",
    "clip { min: -inf max: 0.2 }",
    "softmax {}",
    *(f"softmax {{ axis: {axis} }}" for axis in ("CHANNELS", "HEIGHT", "WIDTH")),
]


def use(project, edge, activation="TANH"):
    project.edit("net.pbtxt", "edge_type: MAXPOOL kernel_size: 2", edge)
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", activation)


@pytest.mark.parametrize(
    ("edge", "activation"), [*((edge, "TANH") for edge in EDGES[::2]), ("edge_type: IDENTITY", "SOFTMAX")]
)
def test_the_gradient_check_passes(project, device_name, edge, activation):
    use(project, edge, activation)
    printed = project.run("run_grad_check", 0, "net.pbtxt", "check.h5", 4, device=device_name)
    assert "input:conv weights: passed" in printed
    assert "conv:pool source: passed" in printed


@pytest.mark.parametrize("edge", [*EDGES, "clip { min: 0.5 max: -0.5 }"])
def test_the_export_agrees_with_onnx_runtime(project, device_name, edge):
    onnxruntime = pytest.importorskip("onnxruntime")
    use(project, edge)
    project.train()
    project.run("export", "net.pbtxt", "--output", "net.onnx", "--layers", "pool")
    images = project.images.reshape(-1, 2, 6, 5)
    (expected,) = onnxruntime.InferenceSession("net.onnx").run(None, {"input": images})
    for precision, tolerance in [("float32", 1e-5), ("bfloat16", 0.05)][: 1 + (device_name == "cuda")]:
        actual = convnet.load("net.pbtxt", device=device_name, precision=precision).features(images, ["pool"])["pool"]
        np.testing.assert_allclose(actual, expected, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("value", ["-inf", "inf"])
def test_an_exported_softmax_takes_infinities(project, value):
    onnxruntime = pytest.importorskip("onnxruntime")
    padded = f'pad {{ before: [0, 1, 0] value: {value} }} }} layer {{ name: "padded" }} edge {{ source: "padded"'
    project.edit("net.pbtxt", 'dest: "pool" edge_type', f'dest: "padded" {padded} dest: "pool" edge_type')
    use(project, "softmax { axis: CHANNELS }")
    project.run("export", "net.pbtxt", "--output", "net.onnx", "--layers", "pool", "--random-weights")
    images = project.images.reshape(-1, 2, 6, 5)
    (exported,) = onnxruntime.InferenceSession("net.onnx").run(None, {"input": images})
    ours = convnet.load("net.pbtxt", device="cpu", random_weights=True).features(images, ["pool"])["pool"]
    np.testing.assert_allclose(exported, ours, atol=1e-5, equal_nan=False)
    np.testing.assert_allclose(exported[:, :, 0], 1 / 4, atol=1e-6, equal_nan=False)


def test_a_bound_that_is_not_a_number_is_refused(project):
    use(project, "clip { min: nan }")
    assert "edge 'conv:pool': clip: min is nan" in project.train(status=1)
