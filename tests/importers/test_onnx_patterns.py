"""Tests that decomposed ops are recognized, that near misses are not, and which constants learn."""

import math

import numpy as np
import pytest
from onnx_graphs import IMAGE, check, kinds_in
from project import Project, read
from test_import_command import SHAPE, model_in, train

from convnet.formats.onnx.model import read_onnx
from convnet.formats.pbtxt.network import Network

CONV = "CONVOLUTIONAL"


def gelu(g, root=2**0.5):
    return g.Mul(g.Mul("x", g.Add(g.Erf(g.Div("x", root)), 1.0)), 0.5)


def tanh_gelu(g, cubic=0.044715):
    inner = g.Mul(g.Add("x", g.Mul(g.Pow("x", 3.0), cubic)), math.sqrt(2 / math.pi))
    return g.Mul(g.Mul(0.5, "x"), g.Add(1.0, g.Tanh(inner)))


def hard_swish(g, shift=3.0):
    return g.Div(g.Mul("x", g.Clip(g.Add("x", shift), 0.0, 6.0)), 6.0)


def layer_norm(g, x="x", axes=(1,), other_axes=None, shape=(6, 1, 1)):
    centered = g.Sub(x, g.ReduceMean(x, axes))
    std = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centered, 2.0), other_axes or axes), 1e-3))
    return g.Add(g.Mul(g.Div(centered, std), g.random(*shape)), g.random(*shape))


def keras_layer_norm(g):
    mean = g.ReduceMean("x", [1])
    centered = g.Sub("x", mean)
    error = g.ReduceMean(centered, [1])
    variance = g.Relu(g.Sub(g.ReduceMean(g.Mul(centered, centered), [1]), g.Mul(error, error)))
    factor = g.Mul(g.Reciprocal(g.Sqrt(g.Add(variance, 1e-3))), g.random(6, 1, 1))
    return g.Add(g.Mul("x", factor), g.Sub(g.random(6, 1, 1), g.Mul(mean, factor)))


def pooled_norm(g, x="x"):
    centered = g.Sub(x, g.GlobalAveragePool(x))
    return g.Div(centered, g.Sqrt(g.Add(g.GlobalAveragePool(g.Mul(centered, centered)), 1e-3)))


def group_norm(g, x="x", gain=1.0):
    groups = g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), [gain] * 2, [0.0] * 2)
    return g.Add(g.Mul(g.Reshape(groups, g.Shape(x)), g.random(6, 1, 1)), g.random(6, 1, 1))


def response_norm(g):
    norm = g.ReduceL2("x", [2, 3])
    gated = g.Mul("x", g.Div(norm, g.Add(g.ReduceMean(norm, [1]), 1e-6)))
    return g.Add("x", g.Add(g.random(6, 1, 1), g.Mul(g.random(6, 1, 1), gated)))


