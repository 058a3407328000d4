"""Tests that prediction preprocesses images as the training stream did, whatever its source."""

import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from project import Project, assert_same, read, without_record

import convnet
from convnet import ConvnetError
from convnet.inference.opening import open_network

MODEL = """\
name: "net" seed: 3 max_iter: 2 checkpoint_dir: "runs" default_weight_optimizer { epsilon: 1e-6 }
layer { name: "input" num_channels: 3 image_size_y: 6 image_size_x: 5 %s }
layer { name: "output" num_channels: 2 activation: SOFTMAX }
edge { source: "input" dest: "output" }
"""
STATED = "preprocessing { mean: [0.3, 0.4, 0.5] std: 0.25 }"
PIXELWISE, PER_ELEMENT = 'pixelwise_normalize: true mean_file: "mean.h5"', 'normalize: true mean_file: "mean.h5"'
ROWS, LIST = 'file_pattern: "rows.h5" dataset_name: "x"', 'file_pattern: "images.txt"'
LARGER = "image_size_y: 9 image_size_x: 8"


class Study:
    """Holds four images, as files and as HDF5 rows."""

    def __init__(self, project, rng):
        self.project, self._rng = project, rng

    def train(self, stream, layer="", size=(6, 5), stored=lambda pixels: pixels, **options):
        self.pixels = self._rng.integers(256, size=(4, *size, 3), dtype=np.uint8)
        self.paths = [f"{number}.png" for number in range(4)]
        for path, pixels in zip(self.paths, self.pixels, strict=True):
            Image.fromarray(pixels).save(path)
        Path("images.txt").write_text("\n".join(self.paths))
        with h5py.File("rows.h5", "w") as file:
            file.update(x=stored(self.pixels.transpose(0, 3, 1, 2)), y=[0, 1, 0, 1])
        with h5py.File("mean.h5", "w") as file:
            file.update(pixel_mean=[100.0, 110, 120], pixel_std=[50.0, 60, 70])
            file.update({name: self._rng.uniform(50, 150, self.pixels[0].size) for name in ("mean", "std")})
        images = f'data_config {{ layer_name: "input" {stream} }} batch_size: 4 '
        Path("net.pbtxt").write_text(MODEL % layer)
        Path("train.pbtxt").write_text(
            images + 'data_config { layer_name: "output" file_pattern: "rows.h5" dataset_name: "y" }'
        )
        Path("features.pbtxt").write_text(f'output_file: "f.h5" feature {{ layer: "input" }} input {{ {images} }}')
        return self.project.run("train", "net.pbtxt", "train.pbtxt", **options)

    def streamed(self, **options):
        self.project.extract(**options)
        return read("f.h5")["input"]

    def predicted(self, x=None, model="net.pbtxt", device="cpu", **options):
        net = convnet.load(model, device=device, **options)
        return net.features(self.paths if x is None else x, "input")["input"].reshape(4, -1)

    def normalized(self):
        return ((self.pixels / 255 - [0.3, 0.4, 0.5]) / 0.25).transpose(0, 3, 1, 2).reshape(4, -1)


@pytest.fixture
def study(tmp_path, monkeypatch, capsys, rng):
    monkeypatch.chdir(tmp_path)
    return Study(Project(capsys), rng)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, equal_nan=False)


