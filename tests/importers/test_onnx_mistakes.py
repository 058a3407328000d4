"""Tests ONNX files that are unsupported, damaged, or point where they should not."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graphs import Graph

from convnet.formats.onnx.model import read_onnx
from convnet.support.errors import ConvnetError

IMAGE = (4, 80, 80)
BATCH = "first axis"


def refused(path, message):
    with pytest.raises(ConvnetError, match=message) as caught:
        read_onnx(path, None)
    assert str(path) in str(caught.value)


def test_all_unsupported_operators_are_named_at_once(tmp_path):
    graph = Graph(IMAGE)
    graph.Relu(graph.Det(graph.Atan(graph.Atan("x"))), domain="com.example")
    refused(
        graph.save(tmp_path),
        r"Atan \(node '/block.0/Atan' and 1 more\), Det \(node '/block.2/Det'\), com.example.Relu \(node",
    )


def test_operators_and_settings_that_are_not_supported_share_one_error(tmp_path):
    graph = Graph(IMAGE)
    graph.Asin(graph.Gelu(graph.Relu(graph.ArgMax("x", axis=1), slope=2), approximate="sigmoid"))
    refused(graph.save(tmp_path), "ArgMax .*, Asin .* Also, .*attribute slope.* Also, .*approximate='sigmoid'")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.Relu("x", slope=2), r"block.0/Relu' \(Relu\): its attribute slope"),
        (lambda g: g.Gelu("x", approximate="sigmoid"), "approximate='sigmoid'"),
        (lambda g: g.MaxPool("x", kernel_shape=[2, 2], auto_pad="SAME"), "auto_pad="),
        (lambda g: g.MaxPool("x", kernel_shape=[99, 99]), "does not fit"),
        (lambda g: g.MaxPool("x", kernel_shape=2), "kernel_shape is not of the right type"),
        (lambda g: (g.MaxPool("x", kernel_shape=[2, 2], outputs=["y", "i"]), g.Cast("i", to=1)), "first output"),
        (lambda g: g.norm("x", 4, training_mode=1), "training_mode=1"),
        (lambda g: g.norm("x", 5), "statistics do not fit"),
        (lambda g: g.Dropout("x", 0.5, np.array(True)), "training mode"),
        (lambda g: g.LRN("x", size=3, bias=0.0), "bias=0"),
        (lambda g: g.conv("x", 3, 4, 1, 1), r"weights \(4, 3, 1, 1\)"),
        (lambda g: g.Conv("x", "x"), "only as a constant"),
        (lambda g: g.Conv("x", np.full((1, 4, 1, 1), np.nan)), "damaged"),
        (lambda g: g.Cast("x", to=TensorProto.INT32), "to=INT32"),
        (lambda g: g.Transpose("x", perm=[0, 1, 1, 2]), "not a permutation"),
        (lambda g: g.Gather("x", [4], axis=1), "do not fit together"),
        (lambda g: g.Gather("x", g.Expand([0], [2**21]), axis=1), "2,097,152 indices"),
        (lambda g: g.Add("x", g.random(79)), r"\(Add\): .*shapes \(4, 80, 80\) and \(1, 1, 79\)"),
        (lambda g: g.Div("x", 0.0), "damaged"),
        (lambda g: g.Slice("x", [2], [2], [1]), "empty"),
        (lambda g: g.Softmax("x", axis=0), BATCH),
        (lambda g: g.ReduceMean("x"), BATCH),
        (lambda g: g.Reshape("x", [4, -1]), BATCH),
        (lambda g: g.Slice("x", [0], [1]), BATCH),
        (lambda g: g.Add("x", g.random(3, 1, 1, 1)), BATCH),
        (lambda g: g.Add("x", g.Flatten(g.GlobalMaxPool("x"))), BATCH),
        (lambda g: g.Gemm(g.Flatten("x"), g.random(3, 2), transA=1), BATCH),
        (lambda g: g.Div("x", g.Cast(g.Shape("x", end=1), to=1)), "depends on the batch size"),
        (lambda g: g.Shape("x"), "a shape"),
        (lambda g: g.Constant(value_int=1), "no input"),
        (lambda g: g.Relu("nowhere"), "'nowhere'"),
        (lambda g: g.Add("x", g.Relu("y"), outputs=["y"]), "cycle"),
        (lambda g: g.Relu("x", outputs=["x"]), "exists already"),
        (lambda g: g.Add("x", g.ConstantOfShape([2**20, 2**20])), "too large"),
        (lambda g: g.Add("x", g.Mul(g.ConstantOfShape([2**20, 1]), g.ConstantOfShape([2**20]))), "too large"),
        (lambda g: g.Sum("x", *(g.ConstantOfShape([2**28]) for _ in range(5))), "GiB of constants"),
        (lambda g: g.Pad("x", [0, 0, 0, 0, 0, 0, 2**40, 2**40]), "too large"),
        (lambda g: g.Pad("x", [0, 0, 1, 1, 0, 0, 1, 1], np.nan), "padding with NaN"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(tmp_path, build, message):
    graph = Graph(IMAGE)
    build(graph)
    refused(graph.save(tmp_path), message)


def test_layers_that_share_a_constant_cannot_ask_for_endless_weights(tmp_path):
    graph, x = Graph((8192,)), "x"
    matrix = graph.ConstantOfShape([8192, 8192])
    for _ in range(40):
        x = graph.MatMul(x, matrix)
    refused(graph.save(tmp_path), "2,684,354,560 weights")


def small_graph():
    graph = Graph((3, 8, 8))
    x = graph.Concat(graph.Mul(graph.Gather("x", [2], axis=1), 2.0), graph.Pad("x", [0] * 8), axis=1)
    x = graph.Clip(graph.norm(graph.conv(x, 4, 2, 2, 2, pads=[1, 0, 1, 0], group=2), 2), 0.0, 6.0)
    x = graph.MaxPool(graph.LRN(graph.Slice(x, [1], [9], [2]), size=3), kernel_shape=[2, 2], strides=[2, 2])
    x = graph.Reshape(graph.ReduceMean(x, [2, 3]), graph.Concat(graph.Shape("x", end=1), [-1], axis=0))
    graph.Softmax(graph.Gemm(x, graph.random(3, 2), graph.random(3), transB=1), axis=1)
    for node in graph.nodes:
        node.name = ""
    return graph


def test_what_is_no_model_is_refused(tmp_path):
    path, data = tmp_path / "net.onnx", small_graph().model().SerializeToString()
    refused(path, "cannot read")
    for contents in (b"", b"<html>", *(data[:end] for end in range(1, len(data), 37))):
        path.write_bytes(contents)
        refused(path, "not an ONNX model")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(path, "Git LFS")
    os.mkfifo(tmp_path / "pipe.onnx")
    refused(tmp_path / "pipe.onnx", "no ordinary file")


def damaged(model, rng):
    """Returns the model with a node's operator, input or attribute, or a tensor's field, changed."""
    nodes, tensors = model.graph.node, model.graph.initializer
    node, other, tensor = (items[rng.integers(len(items))] for items in (nodes, nodes, tensors))
    number = int(rng.choice([-(2**62), -3, -1, 0, 1, 2, 5, 2**31, 2**62]))
    match rng.integers(6):
        case 0:
            node.op_type = other.op_type
        case 1:
            node.input[rng.integers(len(node.input))] = str(rng.choice(["", "x", tensor.name, other.output[0]]))
        case 2:
            del node.input[max(rng.integers(len(node.input)), 1) :]
        case 3 if node.attribute:
            name = node.attribute.pop(rng.integers(len(node.attribute))).name
            value = [number, float(number), [number], [number] * 2, [1, 1, 1, number], "text"][rng.integers(6)]
            node.attribute.append(helper.make_attribute(name, value))
        case 4:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.full(tensor.dims, number), tensor.name))
        case _:
            model.graph.input[0].type.tensor_type.shape.dim[rng.integers(4)].dim_value = number
    return model


@pytest.mark.filterwarnings("error")
def test_random_damage_gives_a_network_or_a_message(tmp_path, rng):
    path, data, messages = tmp_path / "net.onnx", small_graph().model().SerializeToString(), set()
    for trial in range(600):
        flipped = np.frombuffer(data, np.uint8).copy()
        flipped[rng.integers(len(data))] = rng.integers(256)
        path.write_bytes(flipped if trial % 2 else damaged(onnx.load_from_string(data), rng).SerializeToString())
        try:
            read_onnx(path, None)
        except ConvnetError as error:
            messages.add(str(error))
    assert len(messages) > 100


WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


def with_side_file(path, **keys):
    graph = Graph((4,))
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=WEIGHTS.shape, data_location=TensorProto.EXTERNAL)
    for key, value in keys.items():
        tensor.external_data.add(key=key, value=str(value))
    graph.initializers.append(tensor)
    graph.Gemm("x", "w", transB=1)
    path.write_bytes(graph.model().SerializeToString())
    return path


def weights_of(path):
    (weights,) = read_onnx(path, None).weights.values()
    return weights.reshape(WEIGHTS.shape)


@pytest.fixture
def folder(tmp_path):
    """Returns a folder with the weights in data/w, from byte 3, and a copy beside the folder."""
    (folder := tmp_path / "model").joinpath("data").mkdir(parents=True)
    for path in (folder / "data/w", tmp_path / "outside"):
        path.write_bytes(b"abc" + WEIGHTS.tobytes())
    return folder


def test_a_side_file_is_found_from_the_models_folder(folder):
    (folder / "link").symlink_to("data/w")
    (folder.parent / "linked").symlink_to(folder)
    for location in ("data/w", "./link"):
        with_side_file(folder / "net.onnx", location=location, offset=3)
        np.testing.assert_array_equal(weights_of(folder.parent / "linked/net.onnx"), WEIGHTS)


def test_a_side_file_cannot_leave_the_folder(folder):
    (folder / "link").symlink_to("../outside")
    (folder / "up").symlink_to("..")
    for location in (
        "../outside",
        "data/../../outside",
        folder.parent / "outside",
        folder / "data/w",
        "link",
        "up/outside",
    ):
        refused(with_side_file(folder / "net.onnx", location=location, offset=3), "outside the model's folder")


def test_a_hubs_cache_opens_though_both_files_are_links(folder):
    with_side_file(folder / "data/net", location="net.data", offset=3)
    (snapshot := folder / "snapshot").mkdir()
    (snapshot / "net.onnx").symlink_to("../data/net")
    (snapshot / "net.data").symlink_to("../data/w")
    np.testing.assert_array_equal(weights_of(snapshot / "net.onnx"), WEIGHTS)
    (snapshot / "net.data").unlink()
    (snapshot / "net.data").symlink_to("../../outside")
    refused(snapshot / "net.onnx", "outside the model's folder")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"offset": 4}, "needs bytes 4 to 52 of .* only 51"),
        ({"offset": 2**70}, "needs bytes"),
        ({"offset": -1}, "do not fit"),
        ({"offset": "three"}, "do not fit"),
        ({"length": 44}, "do not fit"),
        ({"location": "gone"}, "'gone' is missing"),
        ({"location": "data"}, "no ordinary file"),
        ({"location": "w" * 5000}, "is missing"),
    ],
)
def test_a_side_file_must_hold_the_tensor(folder, keys, message):
    refused(with_side_file(folder / "net.onnx", **{"location": "data/w"} | keys), f"tensor 'w': .*{message}")