def attention(g, step=lambda g, scores: scores, axis=-1, windows=1):
    """Adds timm's attention over the 70 pixels of the input, in some windows."""
    tokens = g.Transpose(g.Reshape("x", [0, 6, 70]), perm=[0, 2, 1])
    qkv = g.MatMul(g.Reshape(tokens, [-1, 70 // windows, 6]), g.random(6, 24))
    qkv = g.Transpose(g.Reshape(qkv, [0, 0, 3, 2, 4]), perm=[2, 0, 3, 1, 4])
    q, k, v = (g.Gather(qkv, index) for index in range(3))
    scores = step(g, g.MatMul(g.Mul(q, 0.5), g.Transpose(k, perm=[0, 1, 3, 2])))
    y = g.MatMul(g.Softmax(scores, axis=axis, outputs=["weights"]), v)
    return g.Reshape(
        g.Transpose(g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [-1, 70, 8]), perm=[0, 2, 1]), [0, 8, 7, 10]
    )


def padded(g, value=0.0, channels=0):
    return g.Pad("x", [0, channels, 0, 1, 0, 0, 1, 2], value)


RECOGNIZED = {
    "gelu": (gelu, ["GELU"]),
    "tanh gelu": (tanh_gelu, ["GELU_TANH"]),
    "quick gelu": (lambda g: g.Mul("x", g.Sigmoid(g.Mul("x", 1.702))), ["QUICK_GELU"]),
    "silu": (lambda g: g.Div("x", g.Add(g.Exp(g.Neg("x")), 1.0)), ["SILU"]),
    "mish": (lambda g: g.Mul("x", g.Tanh(g.Softplus("x"))), ["MISH"]),
    "hard swish": (hard_swish, ["HARD_SWISH"]),
    "gated hard swish": (lambda g: g.Mul(g.HardSigmoid("x", alpha=1 / 6), "x"), ["HARD_SWISH"]),
    "hard sigmoid": (lambda g: g.Div(g.Clip(g.Add("x", 3.0), 0.0, 6.0), 6.0), ["HARD_SIGMOID"]),
    "guarded softplus": (lambda g: g.Where(g.Greater("x", 20.0), "x", g.Softplus("x")), ["SOFTPLUS"]),
    "layer norm": (layer_norm, ["LAYER_NORM"]),
    "keras layer norm": (keras_layer_norm, ["LAYER_NORM"]),
    "instance norm": (lambda g: layer_norm(g, axes=(2, 3)), ["GROUP_NORM"]),
    "instance norm by pools": (pooled_norm, ["GROUP_NORM"]),
    "rms norm": (lambda g: g.Div("x", g.Sqrt(g.Add(g.ReduceMean(g.Mul("x", "x"), [1]), 0.1))), ["LAYER_NORM"]),
    "group norm": (group_norm, ["GROUP_NORM"]),
    "l2 norm": (lambda g: g.Div("x", g.Expand(g.Clip(g.ReduceL2("x", [1]), 1e-6), g.Shape("x"))), ["L2_NORM"]),
    "response norm": (response_norm, ["GLOBAL_RESPONSE_NORM"]),
    "attention": (attention, [CONV, "ATTENTION"]),
    "biased attention": (lambda g: attention(g, lambda g, s: g.Add(s, g.random(2, 70, 70))), [CONV, "ATTENTION"]),
    "masked attention": (
        lambda g: attention(g, lambda g, s: g.Where(np.tri(70, dtype=bool), g.Div(s, 3.0), -np.inf), 3),
        [CONV, "ATTENTION"],
    ),
    "windowed attention": (lambda g: attention(g, axis=3, windows=7), [CONV, "ATTENTION"]),
    "bias": (lambda g: g.Add(g.Conv("x", g.random(4, 6, 1, 1)), g.random(1, 4, 1, 1)), [CONV]),
    "expanded gate": (lambda g: g.Mul("x", g.Expand(g.GlobalMaxPool("x"), g.Shape("x"))), ["MAXPOOL", "BINARY"]),
    "padded conv": (lambda g: g.conv(padded(g), 6, 4, 3, 3, strides=[2, 2], pads=[1, 0, 0, 0]), [CONV]),
    "padded max": (lambda g: g.MaxPool(padded(g, -np.inf), kernel_shape=[3, 3]), ["MAXPOOL"]),
    "padded average": (lambda g: g.AveragePool(padded(g), kernel_shape=[3, 3]), ["AVERAGE_POOL"]),
}
# Each has a graph, a kind that it must not get, and one that it must.
NEAR_MISSES = {
    "gelu of another width": (lambda g: gelu(g, 1.41), "GELU", "ERF"),
    "tanh gelu of another cubic": (lambda g: tanh_gelu(g, 0.045), "GELU_TANH", "TANH"),
    "gate of another tensor": (lambda g: g.Mul("x", g.Sigmoid(g.Neg("x"))), "SILU", "LOGISTIC"),
    "silu whose gate is an output": (
        lambda g: [g.Mul("x", g.Sigmoid("x", outputs=["gate"])), "gate"],
        "SILU",
        "LOGISTIC",
    ),
    "hard swish of another shift": (lambda g: hard_swish(g, 2.9), "HARD_SWISH", "RELU6"),
    "early softplus guard": (lambda g: g.Where(g.Greater("x", 1.0), "x", g.Softplus("x")), "", "SIGN"),
    "norm over two sets of axes": (lambda g: layer_norm(g, other_axes=(2,)), "", "REDUCE"),
    "group norm with a gain": (lambda g: group_norm(g, gain=2.0), "", "SCALE"),
    "softmax over the queries": (lambda g: attention(g, axis=2), "ATTENTION", "MATMUL"),
    "attention whose weights are an output": (lambda g: [attention(g), "weights"], "ATTENTION", "MATMUL"),
    "attention with a bias of data": (
        lambda g: attention(g, lambda g, s: g.Add(s, g.ReduceMax(g.Reshape("x", [0, 6, 1, 70]), [1]))),
        "ATTENTION",
        "MATMUL",
    ),
    "conv after a pad of ones": (lambda g: g.conv(padded(g, 1.0), 6, 4, 3, 3), "", "PAD"),
    "conv after a pad of channels": (lambda g: g.conv(padded(g, channels=1), 7, 4, 3, 3), "", "PAD"),
    "max after a pad of zeros": (lambda g: g.MaxPool(padded(g), kernel_shape=[3, 3]), "", "PAD"),
    "average that skips its own pads": (
        lambda g: g.AveragePool(padded(g), kernel_shape=[4, 4], pads=[1] * 4),
        "",
        "PAD",
    ),
}


@pytest.mark.parametrize("name", RECOGNIZED)
def test_a_decomposed_op_becomes_one_op(tmp_path, device_name, name):
    build, kinds = RECOGNIZED[name]
    assert kinds_in(check(build, IMAGE, {}, tmp_path, device_name)) == kinds


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_computed_as_it_is_written(tmp_path, name):
    build, absent, present = NEAR_MISSES[name]
    kinds = kinds_in(check(build, IMAGE, {}, tmp_path))
    assert present in kinds and absent not in kinds


def test_norms_follow_a_batch_that_is_merged_with_windows(tmp_path):
    def build(g):
        x = g.Reshape("x", [-1, 6, 2, 5])
        return g.Reshape(layer_norm(g, group_norm(g, pooled_norm(g, x))), [-1, *IMAGE])

    assert sum(kind.endswith("_NORM") for kind in kinds_in(check(build, IMAGE, {}, tmp_path))) == 3


def small_transformer(g):
    """Adds weights of each kind, and constants at the input, in the middle and at the output."""
    x = g.conv(g.Div(g.Sub("x", g.random(3, 1, 1)), 1 + g.random(3, 1, 1) ** 2), 3, 6, 4, 4, strides=[4, 4])
    tokens = g.Transpose(g.Reshape(g.PRelu(x, g.random(6, 1, 1)), [0, 6, 4]), perm=[0, 2, 1])
    first = g.Expand(g.random(1, 1, 6), g.Concat(g.Shape("x", end=1), [1, 6], axis=0))
    x = g.Add(g.Concat(first, tokens, axis=1), g.random(1, 5, 6), outputs=["placed"])
    x = g.Mul(g.Mul(layer_norm(g, x, (-1,), shape=(6,)), g.random(6), outputs=["layer_scale"]), 0.5)
    x = g.Mul(g.Add(x, np.float32([0, 0, -100, 0, 0, 0])), g.random(5, 6))
    return g.Mul(g.Add(g.MatMul(g.Flatten(g.Tanh(x)), g.random(30, 4)), g.random(4)), g.random(4))


def test_weights_learn_and_constants_do_not(tmp_path):
    path = check(small_transformer, SHAPE, {}, tmp_path)
    parameters = read_onnx(path).network.parameters
    # They belong to the convolution, PReLU, the positions, the norm, the layer scale and the head.
    assert [p.size for p in parameters if not p.is_constant] == [288, 6, 6, 30, 6, 6, 6, 120, 4]


def test_an_imported_network_is_fine_tuned(tmp_path, monkeypatch, capsys, rng, device_name):
    monkeypatch.chdir(tmp_path)
    project, path = Project(capsys), check(small_transformer, SHAPE, {}, tmp_path)
    project.run("import", path, "--classes", 3, "--output", "tuned.pbtxt")
    project.edit("tuned.pbtxt", 'name: "x"', 'name: "x" alias: "input"')
    first, last = read("tuned.h5"), train(project, rng, device_name)
    network = Network(model_in("tuned.pbtxt"))
    for parameter in (own for own in network.parameters if own.name in first):
        assert np.array_equal(first[parameter.name], last[parameter.name]) == parameter.is_constant, parameter.name


def test_two_masks_may_together_hide_all_keys_of_a_query(tmp_path):
    def masked(g, scores):
        return g.Where(np.arange(70) > 1, g.Where(np.tri(70, dtype=bool), g.Mul(scores, 30.0), -1e9), -1e9)

    check(lambda g: attention(g, masked), IMAGE, {}, tmp_path)
