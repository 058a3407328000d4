import operator

import numpy as np
import pytest
from matrices import SHAPES, assert_holds, pair, poisoned
from scipy import special

import cudamat as cm
from cudamat import CUDAMatException, CUDAMatrix

BINARY = {
    "add": operator.add,
    "subtract": operator.sub,
    "mult": operator.mul,
    "divide": operator.truediv,
    "less_than": operator.lt,
    "less_than_eq": operator.le,
    "greater_than": operator.gt,
    "greater_than_eq": operator.ge,
    "equals": operator.eq,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "upper_bound": np.minimum,
    "lower_bound": np.maximum,
}


@pytest.mark.parametrize("name", BINARY)
def test_with_a_matrix_or_a_number(rng, name):
    for shape in SHAPES:
        x, v = rng.choice([-2.0, 0.5, 3.0], (2, *shape))
        for val, values in ((CUDAMatrix(v), v), (0.5, 0.5), (np.float32(3), 3), (-2, -2)):
            matrix, target = CUDAMatrix(x), poisoned(shape)
            assert getattr(matrix, name)(val, target) is target
            assert_holds(matrix, x)
            assert getattr(matrix, name)(val) is matrix
            for result in (target, matrix):
                assert_holds(result, BINARY[name](x, values).astype(float))


UNARY = [
    (cm.abs, np.abs),
    (cm.ceil, np.ceil),
    (cm.floor, np.floor),
    (cm.exp, np.exp),
    (cm.log_1_plus_exp, lambda x: np.logaddexp(0, x)),
    (CUDAMatrix.reciprocal, np.reciprocal),
    *((function, lambda x: 1 / (1 + np.exp(-x))) for function in (cm.sigmoid, CUDAMatrix.apply_sigmoid)),
    *((function, np.tanh) for function in (cm.tanh, CUDAMatrix.apply_tanh)),
    *((function, np.sin) for function in (cm.sin, CUDAMatrix.apply_sin)),
    *((function, np.cos) for function in (cm.cos, CUDAMatrix.apply_cos)),
    (cm.gamma, special.gamma),
    (cm.lgamma, special.gammaln),
    (CUDAMatrix.apply_relu_squash, lambda x: 2 / (1 + np.exp(-2 * x)) - 1),
    (cm.sqrt, np.sqrt),
    (cm.log, np.log),
]


@pytest.mark.parametrize(("function", "expected"), UNARY, ids=[function.__name__ for function, _ in UNARY])
def test_functions(rng, function, expected):
    for shape in SHAPES:
        matrix, values = pair(rng, shape, 0.01 if expected in (np.sqrt, np.log) else -3)
        assert_holds(function(matrix, poisoned(shape)), expected(values))
        assert function(matrix) is matrix
        assert_holds(matrix, expected(values))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_row_and_column_vectors(rng, shape):
    matrix, x = pair(rng, shape)
    for side, vector_shape in (("col", (shape[0], 1)), ("row", (1, shape[1]))):
        vector, v = pair(rng, vector_shape, 0.5)
        for name, expected in ((f"add_{side}_vec", x + v), (f"mult_by_{side}", x * v), (f"div_by_{side}", x / v)):
            assert_holds(getattr(matrix, name)(vector, poisoned(shape)), expected)
        assert_holds(getattr(matrix.copy(), f"add_{side}_mult")(vector, -2), x - 2 * v)
    assert_holds(matrix.mult_by_row(vector, matrix.copy(), 0.5), x * v + 0.5 * x)


def test_coefficients_in_both_dialects(rng):
    (matrix, x), (other, y) = pair(rng, (9, 7), 0.1), pair(rng, (9, 7))
    assert_holds(matrix.copy().add_mult(other, 2), x + 2 * y)
    assert_holds(matrix.copy().subtract_mult(other, mult=np.uint8(2)), x - 2 * y)
    assert_holds(matrix.copy().subtract_mult(other), x - y)
    assert_holds(matrix.copy().add_mult_sign(other, 3), x + 3 * np.sign(y))
    assert_holds(matrix.mult(other, other.copy(), scale_targets=2), x * y + 2 * y)
    assert_holds(cm.log(matrix, 0.5, poisoned(x.shape)), np.log(x + 0.5))
    assert_holds(cm.log(matrix.copy(), tiny=0.5), np.log(x + 0.5))
    assert_holds(cm.pow(matrix, other, poisoned(x.shape)), x**y)
    assert_holds(cm.pow(other.copy(), 2), y**2)
    assert_holds(other.copy().upper_bound_mod(1.5), np.clip(y, -1.5, 1.5))
    assert_holds(other.copy().upper_bound_mod(matrix), np.minimum(y, x))
    assert_holds(other.sign(), np.sign(y))
    assert_holds(other, y)
    with pytest.raises(TypeError, match="same argument"):
        matrix.add_mult(other, 1, mult=1)


