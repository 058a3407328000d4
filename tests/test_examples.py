import gzip
import hashlib
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from project import read

import convnet
from convnet.cli import main
from convnet.support.errors import ConvnetError

ROOT = Path(__file__).resolve().parents[1]


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_demo_reaches_97_percent_and_writes_features(tmp_path, device_name):
    folder = shutil.copytree(
        ROOT / "examples" / "digits", tmp_path / "digits", ignore=shutil.ignore_patterns("*.h5", "runs")
    )
    python("prepare.py", cwd=folder)
    printed = python(
        ROOT / "run_convnet.py", "net.pbtxt", "train.pbtxt", "test.pbtxt", "--device", device_name, cwd=folder
    )
    flags = "--weights", "runs", "--feature-config", "features.pbtxt", "--device", device_name
    python(ROOT / "extract_features.py", "net.pbtxt", *flags, cwd=folder)
    features = read(folder / "features.h5")
    accuracy = np.mean(features["output"].argmax(1) == read(folder / "digits.h5")["test_labels"])
    assert features["hidden"].shape == (360, 128)
    assert accuracy >= 0.97
    assert float(re.findall(r"valid .* accuracy ([\d.]+)%", printed)[-1]) == pytest.approx(100 * accuracy, abs=0.3)


def test_the_character_example_trains_and_samples_as_its_comment_says(tmp_path, device_name):
    shutil.copy(ROOT / "examples" / "text" / "char-lstm.pbtxt", tmp_path)
    (tmp_path / "book.txt").write_text(text := "Once upon a time. " * 60)
    flags = "--max-iter", "2", "--batch-size", "4", "--device", device_name
    assert " valid  loss " in python(ROOT / "run_convnet.py", "char-lstm.pbtxt", "book.txt", *flags, cwd=tmp_path)
    drawn = python("-m", "convnet", "sample", "char-lstm.pbtxt", "--prompt", "Once", *flags[-2:], cwd=tmp_path)
    assert drawn.startswith("Once") and len(drawn) == 505 and set(drawn[:-1]) <= set(text)


def test_the_unet_is_what_its_script_writes_and_learns_to_find_discs(tmp_path, monkeypatch, device_name):
    for script in ("build.py", "prepare.py"):
        python(shutil.copy(ROOT / "examples" / "unet" / script, tmp_path))
    monkeypatch.chdir(tmp_path)
    assert Path("unet.pbtxt").read_text() == (ROOT / "examples" / "unet" / "unet.pbtxt").read_text(), "run build.py"
    assert main(["train", "unet.pbtxt", "--max-iter", "500", "--device", device_name]) == 0
    data = read("shapes.h5")
    found, discs = convnet.load("unet.pbtxt", device=device_name).predict(data["test"]) > 0.5, data["test_masks"] > 0
    assert np.sum(found & discs) / np.sum(found | discs) > 0.65  # Marking the squares too would give about 0.45.


@pytest.fixture
def prepare():
    specification = importlib.util.spec_from_file_location("prepare", ROOT / "examples" / "mnist" / "prepare.py")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@pytest.fixture
def idx_folder(tmp_path, prepare, rng):
    """Writes four IDX files in which class k has a bright k-th band."""
    folder = tmp_path / "idx"
    folder.mkdir()
    for images_name, labels_name, count in ((*prepare.NAMES[:2], 600), (*prepare.NAMES[2:], 100)):
        labels = rng.integers(10, size=count)
        images = rng.integers(50, size=(count, 28, 28)) + 200 * (
            np.arange(28)[:, None] // 2 - 4 == labels[:, None, None]
        )
        for name, values in ((images_name, images), (labels_name, labels)):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            (folder / f"{name}.gz").write_bytes(gzip.compress(header + values.astype(np.uint8).tobytes(), 1))
    return folder


def test_idx_files_are_converted_whether_gzipped_or_not(prepare, idx_folder, tmp_path):
    packed = idx_folder / "t10k-images-idx3-ubyte.gz"
    unpacked, data = idx_folder / "t10k-images.idx3-ubyte", gzip.decompress(packed.read_bytes())
    unpacked.write_bytes(data)
    packed.unlink()
    prepare.convert(idx_folder, tmp_path / "mnist.h5")
    datasets = read(tmp_path / "mnist.h5")
    np.testing.assert_allclose(datasets["test"].ravel() * 255, list(data[16:]), atol=1e-4)
    np.testing.assert_array_equal(np.concatenate([datasets["train"], datasets["validation"]]), datasets["train_full"])
    assert datasets["validation_labels"].shape == (100, 1)
    unpacked.write_bytes(data[:-1])
    with pytest.raises(ConvnetError, match="truncated"):
        prepare.convert(idx_folder, tmp_path / "mnist.h5")


