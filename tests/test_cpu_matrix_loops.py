"""Checks the CPU's vectorized formulas, reductions and softmax against float64, under each instruction set."""

import numpy as np
import pytest
from scipy import special

import cudamat as cm
from cudamat.matrix import storage
from cudamat.matrix.functions import apply_formula, extremes

MAX = np.finfo(np.float32).max
EDGES = [
    0,
    1e-45,
    1e-40,
    2.0**-126,
    1e-20,
    0.5,
    0.625,
    1,
    2,
    3,
    2.5,
    88,
    88.7,
    89.4,
    104,
    2**20,
    2**22 - 1,
    2**23 + 1,
    MAX,
]
SPECIAL = np.float32([*EDGES, np.inf, *np.negative(EDGES), -np.inf, np.nan])
UNARY = "exp expm1 tanh sinh cosh log log2 log10 log1p sin cos tan arcsin arccos"

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.fixture(autouse=True)
def matrices_on_the_cpu(cpu):
    storage.use_device(cpu)
    with np.errstate(all="ignore"):
        yield


def column(values):
    return cm.CUDAMatrix(np.float32(values).reshape(-1, 1))


def computed(name, x, v=0):
    """Applies a formula in place, which is the harder case for the elements that libm recomputes."""
    matrix = column(x)
    return apply_formula(name, matrix, v if np.isscalar(v) else column(v), matrix).asarray().ravel()


def samples(rng):
    """Returns special values and their neighbors, floats of all magnitudes, and many moderate ones."""
    special_values = [SPECIAL, np.nextafter(SPECIAL, np.inf), np.nextafter(SPECIAL, -np.inf)]
    any_bits = rng.integers(0, 2**32, 30_000, np.uint32).view(np.float32)
    moderate = [rng.uniform(-limit, limit, 20_000) for limit in (1, 4, 110)]
    right_angles = np.pi / 2 * rng.integers(1, 700_000, 20_000)
    return np.concatenate([*special_values, any_bits, *moderate, right_angles], dtype=np.float32)


def assert_within(ulps, actual, exact):
    rounded = exact.astype(np.float32)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(exact))
    np.testing.assert_array_equal(np.signbit(actual[~np.isnan(exact)]), np.signbit(exact[~np.isnan(exact)]))
    is_special = np.isinf(rounded) | (exact == 0)
    np.testing.assert_array_equal(actual[is_special], rounded[is_special])
    errors = abs(actual - exact) / np.spacing(np.minimum(abs(rounded), np.nextafter(MAX, np.float32(0))))
    assert errors[np.isfinite(rounded)].max() <= ulps


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_formulas(rng, name):
    x = samples(rng)
    assert_within(2.1, computed(name, x), getattr(np, name)(np.float64(x)))


@pytest.mark.parametrize(("name", "ulps"), [("power", 0.6), ("arctan2", 2.1)])
def test_binary_formulas(rng, name, ulps):
    x = samples(rng)
    to_any_magnitude = rng.uniform(-155, 135, x.size) / np.log2(abs(x))
    pairs = [(x, v) for v in (rng.permutation(x), rng.integers(-9, 9, x.size), to_any_magnitude)]
    for first, second in [*pairs, np.meshgrid(SPECIAL, SPECIAL)]:
        a, b = (np.where(np.isnan(each), np.nan, each).astype(np.float32).ravel() for each in (first, second))
        assert_within(ulps, computed(name, a, b), getattr(np, name)(np.float64(a), np.float64(b)))


@pytest.mark.parametrize("power", [2, 0.5, -1, 1, 3, 0, 4, -2, -0.5, 1.75, np.inf])
def test_scalar_powers(rng, power):
    x = samples(rng)
    x[np.isnan(x)] = np.nan  # A signaling NaN has no power of 0.
    expected = np.sqrt(np.float64(x)) if power == 0.5 else np.power(np.float64(x), np.full(x.size, float(power)))
    assert_within(0.6, computed("power", x, power), expected)


def test_results_that_float32_can_hold_are_exact():
    bases, powers = (each.ravel() for each in np.meshgrid(np.arange(-10.0, 11), np.arange(8.0)))
    np.testing.assert_array_equal(computed("power", bases, powers), bases**powers)
    np.testing.assert_array_equal(computed("log2", 2.0 ** np.arange(-149, 128)), np.arange(-149, 128))
    np.testing.assert_array_equal(computed("log10", 10.0 ** np.arange(11)), np.arange(11))
    assert [computed(name, [0])[0] for name in ("exp", "cos", "cosh")] == [1, 1, 1]