SLOPES = {
    "logistic": lambda v: v * (1 - v),
    "tanh": lambda v: 1 - v**2,
    "rectified_linear": lambda v: v > 0,
    "rectified_linear_smooth": lambda v: 1 - np.exp(-v),
    "sin": np.cos,
    "cos": lambda v: -np.sin(v),
}


@pytest.mark.parametrize("name", SLOPES)
def test_derivatives(rng, name):
    for shape in SHAPES:
        (matrix, x), (val, v) = pair(rng, shape), pair(rng, shape)
        method = getattr(matrix, f"apply_{name}_deriv")
        assert_holds(method(val, poisoned(shape)), x * SLOPES[name](v))
        assert method(val) is matrix
        assert_holds(matrix, x * SLOPES[name](v))
    with pytest.raises(ValueError, match="must be a CUDAMatrix"):
        method(1.0)


def test_learn(rng):
    (target, x), (acts, v) = pair(rng, (9, 7)), pair(rng, (9, 7))
    assert cm.mult_by_sigmoid_deriv(target, acts) is None
    assert_holds(target, x * v * (1 - v))
    acts.set_trans(True)
    with pytest.raises(CUDAMatException, match="not supported on transposed"):
        cm.learn.mult_by_sigmoid_deriv(target, acts)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_losses_thresholds_and_running_scales(rng, shape):
    (matrix, x), (other, p) = pair(rng, shape), pair(rng, shape, 0.01, 0.99)
    assert_holds(cm.cross_entropy(matrix, other, poisoned(shape), 0.1), -x * np.log(p + 0.1))
    assert_holds(cm.cross_entropy_bernoulli(matrix.copy(), other), -x * np.log(p) - (1 - x) * np.log(1 - p))
    assert_holds(cm.correct_preds(matrix.copy(), other, cutoff=0.25), np.where(p >= 0.25, x, 1 - x))
    assert_holds(cm.soft_threshold(matrix, 1.5, poisoned(shape)), np.sign(x) * np.maximum(0, abs(x) - 1.5))
    assert_holds(matrix.copy().apply_soft_threshold(other), np.sign(x) * np.maximum(0, abs(x) - p))
    assert_holds(matrix.apply_relu_squash(poisoned(shape), 0.7), 2 / (1 + np.exp(-0.7 * x)) - 1)
    assert matrix.rms_prop(other.reshape((-1, 1)), 0.9) is matrix
    assert_holds(matrix, np.sqrt(0.9 * x**2 + 0.1 * p**2))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
def test_operators(rng, name):
    (a, x), (b, y) = pair(rng, (33, 7), 0.5), pair(rng, (33, 7), 0.5)
    apply, apply_in_place = getattr(operator, name), getattr(operator, f"i{name}")
    assert_holds(apply(a, b), apply(x, y))
    for number in (3, 0.5, np.float32(2), np.int64(-4)):
        assert_holds(apply(a, number), apply(x, number))
        assert_holds(apply(number, a), apply(number, x))
    assert_holds(a, x)
    assert apply_in_place(a, b) is a
    assert_holds(a, apply(x, y))
    with pytest.raises(TypeError):
        apply(a, "1")
    with pytest.raises(CUDAMatException, match="dimensions"):
        apply(a, cm.empty((32, 1)))


def test_negation_and_the_matmul_operator(rng):
    (a, x), (b, y) = pair(rng, (6, 7)), pair(rng, (7, 6))
    for result, expected in [(-a, -x), (a @ b, x @ y), (a.T @ a, x.T @ x), (a @ a.T, x @ x.T), (a.T @ b.T, x.T @ y.T)]:
        assert_holds(result, expected)
    with pytest.raises(TypeError):
        a @ 2
    assert a and cm.empty((0, 0))


