"""Compares expressions on matrices with the same expressions on NumPy's arrays."""

import collections
import operator
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from matrices import pair

import cudamat as cm
from cudamat import cudamat_conv_gemm
from cudamat.matrix.array_like import protocols, ufuncs

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.1, 0.5, 2.5, -3.5, 7, 1e-30, -3e38, 88], np.float32)
UFUNCS = sorted(name for name in ufuncs.NAMES if isinstance(getattr(np, name, None), np.ufunc))
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
REDUCTIONS = ["sum", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all", "count_nonzero"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def on_device_only(monkeypatch):
    monkeypatch.setattr(protocols, "_on_host", lambda function, *_: pytest.fail(f"{function} ran on the host"))


def assert_same(actual, expected, tolerance=1e-5):
    """Checks a matrix or a number. Where NumPy has one axis, the matrix is a row or a column."""
    assert isinstance(
        actual, cm.CUDAMatrix | cm.TransposedCUDAMatrix if np.ndim(expected) else int | float | np.generic
    )
    values = np.asarray(actual)
    if np.ndim(expected) == 1:
        assert 1 in values.shape
        values = values.ravel()
    assert values.shape == np.shape(expected)
    np.testing.assert_allclose(values, np.asarray(expected, np.float64), rtol=tolerance, atol=tolerance)


def random_operand(rng, shape):
    """Returns a number, an array, a matrix or a `T` that broadcasts to the shape, and the same for NumPy."""
    values = rng.integers(-8, 9, [size if rng.random() < 0.7 else 1 for size in shape]).astype(np.float32) / 2
    number = float(rng.integers(-4, 5))
    kinds = [number, np.float32(number), values, cm.array(values), cm.array(values), cm.array(values.T).T]
    kind = rng.integers(len(kinds))
    return kinds[kind], np.float32(number) if kind < 2 else values


def random_index(rng, size):
    ends = [None, *range(-size - 1, size + 2)]
    kinds = [
        slice(None),
        slice(*(ends[at] for at in rng.integers(len(ends), size=2)), [None, 1, 2, -1, -3][rng.integers(5)]),
        slice(rng.integers(size), None, [1, 2, -1][rng.integers(3)]),
        int(rng.integers(-size, size)),
        rng.integers(-size, size, 3).tolist(),
        rng.permutation(size) < 1 + rng.integers(size),
    ]
    return kinds[rng.integers(len(kinds))]


def random_key(rng, shape):
    while True:
        key = tuple(random_index(rng, size) for size in shape)
        key = [key, key, key, key[0], (..., key[1])][rng.integers(5)]
        try:
            np.empty(shape)[key]
        except IndexError:
            continue
        return key


def random_expression(rng, shape, depth):
    """Returns a matrix of the shape, and NumPy's value. Halves and whole numbers keep every step exact."""
    if not depth:
        values = rng.integers(-6, 7, shape).astype(np.float32) / 2
        return cm.array(values), values
    match rng.integers(7):
        case 0:
            m, x = random_expression(rng, shape[::-1], depth - 1)
            return m.T, x.T
        case 1:
            m, x = random_expression(rng, (2 * shape[0], shape[1] + 1), depth - 1)
            return m[::-2, 1:], x[::-2, 1:]
        case 2:
            (m, x), (n, y) = (random_expression(rng, own, 0) for own in ((shape[0], 3), (shape[1], 3)))
            return m @ n.T, x @ y.T
        case 3:
            (m, x), (n, y) = random_expression(rng, shape, depth - 1), random_operand(rng, shape)
            return np.where(m > 0, n, -m), np.where(x > 0, y, -x)
        case 4:
            (m, x), axis = random_expression(rng, shape, depth - 1), int(rng.integers(-2, 2))
            reduce = [np.sum, np.max, np.min, np.argmax][rng.integers(4)]
            return abs(m) - reduce(m, axis, keepdims=True), (abs(x) - reduce(x, axis, keepdims=True)).astype(np.float32)
    (m, x), (n, y) = random_expression(rng, shape, depth - 1), random_operand(rng, shape)
    functions = [*(getattr(operator, name) for name in ("add", "sub", "mul", *COMPARISONS)), np.maximum, np.minimum]
    function, order = functions[rng.integers(len(functions))], rng.choice([1, -1])
    return function(*(m, n)[::order]), function(*(x, y)[::order]).astype(np.float32)


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions(seed, on_device_only):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        assert_same(*random_expression(rng, tuple(rng.choice([1, 2, 5, 33], 2).tolist()), 4))


@pytest.mark.parametrize("seed", range(4))
def test_random_indices_read_and_write(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        x = rng.standard_normal(rng.choice([1, 2, 7], 2)).astype(np.float32)
        m = cm.array(x) if rng.random() < 0.6 else cm.array(x.T).T
        key = random_key(rng, x.shape)
        assert_same(m[key], x[key], 0)
        values = rng.standard_normal(np.shape(x[key])[rng.integers(3) :]).astype(np.float32)
        m[key] = x[key] = values
        assert_same(m, x, 0)
        m[key] *= 2
        x[key] *= 2
        assert_same(m, x, 0)


@pytest.mark.parametrize("seed", range(2))
def test_slices_and_their_matrix_see_each_others_writes(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        x = rng.standard_normal((6, 5)).astype(np.float32)
        pairs = [(cm.array(x), x)]
        for _ in range(6):
            part, view = pairs[rng.integers(len(pairs))]
            key = tuple(slice(rng.integers(size // 2 + 1), None, rng.choice([1, 1, -1, 2])) for size in view.shape)
            pairs.append((part[key].T, view[key].T) if rng.random() < 0.3 else (part[key], view[key]))
            for own in pairs[rng.integers(len(pairs))]:
                own += 1
                own[:] -= own[::-1]
                own[0] = own[-1]
                own[own > 1] = 0.5
                own[:, ::2] /= 2
                np.maximum(own, own[:, :1], out=own)
        for part, view in pairs:
            assert_same(part, view, 0)


def test_rows_are_views_and_lists_are_copies():
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    results = []
    for own in (cm.array(x), x):
        first, rest, copy = own[0], own[1:3], own[[0, 1]]
        own += 100
        rest[:] += 1
        copy[0] = 9
        for row in own:
            row *= 2
        last = own[2]
        own[2] = own[1]
        above, below = own[0], own[1]
        own[1] = above  # A swap starts the same way.
        below *= 3
        results.append([part.tolist() for part in (own, first, rest, copy, last, below)])
    assert results[0] == results[1]


def with_maps(function, *settings):
    return lambda a, b, out: function(*(own.set_shape4d((4, 2, 2, 1)) for own in (a, out)), *settings)


def convolve(a, b, out):
    operands = a.set_shape4d((4, 1, 1, 4)), b.set_shape4d((4, 1, 1, 4)), out.set_shape4d((4, 1, 1, 4))
    cudamat_conv_gemm.convUp(*operands, cm.GetConvDesc(4, 4, 1, 1, 1, 1, 0, 0), 0.5)


CUDAMAT_CALLS = {
    "in place": lambda a, b, out: out.mult(2).add(a).add_col_vec(b.slice(1, 2)),
    "target": lambda a, b, out: a.mult(b, out, 0.5),
    "part of a view": lambda a, b, out: out.slice(1, 3).assign(a.slice(0, 2)).write_value(0, 0, b.read_value(1, 1)),
    "reshaped": lambda a, b, out: out.reshape((2, 8))[:1].add(a.reshape((2, 8))[1:]),
    "matmul": lambda a, b, out: out.add_dot(a, b.T),
    "reduction": lambda a, b, out: out.slice(0, 1).add_sums(a, 1).add(cm.vdot(a, b) + b.sum()),
    "blocks": lambda a, b, out: a.transpose(out).set_row_slice(0, 2, b.get_row_slice(1, 3)),
    "routine": lambda a, b, out: cm.softmax(a, out),
    "transfers": lambda a, b, out: out.overwrite(a.asarray() + np.asarray(b.copy())),
    "normalization": with_maps(cudamat_conv_gemm.ResponseNormCrossMap, 3, 0.1, 0.75, False),
    "convolution": convolve,
}


@pytest.mark.parametrize("name", CUDAMAT_CALLS)
def test_cudamats_own_calls_read_and_write_through_slices(rng, name):
    m, x = pair(rng, (13, 4))
    keys = np.s_[:4], np.s_[4:12:2], np.s_[11:3:-2]
    views = [m[key] for key in keys]
    m += 1
    x += 1
    copies = [cm.array(x[key]) for key in keys]
    for operands in (views, copies):
        CUDAMAT_CALLS[name](*operands)
    result = np.asarray(copies[2]).reshape((4, 4), order="F")
    assert not np.allclose(result, x[keys[2]])
    x[keys[2]] = result
    assert_same(m, x)


@pytest.mark.parametrize("other", [np.s_[1:3], np.s_[1:3, ::-1], np.s_[2:0:-1]])
def test_columns_are_swapped_between_two_slices_of_the_same_rows(rng, other):
    m, x = pair(rng, (4, 6))
    m[1:3].swap_columns(cm.array([[0, 1]]), cm.array([[3, 2]]), m[other])
    x[1:3, [0, 1]], x[other][:, [3, 2]] = x[other][:, [3, 2]], x[1:3, [0, 1]]
    assert_same(m, x, 0)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "split",
    [
        lambda rows: (rows[:, :2], rows.slice(2, 4)),
        lambda rows: (rows.slice(0, 5)[:, :5:4], rows.slice(1, 3)),
        lambda rows: (rows.reshape((3, 4))[1:, :2], rows.reshape((1, 12)).slice(7, 11).reshape((2, 2))),
    ],
)
def test_two_outputs_may_be_parts_of_one_slice(rng, split, order):
    m, x = pair(rng, (4, 6))
    gates, weights, expected = pair(rng, (8, 2))[0], pair(rng, (2, 3))[0], cm.array(x[1:3])
    for rows in (m[1:3], expected):
        cm.lstm_fprop2_init(gates.copy(), *split(rows)[::order], weights)
    result = np.asarray(expected).reshape((2, 6), order="F")
    assert np.count_nonzero(result != x[1:3]) == 8
    x[1:3] = result
    assert_same(m, x, 0)


@pytest.mark.parametrize("name", ["matmul", "convolution", "upload"])
def test_a_thread_that_reads_a_slice_does_not_undo_a_write(request, name):
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-6)
    operands = cm.ones((128, 128)), cm.eye(128), cm.zeros((256, 128))[::2]
    ones, identity, part = (own.set_shape4d((128, 1, 1, 128)) for own in operands)
    write = {
        "matmul": lambda: part.add_dot(ones, identity),
        "convolution": lambda: cudamat_conv_gemm.convUp(*operands, cm.GetConvDesc(128, 128, 1, 1, 1, 1, 0, 0), 1),
        "upload": lambda: part.overwrite(np.asarray(part) + 1),
    }[name]
    done = threading.Event()

    def read():
        while not done.is_set():
            part.sum()

    with ThreadPoolExecutor(1) as threads:
        reader = threads.submit(read)
        try:
            for _ in range(300):
                write()
        finally:
            done.set()
        reader.result()
    assert_same(part, np.full((128, 128), 300))


def test_a_slice_that_is_not_contiguous_cannot_be_shared():
    with pytest.raises(BufferError, match="copy"):
        cm.ones((3, 3))[:2].__dlpack__()


@pytest.mark.parametrize("shape", [(1, 70), (70, 2), (5, 32), (33, 100)])
@pytest.mark.parametrize("threshold", [-9, 0, 2, 9])
def test_a_mask_reads_row_by_row(rng, shape, threshold):
    m, x = pair(rng, shape)
    assert_same(m[m > threshold], x[x > threshold])
    assert_same(m[1:][m[1:] > threshold], x[1:][x[1:] > threshold])


def test_masks_and_matrices_as_indices(rng):
    m, x = pair(rng, (6, 4))
    assert_same(m[m > 0], x[x > 0])
    assert_same(m[m[:, 0] > 0], x[x[:, 0] > 0])
    assert_same(m[:, ~(m[0] > 0)], x[:, x[0] <= 0])
    assert_same(m[range(6), m.argmax(1)], x.max(1))
    assert_same(m[np.ix_([0, 2], [3, 1, 1])], x[np.ix_([0, 2], [3, 1, 1])])
    assert_same(m[[]], x[[]])
    for own in (m, x):
        own[(own < -1) | (own > 2)] = 0
        own[own > 0] = -own[own > 0]
        own[1:] = own[:-1]
        own[:, [0, 1]] = own[:, [1, 0]]
    assert_same(m, x)


@pytest.mark.parametrize(
    "key",
    [6, (0, -5), [0, 6], (0, 0, 0), None, 1.0, True, [0.5], [True], ([0, 1], [0, 1, 2]), [[0, 1], [1, 0]], "a", 2**70],
    ids=repr,
)
def test_a_bad_index_changes_nothing(rng, key):
    m, x = pair(rng, (6, 4))
    for own in (key, cm.array([0.5]), cm.array([np.nan]), cm.ones((6, 4)), cm.ones((2, 2)) > 0, cm.ones(6)):
        with pytest.raises(IndexError):
            m[own] = 0
    with pytest.raises(ValueError, match="broadcast"):
        m[:2] = np.ones((3, 4))
    assert_same(m, x)


@pytest.mark.parametrize("name", UFUNCS)
def test_ufuncs_on_special_values(name, on_device_only):
    ufunc = getattr(np, name)
    operands = (SPECIAL[:, None], SPECIAL[None])[: ufunc.nin]
    given = [own != 0 if name.startswith(("bitwise", "invert")) else own for own in operands]
    with np.errstate(all="ignore"):
        expected = ufunc(*given)
    np.testing.assert_allclose(np.asarray(ufunc(*map(cm.array, operands))), expected, rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_operators_broadcast_in_every_form(rng, name):
    apply, apply_in_place = getattr(operator, name), getattr(operator, f"i{name}")
    for shape in ((5, 3), (5, 1), (1, 3), (1, 1)):
        x, y = (rng.integers(1, 9, own).astype(np.float32) / 2 for own in ((5, 3), shape))
        for left, right in ((x, y), (y, x), (y, 2), (0.5, y), (y[:, :1], x[:1])):
            assert_same(apply(*(cm.array(own) if np.ndim(own) else own for own in (left, right))), apply(left, right))
        m = cm.array(x)
        assert apply_in_place(m, y) is m
        assert_same(m, apply(x, y))
    with pytest.raises(ValueError, match="broadcast"):
        apply_in_place(cm.ones((5, 1)), m)


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (3, 20_000)])
def test_reductions(rng, name, shape, on_device_only):
    function, plain = getattr(np, name), rng.integers(-3, 4, shape).astype(np.float32)
    special = np.where(rng.random(shape) < 0.2, rng.choice(SPECIAL[:3], shape), plain)
    for x in (plain, special, np.full(shape, -np.inf, np.float32), plain + 1000):
        for m in (cm.array(x), cm.array(x.T).T):
            for axis in (None, 0, 1, -1):
                assert_same(function(m, axis), function(x.astype(np.float64), axis), 1e-4)
                assert_same(function(m, axis, keepdims=True), function(x.astype(np.float64), axis, keepdims=True), 1e-4)
                if x is plain and hasattr(x, name):
                    assert_same(getattr(m, name)(axis=axis), function(x, axis), 1e-4)


def test_empty_matrices():
    m = cm.zeros((0, 3))
    assert (m + cm.ones(3)).shape == (0, 3) and m.sum() == 0 and np.isnan(m.mean()) and m.all() and not m.any()
    with pytest.raises(ValueError, match="no extreme"):
        np.max(m, 0)


FUNCTIONS = {
    "clip": lambda x: np.clip(x, -1, x[:1] + 3) + x.clip(max=1),
    "joins": lambda x: np.concatenate([np.hstack([x, x[:, :1]]), np.vstack([np.ones(5), np.ones((2, 5))])]),
    "flat join": lambda x: np.concatenate([x, x.T], None),
    "reshape": lambda x: np.reshape(x, (-1, 3)) + np.reshape(x.T, (8, 3), order="F"),
    "ravel": lambda x: x.ravel() - np.ravel(x, "F"),
    "products": lambda x: (
        np.dot(x, np.transpose(x)) + np.matmul(np.ones((6, 4)), x.T) + np.outer(x[:, 0], np.arange(6))
    ),
    "vector products": lambda x: (np.arange(6) @ x).sum() + (x @ np.arange(4)).sum(),
    "norms": lambda x: np.linalg.norm(x, axis=1, keepdims=True) / np.linalg.norm(x),
    "cumsum": lambda x: np.cumsum(x, 0) + np.cumsum(x, -1) + np.cumsum(x).max(),
    "deviation": lambda x: x.std(ddof=1) + np.var(x, 0, ddof=2) + x.sum(axis=(0, 1)),
    "ufunc methods": lambda x: np.add.reduce(x) + np.maximum.reduce(x, None),
    "likes": lambda x: np.zeros_like(x) + np.full_like(x.T, 3).T * np.ones_like(x) + np.copy(x) + np.round(x),
    "sizes": lambda x: np.size(x) + np.ndim(x) + np.shape(x.T)[0] + len(x) + x.ndim + len(list(x.T)),
}


# In NumPy, these have operands with one axis.
FUNCTIONS |= {
    "accuracy": lambda x: (x.argmax(1) == np.array([0, 1, 2, 3, 0, 1])).mean(),
    "residuals": lambda x: (np.tanh(x @ np.arange(4)) - np.arange(6)) ** 2,
    "log likelihood": lambda x: np.log(np.exp(x).sum(1)) - x[np.arange(6), x.argmax(1)],
    "column of pairs": lambda x: x[np.arange(6)[:, None], x.argmax(1, keepdims=True)],
    "new axes": lambda x: x / abs(x).sum(1)[:, None] + x[0][:, None][0] + x[:4, 0][None, :] + x[0][None],
    "column as a row": lambda x: x * x[:4, 0] + np.where(x[:4, 1] > 0, x[0], 1),
    "vector indices": lambda x: x[0][::-1] + x[1][2] + x.sum(0)[[1, 0, 1, 3]] + x[:, 0][x[:, 0] >= x[:, 0].max()][0],
    "vector as a table": lambda x: x[0][np.array([[0, 1], [3, 2]])],
    "vector lengths": lambda x: len(x[x > 0]) + max(x[0]) + np.sum(x[0], 0) + x[:, 0].max(-1) + np.linalg.norm(x[0], 2),
    "inner products": lambda x: x @ x[0] + x[0] @ x[1] + np.dot(x[:4, 0], x[0]) + x[0].T @ x.T,
    "vector joins": lambda x: np.vstack([np.concatenate([x[:, 0], x[0]]), np.hstack([x[1], np.cumsum(x[:, 1], 0)])]),
    "conversions": lambda x: (x > 0).astype(np.float32) + x.mean(dtype=np.float32) + ~x.any() + int(x[0, 0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(rng, name, on_device_only):
    m, x = pair(rng, (6, 4))
    assert_same(FUNCTIONS[name](m), FUNCTIONS[name](x))
    assert_same(m, x, 0)


def test_other_functions_get_copies_and_lose_no_write(rng):
    m, x = pair(rng, (4, 4))
    for function in (np.sort, np.median, np.linalg.inv, np.cbrt, lambda own: np.stack(collections.deque([own, own.T]))):
        np.testing.assert_allclose(function(m), function(x), rtol=1e-4)
    assert np.allclose(m.T, x.T) and np.sum(m, 0, np.float64).dtype == np.float64
    with pytest.raises(ValueError, match="read-only"):
        np.fill_diagonal(m, 0)
    host = np.ones((4, 4))
    host += m
    np.testing.assert_allclose(host, x + 1)
    for own in (m, x):
        np.add.at(own, ([0, 0], [1, 1]), 1)
        assert np.cbrt(own, out=own) is own and np.add(own, 1, out=own, where=own > 0) is own
        np.sum(own, 1, out=own[:, :1], keepdims=True)
    assert_same(m, x)


def test_vectors_are_updated_and_reach_numpy_with_one_axis(rng):
    m, x = pair(rng, (5, 3))
    for function in (np.sort, np.diff, np.diag, lambda own: np.where(own > 0)[0], lambda own: np.linalg.norm(own, 1)):
        for key in (np.s_[:, 0], 1):
            np.testing.assert_allclose(function(m[key]), function(x[key]), rtol=1e-5)
    assert np.allclose(m.sum(1), x.sum(1)) and np.allclose(m.sum(1), x.sum(1, keepdims=True))
    assert_same(m - m.mean(1), x - x.mean(1, keepdims=True))
    for own in (m, x):
        own[:, 0] += np.arange(5)
        own[0][1] = 9
        own[1:3] = own[:3, 2]
        own @= np.triu(np.ones((3, 3)))
        np.add.at(own, own.argmin(1), 1)
    assert_same(m, x)


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_shuffling_keeps_every_row():
    values = np.arange(12).reshape(6, 2)
    for m in (cm.array(values), cm.array(values.T).T, cm.array(values[:, :1]), cm.array(values[:, 0])):
        np.random.RandomState(1).shuffle(m)
        assert np.asarray(m).ravel()[:: np.size(m) // 6].tolist() == [4, 2, 8, 0, 6, 10]


def test_constructors():
    for name, arguments in [
        *[("zeros", [(2, 3)]), ("ones", [4]), ("full", [(2, 3), [1, 2, 3]]), ("eye", [3]), ("eye", [2, 5, 2])],
        *[("eye", [4, 2, -3]), ("arange", [1, 9, 2]), ("linspace", [0, 1, 7]), ("array", [[[1, 2], [3, 4]]])],
    ]:
        assert_same(getattr(cm, name)(*arguments), getattr(np, name)(*arguments))
    m = cm.ones(1)
    assert cm.asarray(m) is m and cm.array(m) is not m and float(m) == m.item() == 1 and m.dtype == np.float32
    for mistake in (lambda: cm.zeros(2, int), lambda: cm.array([1j]), lambda: m + np.ones((1, 1, 1)), lambda: m < None):
        with pytest.raises(TypeError):
            mistake()


def test_only_a_comparison_has_a_truth_value():
    m, other = cm.zeros((2, 2)), cm.zeros((2, 2))
    assert m and m.T and cm.zeros(1) and {m: 1, other: 2}[other] == 2 and m in [m] and 0 in m
    assert operator.ne(m, None) is True and (m == other).all() and not (m != other).any()
    assert cm.ones(1) > 0 and not cm.ones(1) > 1
    for mask in (m == other, (m < 1).T, (m < 1)[0], ~(m < 1)):
        with pytest.raises(ValueError, match="ambiguous"):
            bool(mask)
    assert pickle.loads(pickle.dumps(m[0])).shape == (1, 2) and m != []


def test_expressions_can_be_captured(rng):
    m, x = pair(rng, (6, 4))

    def update(own):
        own[::2] += np.tanh(own[1::2] - own.mean(0)) ** 2
        own[own < 0] = 0.5

    with cm.capture() as step:
        update(m)
        for mistake in (lambda: m[[0]], lambda: m + x, lambda: m[0, 0], m.max):
            with pytest.raises(cm.CUDAMatException):
                mistake()
    for _ in range(2):
        step.replay()
        update(x)
    assert_same(m, x)
