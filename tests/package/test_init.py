"""Tests `convnet init`, and the commands that it prints."""

import os
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from convnet.cli import main
from convnet.data.images.listing import find_labeled
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.training.starter.project import CONFIGS, LISTS


@pytest.fixture
def convnet(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDAMAT_DEVICE", "cpu")

    def run(*words, status=0):
        actual, printed = main(list(words)), "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return run


def stripes(folder, classes=("across", "down"), count=10, size=(12, 12), mode="RGB", seed=0):
    rng = np.random.default_rng(seed)
    for number, name in enumerate(classes):
        Path(folder, name).mkdir(parents=True)
        for photo in range(count):
            wave = np.sin(np.indices((*size, 3))[number % 2] + rng.uniform(0, 7))
            pixels = (128 + 80 * wave + rng.uniform(-40, 40, wave.shape)).astype(np.uint8)
            Image.fromarray(pixels).convert(mode).save(Path(folder, name, f"{photo}.png"))


def follow(convnet, commands, *training_flags):
    for program, *words in map(shlex.split, commands):
        if program == "cd":
            os.chdir(*words)
        else:
            convnet(*words, *training_flags * (words[0] == "train"))


def commands_in(printed):
    return re.findall(r"^  (.*)", printed, re.MULTILINE)


def network():
    return Network(read_config(Path("net.pbtxt"), schema.Model))


def test_the_printed_commands_learn_and_extract(convnet, device_name, monkeypatch):
    monkeypatch.setenv("CUDAMAT_DEVICE", device_name)
    stripes("photos")
    printed = convnet("init", "photos")
    assert "2 classes: 18 images to train on, and 2 to validate on" in printed
    follow(convnet, commands_in(printed))
    with h5py.File("features.h5") as file:
        assert file["features"].shape == (20, 64)
    stripes("unseen", seed=1)
    convnet("extract", "net.pbtxt", "unseen", "--weights", "runs", "--layers", "output", "--output", "scores.npy")
    assert np.load("scores.npy").argmax(axis=1).tolist() == [0] * 10 + [1] * 10


@pytest.mark.parametrize("output", [".", "my runs/first", "link"])
def test_the_lists_split_every_class_and_keep_odd_names(convnet, output):
    classes = ["#1", "big dog", 'say "a, b"; c', "é", "007"]
    stripes("~odd 'photos'", classes, count=20)
    os.makedirs("far/away")
    os.symlink("far/away", "link")
    whole = find_labeled("~odd 'photos'")
    expected = sorted(zip(map(os.path.realpath, whole.paths), whole.labels, strict=True))
    follow(convnet, commands_in(convnet("init", "~odd 'photos'", "--output", output)), "--max-iter", "1")
    train, valid = map(find_labeled, LISTS)
    assert sorted(valid.labels) == sorted(2 * classes)
    paths = map(os.path.realpath, train.paths + valid.paths)
    assert sorted(zip(paths, train.labels + valid.labels, strict=True)) == expected
    assert network().last_output.config.class_name == sorted(classes)


def test_images_to_validate_on_are_used_as_they_are(convnet):
    stripes("data/train", ["10", "2", "3"])
    stripes("data/test", ["3"])
    (remedy,) = re.findall("`(.*)`", convnet("init", "data", status=1))
    assert remedy == "convnet init data/train data/test"
    follow(convnet, commands_in(convnet(*remedy.split()[1:], "--output", "out")), "--max-iter", "1")
    assert not any(map(os.path.exists, LISTS))
    assert read_config(Path("valid.pbtxt"), schema.DatasetConfig).data_config[0].file_pattern == "../data/test"


@pytest.mark.parametrize(
    ("size", "mode", "flags", "shape"),
    [
        ((3, 2), "RGB", [], "3x8x8"),
        ((28, 28), "L", [], "1x28x28"),
        ((150, 100), "RGBA", [], "3x64x64"),
        ((20, 20), "P", ["--input-size", "1"], "3x1x1"),
        ((20, 20), "RGB", ["--input-size", "35x130"], "3x35x130"),
    ],
)
def test_the_network_fits_the_images(convnet, size, mode, flags, shape):
    stripes("photos", count=2, size=size, mode=mode)
    follow(convnet, commands_in(convnet("init", "photos", *flags)), "--max-iter", "1")
    assert str(network().inputs[0].shape) == shape


def test_the_statistics_are_the_images(convnet):
    for name, red in (("dark", 0), ("light", 102)):
        os.makedirs(f"photos/{name}")
        for number in range(2):
            Image.new("RGB", (9, 9), (red, 255, 0)).save(f"photos/{name}/{number}.png")
    convnet("init", "photos")
    settings = network().inputs[0].config.preprocessing
    np.testing.assert_allclose([settings.mean, settings.std], [[0.2, 1, 0], [0.2, 0.02, 0.02]], 1e-6)


def test_a_bad_image_is_named_and_skipped(convnet):
    stripes("photos")
    stripes("valid", count=1)
    Path("photos/down/3.png").write_text("no photo")
    printed = convnet("init", "photos", "valid")
    assert "warning: cannot read photos/down/3.png" in printed
    follow(convnet, commands_in(printed), "--max-iter", "3")


@pytest.mark.parametrize("name", CONFIGS + LISTS)
def test_no_file_is_replaced(convnet, name):
    stripes("photos", count=2)
    Path(name).write_text("mine")
    assert f"{name} holds something else" in convnet("init", "photos", status=1)
    assert set(os.listdir()) == {name, "photos"} and Path(name).read_text() == "mine"
    convnet("init", "photos", "--overwrite")
    convnet("init", "photos")
    Path(name).write_text(Path(name).read_text() + "# mine\n")
    assert f"{name} has changed since" in convnet("init", "photos", status=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("absent", "there is no folder or list 'absent'"),
        ("empty", "'empty' holds no images"),
        ("photos/down", "photos/down/0.png has no class; put the images of each class in a folder"),
        ("photos/down/0.png", "is one image"),
        ("single", "'single' has only the class 'cat', and two or more are needed; add"),
        ("outer", "name 'outer/inner' itself"),
        ("few", "'few' has one image of each class"),
        ("broken", "cannot read broken/"),
        ("unlistable", "a list cannot hold the name 'unlistable/a\\nb/"),
        ("photos single", "the class 'cat' of single/cat/0.png is not the model's"),
        ("photos --input-size 99999", "a network for 2 classes and 99999x99999 pixels: "),
        ("photos --output photos/down/0.png", "cannot write photos/down/0.png/net.pbtxt"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(convnet, arguments, words):
    os.makedirs("empty/cat")
    for folder in ("photos", "outer/inner", "broken"):
        stripes(folder, count=2)
    stripes("single", ["cat"], count=2)
    stripes("few", count=1)
    stripes("unlistable", ["a\nb", "c"], count=2)
    for path in Path("broken").rglob("*.png"):
        path.write_text("no photo")
    before = set(os.listdir())
    assert words in convnet("init", *arguments.split(), status=1)
    assert set(os.listdir()) == before