SOURCES = {
    "bytes": (ROWS,),
    "bytes, stated": (ROWS, STATED),
    "bytes, bgr": (ROWS, "preprocessing { bgr: true mean: [0.3, 0.4, 0.5] resize: 8 }"),
    "bytes, pixelwise": (f"{ROWS} {PIXELWISE}", STATED),
    "bytes, cropped": (f"{ROWS} {LARGER}", STATED, (9, 8)),
    "mean image": (f"{ROWS} {LARGER} {PER_ELEMENT}", "", (9, 8)),
    "floats to 1": (ROWS, "", (6, 5), lambda x: x / 255),
    "floats to 1, pixelwise": (f"{ROWS} {PIXELWISE}", "", (6, 5), lambda x: x / 255),
    "whole numbers": (ROWS, "", (6, 5), lambda x: x.astype(int)),
    "prepared floats": (ROWS, STATED, (6, 5), lambda x: (x / 255 - np.reshape([0.3, 0.4, 0.5], (3, 1, 1))) / 0.25),
    "raw": (f"{LIST} data_type: IMAGE_RAW", "", (17, 23)),
    "raw, stated": (f"{LIST} data_type: IMAGE_RAW", "preprocessing { resize: 9 fit: LETTERBOX std: 0.5 }", (17, 23)),
    "raw, cropped twice": (f"{LIST} data_type: IMAGE_RAW raw_image_size: 12 {LARGER} {PIXELWISE}", "", (29, 21)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_images_get_what_the_stream_gave(study, source, device_name):
    study.train(*SOURCES[source])
    expected = study.streamed(device=device_name)
    assert np.ptp(expected) > 0
    study.project.run("export", "net.pbtxt", "--output", "net.onnx")
    Path("mean.h5").unlink()
    for x in (study.paths, study.pixels, [Image.open(path) for path in study.paths]):
        assert_close(study.predicted(x, device=device_name), expected)
    assert_close(study.predicted(model="net.onnx"), expected)


@pytest.mark.parametrize("source", [(ROWS, "", (6, 5), lambda x: x / 255), (f"{ROWS} {PIXELWISE}",)])
def test_bytes_for_a_flat_layer_are_scaled_as_its_rows_were(study, source, monkeypatch):
    monkeypatch.setitem(globals(), "MODEL", MODEL.replace("3 image_size_y: 6 image_size_x: 5", "90"))
    study.train(*source)
    assert_close(study.predicted(study.pixels.transpose(0, 3, 1, 2).reshape(4, -1)), study.streamed())


def test_bytes_get_the_stated_statistics_unless_they_are_marked(study):
    study.train(ROWS, STATED)
    assert_close(study.streamed(), study.normalized())
    study.project.edit("features.pbtxt", ROWS, f"{ROWS} preprocessed: true")
    assert_close(study.streamed(), study.pixels.transpose(0, 3, 1, 2).reshape(4, -1))


def test_a_stream_that_normalizes_replaces_the_stated_statistics_and_says_so(study):
    assert "replaces the mean, std of its preprocessing" in study.train(f"{ROWS} {PIXELWISE}", STATED)
    expected = study.streamed()
    assert_close(expected, ((study.pixels - [100.0, 110, 120]) / [50, 60, 70]).transpose(0, 3, 1, 2).reshape(4, -1))
    study.project.edit("features.pbtxt", PIXELWISE, "")
    assert_close(study.streamed(), expected)


@pytest.mark.parametrize("layer", ["", STATED, "preprocessing {}", "preprocessing { mean: 0.5 std: 0.5 }"])
def test_gray_levels_from_minus_one_to_one_are_recognized(study, layer):
    study.train(ROWS, layer, stored=lambda x: x / 127.5 - 1)
    assert_close(study.predicted(), study.pixels.transpose(0, 3, 1, 2).reshape(4, -1) / 127.5 - 1)


@pytest.mark.parametrize("own", ["", "preprocessing {}"])
def test_pretrained_weights_bring_their_preprocessing_unless_the_model_states_one(study, own):
    study.train(ROWS, STATED)
    start = f'name: "tuned" pretrained_model: "{study.project.newest()}"'
    Path("tuned.pbtxt").write_text((MODEL % own).replace('name: "net"', start))
    expected = study.pixels.transpose(0, 3, 1, 2).reshape(4, -1) / 255 if own else study.normalized()
    assert_close(study.predicted(model="tuned.pbtxt"), expected)
    study.project.run("train", "tuned.pbtxt", "train.pbtxt")
    assert_close(study.predicted(model="tuned.pbtxt"), expected)


def test_layers_prints_what_a_run_recorded(study):
    study.train(f"{ROWS} {PIXELWISE}", STATED)
    assert "mean 0.3922,0.4314,0.4706" in study.project.run("layers", "net.pbtxt", "--weights", "runs")


@pytest.mark.parametrize("white", [1, 255])
def test_plain_pixels_as_floats_are_refused_by_a_layer_that_expects_them_normalized(study, white):
    assert f"plain pixels from 0 to {white}" in study.train(ROWS, STATED, stored=lambda x: x / 255 * white, status=1)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ((ROWS, "", (6, 5), lambda x: x / 100 - 1), "floats that are not plain pixels"),
        ((ROWS, STATED, (6, 5), lambda x: x / 300), "floats that are not plain pixels"),
        ((f"{ROWS} normalize_local: true", STATED), "normalize_local"),
    ],
)
def test_a_scale_that_cannot_be_recorded_is_asked_for(study, source, reason):
    study.train(*source)
    for x in (study.paths, study.pixels):
        with pytest.raises(ConvnetError, match=f"{reason}.*--mean and --std"):
            study.predicted(x)
    assert_close(study.predicted(study.streamed()), study.streamed())
    assert_close(study.predicted(preprocessing={"mean": [0.3, 0.4, 0.5], "std": 0.25}), study.normalized())


