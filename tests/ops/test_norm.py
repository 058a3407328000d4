import numpy as np
import pytest
import reference
from engines import assert_matches, each_type, run

from cudamat.ops import norm
from cudamat.ops.norm import ResponseNorm

CASES = [
    ((3, 5, 7, 96), ResponseNorm(24, 0.05, 0.75)),
    ((2, 3, 3, 13), ResponseNorm(5, 0.3, 0.6)),
    ((2, 3, 3, 10), ResponseNorm(4, 0.3, 0.75, blocked=True)),
    ((5, 1, 1, 3), ResponseNorm(2, 1.0, 0.5)),
    ((2, 2, 1, 6), ResponseNorm(50, 0.1, 1.0)),
    ((1, 1, 1, 1), ResponseNorm(1, 0.1, 0.75)),
    ((3, 1, 1, 2500), ResponseNorm(301, 0.01, 0.75)),
]


@each_type
@pytest.mark.parametrize(("shape", "settings"), CASES, ids=str)
def test_forward_and_backward(engine, rng, shape, settings):
    (x, values), (dy, dy_values) = engine.random(rng, shape), engine.random(rng, shape)
    y, dx = engine.poisoned(shape), engine.poisoned(shape)
    run(norm.forward(x, y, settings) + norm.backward(x, dy, dx, settings))
    assert_matches(y, reference.response_norm(values, *settings))
    assert_matches(dx, reference.response_norm_gradient(values, dy_values, *settings))


@each_type
def test_a_huge_value_does_not_spoil_the_windows_after_it(engine):
    values = np.ones((1, 1, 1, 32))
    values[..., 0] = 2.0**15
    y, settings = engine.poisoned(values.shape), ResponseNorm(3, 1.0, 0.75)
    run(norm.forward(engine.put(values), y, settings))
    assert_matches(y, reference.response_norm(values, *settings))


@pytest.mark.parametrize("settings", [(4, 0.3, 0.75, False), (3, 0.2, 0.6, True)])
def test_reference_gradient_matches_central_differences(rng, settings):
    x, dy, direction = rng.standard_normal((3, 1, 1, 2, 7))
    ahead, behind = (reference.response_norm(x + step * direction, *settings) for step in (1e-6, -1e-6))
    slope = np.sum(reference.response_norm_gradient(x, dy, *settings) * direction)
    assert slope == pytest.approx(np.sum(dy * (ahead - behind)) / 2e-6, rel=1e-6)
