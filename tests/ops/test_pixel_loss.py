import numpy as np
import pytest
from engines import assert_matches, each_type, run

from cudamat.ops.losses import Loss, Scoring
from cudamat.ops.pixel_loss import IGNORED, score_pixels, totals_width
from cudamat.runtime.dtypes import FLOAT32, FLOAT64
from cudamat.runtime.errors import ShapeError

IOU = Scoring(True, True, Loss.CROSS_ENTROPY_MULTINOMIAL, Loss.MEAN_IOU, gradient_scale=0.5)
# A pixel gets one thread, or 2, 4 or 16 that split its classes unevenly. A sample has one part, several, or the most.
SHAPES = [(3, 1, 1, 2), (2, 37, 61, 11), (3, 5, 7, 21), (2, 33, 35, 35), (2, 9, 11, 255), (1, 515, 513, 3)]


def reference(x, labels, scoring, weights):
    """Returns the gradient and each sample's totals."""
    classes, counts = x.shape[3], labels != IGNORED
    shifted = x - x.max(-1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    is_true, is_predicted = (own[..., None] == np.arange(classes) for own in (labels, x.argmax(-1)))
    targets = ((1 - scoring.smoothing) * is_true + scoring.smoothing / classes) * weights * counts[..., None]
    gradient = scoring.gradient_scale * (targets.sum(-1, keepdims=True) * np.exp(logs) - targets)
    both, either = ((own & counts[..., None]).sum((1, 2)) for own in (is_true & is_predicted, is_true | is_predicted))
    totals = np.c_[-(targets * logs).sum((1, 2, 3)), both.sum(1), np.ones(len(x)), counts.sum((1, 2)), both, either]
    return gradient, totals[:, : totals_width(scoring, classes)]


def scored(engine, x, labels, scoring, gradient=None, weights=None, times=1, loss_scale=None):
    totals = engine.device.zeros((len(x), totals_width(scoring, x.shape[3])), FLOAT64)
    targets = engine.put(labels.reshape(len(x), 1, 1, -1), FLOAT32)
    weights = None if weights is None else engine.device.array(weights, FLOAT32)
    run(score_pixels(engine.put(x, FLOAT32), targets, totals, scoring, gradient, weights, loss_scale) * times)
    return totals.download()


def random_batch(rng, shape):
    x = (3 * rng.standard_normal(shape)).astype(np.float32).astype(np.float64)
    labels = np.where(rng.random(shape[:3]) < 0.5, x.argmax(-1), rng.integers(shape[3], size=shape[:3]))
    return x, np.where(rng.random(shape[:3]) < 0.2, IGNORED, labels)


@each_type
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("is_plain", [True, False])
def test_the_gradient_and_the_totals(engine, rng, shape, is_plain):
    (x, labels), gradient = random_batch(rng, shape), engine.poisoned(shape)
    scoring, weights = (IOU, None) if is_plain else (IOU._replace(smoothing=0.2), 2 * rng.random(shape[3]))
    expected_gradient, expected = reference(x, labels, scoring, 1 if is_plain else weights)
    loss_scale = None if is_plain else engine.device.array(np.array([8]), FLOAT32)
    totals = scored(engine, x, labels, scoring, gradient, weights, 2, loss_scale)
    assert_matches(gradient, expected_gradient * (1 if is_plain else 8))
    np.testing.assert_allclose(totals[:, 0], 2 * expected[:, 0], rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(totals[:, 1:], 2 * expected[:, 1:])


@each_type
def test_accuracy_alone_without_a_gradient(engine, rng):
    (x, labels), scoring = random_batch(rng, (3, 40, 30, 19)), IOU._replace(metric=Loss.CLASSIFICATION_MULTINOMIAL)
    np.testing.assert_allclose(scored(engine, x, labels, scoring), reference(x, labels, scoring, 1)[1], rtol=1e-5)


@each_type
def test_ties_extremes_and_nan(engine):
    x, labels = np.zeros((4, 1, 1, 20)), np.array([0, 3, 1, IGNORED]).reshape(4, 1, 1)
    x[1, ..., 3], x[1, ..., 17], x[1, ..., 5], x[2:] = -1e4, 1e4, -np.inf, np.nan
    gradient = engine.poisoned(x.shape)
    totals = scored(engine, x, labels, IOU, gradient)
    np.testing.assert_allclose(totals[:2, :4], [[np.log(20), 1, 1, 1], [2e4, 0, 1, 1]], rtol=1e-6)
    assert np.isnan(totals[2, 0])
    assert totals[2:, 2].tolist() == [0, 1]
    assert totals[3].sum() == 1
    assert (gradient.download()[3] == 0).all()


def test_too_many_classes_are_refused(cpu):
    x, targets = cpu.zeros((1, 1, 1, 256), FLOAT32), cpu.zeros((1, 1, 1, 1), FLOAT32)
    with pytest.raises(ShapeError, match="over 255 classes"):
        score_pixels(x, targets, cpu.zeros((1, 516), FLOAT64), IOU)
