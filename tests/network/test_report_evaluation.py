"""A report's curves, metrics, confusion matrix and masks show the numbers that the run and `predict` give."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from pages import pixels, report, section, text
from project import ROWS
from segmentation_data import MODEL, blocks, write_folder
from sklearn import metrics as sk

import convnet
from convnet.formats.runs.history import history_of
from convnet.inference import mask_files
from convnet.reports import confusion
from convnet.reports.markup import tag


def predicted(project):
    return convnet.load("net.pbtxt", device="cpu").predict(project.images)


def headlines(page):
    return {entry.findtext("dt"): entry.findtext("dd") for entry in section(page, "Evaluation").find("dl")}


def chart(page, title):
    (found,) = (figure for figure in page.iter("figure") if figure.findtext("h3") == title)
    return found


def dots(figure):
    """Returns the x and the y of each line's dots, in percent of the plot from its lower left."""
    paths = (path.get("d") for path in figure.iter("path") if "dots" in path.get("class", ""))
    return [np.abs([[0], [100]] - np.array(re.findall(r"M(\S+) (\S+?)h", path), float).T) for path in paths]


def assert_plots(positions, values):
    """Asserts that the positions are the values, on some linear axis."""
    slope, offset = np.polyfit(values, positions, 1)
    assert slope > 0 and np.ptp(positions) > 20
    np.testing.assert_allclose(positions, slope * np.array(values) + offset, atol=0.02)


def test_the_curves_of_the_loss_and_the_learning_rate_are_the_historys(project):
    project.edit("net.pbtxt", "epsilon: 0.05 final", "epsilon: 0.06 epsilon_decay: COSINE final")
    project.edit("net.pbtxt", "default_bias_optimizer { epsilon: 0.05 }", "")
    project.store(labels=np.arange(ROWS) % 3)
    project.train()
    page, history = report(), history_of(project.newest())
    assert len(history) == 4
    x, y = np.hstack(dots(chart(page, "loss")))
    assert_plots(x, [1, 2, 3, 4] * 2)
    assert_plots(y, [epoch[key] for key in ("loss", "valid_loss") for epoch in history])
    assert_plots(dots(chart(page, "learning rate"))[0][1], [epoch["lr"] for epoch in history])

    project.newest("_history.jsonl").unlink()
    assert [title.text for title in section(report(), "Curves").iter("h3")] == ["output: accuracy"]


def test_a_classifier_has_its_confusion_matrix(project, device_name):
    project.edit("net.pbtxt", "SOFTMAX", 'SOFTMAX class_name: ["ant", "<b>bee</b>", "cat"]')
    project.train("--max-iter", 3)
    project.store(labels=(labels := np.where(np.arange(ROWS) % 4, project.labels, 0)))
    page, answers = report(device=device_name), predicted(project).argmax(axis=1)
    rows = page.find(".//table[@class='confusion']/tbody")
    assert [text(row.find("th")) for row in rows] == ["ant", "<b>bee</b>", "cat"]
    counts = [[int(cell.text or 0) for cell in row.findall("td")] for row in rows]
    np.testing.assert_array_equal(counts, sk.confusion_matrix(labels, answers))
    assert headlines(page)["F1"] == f"{sk.f1_score(labels, answers, average='macro'):.2%}"


def test_a_run_that_loads_its_best_weights_is_scored_with_them(project):
    project.edit("net.pbtxt", "seed: 3", "seed: 3 load_best: true")
    project.train()
    page, metrics = report(), convnet.load("net.pbtxt", device="cpu").evaluate("valid.pbtxt")
    last = convnet.load("net.pbtxt", weights=project.newest(), device="cpu").evaluate("valid.pbtxt")
    assert float(headlines(page)["loss"]) == pytest.approx(metrics["loss"], rel=1e-2, abs=1e-6)
    assert metrics["loss"] != pytest.approx(last["loss"], rel=0.1) and ".h5best, at step" in text(page)


