import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import random_models
import recurrent_models
from awkward_models import CLIP, MODELS, SAME, layer, model_of
from darknet_reference import NETWORKS, Darknet
from engines import CPU
from google.protobuf import text_format
from project import read
from reference_network import ReferenceNetwork

import convnet
from convnet.cli import main
from convnet.formats.checkpoint import write_weights
from convnet.formats.onnx import export as exporting
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.writer import model_text
from convnet.ir.weights import Weights
from convnet.support.atomic import replacing_hdf5

onnxruntime = pytest.importorskip("onnxruntime")

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
INPUT = 'name: "net" seed: 1 layer { name: "in" num_channels: 6 image_size_y: 7 image_size_x: 6 }'
WEIGHTED = [
    "edge_type: FC",
    "edge_type: FC has_no_bias: true",
    "edge_type: CONV_ONETOONE groups: 2",
    "edge_type: CONVOLUTIONAL kernel_size: 3 stride: 2 padding: 4",
    "edge_type: CONVOLUTIONAL kernel_size_y: 7 kernel_size_x: 6",
    "edge_type: CONVOLUTIONAL kernel_size: 2 dilation_y: 3 padding_right: 2 stride_x: 2 groups: 2 shared_bias: true",
    "edge_type: LOCAL kernel_size: 3",
    "edge_type: LOCAL kernel_size_y: 2 kernel_size_x: 3 stride_y: 3 padding_y: 1 padding_right: 2 has_no_bias: true",
]
WINDOWS = [
    "",
    "kernel_size_y: 0 kernel_size_x: 2",
    "kernel_size: 3 stride: 2 padding: 1",
    "kernel_size: 2 stride: 2 ceil_mode: true",
    "kernel_size: 3 stride: 2 padding: 1 ceil_mode: true",
    "kernel_size: 2 stride: 3 padding: 1 ceil_mode: true",
    "kernel_size: 8 stride: 3 ceil_mode: true",
    "kernel_size: 4 stride: 3 padding_y: 2 padding_bottom: 0 padding_right: 3 ceil_mode: true",
]
POOLS = ["MAXPOOL", "AVERAGE_POOL", "AVERAGE_POOL average_counts_padding: true"]
NORMS = [f"frac_of_filters_response_norm: {fraction} pow_scale: 0.6" for fraction in (0.2, 0.5, 0.7, 1.2, 2)]
NORMS += [f"{NORMS[2]} response_norm_in_blocks: true", "frac_of_filters_response_norm: 0.5 pow_scale: -1"]
BRANCHES = """name: "net" seed: 1
layer { name: "in" num_channels: 2 image_size_y: 4 image_size_x: 3 batch_normalize: true layer_slice { name: "s" num_channels: 1 } }
layer { name: "twin" num_channels: 3 image_size_y: 4 image_size_x: 3 tied_data: "in" }
layer { name: "extra" num_channels: 5 }
layer { name: "mixed" num_channels: 1 layer_slice { name: "b" num_channels: 1 } layer_slice { name: "a" num_channels: 1 } }
  edge { source: "in" dest: "mixed" edge_type: IDENTITY }
  edge { source: "in" dest: "mixed" edge_type: IDENTITY source_slice: "s" dest_slice: "b" }
layer { name: "vector" num_channels: 3 batch_normalize: true activation: TANH }
  edge { source: "twin" dest: "vector" }
  edge { source: "mixed" dest: "vector" edge_type: MAXPOOL }
layer { name: "joined" layer_slice { name: "b" num_channels: 3 } layer_slice { name: "a" num_channels: 2 } activation: SOFTMAX }
  edge { source: "vector" dest: "joined" edge_type: IDENTITY dest_slice: "b" }
  edge { source: "twin" dest: "joined" dest_slice: "a" }
  edge { source: "mixed" dest: "joined" dest_slice: "a" }
layer { name: "grown" num_channels: 2 alias: "nickname" }
  edge { source: "joined" source_slice: "b" dest: "grown" edge_type: CONVOLUTIONAL kernel_size: 2 padding: 1 }
layer { name: "aside" num_channels: 2 }
  edge { source: "extra" dest: "aside" }
"""  # noqa: E501


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(model, rng):
    """Saves the model as net.pbtxt, with random weights, and returns a batch for its first input."""
    network = Network(model := text_format.Parse(model, schema.Model()) if isinstance(model, str) else model)
    weights = Weights(network.parameters)
    for parameter in network.parameters:
        values = rng.standard_normal(parameter.shape, np.float32)
        scale = np.prod(parameter.shape[1:]) ** -0.5 if parameter.role == "weight" else 0.3
        is_positive = parameter.role in ("gamma", "running_variance", "running_deviation")
        weights[parameter.name] = np.exp(values * float(scale)) if is_positive else values * float(scale)
    with replacing_hdf5(Path("net.h5")) as file:
        write_weights(file, weights)
    model.pretrained_model = "net.h5"
    for edge in model.edge:
        edge.ClearField("initialization")
    Path("net.pbtxt").write_text(model_text(model))
    height, width, channels = network.inputs[0].shape
    return rng.standard_normal((3, channels, height, width), np.float32)


