"""Trains with augmentation, mixing and class weights, and checks what each refuses."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from project import IMAGES, LABELS, ROWS, assert_same, read, without_record

from convnet.compiler.options import Options
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.training.trainer import Trainer
from cudamat.runtime.gpu import DescribedGpu

ALL = "trivial_augment: true color_jitter: 0.4 random_erasing: 0.25"
MIXED = "mixup: 0.8 cutmix: 1 mix_probability: 0.9"
SOFTMAX = "activation: SOFTMAX"
# The output is the mean of each of the input's channels, and hardly learns.
COPYING = """\
name: "net" seed: 1 max_iter: 12 print_after: 12 checkpoint_dir: "runs" default_weight_optimizer { epsilon: 1e-12 }
layer { name: "input" num_channels: 1 image_size_y: 6 image_size_x: 5 }
layer { name: "map" num_channels: 1 }
layer { name: "output" loss_function: SQUARED_ERROR }
edge { source: "input" dest: "map" edge_type: CONV_ONETOONE initialization: CONSTANT init_wt: 1 }
edge { source: "map" dest: "output" edge_type: AVERAGE_POOL }
"""


@pytest.fixture
def project(project, rng):
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3 preprocessing { mean: 0.5 std: 0.25 }")
    project.store(images=rng.integers(256, size=(ROWS, 90), dtype=np.uint8), floats=rng.standard_normal((ROWS, 90)))
    return project


def configure(images="", dataset="", labels="", name="train.pbtxt"):
    streams = IMAGES.replace("}", f"{images} }}") + LABELS.replace("}", f"{labels} }}")
    Path(name).write_text(f"{streams} batch_size: 8 {dataset}")


def weights_of(project):
    return {name: value for name, value in read(project.newest()).items() if name.endswith(":weight")}


def last_loss(project):
    return np.loadtxt(project.newest("_train.log"), ndmin=2)[-1, -1]


def test_training_describes_its_augmentation_and_resumes_exactly(project, device_name):
    configure(ALL, f"{MIXED} randomize_gpu: true")
    project.edit("net.pbtxt", SOFTMAX, f"{SOFTMAX} label_smoothing: 0.1 class_weight: [1, 2, 4]")
    printed = project.train("--deterministic", device=device_name)
    assert "of 'input': TrivialAugment, color jitter of 0.4, random erasing in 25% of images." in printed
    assert "mixup with alpha 0.8 or CutMix with alpha 1, in 90% of steps." in printed and "no effect" not in printed
    whole = without_record(read(project.newest()))
    project.edit("net.pbtxt", "max_iter: 20 print_after: 5", "max_iter: 10 print_after: 5")
    project.edit("net.pbtxt", 'checkpoint_dir: "runs"', 'checkpoint_dir: "parts"')
    project.train("--deterministic", device=device_name)
    project.edit("net.pbtxt", "max_iter: 10", "max_iter: 20")
    assert "Resum" in project.train("--deterministic", "--resume", device=device_name)
    resumed = read(max(Path("parts").glob("net_*.h5")))
    assert_same({name: whole[name] for name in whole if ":" in name}, {n: resumed[n] for n in resumed if ":" in n})


def test_each_setting_changes_what_is_learned(project):
    results = set()
    for images, dataset in [
        ("", ""),
        *((one, "") for one in re.findall(r"\w+: \S+", ALL)),
        ("", "mixup: 1"),
        ("", "cutmix: 1"),
    ]:
        configure(images, dataset)
        project.train()
        results.add(weights_of(project)["pool:output:weight"].tobytes())
    project.edit("net.pbtxt", SOFTMAX, f"{SOFTMAX} class_weight: [1, 2, 3]")
    project.train()
    weighted = weights_of(project)
    assert len(results | {weighted["pool:output:weight"].tobytes()}) == 7
    project.edit("net.pbtxt", "[1, 2, 3]", "[8, 16, 24]")
    project.train()
    assert_same(weighted, weights_of(project))


def test_validation_and_extraction_warn_and_neither_augment_nor_weight(project):
    project.edit("net.pbtxt", "epsilon: 0.05 final", "epsilon: 1e-20 final")
    project.edit("net.pbtxt", "epsilon: 0.05", "epsilon: 1e-20")
    configure(name="valid.pbtxt")
    plain = re.findall(r"valid +loss .*%", project.train())
    project.extract()
    features = read("features.h5")
    configure(ALL, MIXED, name="valid.pbtxt")
    project.edit("net.pbtxt", SOFTMAX, f"{SOFTMAX} class_weight: [1, 2, 9]")
    printed = project.train()
    assert plain and re.findall(r"valid +loss .*%", printed) == plain
    assert printed.count("has no effect except in training") == 6
    project.edit("features.pbtxt", '"images"', f'"images" {ALL}')
    Path("features.h5").unlink()
    assert project.extract().count("has no effect except in training") == 3
    assert_same(features, read("features.h5"))


@pytest.mark.parametrize("mixing", ["mixup: 1", "cutmix: 1", MIXED])
def test_regression_targets_are_mixed_as_their_images_are(project, rng, device_name, mixing):
    """Each image is plain, and its target is its value, so the loss is 0 only if both are mixed alike."""
    values = rng.standard_normal((ROWS, 1))
    project.store(images=np.repeat(values, 30, axis=1), labels=values)
    Path("net.pbtxt").write_text(COPYING)
    configure(dataset=mixing)
    assert "Mixing" in project.run("train", "net.pbtxt", "train.pbtxt", device=device_name)
    assert last_loss(project) < 1e-6


def test_a_map_as_target_keeps_pixels_in_place_and_refuses_mixing(project):
    project.store(images=np.full((ROWS, 30), 255, np.uint8), labels=np.zeros((ROWS, 30)))
    Path("net.pbtxt").write_text(COPYING.replace("edge_type: AVERAGE_POOL", "edge_type: IDENTITY"))
    configure("trivial_augment: true color_jitter: 0.2")
    printed = project.run("train", "net.pbtxt", "train.pbtxt")
    assert "TrivialAugment without its geometric operations, color jitter" in printed
    configure(dataset="cutmix: 1")
    assert "belong to positions in the image" in project.run("train", "net.pbtxt", "train.pbtxt", status=1)


def write_photos(rng):
    for number in range(8):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, [256, 30, 90], (6, 5, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{number % 2}/{number}.png")


def test_a_bare_folder_resumes_with_the_runs_augmentation(project, rng):
    write_photos(rng)
    project.edit("net.pbtxt", f"3 {SOFTMAX}", f"2 {SOFTMAX}")
    photos = 'data_config {{ layer_name: "{}" file_pattern: "photos" data_type: PHOTOS {} }}'
    Path("train.pbtxt").write_text(photos.format("input", ALL) + photos.format("output", "") + MIXED)
    first = project.run("train", "net.pbtxt", "train.pbtxt", "--max-iter", 2)
    second = project.run("train", "net.pbtxt", "photos", "--max-iter", 4, "--resume")
    described = [re.findall("(?:Augmentation|Mixing) of .*", printed) for printed in (first, second)]
    assert described[0] == described[1] and len(described[0]) == 2


def test_bgr_photos_are_adjusted_as_rgb_ones_are(project, rng):
    """The network adds up its input's colors, so their order matters only if the adjustments mistake it."""
    write_photos(rng)
    project.store(labels=np.zeros((8, 1)))
    photos = 'data_config { layer_name: "input" file_pattern: "photos" data_type: PHOTOS color_jitter: 0.9 }'
    Path("train.pbtxt").write_text(f"{photos} {LABELS} batch_size: 4")
    losses = []
    for order in ("", "bgr: true"):
        preprocessing = f"num_channels: 3 preprocessing {{ mean: 0 std: 0.25 {order} }} image"
        Path("net.pbtxt").write_text(COPYING.replace("num_channels: 1 image", preprocessing))
        project.run("train", "net.pbtxt", "train.pbtxt")
        losses.append(last_loss(project))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "old", "new", "message"),
    [
        ({"images": "color_jitter: -1"}, "", "", "data_config 'input': color_jitter is -1; it must be from 0 to 10."),
        ({"images": "random_erasing: 25"}, "", "", "random_erasing is 25; it must be from 0 to 1."),
        ({"dataset": "mixup: -0.2"}, "", "", "mixup is -0.2; it must be from"),
        ({"dataset": "cutmix: 1 mix_probability: 2"}, "", "", "mix_probability is 2; it must be from 0 to 1."),
        ({"labels": "trivial_augment: true"}, "", "", "applies to an input's images, not to targets"),
        ({"images": "color_jitter: 0.4 normalize_local: true"}, "", "", "needs images of bytes"),
        ({"dataset": "mixup: 1"}, SOFTMAX, "loss_function: HINGE_LINEAR", "has a hinge loss"),
        ({}, SOFTMAX, f"{SOFTMAX} class_weight: [1, 2]", "has 3 classes but 2 class_weight fields"),
        ({}, SOFTMAX, f"{SOFTMAX} class_weight: [1, 2, -1]", "must be finite and 0 or more"),
        (
            {},
            SOFTMAX,
            f"{SOFTMAX} class_weight: [1, 2, 3] loss_function: CROSS_ENTROPY_BINARY",
            "needs 'activation: LOG",
        ),
    ],
)
def test_mistakes_are_refused(project, settings, old, new, message):
    configure(**settings)
    project.edit("net.pbtxt", old, new)
    assert message in project.train(status=1)


