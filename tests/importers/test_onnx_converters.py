"""Tests the ONNX operators that become typed ops and recurrent edges, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graphs import Graph, assert_close, case, check

import convnet

TOKENS, VOLUME = (5, 12), (4, 5, 6, 7)


def gate(g):
    return g.Sigmoid(g.GlobalAveragePool("x"))


def positive(g):
    return g.Add(g.Abs("x"), 0.5)


def as_float(g, mask):
    return g.Cast(mask, to=TensorProto.FLOAT)


def resize(name, scales=None, sizes=None, **attributes):
    inputs = ["", np.float32(scales)] if scales else ["", "", sizes]
    return case(f"resize-{name}", lambda g: g.Resize("x", *inputs, **attributes))


def transposed_conv(name, groups=1, **attributes):
    return case(
        f"transposed-{name}",
        lambda g: g.ConvTranspose("x", g.random(6, 2, 3, 4), g.random(2 * groups), group=groups, **attributes),
    )


def recurrent(g, kind, gates, direction="bidirectional", starts=None, **attributes):
    """Adds a recurrent node over the tokens, and returns all of its outputs."""
    directions, outputs = 1 + (direction == "bidirectional"), ["y", "h", "c"][: 2 + (kind == "LSTM")]
    weights = [2 * g.random(directions, 3 * gates, columns) for columns in (12, 3)]
    x, states = g.Transpose("x", perm=[1, 0, 2]), []
    if starts == "data":
        states = [g.Slice(x, [i, i], [i + directions, i + 3], [0, 2]) for i in range(len(outputs) - 1)]
    elif starts == "constant":
        shape = g.Concat([directions], g.Shape("x", end=1), [3], axis=0)
        states = [g.Expand(g.random(directions, 1, 3), shape) for _ in outputs[1:]]
    attributes |= {"hidden_size": 3, "direction": direction, "outputs": outputs}
    getattr(g, kind)(x, *weights, g.random(directions, 6 * gates), "", *states, **attributes)
    return outputs


def attention(g, mask=None, **attributes):
    q, k, v = (g.MatMul("x", g.random(12, channels)) for channels in (12, 6, 10))
    return g.Attention(q, k, v, *([] if mask is None else [mask]), q_num_heads=4, kv_num_heads=2, **attributes)


ON_BOTH = [
    case("gate", lambda g: g.Mul(gate(g), "x")),
    case("outer-sum", lambda g: g.Add(g.ReduceMax("x", [1, 2]), g.ReduceMin("x", [3]))),
    case("layer-norm", lambda g: g.LayerNormalization("x", g.random(12), g.random(12)), TOKENS),
    case("instance-norm", lambda g: g.InstanceNormalization("x", g.random(6), g.random(6), epsilon=0.1)),
    case("l2-norm", lambda g: g.LpNormalization("x", axis=1)),
    case("log-softmax", lambda g: g.LogSoftmax("x", axis=2)),
    case("gram", lambda g: g.MatMul("x", g.Transpose(g.Tanh("x"), perm=[0, 1, 3, 2]))),
    case("pixel-shuffle", lambda g: g.DepthToSpace("x", blocksize=2, mode="CRD"), (8, 3, 5)),
    case("attention", lambda g: attention(g, is_causal=1), TOKENS, opset=23),
    case("lstm", lambda g: recurrent(g, "LSTM", 4, starts="data"), TOKENS),
    case("conv-3d", lambda g: g.conv("x", 4, 6, 2, 3, 2, group=2, pads=[1, 0, 1, 2, 1, 0], strides=[2, 2, 1]), VOLUME),
    resize("linear", [1, 1, 2, 1.5], mode="linear"),
    transposed_conv("strided", strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 1]),
]
UNARY = "Abs Ceil Cos Erf Exp Floor HardSigmoid HardSwish Mish Round Sign Sin Softplus Softsign Celu ThresholdedRelu"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Sum SumSquare"
ON_THE_CPU = [
    *(case(kind, lambda g, kind=kind: getattr(g, kind)("x")) for kind in UNARY.split()),
    *(case(kind, lambda g, kind=kind: getattr(g, kind)(positive(g))) for kind in ("Log", "Sqrt", "Reciprocal")),
    case("tan", lambda g: g.Tan(g.Tanh("x"))),
    case("tanh-gelu", lambda g: g.Gelu("x", approximate="tanh")),
    case("celu-alpha", lambda g: g.Celu("x", alpha=0.4)),
    *(
        case(f"{kind}-{name}", lambda g, kind=kind, pick=pick: getattr(g, kind)(*pick(g, positive(g))))
        for kind in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")
        for name, pick in {
            "data": lambda g, x: (gate(g), x),
            "constant": lambda g, x: (x, 1 + g.random(7, 1) ** 2),
            "reversed": lambda g, x: (1.5, x),
            "itself": lambda g, x: (x, x),
        }.items()
    ),
    *(case(f"power-{p}", lambda g, p=p: g.Pow(positive(g), p)) for p in (1.0, 2.0, 0.5, -1.0, 3.0)),
    case("mean-of-three", lambda g: g.Mean("x", gate(g), g.random(10))),
    case("prelu-by-data", lambda g: g.PRelu("x", gate(g))),
    *(
        case(kind, lambda g, kind=kind: as_float(g, getattr(g, kind)(g.Round("x"), 1.0)))
        for kind in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    ),
    *(
        case(kind, lambda g, kind=kind: as_float(g, getattr(g, kind)(g.Less("x", 1.0), g.Not(g.Less("x", gate(g))))))
        for kind in ("And", "Or", "Xor")
    ),
    case("where-data", lambda g: g.Where(g.Greater("x", 0.3), gate(g), "x")),
    case("where-constants", lambda g: g.Where(g.Greater("x", 0.3), 2.0, g.random(10))),
    case("masked-fill", lambda g: g.Softmax(g.Where(np.tri(7, 10, dtype=bool), "x", -np.inf))),
    case("added-mask", lambda g: g.Softmax(g.Add("x", np.float32(np.where(np.tri(7, 10), 0, -np.inf))))),
    *(
        case(f"Reduce{kind}{axes}", lambda g, kind=kind, axes=axes: getattr(g, f"Reduce{kind}")(positive(g), axes))
        for kind in REDUCTIONS.split()
        for axes in ([1, 3], [-2])
    ),
    *(
        case(f"radix-{kind}", lambda g, k=kind: getattr(g, f"Reduce{k}")(g.Reshape("x", [0, 3, 2, 7, 10]), [1]))
        for kind in ("Max", "Mean", "Sum")
    ),
    case("global-lp", lambda g: g.GlobalLpPool("x", p=3)),
    case("lp-pool", lambda g: g.LpPool("x", kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 0, 1], p=3)),
    case(
        "dilated-max", lambda g: g.MaxPool("x", kernel_shape=[2, 3], dilations=[2, 3], pads=[1, 1, 1, 0], ceil_mode=1)
    ),
    *(
        case(
            f"average-3d-{n}",
            lambda g, n=n: g.AveragePool(
                "x", kernel_shape=[3, 2, 2], pads=[1] * 6, strides=[2, 1, 3], count_include_pad=n
            ),
            VOLUME,
        )
        for n in (0, 1)
    ),
    case("layer-norm-of-two-axes", lambda g: g.LayerNormalization("x", g.random(7, 10), axis=2)),
    case("rms-norm", lambda g: g.RMSNormalization("x", g.random(12)), TOKENS, opset=23),
    case("group-norm", lambda g: g.GroupNormalization("x", g.random(6), g.random(6), num_groups=3), opset=21),
    case("l1-norm", lambda g: g.LpNormalization("x", axis=-1, p=1)),
    case("l2-norm-of-rows", lambda g: g.LpNormalization("x", axis=2)),
    case("mean-variance", lambda g: g.MeanVarianceNormalization("x", axes=[2, 3])),
    case("constant-times-data", lambda g: g.MatMul(g.random(3, 7), "x")),
    case("matrix-per-channel", lambda g: g.MatMul("x", g.random(6, 10, 4))),
    case("gemm-plus-data", lambda g: g.Gemm("x", g.random(8, 8), "x", beta=0.5), (8,)),
    *(
        case(equation, lambda g, equation=equation: g.Einsum("x", g.Tanh("x"), equation=equation))
        for equation in ("bchw,bdhw->bcd", "bchw,bckw->bchk", "...hw,...kw->...kh", "bchw,bchw->cb")
    ),
    case("einsum-weights", lambda g: g.Einsum("x", g.random(6, 3, 10), equation="bchw,cdw->bhd")),
    case("depth-to-space", lambda g: g.DepthToSpace("x", blocksize=2), (8, 3, 5)),
    case("space-to-depth", lambda g: g.SpaceToDepth("x", blocksize=2), (3, 4, 6)),
    *(
        resize(f"{mode}-{place}", [1, 1, 3, 0.5], mode=mode, coordinate_transformation_mode=place)
        for mode, place in itertools.product(
            ("nearest", "linear", "cubic"), ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
        )
    ),
    resize("fractional", [1, 1, 1.3, 0.77], mode="linear"),
    resize("sizes", sizes=[9, 4], axes=[2, 3], nearest_mode="ceil"),
    resize("antialiased", sizes=[3, 4], axes=[2, 3], mode="linear", antialias=1),
    case("upsample", lambda g: g.Upsample("x", np.float32([1, 1, 2, 3]), mode="linear"), opset=9),
    transposed_conv("groups", groups=3, dilations=[2, 1]),
    transposed_conv("same", strides=[2, 2], auto_pad="SAME_UPPER"),
    transposed_conv("shape", strides=[2, 2], output_shape=[14, 21]),
    case("transposed-1d", lambda g: g.ConvTranspose("x", g.random(5, 2, 3), strides=[2]), TOKENS),
    case("attention-mask", lambda g: attention(g, g.random(5, 5), scale=0.7), TOKENS, opset=23),
    case("attention-capped", lambda g: attention(g, np.tri(5, dtype=bool), softcap=0.5), TOKENS, opset=23),
    case("lstm-reversed", lambda g: recurrent(g, "LSTM", 4, "reverse", "constant"), TOKENS),
    case("gru", lambda g: recurrent(g, "GRU", 3, starts="constant", linear_before_reset=1), TOKENS),
    case("rnn", lambda g: recurrent(g, "RNN", 1, "forward"), TOKENS, batch=1),
    case("relu-rnn", lambda g: recurrent(g, "RNN", 1, activations=["Relu"] * 2), TOKENS, batch=2),
    case("norm-statistics", lambda g: (g.LayerNormalization("x", g.random(10), outputs=[*"ymd"]), "m", "d")),
    case("points", lambda g: g.GatherND(g.Transpose("x", perm=[2, 3, 0, 1]), [[[0, -1], [6, 2]], [[3, 3], [0, 9]]])),
    case("points-of-each-sample", lambda g: g.GatherND("x", [[[4], [-1]]] * 2, batch_dims=1), batch=2),
    case(
        "elements",
        lambda g: g.GatherElements("x", g.Expand(g.rng.integers(-12, 12, TOKENS), g.Shape("x")), axis=-1),
        TOKENS,
    ),
    *(
        case(
            f"sequence{sizes}", lambda g, s=sizes: g.SequenceAt(g.SplitToSequence("x", *s, axis=2, keepdims=len(s)), -1)
        )
        for sizes in ([], [3], [[2, 5]])
    ),
    case("expand", lambda g: g.Expand(g.ReduceMean("x", [1]), [1, 3, 1, 1])),
    case("tile", lambda g: g.Tile("x", [1, 2, 1, 3])),
    case("concat-constant", lambda g: g.Concat("x", g.random(1, 2, 12), "x", axis=1), TOKENS, batch=1),
    case("assignment", lambda g: g.ScatterND("x", [[[0, 1], [0, 3]]], g.Slice("x", [3], [5], [1])), TOKENS, batch=1),
]


@pytest.mark.parametrize(("build", "shape", "options"), ON_BOTH)
def test_converters_agree_on_both_back_ends(build, shape, options, tmp_path, device_name):
    check(build, shape, options, tmp_path, device_name)


@pytest.mark.parametrize(("build", "shape", "options"), ON_THE_CPU)
def test_converters_agree(build, shape, options, tmp_path):
    check(build, shape, options, tmp_path)


def test_a_batch_first_lstm_gives_what_a_time_first_one_does(tmp_path):
    """ONNX Runtime has no layout=1."""
    graph = Graph(TOKENS)
    weights = graph.random(2, 12, 12), graph.random(2, 12, 3)
    settings = {"hidden_size": 3, "direction": "bidirectional"}
    graph.LSTM("x", *weights, layout=1, outputs=["y", "h"], **settings)
    graph.LSTM(graph.Transpose("x", perm=[1, 0, 2]), *weights, outputs=["ty", "th"], **settings)
    names = ["y", "h", "ty", "th"]
    y, h, ty, th = convnet.load(graph.save(tmp_path, *names), device="cpu").features(graph.samples(), names).values()
    assert_close(y, ty.transpose(2, 0, 1, 3))
    assert_close(h, th.transpose(1, 0, 2))
