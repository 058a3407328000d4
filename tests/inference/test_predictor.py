"""Tests `convnet.load` against a float64 forward pass, and what its compiler does to a network."""

from types import SimpleNamespace

import numpy as np
import pytest
from engines import ENGINES
from random_models import SIDE, classic_model, modern_model, reference_layers

import convnet
from convnet.builder import Builder
from convnet.inference import runner
from convnet.inference.opening import open_model
from cudamat.runtime.dependencies import dependencies
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.gpu import DescribedGpu

TOLERANCES = {"float32": 2e-5, "float16": 6e-3, "bfloat16": 5e-2}
FOR_ANY_DEVICE = SimpleNamespace(tf32=False, dtype=FLOAT32)


def branched():
    """Builds nested concatenations, one that cannot be done in place, and batch norms in every position."""
    net, norm = Builder("branched"), {"batch_normalize": True}
    stem = net.conv("stem", net.input("input", 3, SIDE, SIDE), 32, 3, padding=1, has_no_bias=False, shared_bias=False)
    x = net.batch_norm("stem_norm", stem, activation="relu", bn_form="ORIGINAL")
    forks = [net.conv(name, x, 8, 3, padding=1, activation="relu", **norm) for name in ("left", "right")]
    parts = [
        net.conv("wide", x, 40, 1, **norm),
        net.concat("forks", forks),
        net.max_pool("pool", x, 3, stride=1, padding=1),
    ]
    x = net.concat("joined", parts)
    x = net.concat("ragged", [net.conv("odd", x, 5, 1), net.conv("grouped", x, 8, 3, padding=1, groups=4, **norm)])
    x = net.batch_norm("late_norm", x, activation="relu")
    net.fc("output", net.fc("hidden", x, 12, activation="tanh", **norm), 5, activation="softmax")
    return net.model


def assert_layers(actual, expected, tolerance):
    for name, values in actual.items():
        wanted = expected[name].transpose(0, 3, 1, 2)
        wanted = wanted[:, :, 0, 0] if wanted.shape[2:] == (1, 1) else wanted
        assert values.dtype == np.float32
        assert values.shape == wanted.shape
        np.testing.assert_allclose(values, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(), err_msg=name)


def images(rng, count):
    return rng.standard_normal((count, 3, SIDE, SIDE))


def expected_for(model, weights, x):
    return reference_layers(model, weights, x.transpose(0, 2, 3, 1), is_training=False)


@pytest.mark.parametrize("engine", [e for e in ENGINES if not e.tf32], indirect=True, ids=str)
@pytest.mark.parametrize("layers", [["output"], ["joined", "stem_norm"], ["stem", "left", "forks", "ragged", "hidden"]])
def test_any_layer_is_right_whether_or_not_it_is_fused(engine, rng, save, layers):
    weights, x = save(model := branched()), images(rng, 3)
    net = convnet.load("net.pbtxt", device="cuda" if engine.device.is_gpu else "cpu", precision=engine.dtype.name)
    assert_layers(net.features(x, layers), expected_for(model, weights, x), TOLERANCES[engine.dtype.name])


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("random_model", [classic_model, modern_model])
@pytest.mark.parametrize("seed", range(3))
def test_random_networks(device_name, save, tmp_path, random_model, seed, precision):
    rng = np.random.default_rng(seed)
    weights, x = save(model := random_model(rng, FOR_ANY_DEVICE, tmp_path / "data.h5")), images(rng, 4)
    net = convnet.load("net.pbtxt", device=device_name, precision=precision)
    layers = ["output", *rng.choice(net.layers, 2)]
    assert_layers(net.features(x, layers), expected_for(model, weights, x), TOLERANCES[precision])


def test_any_number_of_samples_and_pooling(device_name, rng, save, monkeypatch):
    monkeypatch.setattr(runner, "GPU_BATCH", 4)
    monkeypatch.setattr(runner, "MAX_COMPILED", 2)
    weights, x = save(model := branched()), images(rng, 11)
    net, expected = convnet.load("net.pbtxt", device=device_name), expected_for(model, weights, x)
    for count in (11, 0, 3, 11):
        np.testing.assert_allclose(net.predict(x[:count]), expected["output"][:count, 0, 0], atol=1e-5)
    for pool, reduce in (("average", np.mean), ("max", np.max)):
        pooled = {name: reduce(values, axis=(1, 2), keepdims=True) for name, values in expected.items()}
        assert_layers(net.features(x, ["input", "joined", "hidden"], pool=pool), pooled, 2e-5)


def test_an_input_that_is_stored_flat_keeps_its_shape(device_name, rng, save):
    net = Builder("flat")
    net.fc("output", net.input("input", 3, SIDE, SIDE), 4)
    save(net.model)
    loaded, x = convnet.load("net.pbtxt", device=device_name), images(rng, 2).astype(np.float32)
    np.testing.assert_array_equal(loaded.features(x.reshape(2, -1), "input")["input"], x)
    np.testing.assert_array_equal(loaded.features(x, "input", pool="max")["input"], x.max(axis=(2, 3)))


