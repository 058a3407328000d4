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


def scored(engine, x, targets, scoring, weights=None, kept=None):
    """Returns the gradient's buffer, and each sample's loss and metric. Totals start at 1, to show accumulation."""
    totals, gradient = engine.device.array(np.ones((len(x), losses.TOTALS)), FLOAT64), engine.poisoned(x.shape)
    weights = None if weights is None else engine.device.array(weights, FLOAT32)
    mix = None if kept is None else engine.device.array(np.array([kept, 0, 0, 0, 0, 0]), FLOAT32)
    operands = engine.put(x, FLOAT32), engine.put(targets[:, None, None], FLOAT32)
    run(losses.score(*operands, totals, scoring, gradient, weights, mix))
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


def blended(rows, kept):
    """Returns the rows mixed with their neighbors, and the rows that make up the larger part of each."""
    kept, others = 1 if kept is None else kept, rows[np.minimum(np.arange(len(rows)) ^ 1, len(rows) - 1)]
    return kept * rows + (1 - kept) * others, rows if kept >= 0.5 else others


@each_type
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
@pytest.mark.parametrize(
    ("kept", "smoothing", "is_weighted"), [(0.7, 0, False), (0.2, 0.1, True), (None, 0, True), (0, 0.3, False)]
)
def test_cross_entropy_with_mixed_labels_and_class_weights(engine, rng, shape, kept, smoothing, is_weighted):
    x = rng.standard_normal(shape)
    y = reference.flat(reference.softmax(x))
    classes = y.shape[1]
    labels = np.where(np.arange(len(x)) % 2, y.argmax(1), rng.integers(classes, size=len(x)))
    weights = rng.uniform(0, 3, classes) if is_weighted else np.ones(classes)
    mixed, main = blended(np.eye(classes)[labels], kept)
    terms = weights * ((1 - smoothing) * mixed + smoothing / classes)
    scoring = Scoring(True, True, Loss.CROSS_ENTROPY_MULTINOMIAL, Loss.CLASSIFICATION_MULTINOMIAL, 0.5, smoothing)
    gradient, loss, accuracy = scored(engine, x, labels[:, None], scoring, weights if is_weighted else None, kept)
    assert_matches(gradient, reference.unflat(0.5 * (terms.sum(1, keepdims=True) * y - terms), shape))
    np.testing.assert_allclose(loss, -(terms * np.log(y)).sum(1), rtol=1e-4)
    np.testing.assert_array_equal(accuracy, y.argmax(1) == main.argmax(1))


@each_type
def test_mixed_and_weighted_distributions(engine, rng):
    x, targets, weights = rng.standard_normal((5, 2, 3, 2)), rng.dirichlet(np.ones(12), 5), rng.uniform(0, 3, 12)
    y, terms = reference.flat(reference.softmax(x)), weights * blended(targets, 0.3)[0]
    scoring = Scoring(True, False, Loss.CROSS_ENTROPY_MULTINOMIAL_DISTRIBUTED)
    gradient, loss, _ = scored(engine, x, targets, scoring, weights, 0.3)
    assert_matches(gradient, reference.unflat(terms.sum(1, keepdims=True) * y - terms, x.shape))
    np.testing.assert_allclose(loss, -(terms * np.log(y)).sum(1), rtol=1e-4)


@each_type
@pytest.mark.parametrize(("shape", "kept"), [((7, 1, 1, 10), 0.3), ((4, 1, 1, 5), 1), ((3, 41, 37, 3), None)], ids=str)
def test_positive_weights_and_mixed_binary_targets(engine, rng, shape, kept):
    x, weights = rng.uniform(0.05, 0.95, shape), rng.uniform(0, 5, shape[3])
    y, by_unit = reference.flat(x), np.repeat(weights, shape[1] * shape[2])
    targets = rng.choice([0, 1, -1], y.shape, p=[0.4, 0.4, 0.2])
    (t, main), counts = blended(targets, kept), blended(targets < 0, kept)[0] == 0
    scoring = Scoring(False, False, Loss.CROSS_ENTROPY_BINARY, Loss.CLASSIFICATION_BINARY)
    gradient, loss, share = scored(engine, x, targets, scoring, weights, kept)
    by_output = -by_unit * t / y + (1 - t) / (1 - y)
    assert_matches(gradient, reference.unflat(by_output * y * (1 - y) * counts, shape))
    np.testing.assert_allclose(loss, -((by_unit * t * np.log(y) + (1 - t) * np.log(1 - y)) * counts).sum(1), rtol=1e-4)
    np.testing.assert_allclose(share, (((y >= 0.5) == main) * counts).sum(1) / counts.sum(1), atol=1e-6)


@each_type
def test_mixed_regression_targets_may_be_negative(engine, rng):
    x, targets = rng.standard_normal((5, 1, 1, 3)), rng.standard_normal((5, 3))
    gradient, loss, _ = scored(engine, x, targets, Scoring(False, False, Loss.SQUARED_ERROR), kept=0.4)
    errors = reference.flat(x) - blended(targets, 0.4)[0]
    assert_matches(gradient, reference.unflat(errors, x.shape))
    np.testing.assert_allclose(loss, (errors**2).sum(1) / 2, rtol=1e-4)
