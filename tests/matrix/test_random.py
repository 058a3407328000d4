import subprocess
import sys

import numpy as np
import pytest
from matrices import pair, poisoned
from scipy import integrate, special, stats

from cudamat import CUDAMatrix
from cudamat.matrix import storage

SHAPE = 201, 103


@pytest.fixture(autouse=True)
def seeded():
    CUDAMatrix.init_random(1)


def drawn(method, value, *arguments):
    """Returns a sampler's draws into a target, after checking that x is unchanged."""
    x, target = CUDAMatrix(np.full(SHAPE, value)), poisoned(SHAPE)
    assert getattr(x, method)(*arguments, target) is x
    assert (x.asarray() == np.float32(value)).all()
    return target.asarray().ravel().astype(np.float64)


def test_random_fills(cpu):
    def draws(seed):
        CUDAMatrix.init_random(seed)
        fills = (CUDAMatrix.fill_with_rand, CUDAMatrix.fill_with_rand, CUDAMatrix.fill_with_randn)
        return np.array([fill(poisoned((301, 303)).slice(1, 302)).asarray().ravel() for fill in fills])

    first = draws(5)
    assert CUDAMatrix.rndInitialized == 1
    assert 0 < first[0].min() < first[0].max() <= 1
    assert stats.kstest(first[0], "uniform").pvalue > 0.001
    assert stats.kstest(first[2], "norm").pvalue > 0.001
    assert np.abs(np.corrcoef([*first, draws(6)[0], np.roll(first[2], 1)]) - np.eye(5)).max() < 0.02
    np.testing.assert_array_equal(draws(5), first)
    storage.use_device(cpu)
    np.testing.assert_allclose(draws(5), first, atol=1e-5)


def test_a_draw_does_not_depend_on_the_matrixs_size_or_on_the_ops_around_it():
    large = poisoned((1 << 18, 1)).fill_with_randn().asarray()
    small = poisoned((1001, 1))
    CUDAMatrix.init_random(1)
    np.testing.assert_allclose(small.assign(3).sample_gaussian().subtract(3).asarray(), large[:1001], atol=1e-6)


def test_drawing_needs_a_seed(device_name, monkeypatch):
    monkeypatch.setenv("CUDAMAT_DEVICE", device_name)
    command = [sys.executable, "-c", "import cudamat; cudamat.empty((1, 1)).sample_bernoulli()"]
    assert (
        "AttributeError: Call CUDAMatrix.init_random" in subprocess.run(command, capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("method", "value", "chance"),
    [("sample_bernoulli", p, p) for p in (0, 0.3, 1)] + [("sample_bernoulli_tanh", 2 * p - 1, p) for p in (0, 0.3, 1)],
)
def test_bernoulli(method, value, chance):
    coins = drawn(method, value)
    assert set(coins) <= {0, 1}
    assert stats.binomtest(int(coins.sum()), coins.size, chance).pvalue > 0.001


def test_dropout(rng):
    matrix, x = pair(rng, SHAPE, 1)
    assert matrix.dropout(0.3, -5, 2) is matrix
    dropped = matrix.asarray() == -5
    np.testing.assert_array_equal(matrix.asarray()[~dropped], 2 * x[~dropped])
    assert stats.binomtest(dropped.sum(), dropped.size, 0.3).pvalue > 0.001
    assert not matrix.dropout(1).asarray().any()


def test_continuous_noise():
    for numbers, distribution in [
        (drawn("sample_gaussian", 3, 0.5), stats.norm(3, 0.5)),
        (drawn("perturb_energy_for_softmax_sampling", 3), stats.gumbel_r(3)),
        (3 / drawn("perturb_prob_for_softmax_sampling", 3), stats.expon()),
    ]:
        assert stats.kstest(numbers, distribution.cdf).pvalue > 0.001


@pytest.mark.parametrize("rate", [0.3, 9.5, 10, 47, 1e5])
def test_poisson(rng, rate):
    counts, distribution = drawn("sample_poisson", rate), stats.poisson(rate)
    spread_out = distribution.cdf(counts) - rng.random(counts.size) * distribution.pmf(counts)
    assert stats.kstest(spread_out, "uniform").pvalue > 0.001


def test_poisson_at_the_edges():
    np.testing.assert_array_equal(
        CUDAMatrix(np.array([[0, -1, np.nan]])).sample_poisson().asarray(), [[0, np.nan, np.nan]]
    )


@pytest.mark.parametrize(("dimensions", "kappa"), [(2, 1.5), (3, 0), (3, 4), (16, 30), (100, 2000)])
def test_von_mises_fisher(dimensions, kappa):
    angles = np.linspace(0, np.pi, 20_001)
    log_density = kappa * np.cos(angles) + special.xlogy(dimensions - 2, np.sin(angles))
    mass = integrate.cumulative_trapezoid(np.exp(log_density - log_density.max()), initial=0)
    found = np.arccos(drawn("sample_vmf", kappa, dimensions))
    assert stats.kstest(found, lambda angle: np.interp(angle, angles, mass / mass[-1])).pvalue > 0.001
