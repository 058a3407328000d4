"""Tests the comparison of float16 with float32 on rows whose cosine alone would mislead."""

import numpy as np
import pytest

from convnet.inference.agreement import MIN_COSINE, lowest_cosine, row_problem, spread_problem


def problem(half, full):
    return row_problem(half, full) or spread_problem(half, full)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def detections(rng):
    return np.hstack([rng.uniform(50, 600, (8, 400)), rng.uniform(0, 1, (8, 100))])


ROWS = {
    "features": lambda rng: np.maximum(rng.standard_normal((8, 500)), 0),
    "a lone value": lambda rng: rng.uniform(20, 60, (8, 1)),
    "probabilities": lambda rng: softmax(3 * rng.standard_normal((8, 100))),
    "detections": detections,
    "zeros": lambda rng: np.zeros((8, 10)),
    "uniform probabilities": lambda rng: np.full((8, 10), 0.1),
    "values whose squares overflow float32": lambda rng: 1e30 * rng.standard_normal((8, 10)),
}


@pytest.mark.parametrize("kind", ROWS)
def test_rounding_passes(rng, kind):
    full = ROWS[kind](rng).astype(np.float32)
    half = (full * rng.uniform(0.998, 1.002, full.shape)).astype(np.float32)
    assert problem(half, full) is None
    assert MIN_COSINE < lowest_cosine(half, full) < 1 + 1e-12


@pytest.mark.parametrize(
    ("cosine", "expected"), [(0.9991, None), (0.99895, "has a cosine of only 0.9989 with float32")]
)
def test_each_row_needs_the_cosine(rng, cosine, expected):
    full = rng.choice([-1.0, 1.0], (8, 400))
    half, noise = full.copy(), full[5] * np.resize([-1, 1], 400)
    half[5] += noise * np.tan(np.arccos(cosine))
    assert lowest_cosine(half, full) == pytest.approx(cosine)
    assert problem(half, full) == expected


def as_float16(values):
    return values.astype(np.float16).astype(float)


UNSEEN_BY_A_COSINE = {
    "a lone value": (ROWS["a lone value"], lambda rows: 1.1 * rows, "by 10%"),
    "a length": (ROWS["features"], lambda rows: 2 * rows, "by 100%"),
    "one offset": (lambda rng: 2000 + rng.standard_normal((1, 50)), as_float16, "small values or their differences"),
    "a regression's offset": (lambda rng: 2000 + rng.standard_normal((8, 1)), as_float16, "between samples"),
    "an offset for each unit": (
        lambda rng: rng.uniform(1000, 4000, 50) + rng.standard_normal((8, 50)),
        as_float16,
        "between samples",
    ),
    "scores beside coordinates": (detections, lambda rows: np.where(rows < 1, 1 - rows, rows), "small values"),
    "small probabilities": (ROWS["probabilities"], lambda rows: np.where(rows < 1e-3, 0, rows), "small values"),
}


@pytest.mark.parametrize("kind", UNSEEN_BY_A_COSINE)
def test_what_a_cosine_cannot_see(rng, kind):
    draw, spoil, expected = UNSEEN_BY_A_COSINE[kind]
    half = spoil(full := draw(rng))
    assert lowest_cosine(half, full) > MIN_COSINE
    assert expected in problem(half, full)


def test_a_row_of_zeros_agrees_only_with_zeros():
    zeros, tiny = np.zeros((1, 4), np.float32), np.full((1, 4), 1e-30, np.float32)
    assert problem(zeros, tiny) == problem(tiny, zeros) == "has a cosine of only 0.0000 with float32"