def one_edge(edge, layer=""):
    return f'{INPUT} layer {{ name: "out" {layer} }} edge {{ source: "in" dest: "out" {edge} }}'


def exported(*flags, model="net.pbtxt"):
    assert main(["export", model, "--output", "net.onnx", *flags]) == 0
    onnx.checker.check_model("net.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession("net.onnx", options, ["CPUExecutionProvider"])


def assert_close(actual, expected, name=""):
    assert actual.shape == expected.shape, name
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max(), name


def assert_agrees(x, *flags, model="net.pbtxt", device="cpu"):
    """Checks the export in ONNX Runtime and imported again, and returns ONNX Runtime's outputs."""
    session = exported(*flags, model=model)
    (source,), names = session.get_inputs(), [output.name for output in session.get_outputs()]
    results = dict(zip(names, session.run(None, {source.name: x}), strict=True))
    for name, expected in convnet.load(model, device=device, precision="float32").features(x, names).items():
        assert_close(results[name], expected, name)
    for name, values in convnet.load("net.onnx", device=device, precision="float32").features(x, names).items():
        assert_close(values, results[name], name)
    return results


@pytest.mark.parametrize("edge", WEIGHTED)
def test_edges_with_weights(rng, edge):
    assert_agrees(save(one_edge(edge, "num_channels: 4"), rng))


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("kind", POOLS)
def test_pools(rng, kind, window):
    x = save(one_edge(f"edge_type: {kind} {window}"), rng) - 1
    assert_agrees(x)


@pytest.mark.parametrize("norm", NORMS)
def test_response_norms(rng, norm):
    assert_agrees(save(one_edge(f"edge_type: RESPONSE_NORM add_scale: 0.3 {norm}"), rng))


@pytest.mark.parametrize("activation", schema.Layer.Activation.keys())
@pytest.mark.parametrize("edge", ["edge_type: IDENTITY", "edge_type: FC"])
def test_activations(rng, activation, edge):
    model = one_edge(edge, f"num_channels: 6 activation: {activation} leaky_slope: 0.3")
    if activation in ("SQRT", "LOG", "RECIPROCAL"):  # A layer before them makes their input positive.
        model = one_edge(edge, "num_channels: 6 activation: EXP")
        model += f'layer {{ name: "last" activation: {activation} }}'
        model += 'edge { source: "out" dest: "last" edge_type: IDENTITY }'
    assert_agrees(4 * save(model, rng))
    assert onnx.load("net.onnx").opset_import[0].version == (20 if activation in ("GELU", "GELU_TANH") else 17)


@pytest.mark.parametrize("form", ["ORIGINAL", "STANDARD"])
def test_batch_norms(rng, form):
    x = save(one_edge("edge_type: IDENTITY", f"batch_normalize: true bn_form: {form} bn_epsilon: 0.1"), rng)
    assert_agrees(x)


def test_slices_tied_data_and_any_layers(rng):
    x = save(BRANCHES, rng)
    names = ["vector", "mixed", "joined", "nickname", "grown"]
    assert list(assert_agrees(x, "--layers", ",".join(names))) == names
    session = exported()
    assert [[value.name for value in values] for values in (session.get_inputs(), session.get_outputs())] == [
        ["in", "extra"],
        ["grown", "aside"],
    ]
    (normalized,) = exported("--layers", "in").run(None, {"in": x})
    assert_close(normalized, convnet.load("net.pbtxt", device="cpu").features(x, "in")["in"])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("make", [random_models.classic_model, random_models.modern_model])
def test_random_networks_in_every_layer(make, seed):
    model = make(rng := np.random.default_rng(seed), CPU, "data.h5")
    assert_agrees(save(model, rng), "--layers", ",".join(config.name for config in model.layer[1:]))


def test_an_adder_is_refused_by_name(rng, capsys):
    save(one_edge("edge_type: ADDER kernel_size: 3", "num_channels: 2"), rng)
    assert main(["export", "net.pbtxt", "--output", "net.onnx"]) == 1
    assert "edge 'in:out' (adder 3x3) has no ONNX" in capsys.readouterr().err and not Path("net.onnx").exists()


@pytest.mark.parametrize("name", MODELS | recurrent_models.MODELS)
def test_frames_samplers_tied_and_recurrent_edges_in_every_layer(rng, name):
    save(model := model_of(*(layers := (MODELS | recurrent_models.MODELS)[name])), rng)
    names = list(dict.fromkeys(edge.dest for edge in model.edge))
    session = exported("--layers", ",".join(names))
    inputs = {value.name: rng.standard_normal((3, *value.shape[1:]), np.float32) for value in session.get_inputs()}
    whole = recurrent_models.whole_numbers(layers, 3)
    inputs |= {name: whole[name].astype(np.float32).reshape(3, -1) for name in inputs if name in whole}
    reference = ReferenceNetwork(model, rng)
    reference.weights = read("net.h5")
    expected = reference.forward(inputs)
    for name, result in zip(names, session.run(None, inputs), strict=True):
        assert_close(result.reshape(3, -1), expected[name], name)
    if len(inputs) == 1:  # A predictor takes no more.
        for name, result in convnet.load("net.onnx", device="cpu").features(*inputs.values(), names).items():
            assert_close(result.reshape(3, -1), expected[name], name)


@pytest.mark.parametrize(
    "edge",
    [
        "CONVOLUTIONAL kernel_size: 2 dilation: 2 padding_right: 1 kernel_size_t: 3 padding_t: 2 stride_t: 2",
        "CONVOLUTIONAL kernel_size: 2 groups: 3 stride_t: 3",
        "CONVOLUTIONAL kernel_size_y: 5 kernel_size_x: 4",
        "MAXPOOL kernel_size: 2 kernel_size_t: 2 stride_t: 2 ceil_mode: true",
        "AVERAGE_POOL kernel_size_t: 3 stride_t: 4 padding_t: 1 ceil_mode: true average_counts_padding: true",
        "FC",
    ],
)
@pytest.mark.parametrize("normalises", ["true", "false"])
def test_frames_lie_side_by_side_in_the_channels(rng, edge, normalises):
    layers = layer("in", f"{CLIP} batch_normalize: {normalises}"), layer("out", "num_channels: 3", f"in {edge}")
    assert_agrees(save(model_of(*layers), rng))


def test_tied_weights_are_stored_once(rng):
    tied = 'a CONVOLUTIONAL tied_to: "in:a"'
    save(
        model_of(layer("in", CLIP), layer("a", "num_channels: 3", f"in {SAME}"), layer("b", "num_channels: 3", tied)),
        rng,
    )
    exported()
    assert [tensor.dims for tensor in onnx.load("net.onnx").graph.initializer].count([3, 3, 3, 3]) == 1


@pytest.mark.parametrize(
    "example", ["mnist/lenet", "cifar10/vgg-bn", "cifar10/resnet20", "imagenet/resnet50", "unet/unet"]
)
def test_the_examples(rng, example):
    model = read_config(EXAMPLES / f"{example}.pbtxt", schema.Model)
    model.layer[-1].ClearField("activation")  # A saturated softmax would hide errors.
    assert_agrees(save(model, rng)[:2])


def test_either_back_end_agrees(rng, device_name):
    assert_agrees(save(read_config(EXAMPLES / "digits/net.pbtxt", schema.Model), rng), device=device_name)


@pytest.mark.parametrize("name", NETWORKS)
def test_darknets_networks(rng, name):
    (darknet := Darknet(rng, *NETWORKS[name])).write(Path())
    x = darknet.x if darknet.x.ndim == 4 else darknet.x[..., None, None]
    assert_agrees(x, "--layers", ",".join(map(str, range(len(darknet.outputs)))), model="net.cfg")


def test_preprocessing_and_class_names_go_along(rng):
    text = one_edge("", 'num_channels: 2 class_name: ["café", "tea, green"]')
    save(text.replace("num_channels: 6", "num_channels: 3 preprocessing { resize: 9 mean: 0.25 bgr: true }"), rng)
    properties = exported().get_modelmeta().custom_metadata_map
    assert json.loads(properties["convnet.class_names"]) == ["café", "tea, green"]
    assert properties["convnet.preprocessing"].split() == ["resize:", "9", "mean:", "0.25", "bgr:", "true"]
    save(one_edge("", "num_channels: 2"), rng)
    assert not exported().get_modelmeta().custom_metadata_map


def test_large_weights_go_into_a_side_file(rng, monkeypatch, capsys):
    monkeypatch.setattr(exporting, "MAX_INSIDE", 10_000)
    x = save(one_edge("edge_type: LOCAL kernel_size: 3", "num_channels: 20"), rng)
    assert_agrees(x)
    assert Path("net.onnx").stat().st_size < 10_000 < Path("net.onnx.data").stat().st_size
    Path("net.onnx").rename("renamed.onnx")
    assert main(["export", "net.pbtxt", "--output", "net.onnx"]) == 1
    assert "another model's weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["net.onnx", "--output", "net.onnx"], "also an input"),
        (["net.pbtxt", "--output", "net.h5"], "ends in .onnx"),
        (["net.pbtxt", "--output", "net.onnx", "--layers", "oute"], "Did you mean 'out'"),
        (["net.pbtxt", "--output", "net.onnx", "--weights", "net.pbtxt"], "cannot be read as HDF5"),
    ],
)
def test_a_failure_harms_nothing(rng, capsys, arguments, words):
    save(one_edge("", "num_channels: 2"), rng)
    exported()
    files = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["export", *arguments]) == 1
    assert words in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in Path().iterdir()}
