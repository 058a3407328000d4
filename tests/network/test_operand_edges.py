"""Tests the ops that read several layers, matmul and attention, and the OPERAND edges that feed them."""

from pathlib import Path

import numpy as np
import pytest
from awkward_models import IMAGE, layer, model_of
from project import read

import convnet
from convnet.builder import Builder
from convnet.formats.pbtxt.definition import definition_of, first_difference
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError

OPS = {
    "matmul": (["q", "k"], {"groups": 5, "transpose_b": True}),
    "matmul of columns": (["q", "v"], {"groups": 2, "transpose_a": True}),
    "attention": (["q", "k", "v"], {"heads": 2, "scale": 0.7}),
    "attention, packed": (["v"], {"heads": 2}),
    "attention in windows": (
        ["q", "k", "v"],
        {"heads": 2, "groups": 3, "biases": 6, "initialization": "dense_gaussian"},
    ),
    "attention with a mask": (["v"], {"heads": 4, "groups": 2, "biases": 1, "initialization": "dense_gaussian"}),
}


def write_model(op, **projections):
    net, (sources, fields) = Builder("net", max_iter=20, checkpoint_dir="runs", optimizer={"epsilon": 0.02}), OPS[op]
    image = net.input("input", 2, 6, 5)
    for name in sources:
        net.conv(name, image, 12 if name == "v" else 10, 3, padding="same", activation="tanh", **projections)
    net.fc("output", net.op("mixed", sources, op.split()[0].strip(","), **fields), 3, activation="softmax")
    net.write("net.pbtxt", overwrite=True)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", OPS)
def test_a_head_learns_on_it_and_its_export_agrees_with_onnx_runtime(project, device_name, op, precision):
    onnxruntime = pytest.importorskip("onnxruntime")
    if precision != "float32" and device_name == "cpu":
        pytest.skip("the CPU computes in float32")
    write_model(op, block_backprop=op.startswith("attention"))
    assert "warning" not in project.train("--precision", precision, device=device_name)
    assert read(project.newest())["mixed:output:bias"].any()

    project.run("export", "net.pbtxt", "--output", "net.onnx", "--layers", "mixed")
    images = project.images.reshape(-1, 2, 6, 5)
    (expected,) = onnxruntime.InferenceSession("net.onnx").run(None, {"input": images})
    actual = convnet.load("net.pbtxt", device=device_name, precision=precision).features(images, ["mixed"])["mixed"]
    tolerance = (1e-5 if precision == "float32" else 0.05) * abs(expected).max()
    np.testing.assert_allclose(actual, expected, atol=tolerance, equal_nan=False)


def test_training_through_attention_is_refused_before_a_run_starts(project, device_name):
    write_model("attention")
    printed = project.train(device=device_name, status=1)
    assert "edge 'q:mixed': attention has no backward pass" in printed and "--freeze" in printed
    assert not [*Path().glob("runs/*")]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (["a matmul { }"], "edge 'a:b': its layer has 0 edges of the type OPERAND, but its op takes 1"),
        (["a attention { }", "in OPERAND"], "has 1 edges of the type OPERAND, but its op takes 0 or 2"),
        (["a IDENTITY", "in OPERAND"], "edge 'in:b': it needs exactly one edge into layer 'b' .* has 0"),
        (["in OPERAND"], "it needs exactly one edge"),
        (["a matmul { transpose_b: true }"] * 2 + ["a OPERAND"], "it needs exactly one edge .* has 2"),
        (["a matmul { }", "in OPERAND"], "cannot multiply a 35x6 matrix by a 35x3 one"),
        (["a matmul { groups: 2 }", "in OPERAND"], "groups is 2; use a positive number that divides the pixels"),
        (["a attention { groups: 0 }"], "groups is 0"),
        (["a attention { heads: 3 }"], "heads is 3"),
        (["a attention { heads: 2 biases: 3 }"], "biases is 3"),
        (["a attention { scale: inf }"], "scale is inf"),
        (["a attention { }", "in OPERAND", "in OPERAND"], "Q is 6x7x5, K is 3x7x5 and V is 3x7x5"),
    ],
)
def test_mistakes_are_named(edges, message):
    model = model_of(layer("in", IMAGE), layer("a", "num_channels: 6", "in CONV_ONETOONE"), layer("b", "", *edges))
    with pytest.raises(ConvnetError, match=message):
        Network(model)


def test_an_operand_needs_the_frames_of_the_source():
    inputs = layer("in", IMAGE), layer("clip", f"{IMAGE} image_size_t: 2")
    with pytest.raises(ConvnetError, match="its source has 1 frames, but that of edge 'clip:b' has 2"):
        Network(model_of(*inputs, layer("b", "", "in matmul { transpose_b: true }", "clip OPERAND")))


def test_the_order_of_operands_is_part_of_the_definition():
    def model(*operands):
        edges = (f"{name} OPERAND" for name in operands)
        return model_of(*(layer(name, IMAGE) for name in "qkv"), layer("b", "", "q attention { }", *edges))

    trained = definition_of(model("k", "v"))
    assert first_difference(model("k", "v"), trained) is None
    assert first_difference(model("v", "k"), trained) == "layer 'b': its operands were reordered"
