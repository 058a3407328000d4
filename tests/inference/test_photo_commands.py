"""Tests `extract`, `predict` and `layers` on images that need no resizing, whose features are known exactly."""

import json
import os
import re
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from random_models import reference_layers

import convnet
from convnet.builder import Builder
from convnet.cli import main
from convnet.inference import image_batches
from convnet.inference.row_writer import RowWriter

SIDE, MEAN, STD = 8, [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]


class Folder:
    def __init__(self, save, capsys):
        net = Builder("net")
        x = net.input("input", 3, SIDE, SIDE, preprocessing={"mean": MEAN, "std": STD})
        x = net.fc("hidden", net.conv("conv", x, 4, 3, batch_normalize=True, activation="relu"), 6, activation="tanh")
        net.fc("classes", x, 3, alias=["logits"], class_name=["ant", "bee", "cat"])
        self.model, self.weights, self._capsys = net.model, save(net.model), capsys

    def add_images(self, count, side=SIDE):
        Path("photos").mkdir()
        self.pixels = np.random.default_rng(count).integers(256, size=(count, side, side, 3), dtype=np.uint8)
        self.paths = [f"photos/{number:04} é.png" for number in range(count)]
        for path, pixels in zip(self.paths, self.pixels, strict=True):
            Image.fromarray(pixels).save(path)

    def expected(self, layer, pixels=None, mean=MEAN):
        x = ((self.pixels if pixels is None else pixels) / 255 - mean) / STD
        return reference_layers(self.model, self.weights, x, False)[layer].transpose(0, 3, 1, 2).reshape(len(x), -1)

    def run(self, command, *flags, device="cpu", status=0):
        actual = main([command, "net.pbtxt", *map(str, flags), *["--device", device] * (command != "layers")])
        self.out, self.err = self._capsys.readouterr()
        assert actual == status, self.err
        assert not list(Path().glob("*.partial"))
        return self.out + self.err

    def extract(self, *flags, output="out.h5", **options):
        return self.run("extract", "photos", "--output", output, *flags, **options)


@pytest.fixture
def folder(save, capsys):
    return Folder(save, capsys)


def read(path="out.h5"):
    with h5py.File(path) as file:
        return {name: list(data.asstr()) if data.dtype.kind == "O" else data[()] for name, data in file.items()}


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_803_images_at_batch_50_give_803_rows_in_order(folder, device_name, monkeypatch):
    monkeypatch.setattr(image_batches, "PREFETCH_BYTES", 1)
    folder.add_images(803)
    assert "803 rows" in folder.extract("--layers", "conv, logits", "--batch-size", 50, device=device_name)
    written = read()
    assert written.keys() == {"conv", "logits", "filenames"}
    assert written["filenames"] == folder.paths
    assert_close(written["conv"], folder.expected("conv"))
    assert_close(written["logits"], folder.expected("classes"))


def test_by_default_it_writes_what_the_head_reads_and_flags_override_the_preprocessing(folder):
    folder.add_images(3)
    folder.extract("--mean", "0.1")
    assert_close(read()["hidden"], folder.expected("hidden", mean=0.1))


def test_npy_files_and_pooling(folder):
    folder.add_images(11)
    folder.extract("--layers", "conv,hidden", "--pool", "average", output="new/out.npy")
    assert_close(np.load("new/out.conv.npy"), folder.expected("conv").reshape(11, 4, -1).mean(axis=2))
    assert_close(np.load("new/out.hidden.npy"), folder.expected("hidden"))
    assert Path("new/out.filenames.txt").read_text("utf-8").splitlines() == folder.paths


def test_ten_crop_averages_the_corners_the_center_and_their_mirror_images(folder, device_name):
    folder.add_images(5, side=SIDE + 4)
    folder.extract("--ten-crop", "--resize", SIDE + 4, "--batch-size", 2, device=device_name)
    crops = [folder.pixels[:, y : y + SIDE, x : x + SIDE] for y, x in ((0, 0), (0, 4), (4, 0), (4, 4), (2, 2))]
    expected = np.mean([folder.expected("hidden", view) for crop in crops for view in (crop, crop[:, :, ::-1])], axis=0)
    assert_close(read()["hidden"], expected)
    net = convnet.load("net.pbtxt", device="cpu", preprocessing={"resize": SIDE + 4})
    assert_close(net.features(Path("photos"), "hidden", ten_crop=True)["hidden"], expected)


