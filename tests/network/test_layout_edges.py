"""Tests the slice, gather, pad, reshape, transpose and scale ops, alone and in whole networks."""

from types import SimpleNamespace

import numpy as np
import pytest
from engines import assert_matches, each_type, run
from google.protobuf import text_format

import convnet
from convnet.builder import Builder
from convnet.compiler import passes
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.edges import op_for
from convnet.ir.graph import Graph
from convnet.ir.tape import Tape
from convnet.ir.values import Precision, Shape, Value, ValueType
from convnet.support.errors import ConvnetError
from cudamat.ops.images import images
from cudamat.runtime.dtypes import BFLOAT16, FLOAT32
from cudamat.runtime.gpu import DescribedGpu


def spread(x):
    result = np.full((4, 10, 5), 2.0)
    result[:, 1:-2:2, ::2] = x
    return result


# Each edge reads 4 channels of 4x3 pixels. Its function does the same to one sample, channels first.
SOURCE = Shape(4, 3, 4)
EDGES = {
    "slice { start: [1, 0, 0] size: [2, 0, 0] }": lambda x: x[1:3],
    "slice { start: [3, 1, 2] size: [0, 2, 2] step: [-1, 2, -1] }": lambda x: x[::-1, 1::2, :0:-1],
    "gather { channels: [3, 0, 0, 2, 1] columns: [2, 2] }": lambda x: x[[3, 0, 0, 2, 1]][:, :, [2, 2]],
    "pad { before: [1, 0, 2] after: [4, 1, 0] value: -0.5 }": lambda x: np.pad(
        x, [(1, 4), (0, 1), (2, 0)], constant_values=-0.5
    ),
    "pad { before: [0, 1, 0] after: [0, 2, 0] interior: [0, 1, 1] value: 2 }": spread,
    "pad { before: [0, 3, 1] after: [0, 1, 2] mode: REFLECT }": lambda x: np.pad(
        x, [(0, 0), (3, 1), (1, 2)], "reflect"
    ),
    "pad { after: [0, 0, 7] mode: REFLECT }": lambda x: np.pad(x, [(0, 0), (0, 0), (0, 7)], "reflect"),
    "pad { before: [2, 3, 0] mode: EDGE }": lambda x: np.pad(x, [(2, 0), (3, 0), (0, 0)], "edge"),
    "pad { before: [0, 1, 4] after: [1, 0, 1] mode: WRAP }": lambda x: np.pad(x, [(0, 1), (1, 0), (4, 1)], "wrap"),
    "reshape {}": lambda x: x.reshape(48, 1, 1),
    "reshape { shape: [3, 2, 8] }": lambda x: x.reshape(3, 2, 8),
    "transpose { perm: [1, 2, 0] }": lambda x: x.transpose(1, 2, 0),
    "transpose { source_shape: [2, 2, 4, 3] perm: [2, 0, 3, 1] shape: [1, 8, 6] }": lambda x: (
        x.reshape(2, 2, 4, 3).transpose(2, 0, 3, 1).reshape(1, 8, 6)
    ),
    "transpose { source_shape: [6, 8] perm: [1, 0] }": lambda x: x.reshape(6, 8).T.reshape(4, 4, 3),
    "scale { scale: -2 }": lambda x: -2 * x,
    "scale { shift: [1, 2, 3, 4] }": lambda x: x + np.reshape([1, 2, 3, 4], (4, 1, 1)),
    "scale { scale: [0.5, 0, -3, 2] shift: 1 }": lambda x: x * np.reshape([0.5, 0, -3, 2], (4, 1, 1)) + 1,
}


def op_of(text):
    x = Value("x", SOURCE)
    op = op_for(text_format.Parse(f'source: "x" dest: "y" {text}', schema.Edge()), x, 0)
    Graph().add(op, x)
    return op


def on_batch(function, batch):
    return np.array([function(image.transpose(2, 0, 1)).transpose(1, 2, 0) for image in batch])


def check_both_passes(engine, rng, op, function, parameters=None):
    store = SimpleNamespace(device=engine.device, value=lambda parameter: parameters[parameter.role])
    tape = Tape(store, Precision(engine.dtype), 3, training=True, dropout=None, engines={}, totals={}, shared=())
    (x, x_values), (dy, dy_values) = engine.random(rng, (3, *SOURCE)), engine.random(rng, (3, *op.y.shape))
    (y,) = op.lower(tape, [x])
    tape.gradients[y] = dy
    tape.add_backward_pass()
    results = [engine.poisoned(y.shape), engine.poisoned(x.shape)]
    for node, result in zip(tape.nodes, results, strict=True):
        node.outputs[0] = result
    run(passes.lower(tape.nodes))
    basis = np.eye(SOURCE.size).reshape(-1, *SOURCE)
    jacobian = on_batch(function, basis) - on_batch(function, 0 * basis)
    assert_matches(results[0], on_batch(function, x_values))
    assert_matches(results[1], np.einsum("ipqk,npqk->ni", jacobian, dy_values).reshape(x.shape))


