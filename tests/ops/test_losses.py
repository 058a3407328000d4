import numpy as np
import pytest
import reference
from engines import assert_matches, each_type, run

from cudamat.ops import losses
from cudamat.ops.losses import Loss, Scoring
from cudamat.runtime.dtypes import FLOAT32, FLOAT64

SHAPES = [(7, 1, 1, 10), (3, 2, 3, 5), (2, 1, 1, 1001), (4, 1, 1, 1)]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=str)
shapes_and_masks = pytest.mark.parametrize("shape", [*SHAPES, (3, 41, 37, 3), (2, 131, 127, 9)], ids=str)


def scored(engine, x, targets, scoring):
    """Returns the gradient's buffer, and each sample's loss and metric. Totals start at 1, to show accumulation."""
    totals, gradient = engine.device.array(np.ones((len(x), losses.TOTALS)), FLOAT64), engine.poisoned(x.shape)
    run(losses.score(engine.put(x, FLOAT32), engine.put(targets[:, None, None], FLOAT32), totals, scoring, gradient))
    *sums, finite_steps, counted = (totals.download() - 1).T
    np.testing.assert_array_equal(finite_steps, np.isfinite(sums[0]))
    np.testing.assert_array_equal(counted, targets[:, 0] >= 0 if scoring.labeled else 1)
    return gradient, *sums


@each_type
@shapes
def test_softmax_spans_the_sample_and_survives_large_inputs(engine, rng, shape):
    values = 192.0 + rng.integers(-4, 5, shape)
    y = engine.poisoned(shape)
    run(losses.softmax(engine.put(values), y))
    assert_matches(y, reference.softmax(values))


@each_type
@shapes
def test_cross_entropy_and_accuracy_where_ties_go_to_the_lower_index(engine, rng, shape):
    x = rng.integers(-2, 3, shape).astype(float)
    y = reference.flat(reference.softmax(x))
    labels = np.where(np.arange(len(x)) % 2, y.argmax(1), rng.integers(y.shape[1], size=len(x)))
    scoring = Scoring(True, True, Loss.CROSS_ENTROPY_MULTINOMIAL, Loss.CLASSIFICATION_MULTINOMIAL, 0.5)
    gradient, loss, accuracy = scored(engine, x, labels[:, None], scoring)
    assert_matches(gradient, reference.unflat(0.5 * (y - np.eye(y.shape[1])[labels]), shape))
    np.testing.assert_allclose(loss, -np.log(y[np.arange(len(x)), labels]), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(accuracy, y.argmax(1) == labels)


@each_type
@shapes
def test_squared_and_linear_error(engine, rng, shape):
    x = rng.standard_normal(shape)
    targets = rng.standard_normal(reference.flat(x).shape)
    gradient, squared, linear = scored(engine, x, targets, Scoring(False, False, Loss.SQUARED_ERROR, Loss.LINEAR_ERROR))
    errors = reference.flat(x) - targets
    assert_matches(gradient, reference.unflat(errors, shape))
    np.testing.assert_allclose([squared, linear], [(errors**2).sum(1) / 2, errors.sum(1)], rtol=1e-4, atol=1e-4)


@each_type
@shapes_and_masks
def test_binary_losses_ignore_negative_targets(engine, rng, monkeypatch, shape):
    monkeypatch.setattr(losses, "MAX_PARTS", 33)  # The largest mask would otherwise have more.
    x = rng.uniform(0.05, 0.95, shape)
    y = reference.flat(x)
    t = rng.integers(-1, 2, y.shape)
    scoring = Scoring(False, False, Loss.CROSS_ENTROPY_BINARY, Loss.CLASSIFICATION_BINARY)
    gradient, loss, share = scored(engine, x, t, scoring)
    assert_matches(gradient, reference.unflat((y - t) * (t >= 0), shape))
    np.testing.assert_allclose(loss, -(np.log(np.where(t == 1, y, 1 - y)) * (t >= 0)).sum(1), rtol=1e-4)
    np.testing.assert_allclose(share, ((y >= 0.5) == t).sum(1) / np.maximum((t >= 0).sum(1), 1), atol=1e-6)


@each_type
def test_cross_entropy_against_distributions(engine, rng):
    x, targets = rng.standard_normal((5, 2, 1, 3)), rng.dirichlet(np.ones(6), 5)
    gradient, loss, _ = scored(engine, x, targets, Scoring(True, False, Loss.CROSS_ENTROPY_MULTINOMIAL_DISTRIBUTED))
    y = reference.flat(reference.softmax(x))
    assert_matches(gradient, reference.unflat(y - targets, x.shape))
    np.testing.assert_allclose(loss, -(targets * np.log(y)).sum(1), rtol=1e-5)


@each_type
@shapes
@pytest.mark.parametrize("top_k", [1, 3])
def test_label_smoothing_and_top_k(engine, rng, shape, top_k):
    x = 15.0 * rng.integers(-2, 3, shape)  # This gives ties, and probabilities far below the logarithm's floor.
    y = reference.flat(reference.softmax(x))
    places = (np.arange(len(x)) + top_k - 1) % min(5, y.shape[1])
    labels = np.argsort(-y, kind="stable")[np.arange(len(x)), places]
    scoring = Scoring(True, True, Loss.CROSS_ENTROPY_MULTINOMIAL, Loss.CLASSIFICATION_MULTINOMIAL, 0.5, 0.25, top_k)
    gradient, loss, accuracy = scored(engine, x, labels[:, None], scoring)
    targets = 0.75 * np.eye(y.shape[1])[labels] + 0.25 / y.shape[1]
    assert_matches(gradient, reference.unflat(0.5 * (y - targets), shape))
    np.testing.assert_allclose(loss, -(targets * np.log(y)).sum(1), rtol=2e-5, atol=1e-6)
    np.testing.assert_array_equal(accuracy, places < top_k)


@each_type
@shapes
@pytest.mark.parametrize("power", [1, 2])
def test_hinges_and_accuracy_without_a_softmax(engine, rng, shape, power):
    x = rng.standard_normal(shape).astype(np.float32).astype(float)
    y, samples = reference.flat(x), np.arange(len(x))
    labels = np.where(samples % 2, y.argmax(1), rng.integers(y.shape[1], size=len(x)))
    hinge = Loss.HINGE_LINEAR if power == 1 else Loss.HINGE_QUADRATIC
    scoring = Scoring(False, True, hinge, Loss.CLASSIFICATION_MULTINOMIAL, 0.5, margin=0.75)
    gradient, loss, accuracy = scored(engine, x, labels[:, None], scoring)
    excess = np.maximum(0.75 + y - y[samples, labels, None], 0)
    excess[samples, labels] = 0
    slopes = excess ** (power - 1) * (excess > 0)
    slopes[samples, labels] = -slopes.sum(1)
    assert_matches(gradient, reference.unflat(0.5 * slopes, shape))
    np.testing.assert_allclose(loss, (excess**power).sum(1) / power, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(accuracy, y.argmax(1) == labels)