def test_a_download_is_kept_only_if_its_checksum_is_right(prepare, idx_folder, tmp_path):
    md5s = [hashlib.md5((idx_folder / f"{name}.gz").read_bytes()).hexdigest() for name in prepare.NAMES]
    with pytest.raises(ConvnetError, match="checksum"):
        prepare.download(prepare.Download(idx_folder.as_uri(), (*md5s[:3], "0" * 32)), tmp_path / "got")
    assert len(list((tmp_path / "got").iterdir())) == 3
    prepare.download(prepare.Download(idx_folder.as_uri(), md5s), tmp_path / "got")
    assert len(list((tmp_path / "got").iterdir())) == 4


@pytest.mark.parametrize("example", ["mnist-conv", "mnist-ff"])
def test_toronto_convnets_examples_train_unchanged(
    shared, prepare, idx_folder, tmp_path, monkeypatch, device_name, example
):
    prepare.convert(idx_folder, tmp_path / "data" / "mnist.h5")
    (tmp_path / example).mkdir()
    monkeypatch.chdir(tmp_path / example)
    configs = [
        str(shared / "golden" / "convnet-examples" / example / f"{name}.pbtxt")
        for name in ("net", "train_data", "val_data")
    ]
    assert main(["train", *configs, "--max-iter", "100", "--device", device_name]) == 0
    Path("features.pbtxt").write_text(
        (ROOT / "examples/mnist/features.pbtxt")
        .read_text()
        .replace('"pool2"', '"input"')
        .replace("mnist.h5", "../data/mnist.h5")
    )
    assert (
        main(
            [
                "extract",
                configs[0],
                "--weights",
                "checkpoint_dir",
                "--feature-config",
                "features.pbtxt",
                "--device",
                device_name,
            ]
        )
        == 0
    )
    assert np.mean(read("features.h5")["output"].argmax(1) == read("../data/mnist.h5")["test_labels"].ravel()) > 0.5


def test_imagenets_script_keeps_images_and_labels_together(tmp_path):
    shades = {"train": {"ant": range(10, 14), "bee": range(20, 23)}, "valid": {"bee": [25]}}
    for split, classes in shades.items():
        for name, values in classes.items():
            (folder := tmp_path / split / name).mkdir(parents=True)
            (folder / "empty.jpg").touch()
            for value in values:
                Image.new("RGB", (9, 5), (value, 0, 200)).save(folder / f"{value}.png")
    python(ROOT / "examples" / "imagenet" / "prepare.py", "train", "valid", "--output", "out.h5", cwd=tmp_path)
    data = read(tmp_path / "out.h5")
    assert list(data["classes"]) == [b"ant", b"bee"]
    assert sorted(data["train"][:, 0, 9, 9]) == [10, 11, 12, 13, 20, 21, 22]
    for split in ("train", "validation"):
        np.testing.assert_array_equal(data[split][:, 0, 9, 9] // 10 - 1, data[f"{split}_labels"])
    np.testing.assert_allclose(data["pixel_mean"], [109 / 7, 0, 200])


def test_the_fine_tuning_script_lays_out_class_folders_and_keeps_earlier_ones(tmp_path, rng):
    rows = rng.integers(256, size=(20, 3073), dtype=np.uint8)
    rows[:, 0] = np.arange(20) % 10
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        (tmp_path / f"{name}.bin").write_bytes(rows.tobytes())
    command = ROOT / "examples" / "fine-tune" / "prepare.py", tmp_path, "--per-class=3", f"--output={tmp_path}/out"
    assert re.match("Wrote 30 images .* and 20 ", python(*command))
    second_cat = np.asarray(Image.open(tmp_path / "out" / "train" / "cat" / "0001.png"))
    np.testing.assert_array_equal(second_cat.transpose(2, 0, 1).ravel(), rows[13, 1:])
    with pytest.raises(subprocess.CalledProcessError):
        python(*command)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["test", "train"]


def test_the_rbm_learns_alike_with_and_without_capture(tmp_path, device_name, monkeypatch):
    monkeypatch.setenv("CUDAMAT_DEVICE", device_name)
    shutil.copy(ROOT / "examples" / "digits" / "prepare.py", tmp_path)
    python("prepare.py", cwd=tmp_path)
    command = ROOT / "examples" / "rbm" / "rbm.py", tmp_path / "digits.h5", "--hiddens=40", "--batch-size=10"
    captured, plain = (
        [float(error) for error in re.findall(r"error (\S+)", python(*command, *flags))]
        for flags in ([], ["--no-capture"])
    )
    assert captured == pytest.approx(plain, rel=0.02)
    assert captured[-1] < 0.5 * captured[0]
