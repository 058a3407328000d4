"""Tests the fusions that today's blocks get, against the same networks without fusion."""

import numpy as np
import pytest
from engines import ENGINES, Engine

import convnet
from convnet.builder import Builder
from convnet.compiler.options import Options
from convnet.data.synthetic import random_dataset
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt.network import Network
from convnet.training.trainer import Trainer
from cudamat.ops import conv_batch_norm
from cudamat.runtime.dtypes import BFLOAT16
from cudamat.runtime.gpu import DescribedGpu

ALL_ENGINES = pytest.mark.parametrize(
    "engine", [e for e in ENGINES if not e.tf32 and e.dtype.name != "bfloat16"], indirect=True, ids=str
)


def inverted_residual(net, x, activation="silu"):
    y = net.conv("expand", x, 48, 1, batch_normalize=True, activation=activation)
    y = net.conv("depthwise", y, 48, 5, padding=2, groups=48, batch_normalize=True, activation=activation)
    gate = net.conv("squeeze", net.average_pool("mean", y), 6, 1, activation=activation)
    y = net.multiply("gated", [y, net.conv("gate", gate, 48, 1, activation="logistic")])
    y = net.conv("project", y, 16, 1, batch_normalize=True)
    return net.add("block", [x, net.op("dropped", y, "stochastic_depth", probability=0.25)])


def convnext(net, x):
    y = net.op("norm", net.conv("depthwise", x, 16, 7, padding=3, groups=16), "layer_norm")
    y = net.conv("project", net.conv("expand", y, 64, 1, activation="gelu"), 16, 1, init_bias=0.5)
    return net.add("block", [x, net.op("scaled", y, "binary", weight_shape=[0, 1, 1], initialization="DENSE_GAUSSIAN")])


def residual_after_activation(net, x):
    y = net.conv("groups", x, 32, 1, batch_normalize=True, activation="gelu")
    y = net.conv("down", y, 32, 3, stride=2, padding=1, groups=2, batch_normalize=True, activation="silu")
    return net.add("block", [y, net.conv("dense", y, 32, 3, padding=1, batch_normalize=True, activation="silu")])


def bottleneck(net, x):
    y = net.conv("reduce", x, 48, 1, batch_normalize=True, activation="relu")
    y = net.conv("groups", y, 48, 3, padding=1, groups=2, batch_normalize=True, activation="relu")
    y = net.conv("restore", y, 16, 1, batch_normalize=True)
    return net.add("block", [y, x], activation="tanh")


def projections(net, x):
    """Adds a strided shortcut after its branch, and then one before its branch."""
    for name, order in (("first", 1), ("block", -1)):
        y = net.conv(f"{name}_down", x, 24, 3, stride=2, padding=1, activation="tanh")
        y = net.conv(f"{name}_up", y, 40, 1, init_bias=0.5)
        x = net.add(
            name, [y, net.conv(f"{name}_shortcut", x, 40, 1, stride=2, init_bias=-1)][::order], activation="tanh"
        )
    return x


def widening(net, x):
    """Adds two normalized 1x1 convolutions, then a third with a strided shortcut, and pools that."""
    for name, stride, filters in (("first", 1, 32), ("second", 2, 40)):
        y = net.conv(f"{name}_down", x, 12, 3, stride=stride, padding=1, batch_normalize=True, activation="tanh")
        y = net.conv(f"{name}_up", y, filters, 1, batch_normalize=True)
        shortcut = net.conv(f"{name}_shortcut", x, filters, 1, stride=stride, batch_normalize=True)
        x = net.add(name, [y, shortcut], activation="relu" if stride == 2 else "tanh")
    return net.max_pool("block", x, 1)


BLOCKS = [inverted_residual, bottleneck, projections, widening, convnext, residual_after_activation]


def network(block, engine):
    optimizer = {"epsilon": 1e-9, "final_momentum": 0.5, "momentum_form": "STANDARD"}
    net = Builder("net", precision=engine.dtype.name.upper(), optimizer=optimizer, max_iter=1)
    x = net.conv("stem", net.input("input", 3, 9, 10), 16, 3, padding=1, activation="tanh")
    net.fc("output", net.average_pool("pool", block(net, x)), 5, activation="softmax")
    return net


def relative_error(actual, expected, floor=0.0):
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), floor)


