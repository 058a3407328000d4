import numpy as np
import pytest
from engines import assert_matches, each_type, run
from scipy.special import log_softmax, softmax

from convnet.ir.ops.softmax import Softmax
from cudamat.ops.epilogue import PLAIN, Epilogue
from cudamat.runtime.dtypes import FLOAT32

AXES = {"ALL": (1, 2, 3), "CHANNELS": 3, "HEIGHT": 1, "WIDTH": 2}
CASES = [
    *(((3, 5, 19, 13), axis) for axis in AXES),
    ((2, 3, 1, 1), "CHANNELS"),
    ((3, 1, 1, 9001), "CHANNELS"),
    ((2, 300, 2, 3), "HEIGHT"),
]


@each_type
@pytest.mark.parametrize(("shape", "axis"), CASES, ids=str)
def test_forward_and_backward(engine, rng, shape, axis):
    op = Softmax(axis=axis)
    (x, values), (dy, dy_values), (addend, added) = (engine.random(rng, shape) for _ in range(3))
    y, dx = engine.poisoned(shape, FLOAT32), engine.poisoned(shape)
    run(op.launches(x, None, y, PLAIN) + op.launches(y, dy, dx, Epilogue(scale=100.0, addend=addend)))
    expected = softmax(values, AXES[axis])
    assert_matches(y, expected)
    assert_matches(dx, 100 * expected * (dy_values - (expected * dy_values).sum(AXES[axis], keepdims=True)) + added)


@each_type
@pytest.mark.parametrize(("shape", "axis"), CASES, ids=str)
@pytest.mark.parametrize("spread", [1, 200])  # The larger one gives probabilities that are too small for float32.
def test_the_logarithm_and_its_gradient(engine, rng, shape, axis, spread):
    op, x = Softmax(axis=axis, log=True), engine.put(spread * (5 + rng.standard_normal(shape)))
    (dy, dy_values), values = engine.random(rng, shape), x.download().astype(np.float64)
    y, dx = engine.poisoned(shape), engine.poisoned(shape)
    run(op.launches(x, None, y, PLAIN) + op.launches(x, dy, dx, PLAIN))
    assert_matches(y, log_softmax(values, AXES[axis]), noise=1e-6)
    assert_matches(dx, dy_values - softmax(values, AXES[axis]) * dy_values.sum(AXES[axis], keepdims=True))


@each_type
def test_a_masked_input_leaves_the_other_logarithms_and_all_gradients_finite(engine):
    x, dy = (engine.put(np.reshape(row, (1, 1, 1, 3))) for row in ([2, -np.inf, 2], [1.0, 0, 0]))
    op, y, dx = Softmax(axis="CHANNELS", log=True), engine.poisoned(x.shape, FLOAT32), engine.poisoned(x.shape)
    run(op.launches(x, None, y, PLAIN) + op.launches(x, dy, dx, PLAIN))
    assert_matches(dx, np.reshape([0.5, 0, -0.5], x.shape))
    np.testing.assert_allclose(y.download().ravel(), [-np.log(2), np.finfo(np.float32).min, -np.log(2)], rtol=1e-6)


@each_type
@pytest.mark.parametrize(("shape", "axis"), [((-1, 1, 1, 3), "CHANNELS"), ((-1, 3, 1, 1), "HEIGHT")], ids=str)
def test_large_and_infinite_inputs_give_the_limit_and_nan_stays_in_its_row(engine, shape, axis):
    rows = {
        (6e4, -6e4, 6e4): (0.5, 0, 0.5),
        (-6e4, -6e4, -np.inf): (0.5, 0.5, 0),
        (1, np.nan, 2): (np.nan,) * 3,
        (np.inf, 6e4, -np.inf): (1, 0, 0),
        (np.inf, 0, np.inf): (0.5, 0, 0.5),
        (-np.inf,) * 3: (1 / 3,) * 3,
    }
    x = engine.put(np.reshape(list(rows), shape))
    y = engine.poisoned(x.shape)
    run(Softmax(axis=axis).launches(x, None, y, PLAIN))
    np.testing.assert_allclose(y.download().reshape(-1, 3), list(rows.values()), rtol=2**-8)