@each_type
@pytest.mark.parametrize("edge", EDGES)
def test_both_passes_match_numpy(engine, rng, edge):
    check_both_passes(engine, rng, op_of(edge), EDGES[edge])


@each_type
def test_each_element_may_have_its_own_scale_and_shift(engine, rng):
    (weight, scale), (bias, shift) = (engine.random(rng, (1, *SOURCE), FLOAT32) for _ in range(2))
    op, scale, shift = op_of("scale { per_element: true }"), scale[0].transpose(2, 0, 1), shift[0].transpose(2, 0, 1)
    check_both_passes(engine, rng, op, lambda x: x * scale + shift, {"weight": weight, "bias": bias})
    assert not any(parameter.learns for parameter in op.parameters.values())


def use(project, edge):
    project.edit("net.pbtxt", "edge_type: MAXPOOL kernel_size: 2", edge)
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "TANH")


@pytest.mark.parametrize("edge", [*EDGES, "scale { per_element: true }"])
def test_a_network_trains_exports_and_imports_again(project, device_name, edge):
    onnxruntime = pytest.importorskip("onnxruntime")
    use(project, edge)
    project.train(device=device_name)
    project.run("export", "net.pbtxt", "--output", "net.onnx", "--layers", "conv,pool")
    batch = project.images.reshape(-1, 2, 6, 5)
    source, exported = onnxruntime.InferenceSession("net.onnx").run(None, {"input": batch})
    expected = np.array([*map(EDGES.get(edge, lambda x: x), source)]).reshape(exported.shape)
    np.testing.assert_allclose(exported, expected, atol=1e-5, equal_nan=False)
    for model in ("net.pbtxt", "net.onnx"):
        actual = convnet.load(model, device=device_name, precision="float32").features(batch, ["pool"])["pool"]
        np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("edge", [*EDGES, "scale { per_element: true }"])
@pytest.mark.parametrize("dtype", [ValueType.COMPUTE, ValueType.FLOAT32])
def test_both_passes_lower_for_a_gpu_in_16_bits(edge, dtype):
    gpu, op = DescribedGpu("sm_90a"), op_of(edge)
    op.y.dtype = dtype
    store = SimpleNamespace(device=gpu, value=lambda parameter: images(gpu, parameter.shape, FLOAT32))
    tape = Tape(store, Precision(BFLOAT16), 3, training=True, dropout=None, engines={}, totals={}, shared=())
    (y,) = op.lower(tape, [x := tape.buffer_for(op.x)])
    tape.gradients[y] = tape.temporary(y.shape)
    tape.add_backward_pass()
    assert (y.dtype, tape.gradients[x].dtype) == (tape.dtype_of(op.y), BFLOAT16)
    assert all(launch.packed_arguments for launch in passes.lower(tape.nodes))


@pytest.mark.parametrize("edge", [*EDGES][1::5])
def test_the_gradient_check_passes(project, device_name, edge):
    use(project, edge)
    printed = project.run("run_grad_check", 0, "net.pbtxt", "check.h5", 4, device=device_name)
    assert "input:conv weights: passed" in printed


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ("slice { start: 1 }", "three numbers"),
        ("slice { start: [4, 0, 0] }", "start 4, size 0 and step 1 do not fit"),
        ("slice { size: [0, 3, 0] step: [1, 2, 1] }", "size 3 and step 2 do not fit"),
        ("slice { step: [1, 0, 1] }", "step 0 do not fit"),
        ("gather { rows: [0, 4] }", "index 4 lies outside"),
        ("gather { rows: -1 }", "index -1 lies outside"),
        ("pad { after: [0, -1, 0] }", "0 or more"),
        ("reshape { shape: [-4, -4, 3] }", "cannot become"),
        ("reshape { shape: [4, 4, 4] }", "cannot become"),
        ("transpose {}", "each axis from 0 to 2"),
        ("transpose { source_shape: [7, 7] perm: [1, 0] }", "does not fit"),
        ("scale { scale: [1, 2] }", "each of the 4 channels"),
        ("scale { shift: 1 per_element: true }", "remove scale and shift"),
    ],
)
def test_bad_attributes_are_refused(edge, message):
    with pytest.raises(ConvnetError, match=message):
        op_of(edge)


def test_the_builder_knows_the_channels_after_an_op(tmp_path):
    net = Builder("net")
    x = net.input("input", 4, 5, 6)
    part = net.op("part", x, "slice", size=[3, 0, 0], activation="relu")
    joined = net.concat("joined", [net.dropout("dropped", part, 0.5), x])
    assert net.shape_of(net.op("padded", joined, "pad", after=[0, 1, 1], mode="edge")) == (6, 7, 7)
    net.write(tmp_path / "net.pbtxt")
    with pytest.raises(ConvnetError, match="Did you mean 'slice'"):
        net.op("other", x, "slise")