@pytest.mark.parametrize("output", ["out.h5", "out.npy"])
def test_a_bad_image_stops_the_run_or_is_recorded(folder, output):
    folder.add_images(9)
    folder.extract(output=output)
    before, bad = Path(output).read_bytes(), [2, 3, 6]  # a whole batch, and half of one
    for row in bad:
        Path(folder.paths[row]).write_bytes(Path(folder.paths[row]).read_bytes()[:60])
    assert f"cannot read {folder.paths[2]}" in folder.extract(output=output, status=1)
    assert Path(output).read_bytes() == before
    assert "Skipped 3" in folder.extract("--skip-bad", "--batch-size", 2, output=output)
    if output == "out.h5":
        rows, names, skipped = (read()[name] for name in ("hidden", "filenames", "skipped"))
        assert all("damaged" in reason for reason in read()["skipped_reasons"])
    else:
        names, lines = (Path(f"out.{name}.txt").read_text("utf-8").splitlines() for name in ("filenames", "skipped"))
        rows, skipped = np.load(output), [line.split("\t")[0] for line in lines]
    assert (names, skipped) == (list(np.delete(folder.paths, bad)), [folder.paths[row] for row in bad])
    assert_close(rows, np.delete(folder.expected("hidden"), bad, 0))


def test_no_readable_image_is_an_error(folder):
    folder.add_images(1)
    Path(folder.paths[0]).write_bytes(b"")
    assert "none of the images could be read" in folder.extract("--skip-bad", status=1)
    assert not Path("out.h5").exists()


def test_predict_prints_the_likeliest_classes(folder):
    folder.add_images(2)
    powers = np.exp(folder.expected("classes"))
    chances = powers / powers.sum(axis=1, keepdims=True)
    folder.run("predict", "photos/*", "--top", 2, "--json")
    for line, path, row in zip(map(json.loads, folder.out.splitlines()), folder.paths, chances, strict=True):
        assert line["file"] == path
        assert [entry["index"] for entry in line["classes"]] == list(np.argsort(-row)[:2])
        assert line["classes"][0]["probability"] == pytest.approx(row.max(), abs=1e-5)
    best = chances[0].argmax()
    assert f"{chances[0].max():.1%}  {['ant', 'bee', 'cat'][best]}" in folder.run("predict", folder.paths[0])
    Path("names.txt").write_text("eins\r\nzwei\r\ndrei")
    assert ["eins", "zwei", "drei"][best] in folder.run(
        "predict", folder.paths[0], "--class-names", "names.txt", "--top", 1
    )
    Path("names.txt").write_text("eins")
    assert "has 1 names, but there are 3" in folder.run("predict", "photos", "--class-names", "names.txt", status=1)


def test_predict_takes_no_second_softmax(folder, save):
    folder.add_images(1)
    folder.model.layer[-1].activation = "SOFTMAX"
    folder.weights = save(folder.model)
    folder.run("predict", "photos", "--json")
    assert json.loads(folder.out)["classes"][0]["probability"] == pytest.approx(
        folder.expected("classes").max(), abs=1e-5
    )


def test_predict_takes_a_softmax_after_tied_weights(folder, save):
    net = Builder("net")
    x = net.fc("first", net.input("input", 3, SIDE, SIDE, preprocessing={}), 3)
    net.fc("classes", net.fc("second", x, 3, activation="logistic"), 3, tied_to="first:second")
    save(net.model)
    folder.add_images(1)
    folder.run("predict", "photos", "--json")
    assert sum(each["probability"] for each in json.loads(folder.out)["classes"]) == pytest.approx(1, abs=1e-5)


def test_a_backbone_gives_its_output_and_no_classes(folder, save):
    folder.add_images(2)
    del folder.model.layer[2:], folder.model.edge[1:]
    folder.weights = save(folder.model)
    folder.extract()
    assert_close(read()["conv"], folder.expected("conv"))
    assert "not a score for each class" in folder.run("predict", "photos", status=1)


def test_a_lone_score_is_a_value_until_its_class_is_named(folder, save):
    folder.add_images(1)
    folder.model.layer.add(name="lone", num_channels=1)
    folder.model.edge.add(source="hidden", dest="lone")
    folder.weights = save(folder.model)
    assert "such as 'classes'" in folder.run("predict", "photos", "--json")
    assert json.loads(folder.out)["values"] == pytest.approx(folder.expected("lone")[0], abs=1e-5)
    Path("names.txt").write_text("cat")
    folder.run("predict", "photos", "--json", "--class-names", "names.txt")
    (only,) = json.loads(folder.out)["classes"]
    assert only["probability"] == pytest.approx(1 / (1 + np.exp(-folder.expected("lone").item())), abs=1e-5)
    assert "bee" in folder.run("predict", "photos", "--layer", "classes")


