"""Tests each ONNX operator, and each subtlety of its meaning, against ONNX Runtime."""

import math

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx_graphs import END, IMAGE, Graph, assert_close, case, check

import convnet


def pool(kind, kernel, **attributes):
    name = "-".join([kind, str(kernel), *(f"{key}={value}" for key, value in attributes.items())]).replace(" ", "")
    return case(name, lambda g: getattr(g, kind)(g.Sub("x", 3.0), kernel_shape=kernel, **attributes))


def gelu(g, order):
    step = g.Add(g.Erf(g.Div("x", math.sqrt(2)) if order else g.Mul(math.sqrt(0.5), "x")), 1.0)
    return g.Mul(g.Mul("x", step), 0.5) if order else g.Mul("x", g.Mul(0.5, step))


def shuffle(g, x):
    return g.Reshape(g.Transpose(g.Reshape(x, [0, 2, 3, 7, 10]), perm=[0, 2, 1, 3, 4]), [-1, *IMAGE])


def chunks(g):
    """Adds chunk(2) as PyTorch's legacy exporter writes it, and then a ShuffleNet block."""
    half = g.Div(g.Add(g.Gather(g.Shape("x"), [1]), [1]), [2])
    first, second = g.Slice("x", [0], half, [1]), g.Slice("x", half, g.Mul(half, [2]), [1])
    return shuffle(g, g.Concat(first, g.conv(second, 3, 3, 1, 1), axis=1))


def flat(g, target):
    return g.Gemm(g.Reshape(g.Relu("x"), target), g.random(5, 420), transB=1)


def filled(g):
    ones = g.ConstantOfShape([4, 6, 1, 1], value=numpy_helper.from_array(np.float32([0.5])))
    weights = g.Mul(ones, g.Reshape(g.Identity(g.random(24)), g.Constant(value_ints=[4, -1, 1, 1])))
    return g.Conv("x", weights, g.Constant(value_floats=[1.0, 2.0, 3.0, 4.0]))


