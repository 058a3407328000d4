import numpy as np
import pytest
from engines import assert_matches, each_type, run
from scipy import stats

from cudamat.ops import batches
from cudamat.ops.noise import GaussianDropout, gaussian_dropout
from cudamat.runtime.dtypes import FLOAT32, INT64

SHAPE = 40, 3, 5, 11


def factors_of(engine, dropout):
    out = engine.poisoned(SHAPE, FLOAT32)
    run(gaussian_dropout(engine.put(np.ones(SHAPE), FLOAT32), None, out, dropout._replace(limit=-1)))
    return out.download().astype(np.float64)


@each_type
def test_the_noise_is_normal_and_new_at_each_step(engine):
    dropout = GaussianDropout(0.3, -1, 7, engine.device.zeros((1,), INT64))
    first = factors_of(engine, dropout)
    run(batches.count_step(dropout.step))
    second = factors_of(engine, dropout)
    assert stats.kstest((first.ravel() - 1) / 0.3, "norm").pvalue > 0.01
    for other in (second, np.roll(first, 1, 3), np.roll(first, 4, 3), np.roll(first, 1, 2)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.05


@each_type
@pytest.mark.parametrize("limit", [-1, 0.9])
def test_both_passes_have_the_same_noise(engine, rng, limit):
    dropout = GaussianDropout(0.8, limit, 7, engine.device.zeros((1,), INT64))
    (x, x_values), (dy, dy_values) = (engine.random(rng, SHAPE) for _ in range(2))
    y, dx, factors = engine.poisoned(SHAPE), engine.poisoned(SHAPE), factors_of(engine, dropout)
    run(gaussian_dropout(x, None, y, dropout) + gaussian_dropout(x, dy, dx, dropout))
    bound = limit if limit > 0 else np.inf
    assert_matches(y, np.clip(x_values * factors, -bound, bound))
    assert_matches(dx, dy_values * factors * (abs(x_values * factors) <= bound))
