"""Tests Toronto ConvNet's commands, with their flags."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from installed import ROOT, SCRIPTS, run_script
from PIL import Image
from project import IMAGES, LABELS, ROWS, assert_same, read

import convnet
from convnet.cli.toronto_arguments import TOOLS
from convnet.toronto import boards, compute_mean
from convnet.toronto.standalone_layer import StandaloneLayer

TRAIN = "--model=net.pbtxt", "--train=train.pbtxt", "--val=valid.pbtxt", "--max-iter=3"
LAYER = 'name: "input" num_channels: 2 image_size_y: 6 image_size_x: 5 dropprob: 0.5'


@pytest.fixture
def tool(project, capsys, monkeypatch):
    """Runs an installed command, and returns all that it printed."""

    def run(*words, status=0):
        actual, printed = run_script(*words), "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    monkeypatch.setenv("CUDAMAT_DEVICE", "cpu")
    Path("layer.pbtxt").write_text(LAYER)
    return run


def weights(path):
    return {name: values for name, values in read(path).items() if name.endswith((":weight", ":bias"))}


@pytest.mark.parametrize("name", sorted(SCRIPTS.keys() - {"convnet"}))
def test_each_tool_is_a_script_and_a_subcommand(name, capsys):
    assert {name.removesuffix(".py") for name in SCRIPTS} == {*TOOLS, "convnet"}
    helps = []
    for words in ([name], ["convnet", name], ["convnet", name.removesuffix(".py").replace("_", "-")]):
        with pytest.raises(SystemExit, match="0"):
            run_script(*words, "--help")
        helps.append(capsys.readouterr().out.partition("\n\n")[2])
    assert helps[0] == helps[1] == helps[2] != ""


def test_help_imports_nothing_heavy():
    program = "import sys, convnet.cli; print({'numpy', 'h5py', 'google'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "set()\n"


def test_every_spelling_trains_alike(project, tool):
    project.train("--max-iter", 3)
    expected = weights(project.newest())
    for words in (
        ["train_convnet", "--board=0", *TRAIN],
        ["train_convnet", "-b=1", "-m=net.pbtxt", "-t=train.pbtxt", "-v=valid.pbtxt", "--max-iter", 3],
        ["train_convnet_cpu", "--model", "net.pbtxt", "-t", "train.pbtxt", "--max-iter", 3, "--deterministic"],
        ["train_convnet_data_parallel", "--board=0", *TRAIN],
        ["convnet", "train-convnet", *TRAIN, "--val=", "--board="],
        ["run_convnet.py", "net.pbtxt", "train.pbtxt", "--max-iter", 3],
    ):
        before = project.newest()
        tool(*words)
        assert project.newest() != before
        assert_same(weights(project.newest()), expected)
    assert "Resuming from step 3" in tool("train_convnet", *TRAIN, "--max-iter=4", "--resume")


def test_boards(tool, monkeypatch):
    printed = tool("train_convnet", "--board=21", *TRAIN)
    assert printed.count("on the CPU instead of board 2") == printed.count("gpu_id") == 1
    with pytest.raises(SystemExit, match="2"):
        tool("train_convnet", "--board=-1", *TRAIN)
    monkeypatch.setattr(boards, "may_use_gpus", lambda: True)
    monkeypatch.setattr(boards, "gpu_count", lambda: 2)
    assert [boards.device_for("10", None), boards.device_for("1", "cpu")] == ["cuda:1", "cpu"]
    assert "no board 2: this machine has 2 GPU(s)" in tool("train_convnet", "--board=2", *TRAIN, status=1)


def test_data_parallel_training_takes_the_gradient_that_the_ranks_would_average(project, tool, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    assert not tool("train_convnet_data_parallel", "--board=012", *TRAIN) and not Path("runs").exists()
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    for setting, batch_size in (("randomize_gpu: true", 24), ("randomize_gpu: true chunk_size: 17", 16), ("", 8)):
        Path("train.pbtxt").write_text(f"{IMAGES}{LABELS} batch_size: 8 {setting}")
        assert "the work of the 3 boards" in tool("train_convnet_data_parallel", "--board=012", *TRAIN)
        parallel = weights(project.newest())
        project.train("--max-iter", 3, "--batch-size", batch_size)
        assert_same(parallel, weights(project.newest()))


@pytest.fixture
def photos(project, rng):
    """Writes a folder of images, and a data config without a batch size."""
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3")
    for number in range(24):
        (folder := Path("photos", f"class {number % 3}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(6, 5, 3), dtype=np.uint8)).save(folder / f"{number}.png")
    stream = 'data_config {{ layer_name: "{}" data_type: PHOTOS file_pattern: "photos" }} '
    Path("photos.pbtxt").write_text(f"{stream.format('input')}{stream.format('output')} randomize_gpu: true")


@pytest.mark.parametrize("data", ["photos", "photos.pbtxt"])
def test_data_parallel_training_on_one_device_takes_images_as_train_convnet_does(project, tool, photos, data):
    flags = "--model=net.pbtxt", f"--train={data}", "--max-iter=2"
    assert "with the batch size of one" in tool("train_convnet_data_parallel", "--board=01", *flags)
    parallel = weights(project.newest())
    tool("train_convnet", *flags)
    assert_same(parallel, weights(project.newest()))


def test_no_tool_writes_over_an_image_that_it_reads(tool, photos):
    Path("layer.pbtxt").write_text(LAYER.replace("num_channels: 2", "num_channels: 3"))
    photo = "--output=photos/class 1/1.png"
    assert "also an input" in tool("test_data_handler", 0, "photos.pbtxt", "layer.pbtxt", photo, status=1)
    assert "also an input" in tool("compute_mean", "--data=photos.pbtxt", "--layer=layer.pbtxt", photo, status=1)


def test_the_older_extraction_reads_paths_and_writes_text(project, tool, monkeypatch, rng):
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3")
    project.store(images=rng.standard_normal((ROWS, 90)), pixel_mean=[100, 120, 90], pixel_std=[50, 60, 70])
    project.train()
    pixels = rng.integers(256, size=(11, 6, 9, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"photo {number}.png")
    flags = "--model=net.pbtxt", f"--parameters={project.newest()}", "--mean=data.h5", "--output=out"

    def extract(text, *words, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return tool("extract_representation_cpu", *flags, *words, **options)

    extract("\n".join(f"photo {number}.png" for number in range(11)), "--layer=input,output")
    crops = ((pixels[:, :, 2:7] - [100.0, 120, 90]) / [50, 60, 70]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(np.loadtxt("out/input.txt"), crops.reshape(11, -1), atol=1e-6)
    expected = convnet.load("net.pbtxt", project.newest(), "cpu").predict(crops)
    np.testing.assert_allclose(np.loadtxt("out/output.txt"), expected, atol=1e-5)
    assert "standard input, line 2" in extract("photo 0.png\nlost.png", "--layer=output", status=1)
    assert "or else --layer too" in extract("", status=1)
    assert "leave out one" in extract("", "--feature-config=features.pbtxt", status=1)


@pytest.mark.parametrize(("frames", "offset", "rows"), [(1, 0, ROWS), (1, 1e5, 40), (3, 2, ROWS)])
def test_compute_mean(project, tool, device_name, monkeypatch, rng, frames, offset, rows):
    mixed = np.einsum("cd,ntdp->ntcp", [[1, 0.2], [2, -3]], rng.standard_normal((ROWS, frames, 2, 30 // frames)))
    images = (mixed + rng.standard_normal(mixed.shape[1:]) + offset).astype(np.float32)
    project.store(images=images.reshape(ROWS, -1))
    Path("layer.pbtxt").write_text(LAYER.replace("y: 6", f"y: {6 // frames} image_size_t: {frames}"))
    monkeypatch.setattr(compute_mean, "BATCH_VALUES", 7 * 60)
    monkeypatch.setenv("CUDAMAT_DEVICE", device_name)
    project.edit("train.pbtxt", "batch_size", f"drop_last: {rows < ROWS} batch_size")
    assert f"of {rows} samples" in tool("compute_mean", "-b=0", "-d=train.pbtxt", "-l=layer.pbtxt", "-o=mean.h5")
    whole = images[:rows].astype(float)
    channels = np.moveaxis(whole, 2, 0).reshape(2, -1)
    expected = {
        "mean": whole.mean(axis=0).reshape(1, -1),
        "std": whole.std(axis=0).reshape(1, -1),
        "pixel_mean": channels.mean(axis=1)[None],
        "pixel_std": channels.std(axis=1)[None],
        "pixel_cov": np.corrcoef(channels),
        "S": np.linalg.eigvalsh(np.corrcoef(channels))[::-1],
    }
    ours = read("mean.h5")
    for name, values in expected.items():
        assert (ours[name].shape, ours[name].dtype) == (values.shape, np.float32)
        np.testing.assert_allclose(ours[name], values.astype(np.float32), 1e-6, 1e-7, False, name)
    np.testing.assert_allclose(ours["U"] * ours["S"] @ ours["U"].T, expected["pixel_cov"], atol=1e-6)


def test_compute_means_file_normalizes_and_drives_pca_noise(project, tool):
    tool("compute_mean", "--data=train.pbtxt", "--layer=layer.pbtxt", "--output=mean.h5")
    project.edit("train.pbtxt", '"images"', '"images" pixelwise_normalize: true mean_file: "mean.h5"')
    with (standalone := StandaloneLayer(Path("layer.pbtxt"), Path("train.pbtxt"))).passes("cpu") as passes:
        channels = np.vstack([rows for (rows,) in passes]).reshape(ROWS, standalone.layer.shape.channels, -1)
    np.testing.assert_allclose([channels.mean(axis=(0, 2)), channels.std(axis=(0, 2))], [[0, 0], [1, 1]], atol=1e-6)
    project.edit("train.pbtxt", '"images"', '"images" pca_noise_stddev: 1')
    with StandaloneLayer(Path("layer.pbtxt"), Path("train.pbtxt")).passes("cpu") as passes:
        assert np.vstack([rows for (rows,) in passes]).std() > 1.1


def test_compute_mean_takes_the_config_that_names_its_output(project, tool):
    flags = "compute_mean", "--data=train.pbtxt", "--layer=layer.pbtxt"
    tool(*flags, "--output=plain.h5")
    normalizing = '"images" pixelwise_normalize: true mean_file: "mean.h5" pca_noise_stddev: 1'
    project.edit("train.pbtxt", '"images"', normalizing)
    for _ in range(2):
        tool(*flags, "--output=mean.h5")
        assert_same(read("mean.h5"), read("plain.h5"))


def test_compute_mean_for_normalize_covers_images_that_are_cropped(project, tool, rng):
    images = rng.standard_normal((ROWS, 2 * 9 * 7)).astype(np.float32)
    project.store(images=images)
    stream = '"images" image_size_y: 9 image_size_x: 7 num_colors: 2 normalize: true mean_file: "mean.h5"'
    project.edit("train.pbtxt", '"images"', f"{stream} gpu_image_size_y: 6 gpu_image_size_x: 5 can_translate: true")
    tool("compute_mean", "--data=train.pbtxt", "--layer=layer.pbtxt", "--output=mean.h5")
    np.testing.assert_allclose(read("mean.h5")["mean"], images.mean(axis=0, keepdims=True), atol=1e-6)
    project.run("train", "net.pbtxt", "train.pbtxt", "--max-iter", 1)


def test_no_tool_runs_random_or_mismatched_weights_unasked(project, tool):
    extraction = "extract_representation", "-m=net.pbtxt", "-f=features.pbtxt"
    assert "would have random weights" in tool(*extraction, status=1)
    tool(*extraction, "--random-weights")
    project.train("--max-iter", 2)
    for flags in ([], ["--weights", project.newest()]):
        assert f"from {project.newest()}" in tool(*extraction, *flags)
    project.edit(saved := project.newest(".pbtxt"), "RECTIFIED_LINEAR", "LOGISTIC")
    project.store(pixel_mean=[0, 0], pixel_std=[1, 1])
    older_form = f"--parameters={project.newest()}", "--mean=data.h5", "--output=out", "--layer=output"
    for words in (
        ["extract_representation", f"-m={saved}", "-f=features.pbtxt"],
        ["extract_representation_cpu", f"--model={saved}", *older_form],
        ["run_grad_check", 0, saved, "out.h5"],
        ["run_convnet.py", saved, project.newest(), "data.h5"],
    ):
        assert "activation is LOGISTIC, but was RECTIFIED_LINEAR" in tool(*words, status=1)


def test_compute_means_mistakes(project, tool):
    flags = "compute_mean", "--data=train.pbtxt", "--layer=layer.pbtxt"
    assert "also an input" in tool(*flags, "--output=data.h5", status=1)
    project.edit("layer.pbtxt", "x: 5", "x: 7")
    assert "has 60 values per row" in tool(*flags, "--output=mean.h5", status=1)
    project.edit("layer.pbtxt", '"input"', '"inputs"')
    assert "no data_config for 'inputs'. Did you mean 'input'" in tool(*flags, "--output=mean.h5", status=1)


def test_the_data_handlers_samples_are_drawn(project, tool, rng):
    images = rng.integers(256, size=(ROWS, 3, 4, 6), dtype=np.uint8)
    project.store(images=images.reshape(ROWS, -1))
    Path("layer.pbtxt").write_text('name: "input" num_channels: 3')
    project.edit("train.pbtxt", '"images"', '"images" image_size: 4 image_size_x: 6')
    assert "first 43, in train_cases.png" in tool("test_data_handler", 0, "train.pbtxt", "layer.pbtxt")
    sheet = np.asarray(Image.open("train_cases.png"))
    np.testing.assert_array_equal(sheet[:32:8, 50:98:8], images[1].transpose(1, 2, 0))
    np.testing.assert_array_equal(sheet[34:66:8, :48:8], images[sheet.shape[1] // 50].transpose(1, 2, 0))


def test_show_results(tool, rng):
    scores = rng.random((3, 12))
    np.savetxt("scores.txt", scores)
    with h5py.File("scores.h5", "w") as file:
        file["output"] = scores
    assert f"class {scores[0].argmax()}\n" in tool("show_results.py", "scores.h5")
    Path("class_names_CLS.txt").write_text("".join(f"kind {number}, or so\n" for number in range(12)))
    lines = tool("show_results.py", "scores.txt").splitlines()
    assert lines == tool("show_results.py", "scores.h5").splitlines() and len(lines) == 33
    assert lines[22:] == ["row 2", *(f"    {scores[2, n]:.5f}  kind {n}, or so" for n in scores[2].argsort()[:1:-1])]
    Path("class_names_CLS.txt").write_text("café\n" * 12, "utf-8")
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as terminal:
        tool("show_results.py", "scores.txt")
    assert b"caf\\xe9" in terminal.buffer.getvalue()
    Path("class_names_CLS.txt").write_text("cat\ndog\n")
    assert "has 2 names" in tool("show_results.py", "scores.txt", status=1)


def test_run_convnet_keeps_its_old_meaning(project, tool):
    project.train()
    project.store(pixel_mean=[1, 2], pixel_std=[3, 4])
    os.rename(project.newest(), "params")
    printed = tool("convnet", "run_convnet", "net.pbtxt", "params", "data.h5")
    assert printed.startswith("input (128, 60)\nconv (128, 48)\npool (128, 24)\noutput (128, 3)\n[[")
    command = [sys.executable, ROOT / "run_convnet.py", "net.pbtxt", "params", "data.h5"]
    assert subprocess.check_output(command, text=True) == printed
    assert "no file 'lost.h5'" in tool("run_convnet.py", "net.pbtxt", "lost.h5", "data.h5", status=1)
