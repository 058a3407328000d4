"""An ONNX file's preprocessing is read from its metadata or asked for, and never guessed."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_graphs import Graph
from PIL import Image
from project import Project

import convnet
from convnet import ConvnetError

COLOR, NAMES = np.array([51, 102, 204]), "{0: 'red', 2: \"it's blue\", 1: 'green'}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(f"photos/{name}").mkdir(parents=True)
        Image.new("RGB", (12, 9), tuple(COLOR)).save(f"photos/{name}/0.png")
    return Project(capsys)


def write(dtype=np.float32, **metadata):
    """The network gives the mean of each of its input's channels."""
    graph = Graph((3, 8, 8))
    x = graph.Conv(graph.Cast("x", to=onnx.TensorProto.FLOAT), np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1))
    graph.Flatten(graph.GlobalAveragePool(x))
    graph.dtype = np.dtype(dtype)
    onnx.helper.set_model_props(model := graph.model(), metadata)
    onnx.save(model, "m.onnx")


def seen(path="m.onnx", **preprocessing):
    return convnet.load(path, device="cpu", preprocessing=preprocessing).predict("photos/a/0.png")[0]


@pytest.mark.parametrize("metadata", [{}, {"names": "[["}, {"names": NAMES, "stride": "32"}])
def test_images_are_refused_and_floats_are_not(project, metadata):
    write(**metadata)
    for command in (["predict", "m.onnx", "photos"], ["extract", "m.onnx", "photos", "--output", "f.h5", "--std", 1]):
        assert "Give --mean and --std" in project.run(*command, status=1)
    assert "Give --mean and --std" in project.run("import", "m.onnx", "--classes", "photos", status=1)
    net = convnet.load("m.onnx", device="cpu")
    with pytest.raises(ConvnetError, match="ONNX file does not state it"):
        net.predict(np.zeros((1, 3, 8, 8), np.uint8))
    np.testing.assert_allclose(net.predict(np.full((1, 3, 8, 8), 0.25)), 0.25, 1e-6)
    assert "preprocessing is not known" in project.run("layers", "m.onnx")


def test_importing_exporting_and_training_invent_nothing(project):
    write()
    project.run("import", "m.onnx", "--output", "same.pbtxt", "--resize", 9)
    project.run("export", "same.pbtxt", "--output", "again.onnx")
    assert not onnx.load("again.onnx").metadata_props
    assert "Give --mean and --std" in project.run("predict", "same.pbtxt", "photos", status=1)
    project.run("import", "m.onnx", "--output", "tuned.pbtxt", "--classes", 2)
    project.store(images=np.zeros((8, 3, 8, 8), np.uint8), labels=np.arange(8) % 2)
    project.edit("train.pbtxt", '"input"', '"x"')
    for data in ("photos", "train.pbtxt"):
        assert "add mean and std to the layer's" in project.run("train", "tuned.pbtxt", data, status=1)
    project.edit("tuned.pbtxt", "preprocessing {", "preprocessing { mean: 0.5 std: 0.5")
    project.run("train", "tuned.pbtxt", "train.pbtxt", "--max-iter", 1)
    project.run("predict", "tuned.pbtxt", "photos")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mean": 0.5, "std": 0.25}, (COLOR / 255 - 0.5) / 0.25),
        ({"preset": "imagenet"}, (COLOR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ({"preset": "inception", "std": 1}, COLOR / 255 - 0.5),
        ({"preset": "caffe"}, COLOR[::-1] - [103.939, 116.779, 123.68]),
        ({"preset": "unit"}, COLOR / 255),
        ({"preset": "bytes"}, COLOR),
    ],
)
def test_what_the_user_states_is_used_and_stored(project, settings, expected):
    write()
    np.testing.assert_allclose(seen(**settings), expected, 1e-4)
    project.run("import", "m.onnx", *(word for name, value in settings.items() for word in (f"--{name}", value)))
    project.run("export", "m.pbtxt", "--output", "again.onnx")
    np.testing.assert_allclose(seen("again.onnx"), expected, 1e-4)


def test_an_unknown_preset_is_refused():
    write()
    with pytest.raises(ConvnetError, match="Did you mean 'imagenet'"):
        seen(preset="imagnet")


def test_ultralytics_metadata_gives_the_scale_and_the_names(project):
    write(names=NAMES, author="Ultralytics", task="classify")
    np.testing.assert_allclose(seen(), COLOR / 255, 1e-5)
    assert project.run("predict", "m.onnx", "photos/a", "--top", 1).endswith("%  it's blue\n")


def test_a_uint8_input_takes_bytes():
    write(np.uint8)
    np.testing.assert_allclose(seen(), COLOR, 1e-5)
