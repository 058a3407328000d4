import numpy as np
import pytest
from engines import assert_matches, each_type, run

from cudamat.ops.epilogue import Epilogue
from cudamat.ops.resize import Resampling, resize
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError

# The source's shape, the result's height and width, and the taps along each.
CASES = {
    "one of everything": ((1, 1, 1, 1), (1, 1), (1, 1)),
    "one tap": ((3, 5, 4, 3), (11, 3), (1, 1)),
    "few taps": ((2, 7, 6, 19), (9, 13), (2, 4)),
    "many taps": ((2, 23, 21, 8), (3, 2), (11, 9)),
}


def banded(rng, size, extent, taps):
    """Returns a random table, some of whose taps are repeated or 0, and its matrix."""
    sources = (np.sort(rng.integers(-1, extent, size))[:, None] + np.arange(taps)).clip(0, extent - 1)
    weights = np.float32(rng.standard_normal(sources.shape)) * (rng.random(sources.shape) < 0.8)
    matrix = np.einsum("it,itj->ij", weights, np.eye(extent)[sources])
    return Resampling.of(np.arange(size)[:, None], sources, weights, size, extent), matrix


@each_type
@pytest.mark.parametrize("case", CASES)
def test_a_table_and_its_transpose(engine, rng, case):
    shape, size, taps = CASES[case]
    (rows, down), (columns, across) = (banded(rng, size[axis], shape[1 + axis], taps[axis]) for axis in (0, 1))
    (x, values), (addend, added) = (engine.random(rng, shape) for _ in range(2))
    dy, dy_values = engine.random(rng, (shape[0], *size, shape[3]))
    y, dx = engine.poisoned(dy.shape, FLOAT32), engine.poisoned(shape)
    backward = resize(dy, dx, rows.transposed(), columns.transposed(), Epilogue(addend=addend))
    run(resize(x, y, rows, columns) + backward)
    assert_matches(y, np.einsum("ph,qw,nhwc->npqc", down, across, values))
    assert_matches(dx, np.einsum("ph,qw,npqc->nhwc", down, across, dy_values) + added)


@each_type
def test_infinities_are_copied_and_do_not_spread(engine, rng):
    values = rng.choice([np.inf, -np.inf, 1.5], (2, 3, 4, 5))
    rows = Resampling.picking(np.array([0, 0, 2, 2]), 3)
    columns = Resampling(np.array([0, 1, 3]), np.array([[0, 1.0], [1, 0], [1, 0]]), 4)
    run(resize(engine.put(values), y := engine.poisoned((2, 4, 3, 5)), rows, columns))
    np.testing.assert_array_equal(y.download(), values[:, [0, 0, 2, 2]][:, :, [1, 1, 3]])


@each_type
def test_tables_that_do_not_fit_are_refused(engine):
    x, table = engine.poisoned((1, 3, 3, 2)), Resampling.picking(np.arange(3), 4)
    with pytest.raises(ShapeError, match="resize: expected"):
        resize(x, x, table, table)
