import itertools

import numpy as np
import pytest
from engines import assert_matches, each_type, run

from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.ops.matmul import matmul
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError


@each_type
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (5, 3, 13), (67, 35, 70), (64, 16, 3)])
def test_every_pair_of_transposes(engine, rng, rows, depth, columns):
    samples, groups, launches, checks = 2, 3, [], []

    def operand(height, width, is_transposed):
        buffer, values = engine.random(rng, (samples, groups, *(height, width)[:: -1 if is_transposed else 1]))
        return buffer, values.swapaxes(2, 3) if is_transposed else values

    for transposes in itertools.product((False, True), repeat=2):
        (a, a_values), (b, b_values) = operand(rows, depth, transposes[0]), operand(depth, columns, transposes[1])
        out = engine.poisoned((samples, groups, rows, columns))
        launches += matmul(a, b, out, samples * groups, transposes)
        checks.append((out, a_values @ b_values))
    run(launches)
    for out, expected in checks:
        assert_matches(out, expected)


@each_type
def test_a_float32_operand_and_output_with_an_epilogue(engine, rng):
    (a, a_values), (b, b_values) = engine.random(rng, (2, 3, 3, 7), FLOAT32), engine.random(rng, (2, 7, 1, 5))
    (addend, added), out = engine.random(rng, (2, 3, 3, 5), FLOAT32), engine.poisoned((2, 3, 3, 5), FLOAT32)
    run(matmul(a, b, out, 2, (False, False), Epilogue(0.5, addend=addend, activation=Activation.RELU)))
    assert_matches(out, np.maximum(0.5 * a_values @ b_values.swapaxes(1, 2) + added, 0))


def test_shapes_that_do_not_fit_are_refused(cpu):
    a, out = cpu.zeros((2, 3, 1, 4), FLOAT32), cpu.zeros((2, 3, 1, 3), FLOAT32)
    with pytest.raises(ShapeError, match="do not make"):
        matmul(a, a, out, 2, (False, False))
