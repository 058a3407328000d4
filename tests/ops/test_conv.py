import numpy as np
import pytest
import reference
from engines import assert_matches, run

from cudamat.ops import conv
from cudamat.ops.epilogue import Activation, Epilogue, Gate
from cudamat.ops.images import Window
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError

# The image's shape, the number of filters, and the window.
CASES = {
    "one of everything": ((1, 1, 1, 1), 1, Window((1, 1))),
    "grey stem": ((5, 13, 11, 1), 48, Window((4, 4))),
    "colour stem": ((3, 21, 23, 3), 24, Window((7, 7), (2, 2), (1, 1))),
    "odd channels": ((3, 9, 7, 13), 19, Window((3, 2), (1, 2), (2, 0))),
    "whole slabs": ((4, 10, 10, 128), 64, Window((3, 3), (1, 1), (1, 1))),
    "ragged slabs": ((3, 12, 9, 96), 200, Window((5, 5), (2, 2))),
    "pointwise": ((7, 5, 6, 72), 136, Window((1, 1))),
    "stride past the window": ((2, 11, 10, 40), 16, Window((2, 1), (3, 4))),
    "padding past the window": ((2, 4, 5, 8), 8, Window((2, 2), (1, 1), (3, 2))),
    "stride past the copy engine": ((2, 20, 20, 32), 32, Window((3, 3), (9, 9), (1, 1))),
    "fully connected": ((37, 3, 3, 50), 10, Window((3, 3))),
    "deep and narrow": ((5, 1, 1, 3001), 70, Window((1, 1))),
    "many points": ((33, 30, 31, 16), 3, Window((3, 3), (1, 1), (1, 1))),
}


def check_all_three(engine, rng, shape, count, window):
    noise = 4e-3 if engine.tf32 else 5e-5
    x, x_values = engine.random(rng, shape)
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3]))
    expected = reference.conv(x_values, filter_values, window)
    dy, dy_values = engine.random(rng, expected.shape)
    y, dx, dw = engine.poisoned(dy.shape), engine.poisoned(shape), engine.poisoned(filters.shape, FLOAT32)
    run(
        conv.forward(x, filters, y, window, tf32=engine.tf32)
        + conv.input_gradient(dy, filters, dx, window, tf32=engine.tf32)
        + conv.weight_gradient(x, dy, dw, window, tf32=engine.tf32)
    )
    expected_dx, expected_dw = reference.conv_gradients(x_values, filter_values, dy_values, window)
    assert_matches(y, expected, noise)
    assert_matches(dx, expected_dx, noise * np.prod(window.stride) ** 0.5)  # most of dx may be zeros
    assert_matches(dw, expected_dw, noise)


@pytest.mark.parametrize("case", CASES)
def test_awkward_shapes(engine, rng, case):
    check_all_three(engine, rng, *CASES[case])


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(engine, seed):
    rng = np.random.default_rng(seed)
    size, stride, padding = (tuple(rng.integers(low, high, 2).tolist()) for low, high in [(1, 6), (1, 3), (0, 3)])
    shape = rng.integers([1, *size, 1], [9, 15, 15, 90]).tolist()
    check_all_three(engine, rng, tuple(shape), int(rng.integers(1, 150)), Window(size, stride, padding))


@pytest.mark.parametrize("case", ["odd channels", "ragged slabs", "fully connected", "stride past the window"])
def test_epilogues(engine, rng, case):
    shape, count, window = CASES[case]
    (x, x_values), (filters, filter_values) = (engine.random(rng, s) for s in (shape, (count, *window.size, shape[3])))
    plain = reference.conv(x_values, filter_values, window)
    bias, bias_values = engine.random(rng, (1, *plain.shape[1:]) if count % 2 else (1, 1, 1, count), FLOAT32)
    (dy, dy_values), (addend, addend_values) = engine.random(rng, plain.shape), engine.random(rng, shape)
    y, dx = engine.poisoned(plain.shape), engine.poisoned(shape)
    forward = Epilogue(0.5, bias, dy, Activation.RELU)
    backward = Epilogue(addend=addend, gate=Gate(Activation.RELU, x, 0.5))
    run(
        conv.forward(x, filters, y, window, forward, engine.tf32)
        + conv.input_gradient(dy, filters, dx, window, backward, engine.tf32)
    )
    noise = 8e-3 if engine.tf32 else 5e-5
    assert_matches(y, np.maximum(0.5 * plain + bias_values + dy_values, 0), noise)
    plain_dx = reference.conv_gradients(x_values, filter_values, dy_values, window)[0]
    assert_matches(dx, 2 * (plain_dx + addend_values) * (x_values > 0), noise)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (7, 3, 5, 13), (100, 25, 25, 48), (3, 1, 1, 5000)], ids=str)
@pytest.mark.parametrize("is_shared", [True, False])
def test_bias_gradient(engine, rng, shape, is_shared):
    dy, values = engine.random(rng, shape)
    expected = 0.25 * values.sum((0, 1, 2) if is_shared else 0, keepdims=True)
    db = engine.poisoned(expected.shape, FLOAT32)
    run(conv.bias_gradient(dy, db, Epilogue(0.25)))
    assert_matches(db, expected)


def test_shapes_that_do_not_fit_are_named(engine):
    x, filters, y = (engine.poisoned(shape) for shape in [(2, 5, 5, 3), (4, 3, 3, 3), (2, 4, 3, 4)])
    with pytest.raises(ShapeError, match=r"expected \w+\[2, 3, 3, 4\], but got \w+\[2, 4, 3, 4\]"):
        conv.forward(x, filters, y, Window((3, 3)))