def trainable(block, engine, folder):
    model = network(block, engine).model
    model.train_dataset.CopyFrom(random_dataset(Network(model), 6, 1, folder))
    return model


def gradients(model, engine, fuse=True):
    trainer = Trainer(model, engine.device, options=Options(fuse=fuse, deterministic=True))
    initialize(trainer.store, model)
    trainer.train(1)
    return {p.name: trainer.store.read(p).velocity for p in trainer.network.parameters if p.learns}


def assert_same_gradients(fused, plain, tolerance):
    floor = max(map(np.linalg.norm, plain.values())) / 30  # A shift before a batch norm has no gradient but rounding.
    for name in plain:
        assert relative_error(fused[name], plain[name], floor) < tolerance, name


@ALL_ENGINES
@pytest.mark.parametrize("block", BLOCKS)
def test_fusion_changes_no_gradient(engine, tmp_path, monkeypatch, block):
    monkeypatch.setattr(conv_batch_norm, "MIN_EXTRA_BYTES", 0)
    model = trainable(block, engine, tmp_path)
    fused, plain = gradients(model, engine), gradients(model, engine, fuse=False)
    assert_same_gradients(fused, plain, 0.02 if engine.dtype.itemsize == 2 else 1e-4)


@pytest.mark.parametrize("engine", [e for e in ENGINES if e.dtype is BFLOAT16], indirect=True, ids=str)
@pytest.mark.parametrize("block", [widening, inverted_residual])
def test_joining_a_batch_norms_gradient_changes_none_in_bfloat16(engine, tmp_path, monkeypatch, block):
    separate = gradients(model := trainable(block, engine, tmp_path), engine)
    monkeypatch.setattr(conv_batch_norm, "MIN_EXTRA_BYTES", 0)
    assert_same_gradients(gradients(model, engine), separate, 0.06)


@ALL_ENGINES
@pytest.mark.parametrize("block", BLOCKS)
def test_fusion_changes_no_feature(engine, tmp_path, rng, block):
    (net := network(block, engine)).write(tmp_path / "net.pbtxt")
    options = {"device": "cuda" if engine.device.is_gpu else "cpu", "precision": engine.dtype.name}
    predictor = convnet.load(tmp_path / "net.pbtxt", random_weights=True, **options)
    images = rng.standard_normal((5, 3, 9, 10), np.float32) * rng.uniform(0, 3, (5, 3, 1, 1)).astype(np.float32)
    fused = predictor.features(images, ["block"])["block"]
    plain = predictor.features(images, [layer.name for layer in net.model.layer])["block"]  # Every layer is stored.
    assert relative_error(fused, plain) < (2e-3 if engine.dtype.itemsize == 2 else 1e-5)


def biased(net, x):
    return net.conv("block", x, 32, 1, batch_normalize=True, has_no_bias=False, shared_bias=False)


def summed_with_data(net, x):
    """The batch norm's input is more than the convolution's result, although no other gradient is needed."""
    y, data = net.conv("wide", x, 32, 1, has_no_bias=True), net.input("data", 32, 9, 10)
    return net.add("block", [y, data], batch_normalize=True)


def pooled(net, x):
    """The pool takes over this batch norm's backward pass."""
    return net.max_pool("block", net.conv("wide", x, 32, 1, batch_normalize=True, activation="relu"), 2)


@pytest.mark.parametrize(
    ("block", "joint_gradients", "joint_norms"),
    [(widening, 3, 2), (inverted_residual, 1, 0), (biased, 0, 0), (summed_with_data, 0, 0), (pooled, 0, 0)],
)
def test_which_batch_norms_are_joined(tmp_path, monkeypatch, block, joint_gradients, joint_norms):
    monkeypatch.setattr(conv_batch_norm, "MIN_EXTRA_BYTES", 0)
    monkeypatch.setattr(gpu := DescribedGpu("sm_90a"), "compile", lambda kernels: {})
    kernels = Trainer(trainable(block, Engine(gpu, BFLOAT16), tmp_path), gpu).program.kernels
    assert sum(kernel.name == "conv_norm_gradients" for kernel in kernels) == joint_gradients
    assert sum("HAS_SECOND_TABLE = true" in kernel.source for kernel in kernels) == joint_norms
