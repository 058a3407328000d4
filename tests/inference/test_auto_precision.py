"""Tests the precision `auto`: what it chooses, what it says, and which models and commands get it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import float16_stand_in
import numpy as np
import pytest
from given_weights import Running, with_weights
from PIL import Image
from project import Project, read

import convnet
from convnet.builder import Builder
from convnet.cli import main
from convnet.data.dataset import Dataset
from convnet.formats.pbtxt import schema
from convnet.inference import precision_choice, runner
from convnet.inference.compiler import Inference
from convnet.inference.dataset_passes import DatasetPasses
from convnet.inference.opening import open_model
from convnet.parallel.group import RankGroup
from convnet.parallel.ranks import Ranks
from convnet.training.settings import TrainingSettings, read_model
from cudamat.runtime.devices import get_device
from cudamat.runtime.gpu import DescribedGpu

WIDTH = 32


def two_layers(outputs=WIDTH, activation="linear", **weights):
    """Returns a network that stores "hidden" in float16. By default, both of its layers pass their input on."""
    net = Builder("two")
    net.fc("output", net.fc("hidden", net.input("x", WIDTH), WIDTH, activation=activation), outputs)
    identities = {"hidden": np.eye(WIDTH), "output": np.eye(outputs, WIDTH)}
    return with_weights(net, **identities | weights)


def said(notices):
    return [message for message in notices.messages if "precision auto" in message]


@pytest.fixture
def x(rng):
    return rng.standard_normal((20, WIDTH))


@pytest.fixture
def runs(monkeypatch):
    """Returns a list that gets the precision and the batch size of each forward pass."""
    passes, compute = [], Inference.compute

    def recording(self, *arguments):
        passes.append((str(self._precision), self._results[0].shape[0]))
        return compute(self, *arguments)

    monkeypatch.setattr(Inference, "compute", recording)
    monkeypatch.setattr(runner.Runner, "batch_size_for", lambda self, samples, views=1: min(samples, 20))
    return passes


def test_float16_is_checked_on_a_small_batch_and_announced_once(half_device, x, notices, runs):
    auto = Running(*two_layers(), half_device)
    for rows in (x, x[::-1], x):
        np.testing.assert_array_equal(auto(rows), rows.astype(np.float32).astype(np.float16))
    assert auto.precision == "float16"
    assert runs == [("float16", 20), ("float32", 8), ("float16", 20), ("float16", 20)]
    assert said(notices) == [
        "--precision auto chose float16: on 8 samples, its cosine with float32 is at least 0.99999."
    ]


REFUSALS = {
    "an offset": (lambda: two_layers(hidden__bias=9000, output__bias=-9000), 1, "layer 'output' has a cosine of only"),
    "a regression": (lambda: two_layers(1, hidden__bias=9000), 1, "loses the differences between samples"),
    "large inputs": (two_layers, 1e6, "the first batch overflows float16"),
    "small inputs": (two_layers, 1e-9, "has a cosine of only 0.0000"),
    "large weights": (lambda: two_layers(hidden=-1e5, activation="relu"), 1, "edge 'x:hidden' is too large"),
    "small weights": (lambda: two_layers(hidden=1e-9 * np.eye(WIDTH)), 1e3, "has a cosine of only 0.0000"),
    "a step function": (lambda: two_layers(activation="floor"), 1, "layer 'hidden' is a step function"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_float32_is_chosen_with_a_reason(half_device, x, notices, runs, case):
    build, scale, reason = REFUSALS[case]
    auto = Running(*build(), half_device)
    first = auto(scale * x)
    runs.clear()
    np.testing.assert_array_equal(auto(scale * x), first)
    assert runs == [("float32", 20)]
    np.testing.assert_array_equal(first, Running(*build(), half_device, is_auto=False)(scale * x))
    (notice,) = said(notices)
    assert notice.startswith("--precision auto chose float32, because") and reason in notice
    assert auto.precision == "float32"


def test_blank_batches_prove_nothing_and_are_checked_once(half_device, x, notices, runs):
    model, blank = two_layers(1, hidden__bias=9000), np.ones_like(x)  # It has the scale of the real samples.
    auto = Running(*model, half_device)
    auto(blank), auto(blank)
    assert runs == [("float16", 20), ("float32", 8), ("float16", 20)]
    np.testing.assert_array_equal(auto(x), Running(*model, half_device, is_auto=False)(x))
    assert auto.precision == "float32"
    assert [record.levelname for record in notices.records] == ["INFO", "WARNING"]
    assert "changes to float32 from here on" in said(notices)[1]


def test_single_samples_are_checked_until_eight_differ(half_device, x, runs):
    auto = Running(*two_layers(), half_device)
    for row in np.repeat(x / np.linalg.norm(x, axis=1, keepdims=True) * np.linspace(3, 4, 20)[:, None], 2, axis=0):
        auto(row[None])
    assert runs.count(("float32", 1)) == 8


@pytest.mark.parametrize("earlier", [0, 1], ids=["zeros", "samples"])
def test_one_row_of_a_new_scale_is_checked(half_device, x, runs, earlier):
    auto = Running(*two_layers(), half_device)
    auto(x), auto(earlier * x)
    assert auto.precision == "float16"
    x[13] *= 1e-9
    np.testing.assert_array_equal(auto(x), x.astype(np.float32))


def test_a_later_overflow_costs_only_its_own_batch(half_device, x, notices, runs):
    auto, rows = Running(*two_layers(), half_device), np.vstack([x, x, x]).astype(np.float32)
    rows[27, 3] = 1e5
    expected = np.vstack([rows[:20].astype(np.float16), rows[20:40], rows[40:].astype(np.float16)])
    np.testing.assert_array_equal(auto(rows), expected)
    assert "The batch from row 20 overflowed float16" in notices.text
    assert auto.precision == "float16"


def test_an_overflow_of_float32_is_still_an_error(half_device, x):
    with pytest.raises(convnet.ConvnetError, match="layer 'output' overflowed float32"):
        Running(*two_layers(hidden=1e4 * np.eye(WIDTH)), half_device)(1e36 * x)


@pytest.mark.parametrize("is_centered", [False, True])
def test_samples_of_equal_norm_count_as_different(half_device, x, notices, is_centered):
    x -= is_centered * x.mean(axis=1, keepdims=True)
    auto = Running(*two_layers(1, hidden__bias=9000), half_device)
    auto(x / np.linalg.norm(x, axis=1, keepdims=True))
    assert auto.precision == "float32" and "loses the differences between samples" in notices.text


def test_an_interrupted_runs_float32_is_kept(half_device, x, notices, runs):
    auto = Running(*two_layers(), half_device, chosen="float32")
    auto(x)
    assert runs == [("float32", 20)] and auto.precision == "float32"
    assert said(notices) == ["--precision auto chose float32, because the interrupted run did."]


@pytest.mark.parametrize(("scale", "expected"), [(1, "float16"), (1e-9, "float32")])
def test_an_interrupted_runs_float16_is_checked_again(half_device, x, scale, expected):
    auto = Running(*two_layers(), half_device, chosen="float16")
    auto(x * scale)
    assert auto.precision == expected


def test_the_cpu_checks_nothing(x, notices, runs):
    auto = Running(*two_layers(), "cpu", chosen="float16")
    np.testing.assert_array_equal(auto(x), x.astype(np.float32))
    assert runs == [("float32", 20)] and auto.precision == "float32" and not said(notices)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80"])
@pytest.mark.parametrize(("tier", "expected"), [("fma", "float32"), ("", "float16")])
def test_only_a_gpu_with_tensor_cores_tries_float16(architecture, tier, expected, monkeypatch):
    monkeypatch.setenv("CUDAMAT_TIER", tier)
    network, weights = two_layers()
    network.has_auto_precision = True
    assert (
        precision_choice.PrecisionChoice(DescribedGpu(architecture), network, weights, network.outputs).name == expected
    )


@pytest.fixture
def project(tmp_path, monkeypatch, capsys, rng):
    """Returns a project with net.pbtxt, which takes the images in photos/, and its export net.onnx."""
    pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    project = Project(capsys)
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3 preprocessing { mean: 0.5 std: 0.25 }")
    project.store(images=rng.standard_normal((43, 90), np.float32))
    project.run("export", "net.pbtxt", "--random-weights", "--output", "net.onnx")
    os.mkdir("photos")
    for number in range(23):
        Image.fromarray(rng.integers(256, size=(6, 5, 3), dtype=np.uint8)).save(f"photos/{number:02}.png")
    return project


COMMANDS = {
    "extract": ("extract", "photos", "--output", "features.h5", "--batch-size", 10),
    "predict": ("predict", "photos", "--batch-size", 10),
    "feature config": ("extract", "--feature-config", "features.pbtxt"),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("model", "flags", "is_auto"),
    [
        ("net.onnx", [], True),
        ("net.onnx", ["--precision", "float32"], False),
        ("net.pbtxt", ["--random-weights"], False),
        ("net.pbtxt", ["--random-weights", "--precision", "AUTO"], True),
    ],
)
def test_which_commands_choose(half_device, project, notices, runs, command, model, flags, is_auto):
    name, *words = COMMANDS[command]
    printed = project.run(name, model, *words, *flags, device=half_device)
    assert printed.count("--precision auto chose float16: on 8 samples") == is_auto
    assert ("float16" in dict(runs)) == is_auto
    assert not (is_auto and "in float32" in printed)


def test_load_chooses_for_an_imported_model(half_device, project, notices, rng):
    x = rng.standard_normal((9, 3, 6, 5))
    auto, exact = (convnet.load("net.onnx", device=half_device, precision=name) for name in (None, "float32"))
    assert 0 < np.abs(auto.predict(x) - exact.predict(x)).max() < 5e-3
    assert len(said(notices)) == 1


def test_images_are_checked_after_a_warm_up_with_floats(half_device, project, rng, runs):
    net = convnet.load("net.onnx", device=half_device)
    net.predict(rng.standard_normal((20, 3, 6, 5)))
    runs.clear()
    net.predict("photos")
    assert runs == [("float16", 20), ("float32", 8), ("float16", 20)]


@pytest.mark.parametrize("data", ["multiplicity: 2", "multiplicity: 2 max_reuse_count: 0 chunk_size: 20", "flips"])
def test_a_feature_config_checks_and_recomputes_the_right_rows(half_device, project, rng, data):
    images = rng.standard_normal((43, 3 * 8 * 7), np.float32)
    images[:10], images[31] = images[0], 1e6  # The second batch is checked, and the fourth overflows.
    project.store(images=images)
    cropping = f'"images" image_size_y: 8 image_size_x: 7 num_colors: 3 {"can_flip: true" * (data == "flips")}'
    project.edit("features.pbtxt", '"images"', cropping)
    project.edit("features.pbtxt", "batch_size: 8", f"batch_size: 10 {data.replace('flips', '')}")
    project.extract("--output", "exact.h5", device=half_device)
    printed = project.extract("--precision", "auto", device=half_device)
    assert "chose float16: on" in printed and "row 30 overflowed" in printed and "changes" not in printed
    actual, expected = (np.array_split(read(name)["pool"], 43) for name in ("features.h5", "exact.h5"))
    errors = np.array([np.abs(own - exact).max() for own, exact in zip(actual, expected, strict=True)])
    assert not errors[30:40].any() and errors[:30].all() and errors.max() < 0.02


def test_training_refuses_auto(project, capsys):
    with pytest.raises(SystemExit):
        main(["train", "net.pbtxt", "train.pbtxt", "--precision", "auto"])
    assert "auto is for extract and predict" in capsys.readouterr().err
    with pytest.raises(convnet.ConvnetError, match="auto is for inference"):
        read_model(TrainingSettings(Path("net.pbtxt"), precision="auto"))


def test_an_imported_file_states_no_precision(half_device, project):
    project.run("import", "net.onnx", "--output", "imported.pbtxt")
    assert "precision" not in Path("imported.pbtxt").read_text()
    assert "precision auto chose" not in project.run("predict", "imported.pbtxt", "photos", device=half_device)


class ThreadRanks(Ranks):
    """Joins threads as ranks. It fails if they do not all make the same collective call."""

    interleave = RankGroup.interleave

    def __init__(self, index, calls, barrier):
        self.index, self.count, self._calls, self._barrier = index, len(calls), calls, barrier
        self._collectives = SimpleNamespace(gather=lambda value: self.gather(value)[: self.count * self.is_first])

    def gather(self, value):
        self._calls[self.index] = value
        self._barrier.wait()
        values = list(self._calls)
        self._barrier.wait()
        assert len({*map(type, values)}) == 1
        return values


def in_ranks(count, work):
    calls, barrier = [None] * count, threading.Barrier(count, timeout=60)
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, [ThreadRanks(index, calls, barrier) for index in range(count)]))


@pytest.fixture
def stand_in(monkeypatch):
    float16_stand_in.install(monkeypatch)


@pytest.mark.parametrize(("count", "views"), [(2, 1), (3, 2), (6, 1)])
@pytest.mark.parametrize("tiny_row", [None, 12, 42])
def test_ranks_agree_on_a_feature_config(stand_in, project, x, notices, count, views, tiny_row):
    rows = np.resize(x, (43, WIDTH)).astype(np.float32)
    if tiny_row:
        rows[tiny_row] *= 1e-9
    project.store(images=rows)
    network, weights = two_layers()
    network.has_auto_precision = True
    stream = schema.DataStreamConfig(layer_name="x", file_pattern="data.h5", dataset_name="images")
    config = schema.DatasetConfig(data_config=[stream], batch_size=10, multiplicity=views)

    def work(ranks):
        dataset = Dataset(network, config, network.inputs, ranks=ranks)
        with DatasetPasses(get_device("cpu"), dataset, weights, network.outputs) as passes:
            return [array for (array,) in passes][::views], passes.precision

    (arrays, *_), precisions = zip(*in_ranks(count, work), strict=True)
    assert {*precisions} == {"float32" if tiny_row else "float16"}
    in_float16 = tiny_row // (10 * count) * 10 * count if tiny_row else len(rows)
    rows[:in_float16] = rows[:in_float16].astype(np.float16)
    np.testing.assert_array_equal(np.vstack(arrays), rows)
    assert len(said(notices)) == 1 + (0 < in_float16 < len(rows))


def test_ranks_whose_batches_are_skipped_or_missing_take_part(stand_in, project, notices):
    Path("bad.png").write_text("not an image")
    network, weights, *_ = open_model("net.onnx")
    network.has_auto_precision, request = True, runner.Request((network.last_output,))

    def work(ranks):
        own = runner.Runner(network, weights, "cpu")
        batches = own.on_images(request, ["bad.png", "photos/00.png"], 1, skip_bad=True, ranks=ranks)
        return [len(arrays) for _, arrays in batches], own.precision_of(request)

    assert in_ranks(3, work) == [([0, 1], "float16"), ([], "float16"), ([], "float16")]
    assert said(notices) == ["--precision auto chose float16, because it passed another rank's check against float32."]
