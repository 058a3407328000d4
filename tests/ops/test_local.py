import numpy as np
import pytest
import reference
from engines import assert_matches, each_type, run

from cudamat.ops import local
from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.ops.images import Window
from cudamat.runtime.dtypes import FLOAT32

CASES = {
    "one of everything": ((1, 1, 1, 1), 1, Window((1, 1))),
    "padded": ((3, 4, 3, 3), 5, Window((3, 3), (1, 1), (1, 1))),
    "strided and ragged": ((2, 6, 5, 2), 9, Window((2, 3), (3, 2), (1, 0), (0, 1))),
}


def gradient_of(function, operand, dy):
    """Returns the gradient of a linear function, from its value at each unit vector."""
    units = np.eye(operand.size).reshape(-1, *operand.shape)
    return np.reshape([np.sum(function(unit) * dy) for unit in units], operand.shape)


@each_type
@pytest.mark.parametrize("case", CASES)
def test_all_three_passes(engine, rng, case):
    shape, count, window = CASES[case]
    rows, columns = window.positions(*shape[1:3])
    x, x_values = engine.random(rng, shape)
    filters, filter_values = engine.random(rng, (count, *window.size, rows * columns * shape[3]))
    dy, dy_values = engine.random(rng, (shape[0], rows, columns, count))
    bias, bias_values = engine.random(rng, (1, rows, columns, count), FLOAT32)
    y, dx, dw = engine.poisoned(dy.shape), engine.poisoned(shape), engine.poisoned(filters.shape, FLOAT32)
    run(
        local.forward(x, filters, y, window, Epilogue(bias=bias, activation=Activation.TANH))
        + local.input_gradient(dy, filters, dx, window)
        + local.weight_gradient(x, dy, dw, window, Epilogue(0.5))
    )
    assert_matches(y, np.tanh(reference.local(x_values, filter_values, window) + bias_values))
    assert_matches(dx, gradient_of(lambda x: reference.local(x, filter_values, window), x_values, dy_values))
    assert_matches(dw, gradient_of(lambda w: reference.local(x_values, w, window), filter_values, dy_values) / 2)