def test_tf32_is_opt_in(rng, device):
    (a, x), (b, y) = pair(rng, (256, 512)), pair(rng, (512, 256))

    def error():
        return np.linalg.norm((a @ b).asarray() - x @ y) / np.linalg.norm(x @ y)

    assert cm.set_tf32(True) is False
    try:
        rounded = error()
    finally:
        assert cm.set_tf32(False) is True
    assert error() < 2e-6
    has_tf32 = device.is_gpu and getattr(device, "real_chip", device.chip).capability >= 80  # cuBLAS is never emulated.
    assert 2e-5 < rounded < 2e-3 if has_tf32 else rounded < 2e-6


def test_deprecated_spellings():
    matrix = poisoned((2, 2))
    with pytest.warns(DeprecationWarning) as caught:
        matrix.assign_scalar(3).add_scalar(1).mult_by_scalar(3).div_by_scalar(2)
    assert len(caught) == 4
    assert_holds(matrix, np.full((2, 2), 6))


def test_nan_and_overflow():
    matrix = CUDAMatrix(np.array([[np.nan, 200, -200]]))
    np.testing.assert_array_equal(matrix.copy().minimum(1).asarray(), [[1, 1, -200]])
    np.testing.assert_array_equal(matrix.copy().upper_bound(1).asarray(), [[np.nan, 1, -200]])
    np.testing.assert_array_equal(cm.log_1_plus_exp(matrix.copy()).asarray(), [[np.nan, 200, 0]])
    np.testing.assert_array_equal(cm.sigmoid(matrix.copy()).asarray(), [[np.nan, 1, 0]])


def test_views_at_any_offset_and_operands_that_overlap_the_target(rng):
    matrix, x = pair(rng, (301, 400))
    matrix.slice(1, 400).add(matrix.slice(0, 399))
    x[:, 1:] = x[:, 1:] + x[:, :-1]
    assert_holds(matrix, x)
    assert_holds(matrix.add_col_vec(matrix.slice(0, 1)), x + x[:, :1])


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (7, 3, 5), (1, 300, 130), (257, 190, 301), (3, 0, 2)])
def test_matmuls(rng, m, k, n):
    (a, x), (b, y), (c, z) = pair(rng, (m, k)), pair(rng, (k, n)), pair(rng, (m, n))
    for left in (a, CUDAMatrix(x.T).T):
        for right in (b, CUDAMatrix(y.T).T):
            assert_holds(cm.dot(left, right, poisoned((m, n))), x @ y, 2e-4)
    for result, expected in [
        (a.dot(b), x @ y),
        (a.dot(b, 2.0, poisoned((m, n))), 2 * x @ y),
        (cm.dot(a, b, c.copy(), 0.5, 2), 0.5 * z + 2 * x @ y),
        (cm.dot(a, b, 2, c.copy(), 0.5), 0.5 * z + 2 * x @ y),
        (cm.dot(a, b, target=c.copy(), mult=2, scale_targets=0.5), 0.5 * z + 2 * x @ y),
        (c.copy().add_dot(a, b), z + x @ y),
        (c.copy().subtract_dot(a, b, np.uint8(2), 3), 3 * z - 2 * x @ y),
    ]:
        assert_holds(result, expected, 4e-4)


def test_a_matmul_into_its_own_operand(rng):
    matrix, x = pair(rng, (150, 150))
    matrix.set_trans(True)
    assert_holds(cm.dot(matrix, matrix, matrix), x.T @ x.T, 2e-4)