@pytest.mark.parametrize(("classes", "group"), [(30, 1), (1000, 5)])
def test_many_classes_have_a_picture_and_their_most_frequent_confusions(classes, group):
    matrix = 50 * np.eye(classes, dtype=int)
    matrix[27, 3], matrix[4, 20] = 9, 1
    markup = tag("div", confusion.confusion_matrix(matrix, [f"c{index}" for index in range(classes)], False))
    tree = ElementTree.fromstring(re.sub("(<img.*?)>", r"\1/>", markup))
    assert [[cell.text for cell in row] for row in tree.find(".//tbody")] == [["c27", "c3", "9"], ["c4", "c20", "1"]]
    opacity = pixels(tree.find(".//img"), "RGBA")[..., 3]
    assert opacity.shape == (classes // group,) * 2 and opacity.diagonal().min() > 200
    np.fill_diagonal(opacity, 0)
    assert np.argwhere(opacity > 60).tolist() == [[4 // group, 20 // group], [27 // group, 3 // group]]


def test_multilabel_shows_the_tags_that_are_wrong(project, rng):
    names = np.array(["ant", "bee", "cat"])
    project.edit("net.pbtxt", "SOFTMAX", f"LOGISTIC loss_function: CROSS_ENTROPY_BINARY class_name: {names.tolist()}")
    project.store(labels=(true := (np.eye(3)[project.labels] + (rng.random((ROWS, 3)) < 0.1)) > 0).astype(int))
    project.train()
    page, probabilities = report(), predicted(project)
    assert headlines(page)["mAP"] == f"{sk.average_precision_score(true, probabilities):.2%}"
    wrong = np.flatnonzero(((answers := probabilities >= 0.5) != true).any(axis=1))
    cards = list(section(page, "Worst mistakes").iter("figcaption"))
    assert 0 < len(cards) == len(wrong) < 24 and f"wrong tag: {len(wrong)} " in text(page)
    for *lines, place in cards:
        row = int(text(place).split()[1])
        shown = {text(line).split()[0]: {name.text for name in line.iter("b")} for line in lines}
        assert shown.get("extra", set()) == set(names[answers[row] & ~true[row]])
        assert shown.get("missed", set()) == set(names[true[row] & ~answers[row]])


def test_regression_plots_its_predictions_in_the_targets_units(project):
    fields = "loss_function: SQUARED_ERROR target_mean: [0, 500, 0] target_std: [1, 80, 1]"
    project.edit("net.pbtxt", "activation: SOFTMAX", fields)
    project.edit("net.pbtxt", "epsilon: 0.05 final", "epsilon: 0.002 final")
    project.store(labels=(true := project.images[:, :3] * [1, 80, 1] + [0, 500, 0]))
    project.train()
    page, values = report(), predicted(project)
    assert float(headlines(page)["MAE"]) == pytest.approx(sk.mean_absolute_error(true, values), rel=1e-3)
    assert_plots(dots(chart(page, "output 1"))[0].ravel(), [*true[:, 1], *values[:, 1]])
    card = text(next(section(page, "Worst mistakes").iter("figure")))
    target, row = re.search(r"target \S+ (\S+),.*row (\d+)", card).groups()
    assert float(target) == pytest.approx(true[int(row), 1], abs=0.6)


def test_predicted_masks_stand_beside_the_true_ones(project, rng, device_name):
    Path("net.pbtxt").write_text(MODEL)
    true = np.array([blocks(rng) for _ in range(7)])
    true[:, :2] = 255
    write_folder("train", true)
    project.run("train", "net.pbtxt", "train", "--max-iter", 2)
    page, colors = report(device=device_name), np.full((256, 3), 255)
    colors[:3] = mask_files.COLORS[:3]
    answers = convnet.load("net.pbtxt", device=device_name).predict("train/images").argmax(axis=1)
    counted = true != 255
    assert (answers != true)[counted].any() and np.ptp(answers)
    assert headlines(page)["mean IoU"] == f"{sk.jaccard_score(true[counted], answers[counted], average='macro'):.2%}"
    for title, count in (("Evaluation", 6), ("Worst mistakes", 7)):
        cards = section(page, title).find("div[@class='masks']")
        assert len(cards) == count and "class 2ignored" in text(section(page, title))
        for card in cards:
            _, *shown = map(pixels, card.iter("img"))
            number = int(re.search(r"s(\d+)\.png", text(card))[1])
            np.testing.assert_array_equal(shown, colors[[answers[number], true[number]]])
