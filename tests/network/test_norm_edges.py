"""Tests group, global response, L2 and RMS norm and log softmax in whole networks."""

from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from project import read

import convnet
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.localizer import fields_of_view
from convnet.formats.pbtxt.network import Network

DRAWN = "initialization: DENSE_GAUSSIAN init_wt: 1 init_bias: 0.3"
WITH_PARAMETERS = [
    "group_norm { groups: 2 epsilon: 0.01 }",
    "group_norm { }",
    "global_response_norm { epsilon: 0.5 }",
    "layer_norm { rms: true epsilon: 0.01 }",
]
WITHOUT_PARAMETERS = ["l2_norm { epsilon: 1.2 }", "softmax { axis: HEIGHT log: true }", "softmax { log: true }"]
each_edge = pytest.mark.parametrize("edge", WITH_PARAMETERS + WITHOUT_PARAMETERS)


def with_drawn_parameters(edge):
    return f"{DRAWN} {edge}" if edge in WITH_PARAMETERS else edge


def use(project, edge):
    """Replaces the pool, which follows a 4x4x3 layer."""
    project.edit("net.pbtxt", "edge_type: MAXPOOL kernel_size: 2", edge)
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "TANH")


def model_of(edge, size="image_size_y: 3 image_size_x: 5", activation="LINEAR"):
    return (
        f'name: "net" seed: 1 layer {{ name: "input" num_channels: 4 {size} }} layer {{ name: "output" }}'
        f'layer {{ name: "hidden" activation: {activation} }}'
        'edge { source: "input" dest: "hidden" edge_type: IDENTITY }'
        f'edge {{ source: "hidden" dest: "output" {with_drawn_parameters(edge)} }}'
    )


@each_edge
def test_the_gradient_check_passes(project, device_name, edge):
    use(project, with_drawn_parameters(edge))
    printed = project.run("run_grad_check", 0, "net.pbtxt", "check.h5", 4, device=device_name)
    for part in ["input:conv weights", *["conv:pool weights", "conv:pool bias"] * (edge in WITH_PARAMETERS)]:
        assert f"{part}: passed" in printed


@pytest.mark.parametrize(("edge", "start"), [("group_norm { groups: 2 }", 1), ("global_response_norm { }", 0)])
def test_the_weights_start_at_their_default_and_learn_unless_frozen(project, device_name, edge, start):
    use(project, f"block_backprop: true {edge}")
    project.train("--max-iter", 2, device=device_name)
    saved = read(project.newest())
    assert (saved["conv:pool:weight"] == start).all() and (saved["conv:pool:bias"] == 0).all()

    project.edit("net.pbtxt", "block_backprop: true", "")
    project.train("--precision", "float32" if device_name == "cpu" else "bfloat16", device=device_name)
    saved = read(project.newest())
    assert (saved["conv:pool:weight"] != start).all() and (saved["conv:pool:bias"] != 0).all()
    predicted = convnet.load("net.pbtxt", device=device_name).predict(project.images.reshape(-1, 2, 6, 5))
    assert np.mean(predicted.argmax(1) == project.labels) > 0.9


@each_edge
@pytest.mark.parametrize("activation", ["TANH", "GELU"])  # GELU makes the export take a later opset.
def test_the_export_of_an_output_layer_agrees_with_onnx_runtime(project, device_name, rng, edge, activation):
    onnxruntime = pytest.importorskip("onnxruntime")
    Path("net.pbtxt").write_text(model_of(edge, activation=activation))
    project.run("export", "net.pbtxt", "--output", "net.onnx", "--random-weights")
    images = rng.standard_normal((3, 4, 3, 5), np.float32)
    (expected,) = onnxruntime.InferenceSession("net.onnx").run(None, {"input": images})
    for precision, tolerance in [("float32", 1e-5), ("bfloat16", 0.1)][: 1 + (device_name == "cuda")]:
        actual = convnet.load("net.pbtxt", device=device_name, precision=precision, random_weights=True).predict(images)
        np.testing.assert_allclose(actual, expected, atol=tolerance, equal_nan=False)


@each_edge
def test_frames_are_normalized_separately(project, device_name, rng, edge):
    images = rng.standard_normal((6, 4, 3, 5), np.float32)
    results = []
    for frames in (1, 3):
        Path("net.pbtxt").write_text(model_of(edge, f"image_size_y: 3 image_size_x: 5 image_size_t: {frames}"))
        model = convnet.load("net.pbtxt", device=device_name, random_weights=True)
        results.append(model.predict(images.reshape(-1, frames * 4, 3, 5)).reshape(images.shape))
    np.testing.assert_allclose(*results, atol=1e-5, equal_nan=False)


def test_l2_norm_without_an_epsilon_keeps_zeros(project, device_name):
    Path("net.pbtxt").write_text(model_of("l2_norm { epsilon: 0 }", size=""))
    rows = np.array([[0, 0, 0, 0], [3e-20, 0, -4e-20, 0]], np.float32)
    actual = convnet.load("net.pbtxt", device=device_name, random_weights=True).predict(rows)
    np.testing.assert_allclose(actual, [[0, 0, 0, 0], [0.6, 0, -0.8, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("edge", "height", "width"),
    [
        ("group_norm { }", (0, 0, 3), (0, 0, 5)),
        ("global_response_norm { }", (0, 0, 3), (0, 0, 5)),
        ("softmax { }", (0, 0, 3), (0, 0, 5)),
        ("softmax { axis: WIDTH }", (0, 1, 1), (0, 0, 5)),
        ("softmax { axis: CHANNELS }", (0, 1, 1), (0, 1, 1)),
        ("l2_norm { }", (0, 1, 1), (0, 1, 1)),
    ],
)
def test_the_receptive_field_spans_the_normalized_axes(edge, height, width):
    network = Network(text_format.Parse(model_of(edge), schema.Model()))
    fields = fields_of_view(network, network.layers["output"])
    assert (fields.y, fields.x) == (height, width)


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ("group_norm { groups: 3 }", "cannot divide 4 channels into 3 equal groups; set groups to a positive divisor"),
        ("group_norm { groups: -2 }", "groups"),
        ("group_norm { epsilon: 0 }", "the epsilon of group_norm is 0; it must be positive"),
        ("global_response_norm { epsilon: inf }", "the epsilon of global_response_norm is inf"),
        ("l2_norm { epsilon: -1 }", "the epsilon of l2_norm is -1"),
    ],
)
def test_bad_attributes_are_refused(project, edge, message):
    use(project, edge)
    printed = project.train(status=1)
    assert "edge 'conv:pool': " in printed and message in printed
