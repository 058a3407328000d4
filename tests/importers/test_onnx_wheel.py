"""Runs the test material that comes with the onnx package: its node cases, and its real graphs."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx_graphs import as_taken, assert_agrees

import convnet
from convnet.support.errors import ConvnetError

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
# Each of these must import. The others of the same operators may be refused, but must not be wrong.
REQUIRED = """basic_conv_with(out)?_padding conv_with_strides_.* conv_with_autopad_same global(average|max)pool.*
    (max|average)pool_[12]d_(?!dil|uint8).* batchnorm_(example|epsilon) lrn(_default)? gemm_default_(?!matrix).*
    gemm_(transposeB|alpha|beta) softmax_(example|large_number|axis_[12]|negative_axis|default_axis)
    dropout_default(_ratio|_old)? reduce_mean_(do_not_|negative_axes_)?keepdims_(example|random) relu gather_1
    constant_pad(_axes|_negative_axes)? clip(_example|_default_m..)? (add|sub|mul|div)_bcast matmul_2d
    flatten_(axis1|default_axis)"""
OPERATORS = """Add AveragePool BatchNormalization Clip Concat Conv Div Dropout Elu Flatten Gather Gelu Gemm
    GlobalAveragePool GlobalMaxPool Identity LRN LeakyRelu MatMul MaxPool Mul Neg PRelu Pad ReduceMax ReduceMean Relu
    Reshape Selu Sigmoid Slice Softmax Split Squeeze Sub Sum Swish Tanh Transpose Unsqueeze"""


@functools.cache
def node_cases():
    """Returns each test's name, model, inputs and outputs. Older releases store them, and newer ones build them."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    cases = []
    for case in found:
        model = case.model or onnx.load(Path(case.model_dir, "model.onnx"))
        is_float = all(given.type.tensor_type.elem_type == TensorProto.FLOAT for given in model.graph.input[:1])
        if [node.op_type in OPERATORS.split() for node in model.graph.node] == [True] and is_float:
            cases.append((case.name, model, *(case.data_sets[0] if case.data_sets else stored(Path(case.model_dir)))))
    return [case for case in cases if "_expanded" not in case[0]]


def stored(folder):
    files = (sorted(folder.glob(f"test_data_set_0/{kind}_*.pb")) for kind in ("input", "output"))
    return [[numpy_helper.to_array(onnx.load_tensor(path)) for path in paths] for paths in files]


def test_node_cases_are_right_or_refused(tmp_path):
    imported, refused = [], {}
    for name, model, (x, *weights), outputs in node_cases():
        for declared, values in zip(model.graph.input[1:], weights, strict=True):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), declared.name))
        onnx.save(model, tmp_path / "case.onnx")
        try:
            network = convnet.load(tmp_path / "case.onnx", device="cpu")
        except ConvnetError as error:
            refused[name] = str(error)
            continue
        if x.size and np.isfinite(x).all():
            results = network.features(as_taken(x), [output.name for output in model.graph.output])
            for result, expected in zip(results.values(), outputs, strict=True):
                assert result.shape == expected.shape, name
                np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-6, equal_nan=False, err_msg=name)
            imported.append(name)
    required = re.compile(f"test_({'|'.join(REQUIRED.split())})")
    assert not {name: reason for name, reason in refused.items() if required.fullmatch(name)}
    assert len(imported) > 100


def with_random_weights(model, rng):
    """Replaces ConstantOfShape by random values: of variance 2 / fan-in for weights, and else near 1 or 0."""
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    reshaped = {node.input[0]: node.input[1] for node in graph.node if node.op_type == "Reshape"}
    gains = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[1::3]}
    factors = {node.input[1] for node in graph.node if node.op_type == "Mul"}
    gains |= {node.input[0] for node in graph.node if node.op_type == "Unsqueeze" and node.output[0] in factors}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        name, shape = node.output[0], shapes[node.input[0]]
        noise, used = rng.random(shape, np.float32) - 0.5, shapes[reshaped[name]] if name in reshaped else shape
        values = noise * (24 / float(np.prod(used[1:]))) ** 0.5 if len(used) > 1 else noise / 16 + (name in gains)
        graph.initializer.append(numpy_helper.from_array(values, name))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":  # A softmax could hide an error.
        graph.output.insert(0, onnx.ValueInfoProto(name=graph.node[-1].input[0]))
    model.ir_version = 4
    return model


@pytest.mark.parametrize(
    "name", ["densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "squeezenet"]
)
def test_real_graphs_agree_with_random_weights(name, tmp_path, rng):
    if not LIGHT.is_dir():
        pytest.skip("this release of onnx has no light models")
    onnx.save(with_random_weights(onnx.load(LIGHT / f"light_{name}.onnx"), rng), tmp_path / "net.onnx")
    assert_agrees(tmp_path / "net.onnx", rng.standard_normal((1, 3, 224, 224), np.float32), "cpu")


@pytest.mark.parametrize("name", ["densenet121", "inception_v2", "resnet50", "squeezenet"])
def test_real_graphs_give_their_stored_outputs(name):
    """Some have logits from 1e9 up, so their equal filters must give exactly equal sums."""
    if not LIGHT.is_dir():
        pytest.skip("this release of onnx has no light models")
    x = np.arange(3 * 224 * 224, dtype=np.float32).reshape(1, 3, 224, 224) / (3 * 224 * 224)
    expected = numpy_helper.to_array(onnx.load_tensor(LIGHT / f"light_{name}_output_0.pb"))
    result = convnet.load(LIGHT / f"light_{name}.onnx", device="cpu").predict(x)
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=1e-3)