def test_on_a_gpu_norms_fold_concatenations_vanish_and_branches_run_in_parallel(save, monkeypatch):
    save(branched())
    gpu, (network, weights, *_) = DescribedGpu("sm_90a"), open_model("net.pbtxt")
    monkeypatch.setattr(gpu, "compile", lambda kernels: None)
    monkeypatch.setattr(runner, "get_device", lambda name: gpu)
    _, inference = runner.Runner(network, weights, None).compiled(runner.Request((network.last_output,)), 1)
    launches = inference.program.launches
    extra = [(launch.kernel.name, launch.label) for launch in launches if launch.label.startswith("layer")]
    assert extra == [
        ("gather_batch", "layer 'input'"),
        ("concat_channels", "layer 'ragged'"),
        ("affine", "layer 'late_norm'"),
        ("loss", "layer 'output'"),
    ]
    assert "regroup" not in {launch.kernel.name for launch in launches}
    waits = {  # of each edge's first launch
        launch.label: {launches[at].label for at in own}
        for launch, own in reversed([*zip(launches, dependencies(launches), strict=True)])
    }
    branches = {f"edge 'stem_norm:{name}'" for name in ("left", "right", "wide", "pool")}
    assert all(waits[branch] == {"edge 'input:stem'"} for branch in branches)
    assert waits["edge 'joined:odd'"] == branches


def test_another_input_size(rng, save):
    net = Builder("any size")
    net.average_pool("output", net.conv("conv", net.input("input", 3, SIDE, SIDE), 4, 3))
    weights, x = save(net.model), rng.standard_normal((2, 3, 5, 12))
    features = convnet.load("net.pbtxt", device="cpu", input_size=(5, 12)).features(x, "conv")
    del net.model.layer[-1]
    assert_layers(features, expected_for(net.model, weights, x), 2e-5)


def test_an_input_size_that_does_not_fit_is_named_as_the_cause(save):
    net = Builder("one size")
    net.op("output", net.conv("conv", net.input("input", 3, 4, 4), 2, 1), "reshape", shape=[2, 1, 16])
    save(net.model)
    with pytest.raises(convnet.ConvnetError, match=r"cannot take a 5x6 input: .*conv:output.* Leave out --input-size"):
        convnet.load("net.pbtxt", device="cpu", input_size=(5, 6))


def test_an_overflow_is_an_error(gpu, save):
    save(branched())
    with pytest.raises(convnet.ConvnetError, match="layer 'stem' overflowed float16 at row 0"):
        convnet.load("net.pbtxt", device="cuda", precision="float16").features(np.full((3, 3, SIDE, SIDE), 1e6), "stem")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda net, x: net.predict(x.transpose(0, 2, 3, 1)), r"takes \(N, 3, 9, 9\); move the channels first"),
        (lambda net, x: net.predict(x[0]), "add the batch's axis"),
        (lambda net, x: net.predict(x[..., 1:]), "another input_size"),
        (lambda net, x: net.predict(x * [[[[1]]], [[[np.nan]]]]), r"sample 1 \(from 0\) of the input holds NaN"),
        (lambda net, x: net.predict(None), "must be an array of numbers"),
        (lambda net, x: net.predict(x * 1j), "must be an array of numbers"),
        (lambda net, x: net.predict(x, ten_crop=True), "give their paths"),
        (lambda net, x: net.predict("missing.jpg"), "no file or folder matches"),
        (lambda net, x: net.features(x, ["joind"]), "Did you mean 'joined'"),
        (lambda net, x: net.features(x, None), "no layer 'None'"),
        (lambda net, x: net.features(x, []), "no layer is named"),
        (lambda net, x: net.features(x, "pool", pool="mean"), "'average', 'max' or None"),
        (lambda net, x: convnet.load("net.pbtxt", precision="half"), "the choices are auto, float32"),
        (lambda net, x: convnet.load("net.pbtxt", input_size=0), "from 1 to"),
        (lambda net, x: convnet.load("net.pbtxt", input_size=12), "net.h5"),
        (lambda net, x: convnet.load("net.pbtxt", preprocessing={"means": [0]}), "Did you mean 'mean'"),
        (lambda net, x: convnet.load("net.h5"), "holds only weights"),
        (lambda net, x: convnet.load("net.onnx", "net.h5"), "has its own weights"),
        (lambda net, x: convnet.load("timm/resnet18.a1_in1k"), "write hf:timm/"),
    ],
)
def test_mistakes(rng, save, use, message):
    save(branched())
    with pytest.raises(convnet.ConvnetError, match=message):
        use(convnet.load("net.pbtxt", device="cpu"), images(rng, 2))
