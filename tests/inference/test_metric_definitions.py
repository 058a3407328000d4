"""Every metric equals scikit-learn's, on seeded random data that is split into uneven batches."""

import warnings

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

from convnet.inference.evaluation.accumulators import MAX_MATRIX_CLASSES, Classification, MultiLabel, Regression

SEEDS = range(24)


@pytest.fixture(autouse=True)
def without_warnings_of_scikit_learn():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="sklearn")
        warnings.filterwarnings("error", module="convnet")
        yield


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-12, nan_ok=True)


def accumulated(kind, rng, scores, targets, **options):
    accumulator = kind([f"c{index}" for index in range(scores.shape[1])], **options)
    cuts = np.sort(rng.integers(len(scores) + 1, size=3))
    for batch in zip(np.split(scores, cuts), np.split(targets.astype(np.float32), cuts), strict=True):
        accumulator.add(*batch)
    return accumulator.result()


def column(result, key, kind="per_class"):
    return [values[key] for values in result[kind].values()]


def draw_scores(rng, seed, rows, columns):
    """Returns logits, with many ties for every other seed. The second class is never predicted."""
    scores = 2 * rng.standard_normal((rows, columns), np.float32)
    scores = scores.round() if seed % 2 else scores
    scores[:, 1] = -12
    return scores


