"""The `engine` fields, the flag and the argument, and whole networks on cuDNN."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from awkward_models import CLASSES, IMAGE, MODELS, SAME, layer
from pairs import Pair
from project import assert_same, read
from simulated_gpu import PlanningGpu, name_of

import convnet
from convnet.builder import Builder
from convnet.compiler.options import Options
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.engines import engines_of, set_engine
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.runs.files import RunFiles
from convnet.inference.compiler import Inference
from convnet.ir.weights import Weights
from convnet.training.trainer import Trainer
from cudamat.ops import conv_engines
from cudamat.runtime import cudnn, cudnn_plans, tuning
from cudamat.runtime.launch import LibraryLaunch

RELU = "activation: RECTIFIED_LINEAR"
BRANCHES = [
    layer("in", IMAGE),
    layer("stem", f"num_channels: 16 {RELU} batch_normalize: true", f"in {SAME} has_no_bias: true"),
    layer("inner", f"num_channels: 16 {RELU}", f"stem {SAME}"),
    layer("sum", f"num_channels: 16 {RELU}", "inner CONV_ONETOONE", "stem IDENTITY"),
    layer("left", f"num_channels: 8 {RELU}", f"sum {SAME} stride: 2"),
    layer("right", "num_channels: 8 activation: TANH", f"sum {SAME} stride: 2"),
    layer(
        "both",
        'layer_slice { name: "a" num_channels: 8 } layer_slice { name: "b" num_channels: 8 }',
        *("left>a IDENTITY", "right>b IDENTITY"),
    ),
    layer("out", CLASSES, "both FC"),
]


@pytest.fixture
def without_cudnn(monkeypatch):
    monkeypatch.setattr(cudnn, "_load", lambda: None)


@pytest.fixture
def planning(simulated, monkeypatch):
    """An A100 that runs nothing, with the stand-in's plans."""
    monkeypatch.setattr(cudnn_plans.Plan, "warm_up", lambda *_: None)
    return PlanningGpu("sm_80")


def name_engines(project, of_model="", of_edge=""):
    if of_edge:
        project.edit("net.pbtxt", "shared_bias: true", f"shared_bias: true\nengine: {of_edge}")
    if of_model:
        project.edit("net.pbtxt", "default_bias", f"engine: {of_model}\ndefault_bias")


def branches(project, engine, precision="BFLOAT16"):
    Pair(project, "cpu", BRANCHES)
    Path("net.pbtxt").write_text(f"engine: {engine} precision: {precision} {Path('net.pbtxt').read_text()}")
    model = read_config("net.pbtxt", schema.Model)
    for dataset in (model.train_dataset, model.valid_dataset):
        dataset.CopyFrom(read_config("train.pbtxt", schema.DatasetConfig))
    return model


def inference_of(trainer):
    network, weights = trainer.network, Weights(trainer.network.parameters)
    weights.update({parameter.name: np.ones(parameter.shape, np.float32) for parameter in network.parameters})
    return Inference(network, weights, network.outputs, trainer.feed, trainer.precision)


def calls_in(program):
    return Counter(name_of(launch) for launch in program.launches if isinstance(launch, LibraryLaunch))


@pytest.mark.parametrize(
    ("of_model", "of_edge", "asked", "expected"),
    [
        ("", "", None, "auto"),
        ("Native", "", None, "native"),
        ('"cuDNN"', "", None, "cudnn"),
        ("CUDNN", "'auto'", None, "auto"),
        ("native", "cudnn", None, "cudnn"),
        ("auto", "cudnn", "NATIVE", "native"),
        ("native", "native", "CuDnn", "cudnn"),
    ],
)
def test_the_caller_overrides_an_edge_and_that_the_model(project, simulated, of_model, of_edge, asked, expected):
    name_engines(project, of_model, of_edge)
    set_engine(model := read_config("net.pbtxt", schema.Model), asked, "cuda")
    assert {name: engine.value for name, engine in engines_of(model, True).items()} == {"input:conv": expected}


def test_the_builder_takes_engines():
    net = Builder("net", engine="native")
    net.conv("conv", net.input("in", 3, 8, 8), 4, 3, engine="cuDNN")
    assert (net.model.engine, net.model.edge[0].engine) == (schema.Model.NATIVE, schema.Model.CUDNN)