def test_a_scale_that_was_not_recorded_can_be_added_to_the_model(study):
    study.train(ROWS, stored=lambda x: x / 100 - 1)
    Path("net.pbtxt").write_text(MODEL % STATED)
    assert_close(study.predicted(), study.normalized())
    study.project.run("train", "net.pbtxt", "train.pbtxt", "--resume", "--max-iter", 4)
    assert_close(study.predicted(), study.normalized())


def test_weights_of_unknown_origin_take_no_images(study):
    study.train(ROWS)
    with h5py.File("bare.h5", "w") as file:
        file.update(
            {name: values for name, values in read(study.project.newest()).items() if name.endswith(("weight", "bias"))}
        )
    for settings in (None, {"resize": 6}, {"mean": 0.5}):
        with pytest.raises(ConvnetError, match="the model does not state it"):
            study.predicted(weights="bare.h5", preprocessing=settings)
    assert_close(study.predicted(weights="bare.h5", preprocessing={"preset": "bytes"}), study.streamed())


@pytest.mark.parametrize("source", ["bytes", "mean image", "raw, cropped twice"])
@pytest.mark.parametrize("layer", ["", STATED])
def test_a_run_without_a_record_predicts_and_resumes_as_it_was_trained(study, source, layer):
    """Such runs ignored the layer's preprocessing, so training without one makes their weights."""
    study.train(*SOURCES[source])
    expected, saved = study.streamed(), study.project.newest(".pbtxt")
    shutil.copytree("runs", "kept")
    study.project.run("train", "net.pbtxt", "train.pbtxt", "--resume", "--max-iter", 4)
    unbroken = read(study.project.newest())
    shutil.rmtree("runs")
    Path("kept").rename("runs")
    with h5py.File(study.project.newest(), "r+") as file:
        del file["__network__"], file["__data__"]
    saved.write_text(re.sub(r"preprocessing \{[^}]*\}", layer, saved.read_text()))
    Path("net.pbtxt").write_text(MODEL % layer)
    assert_close(study.predicted(), expected)
    study.project.run("train", "net.pbtxt", "train.pbtxt", "--resume", "--max-iter", 4)
    assert_same(without_record(read(study.project.newest())), without_record(unbroken))
    assert_close(study.predicted(), expected)


def test_ten_crops_are_those_of_the_stream(study):
    study.train(f"{LIST} data_type: IMAGE_RAW raw_image_size: 12", size=(29, 21))
    study.project.edit("features.pbtxt", "raw_image_size: 12", "raw_image_size: 12 avg10_full_image: true")
    crops = convnet.load("net.pbtxt", device="cpu").features(study.paths, "input", ten_crop=True)["input"]
    assert_close(crops.reshape(4, -1), study.streamed().reshape(4, 10, -1).mean(axis=1))


def test_another_input_size_keeps_the_same_part_in_view(study):
    study.train(f"{LIST} data_type: IMAGE_RAW raw_image_size: 12 {LARGER}")
    settings = open_network(str(study.project.newest(".pbtxt")), None, (12, 10)).inputs[0].config.preprocessing
    assert (settings.box, settings.stored_size) == ([24, 24], [18, 16])