@pytest.mark.parametrize("activation", ["LINEAR", "LOGISTIC"])
def test_a_regression_prints_its_values_in_order_also_once_exported(folder, save, activation):
    folder.add_images(2)
    folder.model.layer[-1].loss_function, folder.model.layer[-1].activation = "SQUARED_ERROR", activation
    folder.weights = save(folder.model)
    expected = folder.expected("classes")
    printed = folder.run("predict", "photos", "--top", 1)
    assert "%" not in printed and re.findall(r"\d  (\w+)", printed) == ["ant", "bee", "cat"] * 2
    assert [float(x) for x in re.findall(r"(\S+)  [abc]", printed)] == pytest.approx(expected.ravel(), abs=1e-4)
    folder.run("predict", "photos", "--json", "--layer", "hidden")
    assert json.loads(folder.out.splitlines()[0])["values"] == pytest.approx(folder.expected("hidden")[0], abs=1e-5)
    assert main(["export", "net.pbtxt", "--output", "net.onnx"]) == 0
    assert main(["predict", "net.onnx", folder.paths[1], "--json", "--device", "cpu"]) == 0
    line = json.loads(folder._capsys.readouterr().out.splitlines()[-1])
    assert line["names"] == ["ant", "bee", "cat"] and line["values"] == pytest.approx(expected[1], abs=1e-5)


def test_weights_keep_the_classes_of_their_run(folder):
    folder.add_images(1)
    Path("run.h5").write_bytes(Path("net.h5").read_bytes())
    Path("run.pbtxt").write_text(Path("net.pbtxt").read_text().replace("bee", "yak") + 'timestamp: "1"')
    assert "is 'bee', but was 'yak'" in folder.run("predict", "photos", "--weights", "run.h5", status=1)
    Path("net.pbtxt").write_text(re.sub(r"class_name: .*", "", Path("net.pbtxt").read_text()))
    assert "yak" in folder.run("predict", "photos", "--weights", "run.h5")


def test_bgr_moves_the_models_statistics_with_their_colors(folder):
    folder.add_images(2)
    folder.extract("--layers", "input", "--bgr")
    assert_close(read()["input"], folder.expected("input").reshape(2, 3, -1)[:, ::-1].reshape(2, -1))
    assert "divide both by 255" in folder.extract("--mean", "124,116,104", status=1)
    assert "divide both by 255" in folder.extract("--std", "255", status=1)


def test_python_takes_any_paths(folder):
    folder.add_images(2)
    Path("photos/list.txt").write_text("0000 é.png\n0001 é.png", "utf-8")
    net = convnet.load("net.pbtxt", device="cpu")
    for images in ("photos/list.txt", map(Path, folder.paths), np.array(folder.paths, object)):
        assert_close(net.predict(images), folder.expected("classes"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_half_written_file(folder, monkeypatch, number):
    folder.add_images(2)
    usual = signal.signal(number, signal.SIG_DFL)
    monkeypatch.setattr(RowWriter, "append", lambda *_: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        folder.extract()
    signal.signal(number, usual)
    assert not list(Path().glob("out*"))


def test_layers_lists_names_shapes_and_preprocessing(folder):
    printed = folder.run("layers")
    assert all(text in printed for text in ("conv", "4x6x6", "logits", "mean 0.4,0.5,0.6"))


def test_mistakes(folder):
    folder.add_images(2)
    assert "Did you mean 'hidden'" in folder.extract("--layers", "hiden", status=1)
    assert "also an input" in folder.extract(output="net.h5", status=1)
    assert "ends in .h5 or .npy" in folder.extract(output=folder.paths[1], status=1)
    Path("notes").write_text("precious")
    assert "holds something else" in folder.extract(output="notes", status=1)
    os.mkfifo("pipe.h5")
    assert "a device or a pipe" in folder.extract(output="pipe.h5", status=1)
    assert "is a folder" in folder.extract(output="photos", status=1)
    assert "--output features.h5" in folder.run("extract", "photos", status=1)
    assert "name the images" in folder.run("extract", "--output", "out.h5", status=1)
    assert "leave out images" in folder.extract("--feature-config", "features.pbtxt", status=1)
    assert "give one, or 3" in folder.extract("--mean", "0.1,0.2", status=1)
    assert not Path("out.h5").exists()
