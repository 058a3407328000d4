"""Runs Toronto ConvNet's example configs on stand-in data. Only the paths of their data are changed."""

import os
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from installed import run_script
from PIL import Image
from project import read

from convnet.formats import checkpoint
from convnet.formats.initialization import initialize
from convnet.inference.opening import open_network
from convnet.ir.weights import Weights

CLS_NET = "CLS_net_20140621074703"
MNIST_ROWS = {"train": 200, "train_full": 300, "validation": 100, "test": 130}
IS_ASKED_FOR = bool(os.environ.get("CONVNET_SLOW_TESTS"))


@pytest.fixture
def enter(shared, tmp_path, monkeypatch, device_name):
    """Goes into a copy of an example's folder. Its authors' absolute paths lead there too."""

    def enter(example):
        (tmp_path / example).mkdir()
        monkeypatch.chdir(tmp_path / example)
        for path in (shared / "golden" / "convnet-examples" / example).iterdir():
            shutil.copyfile(path, path.name)
        for path in Path().glob("*.pbtxt"):
            path.write_text(re.sub(r'"/[^"]*/', '"', path.read_text()))

    monkeypatch.setenv("CUDAMAT_DEVICE", device_name)
    return enter


def run(tool, *flags):
    assert run_script(tool, "--board=0", *flags) == 0


def assert_probabilities(values, shape):
    assert values.shape == shape
    np.testing.assert_allclose(values.sum(axis=1), 1, rtol=1e-4)


@pytest.mark.parametrize("example", ["mnist-ff", "mnist-conv"])
def test_mnist(enter, example, rng, capsys):
    enter(example)
    Path("../data").mkdir()
    with h5py.File("../data/mnist.h5", "w") as file:
        for name, rows in MNIST_ROWS.items():
            file[name], file[f"{name}_labels"] = rng.random((rows, 784), np.float32), rng.integers(10, size=rows)
    for train, valid in (("train_data", "val_data"), ("train_plus_val_data", "test_data")):
        run("train_convnet", "--model=net.pbtxt", f"--train={train}.pbtxt", f"--val={valid}.pbtxt", "--max-iter=1")
    trained = max(Path("checkpoint_dir").glob("*.pbtxt"))
    assert read(trained.with_suffix(".h5"))["__current_iter__"] == 1

    extraction = "extract_representation", f"--model={trained}", "--feature-config=feature_config.pbtxt"
    if example == "mnist-conv":  # Its feature config is the other network's, so Toronto ConvNet fails too.
        assert run_script(*extraction) == 1
        assert "no layer 'hidden2'. Did you mean 'hidden2_conv'" in capsys.readouterr().err
        Path("feature_config.pbtxt").write_text(Path("feature_config.pbtxt").read_text().replace("n2", "n2_maxpool"))
    run(*extraction)
    assert_probabilities(read("output.h5")["output"], (130, 10))


@pytest.fixture
def photos(enter, rng):
    enter("imagenet")
    for name, shape in (("wide.jpg", (260, 330, 3)), ("small.png", (120, 90, 3))):
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(name)
    Path("test_images.txt").write_text("wide.jpg\nsmall.png\n")


@pytest.fixture
def imagenet(photos, device, rng):
    """Writes the data, and the checkpoint that the network's timestamp names."""
    if not (device.is_gpu or IS_ASKED_FOR):
        pytest.skip("slow on a CPU; set CONVNET_SLOW_TESTS=1")
    for part, rows in (("train", 256), ("valid", 128)):
        with h5py.File(f"imagenet_{part}.h5", "w") as file:
            file["data"] = rng.integers(256, size=(rows, 3 * 256 * 256), dtype=np.uint8)
        np.savetxt(f"{part}_classids.txt", rng.integers(1000, size=rows), "%d")
    network = open_network(f"{CLS_NET}.pbtxt", None, None)
    initialize(weights := Weights(network.parameters), network.model)
    with h5py.File(f"{CLS_NET}.h5", "w") as file:
        checkpoint.write_weights(file, weights)
    yield
    for path in Path().glob("*.h5"):  # They take over a gigabyte.
        path.unlink()


def test_imagenet_images(photos):
    Path("input.pbtxt").write_text('name: "input" num_channels: 3 image_size_y: 224 image_size_x: 224')
    assert run_script("test_data_handler", 0, "test_images.pbtxt", "input.pbtxt") == 0
    assert np.asarray(Image.open("test_images_cases.png")).shape == (226, 2 * 226, 3)


def test_imagenet(imagenet):
    for config, output in (("feature_config", "output.h5"), ("feature_config_avg10", "output_avg10.h5")):
        run("extract_representation", f"--model={CLS_NET}.pbtxt", f"--feature-config={config}.pbtxt")
        assert_probabilities(read(output)["output"], (2, 1000))
        assert read(output)["hidden7"].shape == (2, 4096)
    assert not np.array_equal(read("output.h5")["hidden7"], read("output_avg10.h5")["hidden7"])

    run("train_convnet", f"--model={CLS_NET}.pbtxt", "--train=CLS_train.pbtxt", "--val=CLS_valid.pbtxt", "--max-iter=2")
    with h5py.File(f"{CLS_NET}.h5") as before, h5py.File(max(Path().glob("CLS_net_*.h5"))) as after:
        assert after.attrs["__current_iter__"] == 2
        moves = after["input:hidden1_conv:weight"][()] - before["input:hidden1_conv:weight"][()]
        assert 0 < abs(moves).max() < 0.1