def test_only_gray_and_color_images_are_adjusted(project):
    project.store(images=np.zeros((ROWS, 60), np.uint8))
    project.edit("net.pbtxt", "3 preprocessing { mean: 0.5 std: 0.25 }", "2")
    configure("color_jitter: 0.4")
    assert "needs images of 1 or 3 colors, but these have 2" in project.train(status=1)


def test_float_rows_take_only_erasing_and_mixing_and_flat_rows_only_mixup(project):
    def train(images="", dataset="", status=0):
        configure(images, dataset)
        project.edit("train.pbtxt", '"images"', '"floats"')
        return project.run("train", "net.pbtxt", "train.pbtxt", status=status)

    assert "random erasing" in train("random_erasing: 0.5", MIXED)
    assert "needs images of bytes" in train("trivial_augment: true", status=1)
    flat = 'layer { name: "input" num_channels: 90 } layer { name: "output" num_channels: 3 activation: SOFTMAX }'
    header = COPYING.partition("\n")[0]
    Path("net.pbtxt").write_text(f'{header} {flat} edge {{ source: "input" dest: "output" edge_type: FC }}')
    assert "Mixing" in train(dataset="mixup: 0.2")
    assert "cutmix needs images" in train(dataset="cutmix: 1", status=1)
    assert "random_erasing needs images" in train("random_erasing: 0.5", status=1)


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_clips_frames_are_changed_alike(project, rng, device_name, is_flat):
    """A clip's two frames are equal, and the network subtracts them."""
    project.store(images=np.tile(rng.integers(256, size=(ROWS, 30), dtype=np.uint8), 2), labels=np.zeros((ROWS, 1)))
    edge = "edge_type: FC" if is_flat else "edge_type: CONVOLUTIONAL kernel_size_y: 6 kernel_size_x: 5 kernel_size_t: 2"
    Path("net.pbtxt").write_text(
        f"""{COPYING.splitlines()[0]}
        layer {{ name: "input" num_channels: 1 image_size_y: 6 image_size_x: 5 image_size_t: 2 }}
        layer {{ name: "output" num_channels: 1 loss_function: SQUARED_ERROR }}
        edge {{ source: "input" dest: "output" {edge} initialization: PRETRAINED pretrained_model: "start.h5" }}"""
    )
    with h5py.File("start.h5", "w") as file:
        file.update({"input:output:weight": np.repeat([[1.0], [-1.0]], 30, axis=0), "input:output:bias": [[0.0]]})
    configure("trivial_augment: true color_jitter: 0.5", "cutmix: 1")
    assert "TrivialAugment, color" in project.run("train", "net.pbtxt", "train.pbtxt", device=device_name)
    assert last_loss(project) < 1e-6


def test_settings_without_an_effect_are_reported(project):
    configure(dataset="mix_probability: 0.5")
    project.edit("net.pbtxt", "dropprob: 0.1", "class_weight: 2")
    printed = project.train()
    assert "mix_probability has no effect without mixup or cutmix" in printed
    assert "class_weight has no effect except on an output layer" in printed
    configure(dataset="mixup: 1")
    assert "no effect, because batch_size is 1" in project.train("--batch-size", 1)


def test_a_gpu_step_gains_only_the_augmentations_launches(project, monkeypatch):
    monkeypatch.setattr(gpu := DescribedGpu("sm_90a"), "compile", lambda kernels: {})

    def kernels():
        model = read_config(Path("net.pbtxt"), schema.Model)
        model.train_dataset.CopyFrom(read_config(Path("train.pbtxt"), schema.DatasetConfig))
        return [kernel.name for kernel in Trainer(model, gpu, options=Options(deterministic=True)).program.kernels]

    plain = kernels()
    configure(ALL, MIXED)
    added = [name for name in kernels() if name.startswith("augment")]
    assert [name for name in kernels() if name not in added] == plain and len(added) == 7