@pytest.mark.parametrize("shape", [*SHAPES, (3, 40_000), (40_000, 3), (40, 3001), (9000, 19), (1, 70_001)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions(rng, shape, axis):
    matrix, x = pair(rng, shape, -1)
    total, squares = x.sum(axis, keepdims=True), (x**2).sum(axis, keepdims=True)
    start, s = pair(rng, total.shape)
    assert_holds(matrix.sum(axis, poisoned(total.shape), 2), 2 * total)
    assert_holds(cm.sum(matrix.T, 1 - axis), total.T)
    assert_holds(matrix.sum_along_cols(), x.sum(1, keepdims=True))
    assert_holds(matrix.mean(axis), total / shape[axis])
    assert_holds(cm.mean(matrix.T, 1 - axis), total.T / shape[axis])
    assert_holds(matrix.sqsum(axis, mult=0.5), squares / 2)
    assert_holds(start.copy().add_sums(matrix, axis, 2, 3), 3 * s + 2 * total)
    assert start.add_sqsums(matrix, axis, 2, 3) is None
    assert_holds(start, 3 * s + 2 * squares, 3e-5)
    tied = np.round(x * 20)
    for name in ("max", "min", "argmax", "argmin"):
        result = getattr(CUDAMatrix(tied), name)(axis, poisoned(total.shape))
        np.testing.assert_array_equal(result.asarray(), getattr(np, name)(tied, axis, keepdims=True))


def test_extremes_skip_nan():
    matrix, largest = CUDAMatrix(np.array([[np.nan, np.nan], [-5, np.nan], [-2, np.nan]])), np.finfo(np.float32).max
    assert matrix.max(0).asarray().tolist() == [[-2, -largest]]
    assert matrix.min(0).asarray().tolist() == [[-5, largest]]
    assert matrix.argmax(0).asarray().tolist() == [[2, 0]]


@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (1001, 703)], ids=str)
def test_totals(rng, shape):
    (a, x), (b, y) = pair(rng, shape, 0), pair(rng, shape, 0)
    assert a.sum(mult=2) == pytest.approx(2 * x.sum(), rel=1e-5)
    assert cm.vdot(a, b) == cm.vdot(a.T, b.T) == pytest.approx((x * y).sum(), rel=1e-5)
    assert a.copy().mult(-1).manhattan_norm() == pytest.approx(x.sum(), rel=1e-5)
    for scale in (1, 1e25, 1e-25):
        assert a.copy().mult(scale).euclid_norm() / scale == pytest.approx(np.linalg.norm(x), rel=1e-5)
    assert a.allfinite()
    assert not a.divide(0).allfinite()


def test_errors():
    matrix, flagged = cm.empty((3, 4)), cm.empty((3, 4))
    flagged.set_trans(True)
    for message, mistakes in {
        "Incompatible matrix dimensions.": [
            lambda: matrix.add(cm.empty((4, 3))),
            lambda: matrix.add(1, cm.empty((4, 3))),
            lambda: matrix.add_row_vec(cm.empty((4, 1))),
            lambda: matrix.dot(matrix),
            lambda: matrix.sum(0, cm.empty((3, 1))),
            lambda: cm.vdot(matrix, cm.empty((3, 3))),
        ],
        "Incompatible transposedness.": [
            lambda: matrix.add(flagged),
            lambda: matrix.less_than(1, flagged),
            lambda: cm.vdot(matrix, matrix.T),
            lambda: cm.where(matrix, matrix, flagged),
        ],
        "Operation not supported on transposed matrices.": [lambda: flagged.max(0), lambda: flagged.slice(0, 1)],
    }.items():
        for mistake in mistakes:
            with pytest.raises(CUDAMatException) as caught:
                mistake()
            assert str(caught.value) == message
    for error, mistake in [
        (ValueError, lambda: matrix.add("1")),
        (ValueError, lambda: matrix.sum(2)),
        (TypeError, lambda: matrix.add_col_vec(None)),
        (TypeError, lambda: matrix.add(1, np.zeros((3, 4)))),
        (TypeError, lambda: cm.dot(matrix, None)),
        (TypeError, lambda: cm.exp(None)),
    ]:
        with pytest.raises(error):
            mistake()


@pytest.mark.parametrize("seed", range(5))
def test_runs_of_small_ops_on_overlapping_views_keep_their_order(seed):
    """Checks the order, since on a GPU ops share launches where no thread needs another's result."""
    rng = np.random.default_rng(seed)
    matrix, x = pair(rng, (300, 24))
    for _ in range(150):
        width = rng.choice([1, 6])
        (a, u), (b, v), (out, w) = (
            (matrix.col_slice(start, start + width), x[:, start : start + width])
            for start in rng.choice([0, 0, 6, 6, 12, 12, 18, 5], 3)
        )
        choice = rng.integers(5)
        if choice == 0:
            a.add_col_mult(b.col_slice(0, 1), -0.5, out)
            w[:] = u - 0.5 * v[:, :1]
        elif choice == 1:
            a.add_row_mult(b.col_slice(0, 1).slice(0, width).reshape((1, width)), 0.5, out)
            w[:] = u + 0.5 * v[:width, 0]
        elif choice == 2:
            (a * 0.25).mult(cm.sin(b.copy()), out, 0.5)
            w[:] = u * 0.25 * np.sin(v) + 0.5 * w
        else:
            cm.tanh(a.subtract(b, out)).add(0.5)
            w[:] = np.tanh(u - v) + 0.5
    assert_holds(matrix, x, 1e-4)
