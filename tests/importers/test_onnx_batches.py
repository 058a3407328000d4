"""Tests ONNX graphs that move the batch, merge it with other axes, or depend on its size."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graphs import Graph, assert_agrees, assert_close, case, check, kinds_in, runtime_outputs

import convnet
from convnet.cli import main
from convnet.formats.onnx.model import read_onnx
from convnet.support.errors import ConvnetError

CLIP = (12, 6, 4)  # It is read as three images of four channels.


def images(g):
    return g.Reshape("x", [-1, 4, 6, 4])


def time_first(g):
    return g.Transpose(g.Reshape("x", [0, 12, 24]), perm=[1, 0, 2])


def branch(name, kind):
    node = helper.make_node(kind, ["x"], [name])
    return helper.make_graph([node], name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)])


CASES = {
    "conv": lambda g: g.conv(images(g), 4, 6, 3, 2, pads=[1, 0, 2, 1], strides=[2, 1], group=2),
    "sparse conv": lambda g: g.conv(images(g), 4, 2, 1, 1, strides=[4, 1]),
    "dilated conv": lambda g: g.conv(images(g), 4, 2, 2, 2, dilations=[3, 1]),
    "transposed conv": lambda g: g.ConvTranspose(images(g), g.random(4, 2, 2, 2), strides=[2, 2]),
    "pool": lambda g: g.MaxPool(images(g), kernel_shape=[3, 3], pads=[1] * 4),
    "global pool": lambda g: g.GlobalAveragePool(images(g)),
    "batch norm": lambda g: g.norm(images(g), 4),
    "batch norm of rows": lambda g: g.norm(g.Reshape("x", [-1, 24]), 24),
    "instance norm": lambda g: g.InstanceNormalization(images(g), g.random(4), g.random(4)),
    "response norm": lambda g: g.LRN(images(g), size=3, alpha=0.5),
    "depth to space": lambda g: g.DepthToSpace(images(g), blocksize=2, mode="CRD"),
    "space to depth": lambda g: g.SpaceToDepth(images(g), blocksize=2),
    "resize": lambda g: g.Resize(images(g), "", np.float32([1, 1, 2, 2]), mode="linear"),
    "gemm": lambda g: g.Gemm(g.Reshape("x", [-1, 24]), g.random(24, 5), g.random(5)),
    "softmax": lambda g: g.Softmax(images(g), axis=1),
    "time first": lambda g: g.LayerNormalization(g.MatMul(time_first(g), g.random(24, 5)), g.random(5), axis=2),
    "mean over time": lambda g: g.ReduceMean(time_first(g), [0], keepdims=0),
    "last step": lambda g: g.Gather(time_first(g), -1),
    "positions": lambda g: g.Add(time_first(g), g.random(12, 1, 24)),
    "einsum": lambda g: g.Einsum(images(g), g.Tanh(images(g)), equation="bchw,bdhw->bcd"),
    "two views": lambda g: g.Sub(
        g.Split(g.Tanh(g.Concat("x", g.Relu("x"), axis=0)), outputs=["a", "b"], num_outputs=2), "b"
    ),
    "batch second": lambda g: g.Reshape("x", [1, -1, 288]),
    "reversed axes": lambda g: g.Transpose("x"),
    "all in a row": lambda g: g.Flatten(time_first(g), axis=0),
    "constant for each sample": lambda g: g.Add(
        "x", g.Tanh(g.MatMul(g.Expand(g.random(4), g.Shape("x")), g.random(4, 4)))
    ),
}


@pytest.mark.parametrize("batch", ["batch", 1, 2])
@pytest.mark.parametrize("name", CASES)
def test_the_batch_may_lie_anywhere(tmp_path, name, batch):
    check(CASES[name], CLIP, {"batch": batch}, tmp_path)


@pytest.mark.parametrize(
    ("build", "shape", "options"),
    [
        case("stacked", lambda g: g.Reshape(CASES["conv"](g), [2, -1]), CLIP, batch=2),
        case("squeezed", lambda g: g.Unsqueeze(g.Softmax(g.Squeeze("x", [0]), axis=0), [0]), CLIP, batch=1),
    ],
)
def test_a_fixed_batch_runs_at_another_size(tmp_path, build, shape, options):
    path = check(build, shape, options, tmp_path)
    batches = [Graph(shape, **options).samples() + shift for shift in range(3)]
    expected = np.concatenate([runtime_outputs(path, x).popitem()[1] for x in batches])
    assert_close(convnet.load(path, device="cpu").predict(np.concatenate(batches)[1:]), expected[1:])


@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.Softmax(time_first(g), axis=1),
        lambda g: g.ReduceMean(images(g), [0]),
        lambda g: g.LayerNormalization(time_first(g), g.random(24), axis=1),
        lambda g: g.MatMul(time_first(g), g.Transpose(time_first(g), perm=[0, 2, 1])),
        lambda g: g.Einsum(images(g), images(g), equation="bchw,bdhw->cd"),
        lambda g: g.conv(time_first(g), 2, 2, 1),
        lambda g: g.Gather(images(g), [0, 1]),
        lambda g: g.RNN(g.Reshape("x", [0, 1, 288]), g.random(1, 2, 288), g.random(1, 2, 2), hidden_size=2),
    ],
)
def test_mixing_samples_is_refused_wherever_the_batch_lies(tmp_path, build):
    build(graph := Graph(CLIP))
    with pytest.raises(ConvnetError, match="may not mix samples"):
        convnet.load(graph.save(tmp_path), device="cpu")


def test_a_convolution_of_several_images_keeps_one_set_of_weights(tmp_path):
    network = read_onnx(check(CASES["conv"], CLIP, {}, tmp_path)).network
    assert [parameter.size for parameter in network.parameters] == [72, 6]


@pytest.mark.parametrize("height", [6, 7])
def test_a_branch_on_a_shape_is_taken(tmp_path, height):
    def build(g):
        is_six = g.Equal(g.Gather(g.Shape("x"), 2), 6)
        return g.If(is_six, then_branch=branch("a", "Tanh"), else_branch=branch("b", "Erf"))

    assert kinds_in(check(build, (2, height, 4), {}, tmp_path)) == ["TANH" if height == 6 else "ERF"]


def test_the_models_own_functions_are_inlined(tmp_path):
    graph = Graph(CLIP)
    graph.Block(graph.Block("x", domain="own", slope=0.3), domain="own", slope=2.0)
    (leaky := helper.make_node("LeakyRelu", ["a"], ["b"])).attribute.add(name="alpha", ref_attr_name="slope", type=1)
    model, body = graph.model(), [leaky, helper.make_node("Tanh", ["b"], ["c"])]
    model.functions.append(helper.make_function("own", "Block", ["a"], ["c"], body, model.opset_import, ["slope"]))
    model.opset_import.append(helper.make_opsetid("own", 1))
    onnx.save(model, tmp_path / "net.onnx")
    assert_agrees(tmp_path / "net.onnx", graph.samples(), "cpu")


def test_a_name_never_means_a_layer_with_its_values_in_another_order(tmp_path):
    graph = Graph(CLIP)
    graph.Tanh(graph.norm(images(graph), 4, outputs=["normalized"]))
    x = graph.samples()
    with pytest.raises(ConvnetError, match=r"normalized\.nchw"):
        convnet.load(graph.save(tmp_path), device="cpu").features(x, "normalized")
    assert_agrees(graph.save(tmp_path, "normalized"), x, "cpu")


@pytest.mark.parametrize("name", ["conv", "time first", "all in a row"])
def test_an_export_keeps_the_batch_where_the_file_had_it(tmp_path, name):
    path, x = check(CASES[name], CLIP, {}, tmp_path), Graph(CLIP).samples()
    assert not main(["export", str(path), "--output", str(tmp_path / "exported.onnx")])
    assert_close(*(runtime_outputs(own, x).popitem()[1] for own in (tmp_path / "exported.onnx", path)))
