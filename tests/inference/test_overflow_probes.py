"""Tests that no op hides an overflow from the precision `auto`, and that few tensors need a probe for that."""

import math

import numpy as np
import pytest
from given_weights import Running, with_weights

from convnet.builder import Builder
from convnet.compiler.overflow import OverflowProbes
from convnet.inference.batch_samples import Selection, Signatures
from convnet.inference.checked_inference import CheckedInference
from convnet.inference.compiler import Inference
from convnet.inference.runner import Request, Runner
from convnet.inference.slots import Slots
from convnet.ir.non_finite import NonFinite
from convnet.ir.ops.activation import NON_FINITE
from convnet.ir.values import Precision
from cudamat.ops.epilogue import Activation
from cudamat.runtime.dtypes import FLOAT16
from cudamat.runtime.gpu import DescribedGpu

SHAPE = 8, 4, 4
NO_BIAS = {"has_no_bias": True}
OPS = {
    **{
        function.name.lower(): lambda net, x, name=function.name: net.op("y", x, "reshape", activation=name)
        for function in NON_FINITE
        if function is not Activation.LINEAR
    },
    "conv": lambda net, x: net.conv("y", x, 8, 3, stride=2, padding=1),
    "depthwise": lambda net, x: net.conv("y", x, 8, 3, padding=1, groups=8),
    "fc": lambda net, x: net.fc("y", x, 5),
    "average": lambda net, x: net.average_pool("y", x, 2, stride=2),
    "global average": lambda net, x: net.average_pool("y", x, 4),
    "batch norm": lambda net, x: net.batch_norm("y", x),
    "layer norm": lambda net, x: net.op("y", x, "layer_norm"),
    "rms norm": lambda net, x: net.op("y", x, "layer_norm", rms=True),
    "group norm": lambda net, x: net.op("y", x, "group_norm", groups=2),
    "response norm": lambda net, x: net.op("y", x, "global_response_norm"),
    "scale": lambda net, x: net.op("y", x, "scale", scale=[0.0]),
    "transpose": lambda net, x: net.op("y", x, "transpose", perm=[2, 0, 1]),
    "concat": lambda net, x: net.concat("y", [x, net.op("other", x, "constant")]),
    **{
        name.lower(): lambda net, x, name=name: net.op("y", x, "binary", function=name, weight_shape=[0, 1, 1])
        for name in ("ADD", "SUBTRACT", "MULTIPLY")
    },
    **{
        name.lower(): lambda net, x, name=name: net.op("y", x, "reduce", function=name, over_width=True)
        for name in ("MEAN", "SUM")
    },
}


@pytest.mark.parametrize("name", OPS)
def test_each_op_keeps_its_promise(device, rng, name):
    net = Builder("op")
    OPS[name](net, net.input("x", *SHAPE))
    net.op("last", "y", "reshape")  # An output is float32, and the layer before it is not.
    network, weights = with_weights(net)
    size, layer = math.prod(SHAPE), network.layer("y")
    kinds = [op.non_finite for op in network.graph.needed_for([layer.value]).ops if op.describe() != "constant"]
    assert NonFinite.HIDES not in kinds
    slots = Slots(device, network.inputs[0], size)
    inference = Inference(network, weights, [layer], slots, Precision(FLOAT16) if device.is_gpu else Precision())
    for special in (np.inf, -np.inf, np.nan):
        np.fill_diagonal(rows := rng.standard_normal((size, size), np.float32), special)
        slots.fill(rows)
        inference.program()
        y = inference._results[0].download().reshape(size, -1)
        if NonFinite.SATURATES in kinds:
            assert not (np.abs(y) > 6).any()
        elif NonFinite.RECTIFIES in kinds and special == -np.inf:
            assert (y >= 0).all()
        elif {NonFinite.KEEPS, NonFinite.MIXES} & {*kinds}:
            assert not np.isfinite(y).all(axis=1).any()
        else:
            assert ((y == special) | np.isnan(y)).any(axis=1).all()


# Each has the layers after "large", the weights of "small", and its bias. The output depends on values that overflow.
HIDERS = {
    "relu6": (lambda net, x: net.conv("small", x, 8, 1, activation="relu6"), 1e-6, 1),
    "logistic": (lambda net, x: net.conv("small", x, 8, 1, activation="logistic"), 1e-6, 0),
    "relu of one sign": (lambda net, x: net.conv("small", x, 8, 1, activation="relu"), -1e-6, 3),
    "clip": (lambda net, x: net.op("y", net.conv("small", x, 8, 1), "clip", min=-9, max=9), 1e-6, 1),
    "max pool": (lambda net, x: net.max_pool("y", net.conv("small", x, 8, 1), 2), -1e-6, np.arange(8)),
    "divisor": (
        lambda net, x: net.op(
            "y", net.conv("small", x, 8, 1), "binary", function="DIVIDE", weight_shape=[1, 1, 1], reversed=True
        ),
        1e-6,
        1,
    ),
    "flipped relu": (
        lambda net, x: net.op("y", net.conv("small", x, 8, 1), "scale", scale=[-1.0] * 8, activation="relu"),
        1e-6,
        -3,
    ),
    "slice after relu": (
        lambda net, x: net.op("y", net.conv("small", x, 8, 1, activation="relu"), "slice", size=[4, 0, 0]),
        np.repeat([-1e-6, 1e-6], 32),
        3,
    ),
}


