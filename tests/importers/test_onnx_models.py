"""Tests whole ONNX graphs, in the forms that exporters write: their names, sizes, types and metadata."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_graphs import Graph, assert_agrees, assert_close, runtime_outputs

import convnet
from convnet.formats.onnx.model import read_onnx
from convnet.support.errors import ConvnetError

SIZE = (3, 19, 23)


def transformed(g):
    """Adds the input transform of Inception-v3 and GoogLeNet."""
    colors = [g.Unsqueeze(g.Gather("x", g.Constant(value_int=c), axis=1), [1]) for c in range(3)]
    return g.Concat(*(g.Add(g.Mul(x, 0.4 + c / 10), -0.03 * c) for c, x in enumerate(colors)), axis=1)


def features(g, x):
    """Adds a block from each family of networks."""
    x = g.MaxPool(g.Relu(g.conv(x, 3, 8, 3, 3)), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    wide = g.Relu(g.conv(x, 8, 8, 1, 7, pads=[0, 3, 0, 3]))
    x = g.Relu(g.Add(x, wide))
    pooled = g.AveragePool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1)
    depthwise = g.Clip(g.conv(x, 8, 8, 3, 3, pads=[1, 1, 1, 1], group=8), g.Constant(value_float=0.0), 6.0)
    return g.Relu(g.norm(g.Concat(g.Concat(wide, axis=1), pooled, depthwise, axis=1), 24))


def legacy_head(g, x):
    flat = g.Flatten(g.GlobalAveragePool(x, outputs=["pooled"]), outputs=["flat"])
    return g.Gemm(flat, g.random(5, 24), g.Identity(g.random(5)), transB=1, outputs=["logits"])


def dynamo_head(g, x):
    target = [g.batch, 24] if isinstance(g.batch, int) else g.Concat(g.Shape("x", start=0, end=1), [24], axis=0)
    flat = g.Reshape(g.ReduceMean(x, [-1, -2], outputs=["pooled"]), target, allowzero=1, outputs=["flat"])
    return g.Gemm(flat, g.random(5, 24), transB=1, outputs=["logits"])


def classifier(shape=SIZE, **options):
    graph = Graph(shape, **options)
    legacy_head(graph, features(graph, transformed(graph)))
    return graph


@pytest.mark.parametrize("batch", ["batch", None, 1, 2])
@pytest.mark.parametrize("head", [legacy_head, dynamo_head])
def test_both_exporters_forms_agree_at_any_batch_size(tmp_path, device_name, head, batch):
    graph = Graph(SIZE, batch=batch)
    head(graph, features(graph, transformed(graph)))
    path = graph.save(tmp_path, save_as_external_data=head is dynamo_head, size_threshold=100, location="net.data")
    x = graph.samples()
    network = assert_agrees(path, x, device_name)
    assert_close(network.predict(np.concatenate([x, x, x])[-3:])[-1:], runtime_outputs(path, x)["logits"][-1:])


def test_every_tensor_and_node_answers_to_its_name(tmp_path):
    graph = Graph(SIZE)
    legacy_head(graph, graph.Dropout(features(graph, "x")))
    nodes, x = [node for node in graph.nodes if node.op_type not in ("Constant", "Identity")], graph.samples()
    expected = runtime_outputs(graph.save(tmp_path, *(node.output[0] for node in nodes)), x)
    network = convnet.load(graph.save(tmp_path), device="cpu")
    results = network.features(x, [*expected, *(node.name for node in nodes)])
    for node in nodes:
        for name in (node.name, node.output[0]):
            assert_close(results[name].reshape(3, -1), expected[node.output[0]].reshape(3, -1))
    assert network.layers[:3] == ["x", "block.0_Conv", "block.1_Relu"]


def test_a_tensors_name_outranks_a_nodes_and_any_that_is_made_up(tmp_path):
    graph = Graph((4,))
    graph.Neg(graph.Sigmoid(graph.Tanh("x", outputs=["a/b"]), outputs=["a_b"]), outputs=["y"])
    graph.nodes[0].name = "y"
    x = graph.samples()
    results = convnet.load(graph.save(tmp_path), device="cpu").features(x, ["a/b", "a_b", "y"])
    for name, expected in runtime_outputs(graph.save(tmp_path, "a/b", "a_b", "y"), x).items():
        assert_close(results[name], expected)


def test_the_input_transform_is_one_layer_and_a_matmul_keeps_its_bias(tmp_path):
    graph = Graph(SIZE)
    x = graph.GlobalMaxPool(transformed(graph))
    x = graph.Add(graph.MatMul(graph.Flatten(x), graph.random(3, 5)), graph.random(5))
    graph.Mul(x, graph.Sigmoid(x))
    network = read_onnx(graph.save(tmp_path), None).network
    assert [edge.describe() for edge in network.edges] == ["scale", "max 19x23", "fc", "identity"]
    assert len(network.edges[2].parameters) == 2


@pytest.mark.parametrize("last", ["logits", "output"])
def test_several_outputs_keep_their_own_shapes(tmp_path, last):
    graph = classifier()
    graph.Softmax("logits", outputs=["output"])
    graph.Identity("x", outputs=["copy"])
    graph.Erf("x")  # which no output needs
    assert_agrees(graph.save(tmp_path, last, "copy", "pooled", "flat"), graph.samples(), "cpu")


def test_nodes_may_come_in_any_order_and_initializers_among_the_inputs(tmp_path):
    graph = classifier()
    x = graph.samples()
    expected = runtime_outputs(graph.save(tmp_path), x)["logits"]
    graph.nodes.reverse()
    model = graph.model("logits")
    model.opset_import[0].domain = "ai.onnx"
    for tensor in graph.initializers:
        model.graph.input.insert(0, helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    onnx.save(model, tmp_path / "net.onnx")
    assert_close(convnet.load(tmp_path / "net.onnx", device="cpu").predict(x), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_an_nhwc_input_becomes_nchw(tmp_path, dtype):
    graph = Graph((90, 100, 3))
    x = graph.Sub(graph.Gather(graph.Cast("x", to=TensorProto.FLOAT), [2, 1, 0], axis=3), graph.random(3))
    x = graph.conv(graph.Transpose(graph.Pad(x, [0, 0, 0, 0, 0, 1, 1, 0]), perm=[0, 3, 1, 2]), 3, 4, 3, 3)
    x = graph.Relu(graph.Mul(graph.Transpose(x, perm=[0, 2, 3, 1]), graph.random(4)))
    x = graph.MatMul(graph.Concat(x, graph.Add(x, graph.Tanh(x)), axis=3), graph.random(8, 6))
    graph.ReduceMean(graph.Pad(x, [0, 1, 2, 0, 0, 0, 1, 0]), [1, 2], keepdims=0)
    graph.dtype = np.dtype(dtype)
    x = graph.rng.integers(0, 9, (2, 90, 100, 3)).astype(dtype)
    assert_agrees(graph.save(tmp_path), x, "cpu", ours=x.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("kind", ["FLOAT16", "BFLOAT16", "DOUBLE", "FLOAT"])
@pytest.mark.parametrize("is_raw", [False, True])
def test_weights_may_be_of_any_float(tmp_path, kind, is_raw):
    graph, code = Graph((8,)), getattr(TensorProto, kind)
    matrix = graph.rng.integers(-64, 64, (8, 5)).astype(np.float32) / 16  # which every type holds exactly
    if kind == "BFLOAT16":
        raw = (matrix.view(np.uint32) >> 16).astype("<u2")
    else:
        raw = matrix.astype(helper.tensor_dtype_to_np_dtype(code))
    graph.initializers.append(
        helper.make_tensor("w", code, (8, 5), raw.tobytes() if is_raw else matrix.ravel(), is_raw)
    )
    graph.Cast(graph.MatMul(graph.Cast("x", to=code), "w"), to=TensorProto.FLOAT)
    x = graph.samples()
    assert_close(convnet.load(graph.save(tmp_path), device="cpu").predict(x), x @ matrix)


def test_a_dynamic_batch_may_have_its_traced_size_in_a_reshape(tmp_path):
    graph = Graph((2, 3, 4))
    graph.Reshape(graph.Reshape("x", [1, -1]), [8, 4, 6])
    x = graph.samples()
    assert_close(convnet.load(graph.save(tmp_path), device="cpu").predict(x), x.reshape(3, 4, 6))


def test_a_dynamic_size_must_be_given_and_a_fixed_one_may_be_replaced(tmp_path):
    graph = classifier((3, "height", "width"))
    with pytest.raises(ConvnetError, match=r"input 'x'.*--input-size"):
        convnet.load(graph.save(tmp_path), device="cpu")
    x = graph.samples((3, 14, 17))
    expected = assert_agrees(graph.save(tmp_path), x, "cpu", input_size=(14, 17)).predict(x)
    assert_close(convnet.load(classifier().save(tmp_path), device="cpu", input_size=(14, 17)).predict(x), expected)


def test_a_size_that_the_weights_forbid_is_refused(tmp_path):
    graph = Graph((3, 4, 4))
    graph.MatMul(graph.Flatten("x"), graph.random(48, 2))
    with pytest.raises(ConvnetError, match=r"block\.1/MatMul.*--input-size"):
        read_onnx(graph.save(tmp_path), (5, 5))


@pytest.mark.parametrize("batch", ["batch", 1])
def test_a_size_that_turns_pixels_into_rows_is_refused(tmp_path, batch):
    graph = Graph((3, 4, 4), batch=batch)
    graph.MatMul(graph.Reshape("x", [-1, 48]), graph.random(48, 2))
    with pytest.raises(ConvnetError, match=r"several rows for each sample.*--input-size"):
        read_onnx(graph.save(tmp_path), (8, 8))


def with_metadata(graph, folder, **entries):
    model = graph.model()
    helper.set_model_props(model, {f"convnet.{key}": value for key, value in entries.items()})
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def test_our_metadata_is_read(tmp_path):
    names = ["a", "b, c", "é", '"', "e"]
    path = with_metadata(classifier(), tmp_path, preprocessing="resize: 20 bgr: true", class_names=json.dumps(names))
    for size, resize in ((None, 20), ((38, 46), 40)):
        stated = read_onnx(path, size)
        settings = stated.network.inputs[0].config.preprocessing
        assert (settings.resize, settings.bgr, settings.mean) == (resize, True, [])
        assert stated.network.last_output.config.class_name == names


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("preprocessing", "resize: big"),
        *(("class_names", text) for text in ("[", "[1]", '"abcde"', '["a"]', "[" * 9999)),
    ],
    ids=lambda text: text[:13],
)
def test_damaged_metadata_is_named(tmp_path, key, value):
    with pytest.raises(ConvnetError, match=f"convnet.{key}"):
        read_onnx(with_metadata(classifier(), tmp_path, **{key: value}), None)


def test_constants_are_computed_as_onnx_computes_them(tmp_path):
    graph = Graph((4,))
    halves = graph.Cast(graph.Div([-7, 7, -8, 9], [2, -2, 2, 2]), to=TensorProto.FLOAT)
    rounded = graph.Cast(graph.Cast(np.float32([1.01, 2.3, 1 + 2**-8, 5e8]), to=TensorProto.BFLOAT16), to=1)
    chosen = graph.Where(graph.Equal(halves, -3.0), graph.Sqrt(rounded), graph.Expand(graph.Neg(2.0), [4]))
    graph.Add(graph.Mul("x", graph.Max(halves, chosen)), graph.Pad(graph.Slice(rounded, [0], [3]), [1, 0]))
    graph.initializers.append(numpy_helper.from_array(np.array(["unused"], object), "text"))
    assert_agrees(graph.save(tmp_path), graph.samples(), "cpu")


@pytest.mark.parametrize("size", [(9, 12), ("height", "width")])
def test_a_tensorflow_network_takes_and_gives_nhwc(tmp_path, device_name, size):
    graph = Graph((*size, 3))
    x = graph.Transpose(graph.Pad(graph.Mul("x", graph.random(3)), [0, 0, 0, 0, 0, 1, 1, 0]), perm=[0, 3, 1, 2])
    x = graph.conv(graph.conv(x, 3, 4, 3, 3), 4, 5, 2, 2, strides=[2, 2], auto_pad="SAME_UPPER")
    x = graph.Softmax(graph.Add(graph.Transpose(x, perm=[0, 2, 3, 1]), graph.random(5)), outputs=["masks:0"])
    graph.ReduceMax(x, [1, 2], keepdims=0, outputs=["scores:0"])
    path, x = graph.save(tmp_path, "masks:0", "scores:0"), graph.samples((9, 12, 3))
    network = assert_agrees(path, x, device_name, input_size=(9, 12))
    assert_close(network.predict(x.transpose(0, 3, 1, 2)), network.predict(x))
    kinds = [edge.kind for edge in read_onnx(path, (9, 12)).network.edges]
    assert (kinds.count("TRANSPOSE"), kinds.count("PAD")) == (1, 0)


def test_rare_operators_are_evaluated_on_constants(tmp_path):
    graph = Graph((3, 4))
    graph.Mul("x", graph.Atan(graph.Trilu(graph.CumSum(graph.random(3, 4), 1))))
    assert_agrees(graph.save(tmp_path), graph.samples(), "cpu")
