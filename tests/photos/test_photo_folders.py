"""Tests folders of images: splits are not classes, system folders are skipped, and a linked folder counts once."""

import os
from pathlib import Path

import pytest

from convnet.cli import main
from convnet.data.images.listing import find_images, find_labeled
from convnet.support.errors import ConvnetError


def fill(folders):
    for folder in folders.split():
        Path("set", folder).mkdir(parents=True)
        Path("set", folder, "0.png").touch()


@pytest.mark.parametrize(
    "folders",
    [
        "train/cat test/cat",
        "train test1",
        "Training/cat Validation/cat extra/cat",
        "seg_train/cat seg_test/cat seg_pred",
        "train_images test_images masks",
        "trainImages testImages",
        "PetsTrain/cat PetsTest/cat",
        "train/cat train/dog",
        "cat dog test",
    ],
)
def test_splits_are_never_classes(folders):
    fill(folders)
    with pytest.raises(ConvnetError, match="parts of a data set, not classes"):
        find_labeled("set")
    assert len(find_images(["set"])) == len(folders.split())


@pytest.mark.parametrize(
    "folders", ["bus train", "invalid valid", "TRAINER VALLEY", "bus freight_train test_tube train_station/old"]
)
def test_a_class_may_resemble_a_split(folders):
    fill(folders)
    assert find_labeled("set").classes == folders.removesuffix("/old").split()


@pytest.mark.parametrize(
    "command", ["init set", "train net.pbtxt set", "import net.pbtxt --classes set --output o.pbtxt"]
)
def test_every_command_refuses_splits(capsys, monkeypatch, command):
    fill("train/cat test/cat")
    monkeypatch.setenv("CUDAMAT_DEVICE", "cpu")
    Path("net.pbtxt").write_text(
        'name: "net" seed: 1 max_iter: 1 default_weight_optimizer { epsilon: 0.1 }\n'
        'layer { name: "in" num_channels: 1 image_size_y: 2 image_size_x: 2 }\n'
        'layer { name: "out" num_channels: 2 activation: SOFTMAX } edge { source: "in" dest: "out" }'
    )
    words = command.split() + ["--output", "elsewhere"] * command.startswith("init")
    assert main(words) == 1
    assert "`convnet init set/train set/test`" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["@eaDir", "#recycle", ".@__thumb", "@Recycle", "$RECYCLE.BIN"])
def test_thumbnails_and_trash_are_skipped(caplog, name):
    fill(f"cat dog {name} cat/{name}/0.png")
    expected = ["set/cat/0.png", "set/dog/0.png"]
    assert find_labeled("set").paths == find_images(["set/**/*.png"]) == find_images(["set/*"]) == expected
    assert not caplog.text


def test_a_folder_that_many_links_reach_counts_once():
    fill(" ".join(f"{level:02}" for level in range(40)))
    for level in range(39):  # There are 2**39 paths to the last folder.
        os.symlink(f"../{level + 1:02}", f"set/{level:02}/a")
        os.symlink(f"../{level + 1:02}", f"set/{level:02}/b")
    expected = [f"set/{level:02}/0.png" for level in range(40)]
    assert find_labeled("set").paths == find_images(["set/**/*.png"]) == expected
    assert len(find_images(["set/00"])) == 40
    assert find_images(["set/00/*/0.png"]) == ["set/00/a/0.png"]