@pytest.mark.parametrize("command", ["train", "profile", "extract", "predict"])
def test_an_unknown_flag_lists_the_engines(project, without_cudnn, command):
    from PIL import Image

    Image.new("RGB", (8, 8)).save("a.png")
    rest = {"train": ["train.pbtxt"], "extract": ["--feature-config", "features.pbtxt"], "predict": ["a.png"]}
    project.train("--max-iter", 1)
    printed = project.run(command, "net.pbtxt", *rest.get(command, []), "--engine", "mkl", status=1)
    assert "error: there is no engine 'mkl'. The choices are: native, auto. For cudnn, on a GPU, run `" in printed
    assert "[cudnn]" in printed


@pytest.mark.parametrize(("place", "line"), [("of_model", 3), ("of_edge", 9)])
@pytest.mark.parametrize("value", ["mkl", '"mkl"', "7"])
def test_an_unknown_field_has_its_line(project, simulated, place, line, value):
    name_engines(project, **{place: value})
    printed = project.train(status=1)
    assert f"net.pbtxt, line {line}: " in printed
    assert "is no engine. The choices are: native, auto and, on a GPU, cudnn." in printed


@pytest.mark.parametrize(("place", "start"), [("of_model", "line 3: "), ("of_edge", "line 9: edge 'input:conv': ")])
@pytest.mark.parametrize(("device", "problem"), [("cpu", "does not run on the CPU"), ("cuda", "is not installed")])
def test_a_missing_engine_has_its_line_and_can_be_overridden(project, without_cudnn, place, start, device, problem):
    name_engines(project, **{place: "cudnn"})
    expected = f"net.pbtxt, {start}engine is CUDNN, which {problem}. The choices are: native, auto. For cudnn"
    assert expected in project.train(device=device, status=1)
    assert expected in project.extract(device=device, status=1)
    with pytest.raises(convnet.ConvnetError, match=expected):
        convnet.load("net.pbtxt", device=device, random_weights=True)
    assert f"error: the engine cudnn {problem}." in project.train("--engine", "cudnn", device=device, status=1)
    project.train("--engine", "Auto")
    assert convnet.load("net.pbtxt", "runs", "cpu", engine="native").predict(project.images).shape == (43, 3)
    assert "conv" in project.run("layers", "net.pbtxt")


def test_a_command_without_the_flag_refuses_a_missing_engine_too(project, without_cudnn):
    name_engines(project, "cudnn")
    printed = project.run("run_grad_check", 0, "net.pbtxt", "check.h5", status=1)
    assert "net.pbtxt, line 3: engine is CUDNN, which does not run on the CPU" in printed


def test_a_run_on_cudnn_saves_a_model_that_opens_without_it(project, without_cudnn):
    project.train()
    checkpoint, expected = project.newest(), convnet.load("net.pbtxt", "runs", "cpu").predict(project.images)
    name_engines(project, "cudnn", "cudnn")
    files = RunFiles(Network(read_config("net.pbtxt", schema.Model)), Path.cwd(), None)
    checkpoint.rename(files.checkpoint)
    np.testing.assert_array_equal(convnet.load(files.model, device="cpu").predict(project.images), expected)


def test_an_engine_on_another_edge_is_idle(project):
    project.edit("net.pbtxt", "edge_type: FC", "edge_type: FC engine: CUDNN")
    assert "edge 'pool:output': engine has no effect with edge_type FC" in project.train()


def test_the_profile_shows_the_engine(project):
    assert "engine is auto, and cuDNN runs none of the launches" in project.run("profile", "net.pbtxt")
    result = json.loads(project.run("profile", "net.pbtxt", "--json", "--engine", "NATIVE"))
    assert {result["engine"], *(launch["engine"] for launch in result["launches"])} == {"native"}