def test_sigmoid_and_softplus(rng):
    x = samples(rng)
    x = x[~((x < -87) & (x > -110))]  # The sigmoid's denominator overflows before its value underflows.
    assert_within(3, cm.sigmoid(column(x)).asarray().ravel(), special.expit(np.float64(x)))
    assert_within(3, cm.log_1_plus_exp(column(x)).asarray().ravel(), np.logaddexp(0, np.float64(x)))


def first_extreme(lines, is_largest, keeps_nan):
    """Returns each row's extreme and its index, as `Partial::take` defines them."""
    signed = lines if is_largest else -lines
    counts = np.full(lines.shape, True) if keeps_nan else signed >= -MAX
    indices = np.where(counts, signed, -np.inf).argmax(1)
    found = lines[np.arange(len(lines)), indices]
    return np.where(counts.any(1), found, -MAX if is_largest else MAX), indices


@pytest.mark.parametrize("length", [1, 3, 4, 7, 16, 17, 63, 65, 1024, 1027, 2100])
@pytest.mark.parametrize("is_largest", [True, False])
def test_extremes(rng, length, is_largest):
    lines = np.float32(rng.standard_normal((150, length)))
    rare = np.float32([np.nan, np.inf, -np.inf, MAX, -MAX, 0, -0.0])
    for line in lines[:50]:
        line[:] = rng.choice(rng.choice(rare, rng.integers(1, 4)), length)
    for line in lines[50:100]:
        line[rng.integers(0, length, 3)] = rng.choice(rare)
    name = "max" if is_largest else "min"
    for axis, matrix in enumerate([cm.CUDAMatrix(lines.T), cm.CUDAMatrix(lines)]):
        skipping = getattr(matrix, name)(axis), getattr(matrix, "arg" + name)(axis)
        keeping = [extremes(matrix, axis, is_largest, wants_index) for wants_index in (False, True)]
        for keeps_nan, (values, indices) in enumerate([skipping, keeping]):
            expected_values, expected_indices = first_extreme(lines, is_largest, keeps_nan)
            assert_within(0, values.asarray().ravel(), np.float64(expected_values))
            np.testing.assert_array_equal(indices.asarray().ravel(), expected_indices)
    for part in lines, lines[100:]:
        assert extremes(cm.CUDAMatrix(part.T), None, is_largest, True) == getattr(part, "arg" + name)()


@pytest.mark.parametrize("shape", [(1, 5), (31, 33), (100, 7), (2100, 9)])
def test_sums_and_softmax(rng, shape):
    x = np.float64(np.float32(rng.standard_normal(shape) * 10))
    matrix = cm.CUDAMatrix(x)
    assert [matrix.sum(), matrix.manhattan_norm()] == pytest.approx([x.sum(), abs(x).sum()], rel=1e-12)
    for axis, softmax in enumerate([matrix.apply_softmax, matrix.apply_softmax_row_major]):
        assert_within(0.51, matrix.sum(axis).asarray().ravel(), x.sum(axis))
        assert_within(0.51, matrix.sqsum(axis).asarray().ravel(), (x * x).sum(axis))
        np.testing.assert_allclose(softmax(cm.empty(shape)).asarray(), special.softmax(x, axis), 1e-5, 1e-37)


def test_softmax_of_values_that_are_not_finite():
    x = np.zeros((40, 4))
    x[1:, 0], x[:, 1], x[7, 2], x[39, 3] = -np.inf, -np.inf, np.nan, np.inf
    expected = np.full(x.shape, np.nan)
    expected[:, 0] = x[:, 0] == 0
    np.testing.assert_array_equal(cm.CUDAMatrix(x).apply_softmax().asarray(), expected)
    np.testing.assert_array_equal(cm.CUDAMatrix(x.T).apply_softmax_row_major().asarray(), expected.T)


def test_results_do_not_depend_on_the_number_of_threads(rng, set_thread_count):
    x, v = (cm.CUDAMatrix(rng.standard_normal((1103, 101))) for _ in range(2))

    def results(threads):
        set_thread_count(threads)
        matrices = [apply_formula(name, x, 0, cm.empty(x.shape)) for name in UNARY.split()]
        matrices += [apply_formula(name, x, v, cm.empty(x.shape)) for name in ("power", "arctan2")]
        matrices += [method(axis) for method in (x.sum, x.sqsum, x.max, x.argmin) for axis in (0, 1)]
        matrices += [softmax(cm.empty(x.shape)) for softmax in (x.apply_softmax, x.apply_softmax_row_major)]
        return [matrix.asarray().tobytes() for matrix in matrices]

    assert results(1) == results(3)
