"""Compares the numbers and pictures of `convnet report` with NumPy's, and checks what it says about missing files."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from pages import pixels, read_page, report, section, text
from PIL import Image
from project import ROWS, read

from convnet.cli import main
from convnet.reports import probe, run_report
from convnet.reports.logs import read_logs


def forward(project):
    """Returns the convolution's activations and the output's logits, in float64."""
    saved = {name: np.float64(values) for name, values in read(project.newest()).items()}
    windows = sliding_window_view(project.images.reshape(-1, 2, 6, 5), (3, 3), (2, 3))
    sums = np.einsum("ncyxij,cijf->nfyx", windows, saved["input:conv:weight"].reshape(2, 3, 3, 4))
    conv = np.maximum(sums + saved["input:conv:bias"].reshape(4, 1, 1), 0)
    pool = sliding_window_view(conv, (2, 2), (2, 3)).max(axis=(4, 5)).reshape(len(conv), -1)
    return conv, pool @ saved["pool:output:weight"] + saved["pool:output:bias"].ravel()


def cards(page):
    return list(section(page, "Worst mistakes").iter("figure"))


def row_of(card):
    return int(re.search(r"row (\d+)", text(card))[1])


def assert_shows(image, planes, low=None, high=None, color=0):
    """Asserts that an image shows the planes side by side, one pixel apart."""
    low, high = (planes.min(), planes.max()) if low is None else (low, high)
    for index, plane in enumerate(planes):
        shown = pixels(image)[:, index * (plane.shape[1] + 1) :, color][:, : plane.shape[1]]
        np.testing.assert_allclose(shown, 255 * (plane - low) / (high - low), atol=0.51)


def test_mistakes_filters_and_activations_are_the_networks_own(project, device_name, monkeypatch):
    project.edit("net.pbtxt", "SOFTMAX", 'SOFTMAX class_name: ["ant", "bee", "cat"]')
    project.edit("net.pbtxt", 'name: "conv"', 'name: "conv" display: true')
    project.train("--max-iter", 3)  # After more steps, the probabilities round to 1.
    project.store(labels=(labels := (project.labels + np.arange(ROWS)) % 3))
    for name, value in {"CPU_BATCH": 10, "GPU_BATCH": 10, "STRETCH_SAMPLES": 10, "STRETCH_BYTES": 1}.items():
        monkeypatch.setattr(probe, name, value)
    page, (conv, sums) = report(device=device_name), forward(project)

    probabilities = np.exp(sums) / np.exp(sums).sum(axis=1, keepdims=True)
    wrong = [row for row in np.argsort(-probabilities.max(axis=1)) if probabilities[row].argmax() != labels[row]]
    assert len(wrong) > 24 and [row_of(card) for card in cards(page)] == wrong[:24]
    assert f"all {ROWS} validation samples" in text(page) and f"Wrong answers: {len(wrong)} " in text(page)
    for card in cards(page):
        row, names = row_of(card), ["ant", "bee", "cat"]
        predicted, probability, true = re.search(r"predicted (\w+) (.*?)%true (\w+)", text(card)).groups()
        assert (predicted, true) == (names[probabilities[row].argmax()], names[labels[row]])
        assert float(probability) == pytest.approx(100 * probabilities[row].max(), abs=0.06)
        assert_shows(card.find("img"), project.images[row].reshape(2, 6, 5))

    filters = read(project.newest())["input:conv:weight"].T.reshape(4, 2, 3, 3)
    for image, planes in zip(section(page, "Filters").iter("img"), filters, strict=True):
        assert_shows(image, planes, -abs(planes).max(), abs(planes).max())

    given, *maps = section(page, "Activations").find("div")
    assert len(maps) == 4
    for image, plane in zip(maps, conv[int(given.get("alt").split()[-1])], strict=True):
        assert_shows(image, plane[None], plane.min(), plane.max() or 1)


def test_regression_shows_the_largest_losses_of_the_training_data(project):
    project.edit("net.pbtxt", "activation: SOFTMAX", "loss_function: SQUARED_ERROR")
    project.store(labels=(targets := np.eye(3)[project.labels]))
    project.run("train", "net.pbtxt", "train.pbtxt")
    page, losses = report(), ((forward(project)[1] - targets) ** 2).sum(axis=1) / 2
    assert [row_of(card) for card in cards(page)] == np.argsort(-losses)[:24].tolist()
    assert float(re.search(r"loss (.*)row", text(cards(page)[0]))[1]) == pytest.approx(losses.max(), rel=1e-3)
    for words in ("43 training samples", "no class labels", "the run has no validation data", "output: squared error"):
        assert words in text(page)


def test_it_stops_when_time_is_up_and_says_how_far_it_came(project, monkeypatch):
    project.train()
    monkeypatch.setattr(run_report, "SURVEY_SECONDS", 0)
    assert f"Looked at {probe.CPU_BATCH} of the {ROWS} validation samples" in text(report())


def test_images_are_named_and_keep_their_colors(project):
    project.edit("net.pbtxt", "num_channels: 2", "preprocessing { bgr: true mean: [0.1, 0.5, 0.9] } num_channels: 3")
    colors = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
    for name, other in zip(colors, ("green", "blue", "red"), strict=True):
        for folder, color in (("train", name), ("valid", other)):
            Path(folder, name).mkdir(parents=True)
            Image.new("RGB", (5, 6), colors[color]).save(f"{folder}/{name}/{color}.png")
    project.run("train", "net.pbtxt", "train", "valid")
    found = cards(report())
    assert len(found) >= 2
    for card in found:
        true, folder, color = re.search(r"true (\w+) .*%(\w+)/(\w+)\.png", text(card)).groups()
        assert true == folder and (pixels(card.find("img")) == colors[color]).all()


def test_flat_inputs_say_why_they_have_no_pictures(project):
    project.edit("net.pbtxt", "num_channels: 2 image_size_y: 6 image_size_x: 5", "num_channels: 60")
    project.edit("net.pbtxt", "CONVOLUTIONAL kernel_size: 3 shared_bias: true", "FC")
    project.edit("net.pbtxt", "kernel_size: 2", "kernel_size: 1")
    project.train("--max-iter", 1)
    page = report()
    assert cards(page) and not any(card.findall("img") for card in cards(page))
    assert "inputs are flat" in text(page) and "layer 'input' is flat" in text(section(page, "Filters"))


def test_every_way_to_name_a_run_finds_the_newest(project, monkeypatch):
    project.train("--max-iter", 10)
    project.train("--resume")
    prefix = project.newest().with_suffix("")
    files = [f"{prefix}{suffix}" for suffix in ("", ".pbtxt", ".h5", "_train.log", "_valid.log")]
    for name in ("runs", "runs/net", "net.pbtxt", *files):
        assert f"{prefix}.html" in project.run("report", name)
    page = read_page(f"{prefix}.html")
    assert "20 of 20" in text(page)
    dots = [path.get("d").count("M") for path in page.iter("path") if path.get("class") == "dots"]
    assert dots == [4] * 5  # two from each run, of the accuracies, the losses and the learning rate
    monkeypatch.chdir("runs")
    assert "all 43 validation samples" in text(report("."))


@pytest.mark.parametrize(
    ("lost", "title", "words", "kept"),
    [
        ("runs/*.h5", "Filters", "no checkpoint yet", "Curves"),
        ("data.h5", "Worst mistakes", "there is no file 'data.h5'", "Filters"),
        ("runs/*.log", "Curves", "Nothing has been logged", "Filters"),
        ("runs/*.pbtxt", "Network", "cannot read", "Curves"),
    ],
)
def test_a_missing_file_costs_only_its_sections(project, lost, title, words, kept):
    project.train()
    for path in Path().glob(lost):
        path.unlink()
    page = report()
    assert words in text(section(page, title))
    assert {"img", "svg"} & {element.tag for element in section(page, kept).iter()}


def test_a_damaged_checkpoint_leaves_the_curves(project):
    project.train()
    project.newest().write_bytes(project.newest().read_bytes()[:900])
    page = report()
    assert "cannot be read as HDF5" in text(section(page, "Filters")) and "validation: " in text(page)


def test_what_is_no_run_and_outputs_that_would_destroy_are_refused(project):
    assert "holds no run" in project.run("report", ".", status=1)
    assert "there is no run" in project.run("report", "nowhere/net", status=1)
    assert "belongs to no run" in project.run("report", "data.h5", status=1)
    assert "belongs in a data config" in project.run("report", "train.pbtxt", status=1)
    project.train()
    Path("link.html").symlink_to("data.h5")
    for output in (project.newest(), project.newest("_train.log"), "net.pbtxt", "link.html"):
        assert "would be lost" in project.run("report", "runs", "--output", output, status=1)
    assert "ends in .html" in project.run("report", "runs", "--output", "page.png", status=1)


def test_repeated_steps_and_damaged_lines_are_dropped(tmp_path):
    logs = {
        "a_train.log": "10 1 .1\n20 1 .2\n30 1 .3\n40 1",
        "a_valid.log": "15 .1\n25 .2\n",
        "b_train.log": "\ufeff30 1 .5\r\n\r\nnan 1 1\r\n40 1 -nan\r\n",
        "b_valid.log": "25 .6",
    }
    for name, lines in logs.items():
        (tmp_path / name).write_bytes(lines.encode())
    train, valid, problems, _ = read_logs([tmp_path / "a", tmp_path / "gone", tmp_path / "b"])
    np.testing.assert_array_equal(train[:, ::2], [[10, 0.1], [20, 0.2], [30, 0.5], [40, np.nan]])
    assert valid.tolist() == [[15, 0.1], [25, 0.6]]
    assert len(problems) == 2 and "a_train.log: left out 1 of its 4 lines" in problems[1]


def test_a_long_log_gives_a_small_page_that_keeps_its_spike(project):
    lines = (f"{step} 0.001 {90 if step == 54321 else 'inf' if step == 7 else 1}\n" for step in range(1, 100_001))
    Path("long_train.log").write_text("".join(lines))
    page = report("long")
    assert Path("page.html").stat().st_size < 40_000 and "Left out 1 of the values" in text(page)
    (band,) = (path.get("d") for path in page.iter("path") if path.get("class") == "range")
    points = np.array([point.split() for point in band[1:].split("L")], float)
    assert points[points[:, 1].argmin()] == pytest.approx([54.3, 10], abs=0.2)  # percent, from the top left


def test_show_plots_joins_a_resumed_run_and_plots_its_errors(project, capsys):
    assert main(["show_plots", "."]) == 1 and "has no _train.log" in capsys.readouterr().err
    project.train("--max-iter", 5)
    project.train("--max-iter", 5)
    project.train("--max-iter", 10, "--resume")
    project.newest("_valid.log").write_text("10 0.875\n")
    assert main(["show_plots", "runs"]) == 0 and "2 runs to runs/plots.html" in capsys.readouterr().out
    newest = text(section(read_page("runs/plots.html"), project.newest().stem))
    assert "output: 1 - accuracy" in newest and "validation: 12.50%" in newest


def test_toronto_convnets_runs_give_complete_pages(shared, tmp_path, monkeypatch):
    for case in sorted((shared / "golden" / "convnet").glob("*/")):
        monkeypatch.chdir(shutil.copytree(case, tmp_path / case.name, copy_function=shutil.copyfile))
        Path().chmod(0o755)
        page = report(".")
        assert "Looked at all" in text(page) and "cannot" not in text(page), case.name
        assert section(page, "Filters").findall(".//img"), case.name
        assert f"{np.loadtxt('net_golden_train.log', ndmin=2)[-1, 0]:.0f} of" in text(page), case.name


def test_frames_are_pictured_in_color_and_a_hinge_gives_scores(project):
    Path("net.pbtxt").write_text(
        'name: "net" seed: 1 max_iter: 1 checkpoint_dir: "runs" default_weight_optimizer { epsilon: 0.1 }\n'
        'layer { name: "input" num_channels: 3 image_size_y: 2 image_size_x: 5 image_size_t: 2 }\n'
        'layer { name: "time" num_channels: 4 display: true }\n'
        'layer { name: "output" num_channels: 3 loss_function: HINGE_LINEAR }\n'
        'edge { source: "input" dest: "time" edge_type: CONVOLUTIONAL kernel_size: 2 kernel_size_t: 2 }\n'
        'edge { source: "time" dest: "output" }\n'
    )
    project.train()
    page = report()

    def assert_shows_frames(image, frames, low, high):
        for color in range(3):
            assert_shows(image, frames[:, color], low, high, color)

    card = cards(page)[0]
    frames = project.images[row_of(card)].reshape(2, 3, 2, 5)
    assert_shows_frames(card.find("img"), frames, frames.min(), frames.max())
    assert "predicted class" in text(card) and "%" not in text(card)
    first = read(project.newest())["input:time:weight"][:, 0].reshape(2, 3, 2, 2)
    assert_shows_frames(section(page, "Filters").find(".//img"), first, -abs(first).max(), abs(first).max())
