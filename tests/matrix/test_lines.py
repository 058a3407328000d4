import numpy as np
import pytest
from matrices import SHAPES, assert_holds, pair, poisoned
from scipy import sparse, special

import cudamat as cm
from cudamat import CUDAMatException, CUDAMatrix

each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


@pytest.mark.parametrize(("name", "combine"), [("add_diagonal", np.add), ("mult_diagonal", np.multiply)])
def test_diagonals(rng, name, combine):
    (matrix, x), (target, t), (vector, v) = pair(rng, (37, 37)), pair(rng, (37, 37)), pair(rng, (1, 37))
    np.fill_diagonal(t, combine(x.diagonal(), v[0]))
    assert_holds(getattr(matrix, name)(vector, target), t)
    np.fill_diagonal(x, combine(x.diagonal(), 3))
    assert_holds(getattr(matrix, name)(3), x)
    for error, x, val in [(AssertionError, vector, 1), (ValueError, matrix, "1"), (CUDAMatException, matrix, target)]:
        with pytest.raises(error):
            getattr(x, name)(val)


@each_shape
@pytest.mark.parametrize("axis", [0, 1])
def test_norm_limit(rng, shape, axis):
    matrix, x = pair(rng, shape)
    lengths = np.linalg.norm(x, axis=axis, keepdims=True)
    limit = np.median(lengths)
    assert_holds(matrix.norm_limit(limit, axis, poisoned(shape)), x * np.minimum(limit / lengths, 1))
    assert_holds(matrix.norm_limit(limit, axis, constraint=1), x * limit / lengths)
    assert_holds(cm.empty(shape).norm_limit(1, axis, constraint=1), np.zeros(shape))


@each_shape
def test_unit_rows_and_running_sums(rng, shape):
    (matrix, x), (val, v) = pair(rng, shape), pair(rng, shape, 1)
    r = np.linalg.norm(v, axis=1, keepdims=True)
    assert_holds(matrix.cumsum(0), x.cumsum(0))
    assert_holds(val.cumsum(0, target=val.copy()), v.cumsum(0))
    assert_holds(matrix.normalize_backprop(val), x / r - v * (v * x).sum(1, keepdims=True) / r**3)
    assert_holds(val.cumsum(0, None, val), v.cumsum(0))


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csr_array])
@pytest.mark.parametrize("density", [0, 0.05, 1])
def test_sparse_matmuls(rng, kind, density):
    values = rng.standard_normal((70, 33)) * (rng.random((70, 33)) < density)
    matrix, (dense, y) = cm.SparseCUDAMatrix(kind(values), copy_on_host=False), pair(rng, (33, 9))
    assert (matrix.size, matrix.scipy_array.dtype) == ((70, 33), np.float32)
    assert_holds(cm.sparse_dot(matrix, dense), values @ y)
    assert_holds(cm.sparse_dot(matrix, dense, -2, poisoned((70, 9))), -2 * values @ y, 3e-5)


def test_sparse_mistakes():
    host = sparse.csr_matrix(np.eye(3))
    matrix = cm.SparseCUDAMatrix(host, copy_to_device=False)
    with pytest.raises(CUDAMatException, match="not in device memory"):
        cm.sparse_dot(matrix, cm.empty((3, 1)))
    matrix.copy_to_device()
    with pytest.raises(CUDAMatException, match="dimensions"):
        cm.sparse_dot(matrix, cm.empty((4, 1)))
    with pytest.raises(AssertionError, match="tocsr"):
        cm.SparseCUDAMatrix(host.tocoo())
    matrix.scipy_array.indices[1] = 3
    with pytest.raises(CUDAMatException, match="indices"):
        matrix.copy_to_device()


def bessel_ratio(x, order=0):
    return special.ive(order + 1, x) / special.ive(order, x)


def test_bessel_ratios():
    x = np.float32([[0, 1e-20, -3, -500, 1e8, *np.linspace(0.01, 60, 999)]]).astype(float)
    np.testing.assert_allclose(CUDAMatrix(x).apply_bessel_ratio_activation().asarray(), bessel_ratio(x), 1e-6)
    x = x[:, 5:]
    result = CUDAMatrix(x).apply_bessel_ratio_activation_continued_fraction(2.5, 80, poisoned(x.shape))
    assert_holds(result, bessel_ratio(x, 2.5))
    assert_holds(CUDAMatrix(x).apply_bessel_ratio_activation_continued_fraction(1, 2), 1 / (4 / x + x / 6))


@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (130, 33)], ids=str)
def test_capsules(rng, shape):
    def squashed(x):
        return x * bessel_ratio(np.linalg.norm(x, axis=0)) / np.linalg.norm(x, axis=0)

    def objective(x):  # whose gradient the derivative is
        return (g * squashed(x)).sum(0) + 0.3 / 2 * np.log(2**2 + (x**2).sum(0))

    (matrix, x), (gradient, g) = pair(rng, shape), pair(rng, shape)
    lengths, ratios, output = poisoned((1, shape[1])), poisoned((1, shape[1])), poisoned(shape)
    assert matrix.apply_capsule_activation(lengths, ratios, output) is matrix
    assert_holds(lengths, np.linalg.norm(x, axis=0, keepdims=True))
    assert_holds(ratios, bessel_ratio(np.linalg.norm(x, axis=0, keepdims=True)))
    assert_holds(output, squashed(x))
    expected = [(objective(x + nudge) - objective(x - nudge)) / 2e-5 for nudge in 1e-5 * np.eye(shape[0])[:, :, None]]
    assert gradient.apply_capsule_derivative_of_activation(output, lengths, ratios, 0.3, 2) is gradient
    assert_holds(gradient, expected)