@pytest.mark.parametrize("precision", ["FLOAT32", "BFLOAT16"])
def test_cudnn_gets_every_pass_of_the_convolutions(project, planning, precision):
    model = branches(project, "CUDNN", precision)
    model.edge[1].engine = schema.Model.NATIVE
    trainer = Trainer(model, planning, options=Options(deterministic=True))
    assert not planning.timed
    assert calls_in(trainer.program) == {"cudnn_forward": 4, "cudnn_input_gradient": 3, "cudnn_weight_gradient": 4}
    inference = inference_of(trainer)
    assert calls_in(inference.program) == {"cudnn_forward": 4}
    # With fixed weights, a bias is rounded once.
    assert [name_of(launch) for launch in inference.program.launches if "in:stem" in launch.label] == ["cudnn_forward"]


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_auto_is_chosen_for_each_pass(project, planning, is_deterministic):
    planning.seconds = lambda way: 1 if {"cudnn_forward", "cudnn_weight_gradient"} & {*map(name_of, way)} else 2
    trainer = Trainer(branches(project, "AUTO"), planning, options=Options(deterministic=is_deterministic))
    assert calls_in(trainer.program) == ({} if is_deterministic else {"cudnn_forward": 5, "cudnn_weight_gradient": 5})
    assert calls_in(inference_of(trainer).program) == {"cudnn_forward": 5}


def test_on_hopper_auto_is_native_and_never_loads_cudnn(project, planning, monkeypatch):
    monkeypatch.setattr(cudnn, "_load", pytest.fail)
    kernels, model = {}, branches(project, "AUTO")
    for engine in ("AUTO", "NATIVE"):
        set_engine(model, engine, "cuda")
        trainer = Trainer(model, gpu := PlanningGpu("sm_90a"))
        gpu.timed.clear()
        programs = trainer.program, inference_of(trainer).program
        kernels[engine] = [launch.kernel for program in programs for launch in program.launches]
        assert not gpu.timed
    assert kernels["AUTO"] == kernels["NATIVE"]


@pytest.mark.parametrize("precision", ["fused", "bfloat16"])
@pytest.mark.parametrize("name", ["branches", "batch norm", "tied", "convolution in time"])
def test_a_network_on_cudnn_agrees_with_the_reference(project, cudnn_gpu, monkeypatch, name, precision):
    run = project.run
    monkeypatch.setattr(project, "run", lambda *words, **options: run(*words, "--engine", "cudnn", **options))
    pair = Pair(project, "cuda", MODELS.get(name, BRANCHES), precision)
    pair.train_until(1)
    pair.train_until(5)
    pair.extract()
    pair.extract("out")


@pytest.mark.parametrize("precision", ["fused", "bfloat16"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_network_that_auto_deals_to_both_engines_agrees_too(project, cudnn_gpu, monkeypatch, first, precision):
    chosen = {}

    def interleave(job, *_):
        return chosen.setdefault(repr(job), (first + len(chosen)) % 2)

    monkeypatch.setattr(conv_engines, "TUNED_CAPABILITIES", ())
    monkeypatch.setattr(conv_engines, "tuning", SimpleNamespace(**vars(tuning) | {"choose": interleave}))
    pair = Pair(project, "cuda", BRANCHES, precision)
    pair.train_until(5)
    pair.extract()
    launches = json.loads(project.run("profile", "net.pbtxt", "train.pbtxt", "--json", device="cuda"))["launches"]
    assert 0 < sum(each["engine"] == "cudnn" for each in launches) < 14  # five convolutions' passes


def test_a_deterministic_run_on_cudnn_repeats_and_its_model_runs_on_the_cpu(project, cudnn_gpu):
    saved = []
    for _ in range(2):
        project.train("--engine", "cudnn", "--deterministic", device="cuda")
        saved.append(read(project.newest()))
    assert_same(*saved)
    on_cpu = convnet.load(project.newest(".pbtxt"), device="cpu").predict(project.images)
    on_gpu = convnet.load(project.newest(".pbtxt"), device="cuda", engine="cudnn").predict(project.images)
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-5)


def test_the_profile_times_cudnns_launches(project, cudnn_gpu):
    result = json.loads(project.run("profile", "net.pbtxt", "--json", "--engine", "cudnn", device="cuda"))
    calls = {each["kernel"]: each["flops"] for each in result["launches"] if each["engine"] == "cudnn"}
    assert calls == dict.fromkeys(["cudnn_forward", "cudnn_weight_gradient"], 2 * (128 * 4 * 3 * 4) * (3 * 3 * 2))