def draw_classification(seed):
    rng = np.random.default_rng(seed)
    rows, classes = (1, 7, 40, 300)[seed // 2 % 4], int(rng.integers(3, 14))
    labels = rng.choice(rng.choice(classes, rng.integers(1, classes + 1), replace=False), rows)  # Some are absent.
    scores = draw_scores(rng, seed, rows, classes)
    scores[np.arange(rows), labels] += 2 * rng.integers(2, size=rows)
    return rng, scores, labels


def check_class_metrics(result, true, predicted, present):
    assert list(result["per_class"]) == [f"c{index}" for index in present]
    by_class = sk.precision_recall_fscore_support(true, predicted, labels=present, zero_division=0)
    for key, expected in zip(("precision", "recall", "f1", "support"), by_class, strict=True):
        assert column(result, key) == close(list(expected))
    macro = sk.precision_recall_fscore_support(true, predicted, labels=present, average="macro", zero_division=0)
    assert [result["precision"], result["recall"], result["f1"]] == close(list(macro[:3]))
    assert result["weighted_f1"] == close(sk.f1_score(true, predicted, average="weighted", zero_division=0))


@pytest.mark.parametrize("seed", SEEDS)
def test_classification(seed):
    rng, scores, labels = draw_classification(seed)
    result, predicted = accumulated(Classification, rng, scores, labels[:, None]), scores.argmax(axis=1)
    classes = np.arange(scores.shape[1])
    assert result["accuracy"] == close(sk.accuracy_score(labels, predicted))
    assert result["f1"] == close(sk.f1_score(labels, predicted, average="macro"))
    check_class_metrics(result, labels, predicted, np.union1d(labels, predicted))
    np.testing.assert_array_equal(result["confusion_matrix"], sk.confusion_matrix(labels, predicted, labels=classes))
    assert result["loss"] == close(sk.log_loss(labels, softmax(scores.astype(float), axis=1), labels=classes))
    # Of equal scores scikit-learn ranks the last first, unlike argmax, so it gets the classes in reverse.
    assert result["top5"] == close(sk.top_k_accuracy_score(classes[-1] - labels, scores[:, ::-1], k=5, labels=classes))


@pytest.mark.parametrize("seed", SEEDS)
def test_segmentation_leaves_out_ignored_pixels(seed):
    rng, scores, labels = draw_classification(seed)
    labels[1:][rng.random(len(labels) - 1) < 0.3] = -1
    result = accumulated(Classification, rng, scores, labels[:, None], are_pixels=True)
    true, kept, classes = labels[labels >= 0], scores[labels >= 0], np.arange(scores.shape[1])
    predicted = kept.argmax(axis=1)
    assert result["accuracy"] == result["pixel_accuracy"] == close(sk.accuracy_score(true, predicted))
    assert result["mean_iou"] == close(sk.jaccard_score(true, predicted, average="macro"))
    assert column(result, "iou") == close(list(sk.jaccard_score(true, predicted, average=None)))
    np.testing.assert_array_equal(result["confusion_matrix"], sk.confusion_matrix(true, predicted, labels=classes))
    assert result["loss"] == close(sk.log_loss(true, softmax(kept.astype(float), axis=1), labels=classes))


def draw_multilabel(seed):
    rng = np.random.default_rng(seed)
    rows, labels = (1, 7, 40, 300)[seed // 2 % 4], int(rng.integers(3, 9))
    true = (rng.random((rows, labels)) < rng.choice([0, 0.1, 0.5, 1], labels)).astype(int)
    true[0, 0] = 1
    return rng, draw_scores(rng, seed, rows, labels) + true.astype(np.float32), true


@pytest.mark.parametrize("seed", SEEDS)
def test_multilabel(seed):
    rng, scores, true = draw_multilabel(seed)
    result, predicted = accumulated(MultiLabel, rng, scores, true), (expit(scores) >= 0.5).astype(int)
    present, positive = np.flatnonzero((true | predicted).any(axis=0)), true.any(axis=0)
    check_class_metrics(result, true, predicted, present)
    precisions = np.where(positive, sk.average_precision_score(true, scores, average=None), np.nan)
    assert column(result, "ap") == close(list(precisions[present]))
    assert result["map"] == close(precisions[positive].mean())
    assert result["accuracy"] == close(1 - sk.hamming_loss(true, predicted))
    assert result["exact_match"] == close(sk.accuracy_score(true, predicted))
    assert result["micro_f1"] == close(sk.f1_score(true, predicted, average="micro"))
    assert result["loss"] == close(sk.log_loss(true.ravel(), expit(scores.astype(float)).ravel(), labels=[0, 1]))
    of_pixels = accumulated(MultiLabel, rng, scores, true, are_pixels=True)
    assert of_pixels["mean_iou"] == close(sk.jaccard_score(true, predicted, labels=present, average="macro"))


@pytest.mark.parametrize("seed", range(4, 8))
def test_multilabel_leaves_out_negative_targets(seed):
    rng, scores, true = draw_multilabel(seed)
    is_known = rng.random(true.shape) < 0.7
    is_known[0], is_known[1] = True, False
    result, predicted = accumulated(MultiLabel, rng, scores, np.where(is_known, true, -1)), scores >= 0
    assert result["accuracy"] == close(sk.accuracy_score(true[is_known], predicted[is_known]))
    assert result["loss"] == close(sk.log_loss(true[is_known], expit(scores[is_known].astype(float))))
    rows = is_known.any(axis=1)
    assert result["exact_match"] == close(sk.accuracy_score((true * is_known)[rows], (predicted * is_known)[rows]))
    first, rows = result["per_class"]["c0"], is_known[:, 0]
    assert first["ap"] == close(sk.average_precision_score(true[rows, 0], scores[rows, 0]))
    assert first["f1"] == close(sk.f1_score(true[rows, 0], predicted[rows, 0]))


def test_multilabel_without_any_positive():
    result = accumulated(MultiLabel, np.random.default_rng(0), -np.ones((4, 2), np.float32), np.zeros((4, 2)))
    assert (result["accuracy"], result["f1"], result["per_class"]) == (1, 0, {})
    assert np.isnan(result["map"])


@pytest.mark.parametrize("seed", SEEDS)
def test_regression(seed):
    rng, rows = np.random.default_rng(seed), (1, 2, 40, 300)[seed % 4]
    # The outputs are ordinary, far from 0, constant, and constant with exact predictions.
    true = (rng.standard_normal((rows, 4)) * [30, 1, 0, 0] + [0, 1e6, 0.1, 0.7]).astype(np.float32)
    predicted = (true + rng.standard_normal((rows, 4)) * [10, 2, 1, 0]).astype(np.float32)
    result, pair = accumulated(Regression, rng, predicted, true), (true.astype(float), predicted.astype(float))
    for key, metric in (("mae", sk.mean_absolute_error), ("rmse", sk.root_mean_squared_error), ("r2", sk.r2_score)):
        expected = np.broadcast_to(metric(*pair, multioutput="raw_values"), 4)
        assert column(result, key, "per_output") == close(list(expected))
        assert result[key] == close(metric(*pair))
    assert result["loss"] == close(sk.mean_squared_error(*pair))


def test_confident_mistakes_have_their_true_loss():
    rng, scores = np.random.default_rng(0), np.array([[900, -100]], np.float32)
    assert accumulated(Classification, rng, scores, np.array([[1]]))["loss"] == close(1000)
    assert accumulated(MultiLabel, rng, scores, np.array([[0, 1]]))["loss"] == close(500)


def test_very_many_classes_have_no_confusion_matrix():
    scores = np.eye(2, MAX_MATRIX_CLASSES + 1, dtype=np.float32)
    result = accumulated(Classification, np.random.default_rng(0), scores, np.array([[0], [0]]))
    assert result["accuracy"] == 0.5 and "confusion_matrix" not in result


def test_classes_of_one_name_stay_apart():
    accumulator = Classification(["crane", "cat", "crane"])
    accumulator.add(np.eye(3), np.array([[0], [1], [2]]))
    assert list(accumulator.result()["per_class"]) == ["crane (0)", "cat", "crane (2)"]