@pytest.mark.parametrize("hider", HIDERS)
def test_a_hidden_overflow_gets_its_batch_recomputed(half_device, rng, monkeypatch, notices, hider):
    build, filters, bias = HIDERS[hider]
    net = Builder("hiding")
    build(net, net.conv("large", net.input("x", *SHAPE), 8, 1, **NO_BIAS))
    model = with_weights(net, large=1000 * np.eye(8), small=filters, small__bias=bias)
    x = rng.uniform(1, 2, (4, *SHAPE))
    later = x.copy()
    later[2, :, :2, :2] = 60  # The pixel that overflows has the smallest sum in its window of the pool.
    later[2, :, 0, 0] = [70, *[1] * 7]
    expected = Running(*model, half_device, is_auto=False)(later)

    monkeypatch.setattr(CheckedInference, "_check", lambda *_: None)  # The probes alone must find the overflow.
    auto = Running(*model, half_device)
    first = auto(x)
    np.testing.assert_array_equal(auto(later), expected)
    np.testing.assert_array_equal(auto(later), expected)
    assert notices.text.count("overflowed float16") == 1
    np.testing.assert_array_equal(auto(x), first)
    assert auto.precision == "float16"

    if half_device == "cpu":  # A kernel that pads its operands with zeros may turn an infinity into a visible NaN.
        monkeypatch.setattr(OverflowProbes, "sums", property(lambda self: None), raising=False)
        assert np.abs(auto(later) - expected)[2].max() > 0.1, "the results alone would have shown this overflow"


def test_the_stale_rows_of_a_short_batch_are_no_overflow(half_device, rng):
    net = Builder("stale")
    net.conv("small", net.conv("large", net.input("x", *SHAPE), 8, 1, **NO_BIAS), 8, 1, activation="relu6")
    network, weights = with_weights(net, large=1000 * np.eye(8), small=1e-4)
    network.has_auto_precision = True

    slots, inference = Runner(network, weights, half_device, "float16").compiled(Request((network.last_output,)), 4)
    x = rng.uniform(1, 2, (4, math.prod(SHAPE))).astype(np.float32)
    slots.fill(x)
    (first,) = inference.compute(3)
    x[3] = 100
    slots.fill(x)
    np.testing.assert_array_equal(inference.compute(3)[0], first)
    assert not np.array_equal(inference.compute(4)[0][:3], first)


def residual(activation, kernel=3, stride=1):
    net = Builder("residual")
    x = net.conv("stem", net.input("x", 3, 16, 16), 64, 3, padding=1, activation=activation)
    x = net.max_pool("pool", x, 2, stride=2)
    x = net.conv("down", x, 64, kernel, stride=stride, padding=kernel // 2, activation=activation)
    inner = net.conv("inner", x, 64, 3, padding=1, activation=activation)
    x = net.add("sum", [net.conv("outer", inner, 64, 3, padding=1), x], activation=activation)
    net.fc("output", net.average_pool("mean", x, 8 // stride), 10)
    return net


@pytest.fixture
def described(monkeypatch):
    gpu = DescribedGpu("sm_90a")
    monkeypatch.setattr(gpu, "compile", lambda kernels: None)
    return gpu


@pytest.mark.parametrize(
    ("net", "probed"),
    [
        (residual("relu"), ["stem"]),
        (residual("silu"), ["stem"]),
        (residual("relu", stride=2), ["stem"]),
        (residual("relu", kernel=1, stride=2), ["pool", "stem"]),
        (residual("relu6"), ["pool", "x"]),
    ],
)
def test_only_what_could_be_hidden_is_probed(described, net, probed):
    network, weights = with_weights(net)
    slots = Slots(described, network.inputs[0], 16)
    plain, guarded = (
        Inference(network, weights, network.outputs, slots, Precision(FLOAT16), is_guarded=flag) for flag in (0, 1)
    )
    assert guarded.probes.probed == [network.layer(name).value for name in probed]
    others = [[kernel for kernel in own.program.kernels if kernel.name != "broadcast"] for own in (plain, guarded)]
    assert others[0] == others[1], "a probe has changed the fusion"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_the_programs_of_auto_compile_for_a_gpu(architecture):
    pytest.importorskip("cuda.bindings", reason="needs the extra `nvrtc`, which `test` includes")
    network, weights = with_weights(residual("relu6"))
    slots = Slots(DescribedGpu(architecture), network.inputs[0], 64, (np.zeros(3), np.ones(3)))
    guarded = Inference(network, weights, network.outputs, slots, Precision(FLOAT16), is_guarded=True)
    reference = Inference(network, weights, network.outputs, Selection(slots, network.inputs, 8), Precision())
    Signatures(slots, network.inputs)
    assert guarded.probes.probed
    assert reference.program.launches[0].writes[0].shape == (8, 16, 16, 3)
