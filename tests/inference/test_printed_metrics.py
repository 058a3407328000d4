"""An evaluation's result is a dict that prints as short tables, in which class names are only text."""

import json
import pickle
from xml.etree import ElementTree

import numpy as np

from convnet.inference.evaluation.accumulators import Classification, MultiLabel, Regression
from convnet.inference.evaluation.metrics import Metrics


def metrics_of(accumulator, task, scores, targets):
    accumulator.add(np.array(scores, float), np.array(targets, float).reshape(len(scores), -1))
    return Metrics(task=task, samples=len(scores), skipped=0, **accumulator.result())


def classified(names, true, predicted):
    return metrics_of(Classification(names), "classification", np.eye(len(names))[predicted], true)


def test_a_few_classes_print_whole_and_aligned():
    assert str(classified(["cat", "狗", "unused"], [0, 0, 0, 1], [0, 0, 1, 1])).splitlines() == [
        "classification, 4 samples",
        "accuracy  precision  recall      F1    loss",
        "  75.00%     75.00%  83.33%  73.33%  0.8014",
        "",
        "class  precision   recall      F1  support",
        "cat      100.00%   66.67%  80.00%        3",
        "狗        50.00%  100.00%  66.67%        1",
        "",
        "Confusion matrix",
        "true \\ predicted  0  1",
        "0 cat             2  1",
        "1 狗              0  1",
    ]


def test_a_regression_prints_in_its_own_units():
    metrics = metrics_of(Regression(["price"]), "regression", [[110_000], [330_000]], [100_000, 300_000])
    assert str(metrics).splitlines()[-1].split() == ["price", "20,000", "22,361", "0.95"]


def test_a_thousand_classes_print_their_worst():
    true, names = np.arange(1000), [f"name {index} " + "long " * 30 for index in range(1000)]
    metrics = classified(names, true, np.where(true == 777, 5, true))
    lines = repr(metrics).splitlines()
    assert len(lines) < 20 and max(map(len, lines)) <= 80 and metrics._repr_html_().count("<tr>") < 20
    assert lines[4] == "The 10 of 1,000 with the lowest F1" and lines[6].startswith("name 777 ")
    assert len(metrics["per_class"]) == 1000 and metrics["confusion_matrix"][777, 5] == 1


def test_a_few_true_classes_print_without_the_many_that_are_predicted():
    lines = str(classified([f"c{index}" for index in range(100)], [0, 1] * 25, np.arange(50))).splitlines()
    assert lines[4] == "Without 48 classes that are only predicted" and len(lines) == 8


def test_names_stay_text():
    names = ["<b>&amp;</b>", "\x1b[2Jtwo\nlines"]
    metrics = classified(names, [0, 1], [0, 1])
    assert "\x1b" not in str(metrics) and "\\x1b[2Jtwo\\nlines" in str(metrics)
    page = ElementTree.fromstring(f"<div>{metrics._repr_html_()}</div>")
    assert names[0] in [cell.text for cell in page.iter("td")] and not list(page.iter("b"))
    assert json.loads(metrics.to_json())["classes"] == names


def test_an_undefined_value_is_a_dash_or_null():
    metrics = metrics_of(MultiLabel(["seen", "never"]), "multilabel", [[1, 1], [-1, -1]], [[1, 0], [0, 0]])
    assert str(metrics).splitlines()[-1].split()[-2:] == ["-", "0"]
    assert json.loads(metrics.to_json())["per_class"]["never"]["ap"] is None
    assert str(pickle.loads(pickle.dumps(metrics))) == str(metrics)
