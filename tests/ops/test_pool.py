import numpy as np
import pytest
import reference
from engines import CPU, GPU_BFLOAT16, GPU_FLOAT32, assert_matches, each_type, run

from cudamat.ops import pool
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.runtime.errors import ShapeError

CASES = {
    "overlapping": ((3, 25, 25, 48), Window((4, 4), (2, 2))),
    "padded and ragged": ((2, 8, 11, 5), Window((3, 3), (2, 2), (1, 1))),
    "oblong": ((2, 9, 7, 3), Window((2, 4), (3, 1), (0, 2))),
    "global": ((3, 17, 16, 9), Window((17, 16))),
    "ceil": ((2, 8, 10, 11), Window((3, 3), (2, 2), ceil=True)),
    "ceil and unequal padding": ((2, 7, 9, 8), Window((3, 4), (3, 2), (1, 0), (0, 2), ceil=True)),
    "one pixel": ((1, 1, 1, 1), Window((1, 1))),
}


def tied_values(rng, shape):
    """Returns values that are mostly negative, so that padding would be the maximum if it counted."""
    return rng.integers(-9, 2, shape).astype(float)


@each_type
@pytest.mark.parametrize("kind", [Kind.AVERAGE, Kind.EVERY_MAXIMUM])
@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward(engine, rng, case, kind):
    shape, window = CASES[case]
    values = tied_values(rng, shape)
    expected = reference.pool(values, window, kind is Kind.AVERAGE)
    x, y, dx = engine.put(values), engine.poisoned(expected.shape), engine.poisoned(shape)
    dy, dy_values = engine.random(rng, expected.shape)
    run(pool.forward(x, y, window, kind) + pool.backward(dy, dx, window, kind, x, y))
    assert_matches(y, expected)
    assert_matches(dx, reference.pool_gradient(values, dy_values, window, kind is Kind.AVERAGE))


@each_type
@pytest.mark.parametrize("case", ["padded and ragged", "ceil and unequal padding"])
def test_an_average_can_count_the_padding(engine, rng, case):
    (_, *shape), window = CASES[case]
    x, values = engine.random(rng, (1, *shape))
    expected = reference.padded_average(values, window)
    (dy, dy_values), y, dx = (
        engine.random(rng, expected.shape),
        engine.poisoned(expected.shape),
        engine.poisoned(x.shape),
    )
    run(pool.forward(x, y, window, Kind.PADDED_AVERAGE) + pool.backward(dy, dx, window, Kind.PADDED_AVERAGE))
    assert_matches(y, expected)
    impulses = np.eye(shape[0] * shape[1]).reshape(-1, *shape[:2], 1)
    assert_matches(dx, (reference.padded_average(impulses, window) * dy_values).sum((1, 2)).reshape(x.shape))


@pytest.mark.parametrize(
    ("engine", "positive_only"),
    [(CPU, False), (GPU_FLOAT32, True), (GPU_BFLOAT16, False), (GPU_BFLOAT16, True)],
    indirect=["engine"],
    ids=str,
)
@pytest.mark.parametrize("case", CASES)
def test_only_the_first_maximum_gets_the_gradient(engine, rng, case, positive_only):
    shape, window = CASES[case]
    values = tied_values(rng, shape)
    expected = reference.pool(values, window, False)
    x, y, dx = engine.put(values), engine.poisoned(expected.shape), engine.poisoned(shape)
    (dy, dy_values), argmax_indices = engine.random(rng, expected.shape), pool.argmax_for(y, window)
    run(
        pool.forward(x, y, window, Kind.FIRST_MAXIMUM, argmax_indices, positive_only)
        + pool.backward(dy, dx, window, Kind.FIRST_MAXIMUM, x, y, argmax_indices)
    )
    assert_matches(y, expected)
    gradient = reference.pool_gradient(values, dy_values, window, False, first_only=True)
    assert_matches(dx, gradient * (values > 0) if positive_only else gradient)


def test_a_window_that_could_hold_only_padding_is_refused():
    with pytest.raises(ShapeError, match="padding"):
        pool.positions(Window((2, 2), (1, 1), (2, 0)), 5, 5)


def test_reference_gives_ties_the_whole_gradient():
    gradient = reference.pool_gradient(np.ones((1, 2, 2, 1)), np.full((1, 1, 1, 1), 3.0), Window((2, 2)), False)
    assert gradient.ravel().tolist() == [3, 3, 3, 3]