# Between them, these use every kind of layer and edge that an import makes.
ON_BOTH = [
    case("unequal-pads", lambda g: g.conv("x", 6, 4, 2, 3, pads=[0, 2, 1, 0], strides=[1, 2])),
    case("dilated-groups", lambda g: g.conv("x", 6, 4, 3, 2, dilations=[2, 3], group=2)),
    case("no-bias", lambda g: g.Conv("x", g.random(4, 6, 1, 1), "")),
    pool("MaxPool", [3, 2], pads=[2, 0, 1, 1]),
    pool("MaxPool", [2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    pool("AveragePool", [3, 3], pads=[1, 1, 1, 1]),
    pool("AveragePool", [3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1),
    case("lrn", lambda g: g.LRN("x", size=3, alpha=0.7, beta=0.6, bias=2.5)),
    case("wide-lrn", lambda g: g.LRN("x", size=9, alpha=0.7)),
    case("batch-norm", lambda g: g.norm("x", 6, epsilon=0.3)),
    case("pad-value", lambda g: g.Pad("x", [0, 0, 1, 0, 0, 0, 2, 3], 1.5)),
    case("pad-then-max", lambda g: g.MaxPool(g.Pad("x", [0, 0, 1, 1, 0, 0, 1, 1]), kernel_shape=[2, 2])),
    case("crop", lambda g: g.Slice("x", [1, 2], [-2, END], [2, -1], [2, 3])),
    case("chunks-and-shuffle", chunks),
    case("clip", lambda g: g.Clip("x", -0.5, 2.0)),
    case("flat-to-image", lambda g: g.conv(g.Reshape("x", [-1, 2, 3, 4]), 2, 3, 2, 2), (24,)),
    case("matmul-add", lambda g: g.Add(g.random(5), g.MatMul(g.Flatten("x"), g.random(420, 5)))),
    case("old-softmax", lambda g: g.Softmax("x"), opset=11),
    case("softmax-rows", lambda g: g.Softmax("x", axis=1), (4, 3)),
    case("mean-of-rows", lambda g: g.ReduceMean("x", [2])),
    case("large-transpose", lambda g: g.Transpose("x", perm=[0, 2, 3, 1]), (5, 70, 90)),
    case("large-reflection", lambda g: g.Pad("x", [0, 0, 3, 3, 0, 0, 3, 3], mode="reflect"), (8, 70, 90)),
    case("softmax-of-each-pixel", lambda g: g.Softmax("x", axis=1), (5, 70, 90)),
    case("scale-each-element", lambda g: g.Relu(g.Add(g.Mul("x", g.random(*IMAGE)), g.random(7, 1)))),
    case("scale-each-channel", lambda g: g.Add(g.Mul("x", g.random(6, 1, 1)), 0.5)),
    case("gather-rows", lambda g: g.Gather("x", [[6, 0], [0, -2]], axis=2)),
]
# These differ only on the host.
ON_THE_CPU = [
    *(
        case(f"conv-{mode}", lambda g, mode=mode: g.conv("x", 6, 4, 2, 3, auto_pad=mode, strides=[2, 2]))
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    *(
        pool(kind, [2, 3], strides=[2, 2], auto_pad=mode, ceil_mode=ceil)
        for kind in ("MaxPool", "AveragePool")
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
        for ceil in (0, 1)
    ),
    pool("AveragePool", [2, 3], auto_pad="SAME_LOWER", count_include_pad=1),
    pool("AveragePool", [1, 1]),
    pool("MaxPool", [1, 1], strides=[2, 2], ceil_mode=1),
    pool("MaxPool", [2, 2]),
    case("old-ceil", lambda g: g.MaxPool("x", kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1), opset=10),
    case("unused-indices", lambda g: g.MaxPool("x", kernel_shape=[2, 2], outputs=["y", "indices"])),
    case("one-axis", lambda g: g.MaxPool(g.norm(g.conv("x", 4, 5, 3, pads=[2, 0]), 5), kernel_shape=[2]), (4, 9)),
    case("global-max", lambda g: g.GlobalMaxPool("x")),
    case("global-average", lambda g: g.Squeeze(g.GlobalAveragePool("x"), [2, -1])),
    case("squeeze-all", lambda g: g.Squeeze(g.GlobalAveragePool("x"))),
    case("old-squeeze", lambda g: g.Unsqueeze(g.Squeeze(g.GlobalMaxPool("x"), axes=[2, 3]), axes=[1]), opset=11),
    case("old-mean", lambda g: g.ReduceMean("x", axes=[-1, -2]), opset=17),
    case("mean-dropping", lambda g: g.ReduceMean("x", [2, 3], keepdims=0)),
    case("mean-of-columns", lambda g: g.ReduceMean("x", [-1], keepdims=0)),
    case("mean-of-channels", lambda g: g.ReduceMean("x", [1])),
    case("mean-of-a-sample", lambda g: g.ReduceMean("x", [1, 2, 3])),
    case("mean-of-nothing", lambda g: g.ReduceMean("x", noop_with_empty_axes=1)),
    case("max-of-channels", lambda g: g.ReduceMax("x", [1, 3], keepdims=0)),
    case("default-lrn", lambda g: g.LRN(g.Mul("x", 40.0), size=5)),
    case("lrn-past-both-ends", lambda g: g.LRN("x", size=15, alpha=0.7)),
    case("gemm", lambda g: g.Gemm("x", g.random(8, 5), g.random(1, 5), alpha=0.3, beta=-2.0), (8,)),
    case("gemm-scalar", lambda g: g.norm(g.Gemm("x", g.random(5, 8), 0.5, transB=1), 5), (8,)),
    case("matmul-rows", lambda g: g.Add(g.MatMul("x", g.random(10, 3)), g.random(3))),
    case("matmul-vector", lambda g: g.MatMul("x", g.random(8)), (8,)),
    case("permuted-fc", lambda g: g.MatMul(g.Flatten(g.Relu(g.Transpose("x", perm=[0, 2, 3, 1]))), g.random(420, 5))),
    case("old-softmax-1x1", lambda g: g.Softmax(g.GlobalAveragePool("x")), opset=9),
    case("old-softmax-axis", lambda g: g.Softmax("x", axis=2), opset=12),
    case("new-softmax-1x1", lambda g: g.Softmax(g.GlobalAveragePool("x"))),
    case("new-softmax-channels", lambda g: g.Softmax(g.GlobalAveragePool("x"), axis=1)),
    case("new-softmax-last", lambda g: g.Softmax("x")),
    case("dropout", lambda g: g.Dropout("x", ratio=0.3, outputs=["y", "mask"]), opset=9),
    case("new-dropout", lambda g: g.Dropout("x", 0.3, np.array(False))),
    *(
        case(kind, lambda g, kind=kind: getattr(g, kind)("x"))
        for kind in ("Relu", "Sigmoid", "Tanh", "Elu", "Selu", "Gelu", "LeakyRelu", "Neg", "Identity")
    ),
    case("leaky", lambda g: g.LeakyRelu("x", alpha=0.3)),
    case("negative-leaky", lambda g: g.LeakyRelu("x", alpha=-0.3)),
    case("prelu", lambda g: g.PRelu("x", g.random(6, 1, 1))),
    case("elu-alpha", lambda g: g.Elu("x", alpha=2.0)),
    case("selu-gamma", lambda g: g.Selu("x", alpha=2.0, gamma=3.0)),
    case("silu", lambda g: g.Mul(g.Sigmoid("x"), "x")),
    case("erf-gelu", lambda g: gelu(g, 0), opset=17),
    case("erf-gelu-reordered", lambda g: gelu(g, 1), opset=17),
    *(
        case(f"clip{bounds}", lambda g, bounds=bounds: g.Clip(g.Mul("x", 3.0), *bounds))
        for bounds in [
            (0.0, 6.0),
            (-1.0, 1.0),
            (0.0,),
            (1.0,),
            (-1.0,),
            ("", 2.0),
            ("", -2.0),
            (1.0, 2.0),
            (2.0, 1.0),
            (),
        ]
    ),
    case("wide-clip", lambda g: g.Clip("x", -1e6, 1e6)),
    case("old-clip", lambda g: g.Clip("x", min=-3.0, max=-1.0), opset=9),
    case("per-channel", lambda g: g.Div(g.Sub("x", g.random(1, 6, 1, 1)), g.random(6, 1, 1))),
    case("from-a-constant", lambda g: g.Sub(g.random(6, 1, 1), "x")),
    case("along-the-width", lambda g: g.Mul(g.Add("x", g.random(6)), g.random(6)), (6, 6, 6)),
    case("mean-image", lambda g: g.Sub("x", g.random(1, *IMAGE))),
    case("gray-to-color", lambda g: g.conv(g.Mul("x", g.random(3, 1, 1)), 3, 4, 3, 3), (1, 7, 10)),
    case("sum", lambda g: g.Sum("x", g.Tanh("x"), g.random(6, 1, 1), "x")),
    case("sum-of-one", lambda g: g.Sum("x")),
    case("difference", lambda g: g.Sub("x", g.GlobalAveragePool("x"))),
    case("sum-of-orders", lambda g: g.Add("x", g.Transpose("x", perm=[0, 1, 3, 2])), (2, 5, 5)),
    case("cast", lambda g: g.Cast(g.Cast("x", to=TensorProto.DOUBLE), to=TensorProto.FLOAT)),
    case("concat", lambda g: g.Concat("x", g.Concat(g.Tanh("x"), axis=1), "x", axis=-3)),
    case("concat-rows", lambda g: g.Concat("x", g.Tanh("x"), axis=2)),
    case("concat-flat", lambda g: g.Concat(g.Flatten("x"), g.Flatten(g.GlobalMaxPool("x")), axis=1)),
    case("split", lambda g: g.Sub(g.Split("x", axis=1, num_outputs=2, outputs=["a", "b"]), g.Tanh("b"))),
    case(
        "old-split", lambda g: g.Concat("b", g.Split("x", axis=1, split=[2, 4], outputs=["a", "b"]), axis=1), opset=11
    ),
    case("gather", lambda g: g.Gather("x", [5, -2, 0, 0], axis=1)),
    case("scalar-gather", lambda g: g.Gather("x", 2, axis=1)),
    case("reversed", lambda g: g.Slice("x", [0, -1], [END, -END], [0, 1], [1, -1])),
    case("old-slice", lambda g: g.Slice("x", starts=[1], ends=[100], axes=[1]), opset=9),
    case("shortcut", lambda g: g.Pad(g.Slice("x", [0, 0], [END, END], [2, 3], [2, 2]), [1, 2], "", [1]), (8, 32, 32)),
    case("pad-everything", lambda g: g.Pad("x", [0, 1, 2, 3, 0, 3, 2, 1], -1.0)),
    case("old-pad", lambda g: g.Pad("x", pads=[0, 0, 1, 2, 0, 0, 0, 1], value=2.0), opset=9),
    case("negative-pad", lambda g: g.Pad("x", [0, 0, -1, 2, 0, 0, 1, -3])),
    case("reflecting-pad", lambda g: g.Pad("x", [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect")),
    case("edge-pad", lambda g: g.Pad("x", [0, 1, 1, 2, 0, 0, 2, 9], mode="edge")),
    case("wrapping-pad", lambda g: g.Pad("x", [0, 1, 1, 2, 0, 0, 2, 1], mode="wrap")),
    case("infinite-pad", lambda g: g.MaxPool(g.Pad("x", [0, 0, 1, 1, 0, 0, 0, 0], -np.inf), kernel_shape=[2, 2])),
    case("unused-split", lambda g: g.Split("x", axis=3, num_outputs=3, outputs=["a", "b", "c"])),
    case("times-one", lambda g: g.conv(g.Mul("x", 1.0), 6, 2, 1, 1)),
    case("flatten", lambda g: g.Flatten(g.Relu("x"), axis=-3)),
    case("copied-batch", lambda g: flat(g, [0, -1])),
    case("inferred-batch", lambda g: flat(g, [-1, 420])),
    case("baked-batch", lambda g: flat(g, [4, -1]), batch=4),
    case("shape-chain", lambda g: flat(g, g.Concat(g.Unsqueeze(g.Gather(g.Shape("x"), 0), [0]), [-1], axis=0))),
    case("shape-product", lambda g: flat(g, g.Concat([-1], g.ReduceProd(g.Shape("x", start=1)), axis=0))),
    case("made-weights", filled),
    case("bias-like-data", lambda g: g.Conv("x", g.random(4, 6, 1, 1), g.Expand(g.CastLike(2, "x"), [4]))),
]


@pytest.mark.parametrize(("build", "shape", "options"), ON_BOTH)
def test_operators_agree_on_both_back_ends(build, shape, options, tmp_path, device_name):
    check(build, shape, options, tmp_path, device_name)


@pytest.mark.parametrize(("build", "shape", "options"), ON_THE_CPU)
def test_operators_agree(build, shape, options, tmp_path):
    check(build, shape, options, tmp_path, "cpu")


@pytest.mark.parametrize(("size", "bias"), [(2, 1.0), (4, 0.5), (8, 1.0)])
def test_an_even_response_norm_reaches_further_up_than_down(tmp_path, size, bias):
    """ONNX Runtime takes only odd sizes."""
    graph = Graph(IMAGE)
    graph.LRN("x", size=size, alpha=0.9, bias=bias)
    x = graph.samples()
    sums = np.stack([(x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] ** 2).sum(1) for c in range(6)], 1)
    assert_close(convnet.load(graph.save(tmp_path), device="cpu").predict(x), x / (bias + 0.9 / size * sums) ** 0.75)


def test_before_opset_7_an_axis_places_the_constant(tmp_path):
    graph = Graph(IMAGE, opset=6)
    graph.Mul("x", scales := graph.random(6), broadcast=1, axis=1)
    x = graph.samples()
    assert_close(convnet.load(graph.save(tmp_path), device="cpu").predict(x), x * scales[:, None, None])
