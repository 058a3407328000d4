"""Tests `convnet train` on folders and lists of images."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from project import MODEL as MODEL_OF_ROWS
from project import assert_same, read, without_record

from convnet.cli import main
from convnet.data.images import decoders
from convnet.data.images.rows import ImageRows, default_batch_size
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config

MODEL = """\
name: "net" seed: 3 max_iter: 30 print_after: 10 validate_after: 10 checkpoint_dir: "runs"
default_weight_optimizer { epsilon: 0.01 final_momentum: 0.5 }
default_bias_optimizer { epsilon: 0.01 }
layer { name: "input" num_channels: 3 image_size_y: 6 image_size_x: 6 preprocessing { mean: 0.5 std: 0.25 } }
layer { name: "output" num_channels: 3 activation: SOFTMAX }
edge { source: "input" dest: "output" edge_type: FC }
"""
CLASSES = {"blue": 2, "green": 1, "red": 0}


@pytest.fixture(autouse=True)
def folders(project, rng):
    """Each class is brighter in its band. The validation images need no scaling, and some are in the wrong class."""
    Path("net.pbtxt").write_text(MODEL)
    for split, count, shape in (("train", 15, (20, 27, 3)), ("valid", 7, (6, 10, 3))):
        for name, band in CLASSES.items():
            os.makedirs(f"{split}/{name}")
            for number in range(count):
                pixels = rng.integers(150, size=shape, dtype=np.uint8)
                pixels[..., (band + (split == "valid" and number == 6)) % 3] += 100
                Image.fromarray(pixels).save(f"{split}/{name}/{number}.png")


def train(project, *arguments, **options):
    return project.run("train", "net.pbtxt", *arguments, **options)


def saved_model(project):
    return read_config(project.newest(".pbtxt"), schema.Model)


def scores_by_hand(project, paths):
    weights = read(project.newest())
    x = np.stack([np.asarray(Image.open(path))[:, 2:8].transpose(2, 0, 1).ravel() for path in paths])
    logits = (x / 255 - 0.5) / 0.25 @ weights["input:output:weight"] + weights["input:output:bias"].T
    labels = [list(CLASSES).index(path.parent.name) for path in paths]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(paths)), labels]
    return losses.mean(), 100 * np.mean(logits.argmax(1) == labels)


def last_validation(printed):
    return tuple(map(float, re.findall(r"valid +loss (\S+) +accuracy (\S+)%", printed)[-1]))


@pytest.fixture
def decoded(monkeypatch):
    """Records the rows and pixels of each chunk of training images, by its number."""
    chunks, usual = {}, ImageRows.decode

    def decode(self, rows, turn):
        pixels, skipped = usual(self, rows, turn)
        chunks[turn.number] = rows, pixels.copy()
        return pixels, skipped

    monkeypatch.setattr(ImageRows, "decode", decode)
    return chunks


def test_it_learns_and_scores_each_validation_image_once(project, device_name):
    printed = train(project, "train", "valid", device=device_name)
    assert "Training on 45 images, in batches of 8." in printed and "warning" not in printed
    assert last_validation(printed) == pytest.approx(scores_by_hand(project, [*Path("valid").glob("*/*")]), abs=0.006)
    assert last_validation(printed)[1] == pytest.approx(100 * 6 / 7, abs=0.01)
    assert saved_model(project).layer[-1].class_name == list(CLASSES)


@pytest.mark.parametrize("batch_size", [1, 7, 20, 45])
def test_validation_in_many_chunks_leaves_out_bad_images(project, monkeypatch, batch_size):
    monkeypatch.setattr("convnet.data.device.chunking.DECODED_ROWS", 3)
    good = [*Path("valid").glob("*/*")]
    for number in range(7):
        Path(f"valid/green/0{number}.png").touch()
    printed = train(project, "train", "valid", "--skip-bad", "--batch-size", batch_size)
    assert last_validation(printed) == pytest.approx(scores_by_hand(project, good), abs=0.006)
    assert printed.count("skipped valid/green/03.png: it is empty") == 1


def test_each_epoch_has_every_image_once_in_a_new_order_with_new_crops(project, decoded):
    train(project, "train")
    rows, pixels = (np.concatenate([decoded[turn][part] for turn in range(6)]) for part in (0, 1))
    epochs = rows[:225].reshape(5, 45)
    np.testing.assert_array_equal(np.sort(epochs), [np.arange(45)] * 5)
    assert len({tuple(epoch) for epoch in epochs}) == 5
    assert len(np.unique(pixels, axis=0)) == len(pixels)
    assert min(Counter(rows[:24] // 15).values()) > 2
    (images, _) = saved_model(project).train_dataset.data_config
    assert images.random_resized_crop and not images.can_flip


def test_a_folder_is_augmented_as_init_writes_and_the_run_says_how(project):
    assert "Augmentation of 'input': random crops of 60% of an image or more.\n" in train(project, "train")
    assert main(["init", "train", "valid", "--output", "starter"]) == 0
    written, implied = (
        read_config(Path("starter/train.pbtxt"), schema.DatasetConfig),
        saved_model(project).train_dataset,
    )
    for stream in (*written.data_config, *implied.data_config):
        stream.file_pattern = ""
    assert written == implied


def test_a_tables_columns_can_be_named_for_train_and_init(project):
    rows = [f"{path},{path.parent.name},{at % 3}x\n" for at, path in enumerate(sorted(Path("train").glob("*/*")))]
    Path("all.csv").write_text("one,two,three\n" + "".join(rows))
    flags = ["--image-column", "one", "--label-column", "three"]
    train(project, "all.csv", "all.csv", *flags)
    assert saved_model(project).layer[-1].class_name == ["0x", "1x", "2x"]
    assert main(["init", "all.csv", "all.csv", "--output", "starter", *flags]) == 0
    project.run("train", *(f"starter/{name}.pbtxt" for name in ("net", "train", "valid")), "--max-iter", 1)
    assert saved_model(project).layer[-1].class_name == ["0x", "1x", "2x"]


def test_resuming_and_decoding_in_processes_change_nothing(project, device_name, monkeypatch):
    train(project, "train", "valid", "--deterministic", device=device_name)
    unbroken = read(project.newest())
    shutil.rmtree("runs")
    monkeypatch.setattr(decoders, "MIN_IMAGES_FOR_PROCESSES", 1)
    train(project, "train", "valid", "--deterministic", "--max-iter", 7, device=device_name)
    train(project, "train", "valid", "--deterministic", "--max-iter", 18, "--resume", device=device_name)
    project.run("train", project.newest(".pbtxt"), "--deterministic", "--max-iter", 30, device=device_name)
    assert_same(read(project.newest()), unbroken)


@pytest.mark.parametrize("numbered", [False, True])
def test_a_list_trains_as_its_folder_does(project, numbered):
    train(project, "train")
    expected = read(project.newest())
    labels = {name: number if numbered else name for number, name in enumerate(CLASSES)}
    lines = [f"{path} {labels[path.parent.name]}\n" for path in sorted(Path("train").glob("*/*"))]
    Path("train.txt").write_text("".join(lines))
    train(project, "train.txt")
    assert_same(without_record(read(project.newest())), without_record(expected))


def test_validation_with_fewer_classes_is_numbered_as_training_is(project):
    shutil.rmtree("valid/blue")
    printed = train(project, "train", "valid")
    assert last_validation(printed) == pytest.approx(scores_by_hand(project, [*Path("valid").glob("*/*")]), abs=0.006)


def test_a_models_own_settings_for_images_are_kept(project, decoded):
    streams = [
        f'data_config {{ layer_name: "{name}" data_type: PHOTOS file_pattern: "x" }}' for name in ("input", "output")
    ]
    Path("net.pbtxt").write_text(f"{MODEL} train_dataset {{ {' '.join(streams)} batch_size: 5 }}")
    assert "batches of 5" in train(project, "train")
    np.testing.assert_array_equal(decoded[0][1], decoded[1][1])


def test_batches_fit_small_folders(project):
    assert [default_batch_size(count) for count in (1, 5, 100, 200, 300, 10**6)] == [1, 5, 8, 16, 32, 64]
    assert "batch_size is 256, but there are only 45 images" in train(project, "train", "--batch-size", 256)


def test_a_data_config_may_have_a_lists_file_extension(project):
    Path("net.pbtxt").write_text(MODEL_OF_ROWS)
    shutil.copy("train.pbtxt", "train.txt")
    assert "--skip-bad has no effect" in train(project, "train.txt", "--batch-size", 4, "--skip-bad")
    assert saved_model(project).train_dataset.batch_size == 4


def test_a_bad_image_stops_the_run_and_its_processes_unless_it_is_skipped(project, monkeypatch):
    workers, start = [], decoders._Worker.__init__
    monkeypatch.setattr(decoders, "MIN_IMAGES_FOR_PROCESSES", 1)
    monkeypatch.setattr(
        decoders._Worker, "__init__", lambda self, transform: start(self, transform) or workers.append(self)
    )
    Path("train/red/3.png").write_bytes(Path("train/red/3.png").read_bytes()[:99])
    assert re.search(r"error: cannot read train/red/3.png: .* --skip-bad", train(project, "train", "valid", status=1))
    assert workers and all(worker._process.returncode is not None for worker in workers)
    printed = train(project, "train", "valid", "--skip-bad")
    assert printed.count("skipped train/red/3.png") == 1
    assert last_validation(printed)[1] > 85


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: shutil.rmtree("train/red"), "has 2 classes, but layer 'output' has 3 units"),
        (lambda: os.rename("valid/red", "valid/Red"), "the class 'Red' of valid/Red/0.png .* Did you mean 'red'"),
        (lambda: shutil.rmtree("train"), "cannot read train"),
        (lambda: [path.write_text("") for path in Path("train").glob("*/*")], "too many to skip"),
        (lambda: [path.write_text("") for path in Path("valid").glob("*/*")], "valid: none of its images can be read"),
        (lambda: Path("net.pbtxt").write_text(MODEL.replace("channels: 3", "channels: 2", 1)), "1 or 3 channels"),
        (lambda: Path("net.pbtxt").write_text(MODEL.replace("std: 0.25", "std: 0")), "std is"),
        (
            lambda: Path("net.pbtxt").write_text(MODEL.replace("SOFTMAX", "SOFTMAX_DIST loss_function: 4")),
            "not SOFTMAX",
        ),
    ],
)
def test_mistakes(project, mistake, message):
    mistake()
    assert re.search(f"error: .*{message}", train(project, "train", "valid", "--skip-bad", status=1))
