import itertools

import numpy as np
import pytest
from engines import assert_matches, each_type, run

from cudamat.ops.broadcast import Combine, Term, broadcast
from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import ShapeError

SHAPE = (3, 5, 7, 11)
AXES = [axes for count in range(5) for axes in itertools.combinations(range(4), count)]
REDUCERS = {Combine.SUM: np.sum, Combine.MAXIMUM: np.max, Combine.MINIMUM: np.min}


def without(shape, axes):
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


@each_type
@pytest.mark.parametrize("axes", AXES, ids=str)
def test_broadcasting_and_reducing_along_any_axes(engine, rng, axes):
    others = [axis for axis in range(4) if axis not in axes]
    (x, xs), (a, first) = engine.random(rng, SHAPE), engine.random(rng, without(SHAPE, axes))
    (b, second), (addend, added) = engine.random(rng, without(SHAPE, others), FLOAT32), engine.random(rng, a.shape)
    outer, total = engine.poisoned(SHAPE), engine.poisoned(a.shape)
    run(broadcast(Term.SUBTRACT, [a, b], outer) + broadcast(Term.MULTIPLY, [x, b], total, Epilogue(0.5, addend=addend)))
    assert_matches(outer, first - second)
    assert_matches(total, 0.5 * (xs * second).sum(axes, keepdims=True) + added)


# A result gets one thread, part of a warp, warps, a block and several blocks. The CPU splits the larger ones too.
LAYOUTS = [
    ((3, 1, 3, 1), (2,)),
    ((1, 1, 1, 1), ()),
    ((2, 3, 5, 3), (3,)),
    ((5, 1, 1, 1500), (3,)),
    ((2, 1, 1, 40_001), (3,)),
    ((2, 3, 2, 700), (1, 2)),
    ((2, 5, 5, 40), (1, 2)),
    ((1, 61, 67, 20), (1, 2)),
    ((2100, 2, 1, 33), (0,)),
    ((2, 3, 9000, 1), (2,)),
    ((2, 70, 70, 9), (1, 2, 3)),
    ((70, 2, 70, 9), (0, 2, 3)),
]


@each_type
@pytest.mark.parametrize(("shape", "axes"), LAYOUTS, ids=str)
def test_every_layout_of_threads(engine, rng, shape, axes):
    x, values = engine.random(rng, shape)
    (b, offsets), small = engine.random(rng, without(shape, axes), FLOAT32), without(shape, axes)
    total, largest = engine.poisoned(small, FLOAT32), engine.poisoned(small)
    run(
        broadcast(Term.ADD, [x, b], total, Epilogue(activation=Activation.ABS))
        + broadcast(Term.SUBTRACT, [x, engine.put(np.full((1, 1, 1, 1), 9))], largest, combine=Combine.MAXIMUM)
    )
    assert_matches(total, abs((values + offsets).sum(axes, keepdims=True)))
    assert_matches(largest, (values - 9).max(axes, keepdims=True))


@each_type
@pytest.mark.parametrize("axes", [(1, 2), (3,)], ids=str)
@pytest.mark.parametrize("combine", [Combine.MAXIMUM, Combine.MINIMUM], ids=lambda combine: combine.name)
def test_extremes_keep_nans_and_infinities(engine, rng, combine, axes):
    values = rng.integers(1, 100, SHAPE) * (1.0 if combine is Combine.MINIMUM else -1.0)
    values[0] *= np.inf
    values[1, 0, 0, 0] = values[1, 2, 3, 4] = values[2, 4, 6, 10] = np.nan
    out = engine.poisoned(without(SHAPE, axes))
    run(broadcast(Term.COPY, [engine.put(values)], out, combine=combine))
    np.testing.assert_array_equal(out.download(), REDUCERS[combine](values, axes, keepdims=True))


@each_type
def test_special_values(engine):
    numbers = np.array([-np.inf, -2, -1, -0.5, 0, 0.25, 1, 3, np.inf, np.nan])
    a, b = numbers.reshape(1, 1, -1, 1), numbers.reshape(1, 1, 1, -1)
    functions = {Term.POWER: np.power, Term.DIVIDE: np.divide, Term.MAXIMUM: np.maximum, Term.MINIMUM: np.minimum}
    outs = {term: engine.poisoned((1, 1, 10, 10), FLOAT32) for term in functions}
    run([launch for term, out in outs.items() for launch in broadcast(term, [engine.put(a), engine.put(b)], out)])
    for term, out in outs.items():
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(out.download(), functions[term](a, b), rtol=1e-6, err_msg=term.name)
        assert (out.view((1, 1, 10, out.pitch)).download()[..., 10:] == 0).all()


@each_type
def test_a_long_sum_neither_overflows_nor_loses_digits(engine):
    x, out = engine.put(np.full((1, 112, 112, 3), 1000)), engine.poisoned((1, 1, 1, 3))
    run(broadcast(Term.MULTIPLY, [x, x], out, Epilogue(1 / 112**2, activation=Activation.SQRT)))
    assert_matches(out, np.full(out.shape, 1000.0), noise=1e-6)


@pytest.mark.parametrize("axes", [(), (3,), (0, 1, 2), (0, 1, 2, 3)], ids=str)
def test_the_number_of_threads_changes_no_result(cpu, rng, set_thread_count, axes):
    x, results = cpu.array(rng.standard_normal(shape := (5, 31, 33, 37)), FLOAT32), []
    for count in (1, 3):
        set_thread_count(count)
        out = cpu.zeros(without(shape, axes), FLOAT32)
        run(broadcast(Term.COPY, [x], out, Epilogue(0.01, activation=Activation.GELU)))
        results.append(out.download())
    np.testing.assert_array_equal(*results)


def test_shapes_that_do_not_broadcast_are_refused(cpu):
    with pytest.raises(ShapeError, match="do not broadcast"):
        broadcast(Term.COPY, [cpu.zeros((1, 2, 1, 3), FLOAT32)], cpu.zeros((1, 4, 1, 3), FLOAT32))
