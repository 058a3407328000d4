"""Runs the test material that comes with the onnx package: its node cases, and its real graphs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_graphs import assert_agrees

import convnet

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
NODE_TESTS = Path(__file__).resolve().parents[2] / "benchmarks/onnx_node_tests.py"
# No case of these operators may be refused. Those of the others may be, but must not be wrong.
COMPLETE = """Add Celu Clip Concat Conv DepthToSpace Div Elu Erf Flatten Gather Gelu GlobalAveragePool GlobalMaxPool
    GroupNormalization HardSigmoid HardSwish InstanceNormalization LRN LeakyRelu Mish Mul PRelu ReduceMean Relu Selu
    Sigmoid SpaceToDepth Squeeze Sub Sum Tanh Tile Transpose Unsqueeze"""
# Nor may these cases of other operators.
REQUIRED = """basic_conv_with(out)?_padding conv_with_strides_.* conv_with_autopad_same global(average|max)pool.*
    (max|average)pool_[12]d_(?!dil|uint8).* batchnorm_(example|epsilon) lrn(_default)? gemm_default_(?!matrix).*
    gemm_(transposeB|alpha|beta) softmax_(example|large_number|axis_[12]|negative_axis|default_axis)
    dropout_default(_ratio|_old)? reduce_mean_(do_not_|negative_axes_)?keepdims_(example|random) relu gather_1
    constant_pad(_axes|_negative_axes)? clip(_example|_default_m..)? (add|sub|mul|div)_bcast matmul_2d
    flatten_(axis1|default_axis)"""


def test_node_cases_are_right_or_refused():
    done = subprocess.run([sys.executable, NODE_TESTS, "--device", "cpu", "--verbose"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = {line.pop("operator"): line for line in map(json.loads, done.stdout.splitlines())}
    assert {kind: counts[kind] for kind in COMPLETE.split() if "refused" in counts[kind]} == {}
    refused = re.findall(r"^(\S+): refused", done.stderr, re.MULTILINE)
    assert len(refused) == counts["all"]["refused"]
    assert [name for name in refused if re.fullmatch(f"test_({'|'.join(REQUIRED.split())})", name)] == []
    assert counts["all"]["right"] > 600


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
