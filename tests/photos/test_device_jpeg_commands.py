"""Tests that extraction, prediction and training give the same results whichever decoder reads their files."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from jpeg_kit import by_pillow, random_file, scene
from PIL import Image, features
from project import assert_same, read, without_record

import convnet
from convnet.data.device.rows import DeviceRows
from convnet.data.images.device_jpeg import choice, worker
from convnet.data.images.preprocessing import transform_for
from convnet.formats import checkpoint
from convnet.inference.image_batches import ImageBatches
from convnet.training.validation import Validation
from cudamat.runtime.errors import OutOfMemoryError

pytestmark = pytest.mark.skipif(not features.check_feature("libjpeg_turbo"), reason="needs Pillow with libjpeg-turbo")

MODEL = """\
name: "net" seed: 3 max_iter: 24 print_after: 8 validate_after: 8 checkpoint_dir: "runs"
default_weight_optimizer { epsilon: 0.01 } default_bias_optimizer { epsilon: 0.01 }
layer { name: "input" num_channels: 3 image_size_y: 6 image_size_x: 8 preprocessing { resize: 7 mean: 0.5 std: 0.25 } }
layer { name: "output" num_channels: 3 activation: SOFTMAX }
edge { source: "input" dest: "output" edge_type: FC }
"""
FILES_PER_CLASS = 30
BAD = "images/b/10.jpg"


@pytest.fixture(autouse=True)
def images(project, rng):
    """Writes JPEG files, of which some are progressive and one is cut short, and some PNG files."""
    Path("net.pbtxt").write_text(MODEL)
    for name in "abc":
        os.makedirs(f"images/{name}")
        for number in range(FILES_PER_CLASS):
            file = random_file(rng, 70) if number % 9 else by_pillow(scene(rng, 20, 30), progressive=True)
            Path(f"images/{name}/{number}.jpg").write_bytes(file)
        Image.fromarray(scene(rng, 20, 30)).save(f"images/{name}/15.png")
    Path(BAD).write_bytes(by_pillow(scene(rng, 60, 60), quality=95)[:-300] + b"\xff\xd9")


@pytest.fixture
def with_each_decoder(monkeypatch):
    """Returns a function that gives the result of `run` with each decoder, and the paths that the device read."""
    usual, paths = worker.native.Reader, []

    class Reader(usual):
        def read(self, wanted, out):
            paths.extend(wanted)
            return super().read(wanted, out)

    monkeypatch.setattr(worker.native, "Reader", Reader)

    def both(run):
        monkeypatch.setenv("CONVNET_DECODER", "cpu")
        expected = run()
        assert not paths
        monkeypatch.setenv("CONVNET_DECODER", "device")
        actual = run()
        assert paths
        return actual, expected, paths

    return both


@pytest.mark.parametrize("flags", [(), ("--ten-crop",), ("--batch-size", 1)])
def test_extraction_skips_the_same_images(project, device_name, with_each_decoder, flags):
    def extract():
        options = "--random-weights", "--layers", "input,output", "--output", "out.h5", "--skip-bad", *flags
        project.run("extract", "net.pbtxt", "images", *options, device=device_name)
        with h5py.File("out.h5") as file:
            return {name: file[name][()].tolist() for name in file}

    actual, expected, _ = with_each_decoder(extract)
    assert actual == expected and actual["skipped"] == [BAD.encode()]


@pytest.mark.parametrize("command", [("predict", "--random-weights"), ("train",)])
def test_a_bad_file_gets_the_same_error(project, device_name, with_each_decoder, command):
    def last_line():
        return project.run(command[0], "net.pbtxt", "images", *command[1:], device=device_name, status=1).splitlines()[
            -1
        ]

    actual, expected, _ = with_each_decoder(last_line)
    assert actual == expected and f"{BAD}: it is damaged" in actual


def test_python_takes_paths_beside_pillow_images(device_name, with_each_decoder):
    net = convnet.load("net.pbtxt", device=device_name, random_weights=True)
    mixed = ["images/c", Image.open("images/a/1.jpg")]
    actual, expected, _ = with_each_decoder(lambda: np.concatenate([net.predict("images/a"), net.predict(mixed)]))
    np.testing.assert_array_equal(actual, expected)


def test_training_gives_the_same_weights_and_caches_the_files(project, device_name, with_each_decoder):
    def train():
        flags = "--skip-bad", "--deterministic", "--batch-size", 31
        printed = project.run("train", "net.pbtxt", "images", "images", *flags, device=device_name)
        weights = without_record(read(project.newest()))
        os.rename("runs", f"runs_{os.environ['CONVNET_DECODER']}")
        return weights, [line.split("valid")[1].split("%")[0] for line in printed.splitlines() if " valid " in line]

    (weights, scores), (expected, expected_scores), paths = with_each_decoder(train)
    assert_same(weights, expected)
    assert scores == expected_scores and len(scores) == 3
    uncached, cached = (sum(path.endswith(name) for path in paths) for name in ("a/15.png", "a/1.jpg"))
    assert cached <= uncached - 3


@pytest.mark.parametrize(
    ("name", "count", "has_room", "on_gpu"),
    [
        ("1.jpg", 128, True, True),
        ("1.jpg", 127, True, False),
        ("1.jpg", 128, False, False),
        ("15.png", 128, True, False),
    ],
)
def test_by_default_a_gpu_with_room_decodes_many_jpeg_files(device, monkeypatch, name, count, has_room, on_gpu):
    monkeypatch.delenv("CONVNET_DECODER", raising=False)
    layer = convnet.load("net.pbtxt", device="cpu", random_weights=True)._runner.network.inputs[0]
    paths, transform = [f"images/a/{name}"] * count, transform_for(layer, layer.config.preprocessing)
    gpu = SimpleNamespace(is_gpu=True, pool=device.pool, free_bytes=lambda: (4 << 30) if has_room else (1 << 30))
    assert (choice.suits_device(transform, paths, gpu.is_gpu) and choice.can_decode(gpu, transform)) == on_gpu
    monkeypatch.setattr(choice, "MAX_WORKER_FRACTION", choice.MAX_WORKER_FRACTION * has_room)
    batches = ImageBatches(paths, layer, 8, False, device_name="cuda" if device.is_gpu else "cpu")
    with contextlib.closing(batches):
        assert isinstance(next(iter(batches)).pixels, DeviceRows) == (device.is_gpu and on_gpu)


def test_running_out_of_memory_in_a_validation_saves_the_run(project, monkeypatch):
    def fail(*_):
        raise OutOfMemoryError("Out of memory.")

    monkeypatch.setattr(Validation, "run", fail)
    project.run("train", "net.pbtxt", "images", "images", "--skip-bad", status=1)
    assert checkpoint.position_in(project.newest()).iteration > 0


def test_an_unknown_decoder_is_refused(project, monkeypatch):
    monkeypatch.setenv("CONVNET_DECODER", "nvjpeg")
    assert "set it to cpu or device" in project.run("predict", "net.pbtxt", "images", "--random-weights", status=1)
