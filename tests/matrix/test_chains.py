"""Checks that a GPU fuses consecutive elementwise ops on large matrices, and that this changes no result.

Where there is no GPU, an emulated one runs the same planner and the same kernels.
"""

import contextlib
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from emulated_gpu import EmulatedGpu

import cudamat as cm
from cudamat.matrix import storage
from cudamat.matrix.functions import FORMULAS, apply_formula
from cudamat.runtime.work import Tape

# Each shape has just over 2^17 elements.
SHAPES = [(512, 260), (1031, 129), (3, 44_001), (66_001, 2), (12, 11_001), (132, 1000)]
# These round correctly, so NumPy gives the same bits.
EXACT = [np.add, np.subtract, np.multiply, np.divide, np.maximum, np.fmin, np.less, np.remainder]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    return EmulatedGpu(tmp_path_factory.mktemp("emulated"))


@pytest.fixture(autouse=True)
def fusing(device, request):
    chosen = storage.use_device(device if device.is_gpu else request.getfixturevalue("emulated"))
    for _ in range(2):  # Loading a kernel launches the pending ops.
        ((cm.ones(SHAPES[0]) + cm.ones((1, 1)) * 2 + 1) % 2).asarray()
    yield chosen
    storage.use_device(device)


@contextlib.contextmanager
def recording(device):
    tape = Tape(device)
    tape.start()
    try:
        yield tape
    finally:
        tape.stop()


def play(tape):
    tape.device.flush()
    tape.play(tape.device.stream)


def arrays(rng, *shapes):
    return [rng.standard_normal(shape[::-1], np.float32).T for shape in shapes]


def run_random_program(seed, shape, pools, flush):
    """Runs the same steps on arrays or on matrices, and returns the variables. Some are overlapping views."""
    rng, columns, (wide, column, row) = np.random.default_rng(seed), shape[1], pools
    names = [wide[:, start : start + columns] for start in (0, 0, 1, columns + 1)]
    names += [names[0] + 1, names[3] * 2]

    def expression(depth):
        if not depth or rng.random() < 0.2:
            return names[rng.integers(len(names))]
        x, kind = expression(depth - 1), rng.integers(8)
        if kind == 0:
            return np.sqrt(abs(x))
        others = [float(rng.integers(1, 20)) / 4, column, row, None, None, None, wide[:, 2:3]]
        y = column * 3 if kind == 1 else others[rng.integers(len(others))]
        operands = x, expression(depth - 1) if y is None else y
        result = EXACT[rng.integers(len(EXACT))](*operands[:: rng.choice([1, 1, -1])])
        return result.astype(np.float32) if isinstance(result, np.ndarray) else result

    for _ in range(12):
        at, kind = rng.integers(len(names)), rng.integers(8)
        if kind < 2:
            names[at] = expression(3)
        elif kind < 5:
            names[at] = [operator.iadd, operator.isub, operator.imul][kind - 2](names[at], expression(1))
        elif kind == 5:
            names[at][...] = expression(1)
        elif kind == 6:
            small = [column, row, wide[:, :1]][rng.integers(3)]
            small *= -1.5
        elif isinstance(wide, np.ndarray):
            names[at][...] = names[4] * names[5] + 0.5 * names[at]
        else:
            names[4].mult(names[5], names[at], 0.5)
        if rng.random() < 0.1:
            flush()
    return [*names, *pools]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("is_recorded", [False, True])
def test_random_programs_give_numpys_bits(fusing, rng, shape, is_recorded):
    for seed in rng.integers(1 << 30, size=6) + shape[0] + is_recorded:
        pools = arrays(rng, (shape[0], 2 * shape[1] + 1), (shape[0], 1), (1, shape[1]))
        matrices = [*map(cm.array, pools)]
        with recording(fusing) if is_recorded else contextlib.nullcontext() as tape:
            results = run_random_program(seed, shape, matrices, fusing.flush)
        for _ in range(1 + is_recorded):
            expected = run_random_program(seed, shape, pools, lambda: None)
            if is_recorded:
                play(tape)
        for actual, values in zip(results, expected, strict=True):
            np.testing.assert_array_equal(np.asarray(actual), values, f"seed {seed}")


CHAINS = {
    "operators": lambda a, b, c, column, row: cm.tanh(a * b + c) * 2 - 1,
    "ufuncs": lambda a, b, c, column, row: np.maximum(np.exp(-(a**2)) / b, 0) + np.sin(c),
    "branches": lambda a, b, c, column, row: (a * b + b * c) / (a * a + 1),
    "methods": lambda a, b, c, column, row: a.mult(2).add(b).add_col_vec(column).mult_by_row(row).apply_sigmoid(),
    "where": lambda a, b, c, column, row: np.where(a > 0, b, 0.1 * c) + np.where(a > column, a, row),
    "broadcasts": lambda a, b, c, column, row: (a - column) * row + 1,
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_launch(fusing, cpu, rng, name):
    shape = rows, columns = SHAPES[1]
    values = arrays(rng, shape, shape, shape, (rows, 1), (1, columns))
    operands = [*map(cm.array, values)]
    with recording(fusing) as tape:
        result = CHAINS[name](*operands)
    play(tape)
    assert len(tape) == 1
    storage.use_device(cpu)
    np.testing.assert_allclose(np.asarray(result), np.asarray(CHAINS[name](*map(cm.array, values))), 1e-4, 1e-5)


def test_where_keeps_special_values(rng):
    condition, x, y = rng.choice(np.float32([0, -0.0, np.nan, np.inf, -np.inf, 1e-45, 2]), (3, *SHAPES[0]))
    actual, expected = np.asarray(np.where(*map(cm.array, (condition, x, y)))), np.where(condition, x, y)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


def test_a_small_op_does_not_end_a_chain(fusing, rng):
    x, column = arrays(rng, SHAPES[0], (SHAPES[0][0], 1))
    m, scale = cm.array(x), cm.array(column)
    with recording(fusing) as tape:
        result = (m - 1) / np.sqrt(abs(scale) + 1)
    play(tape)
    assert len(tape) == 2
    np.testing.assert_array_equal(np.asarray(result), (x - 1) / np.sqrt(abs(column) + 1))


@pytest.mark.parametrize("is_recorded", [False, True])
def test_only_live_results_are_stored(fusing, is_recorded):
    m = cm.ones(SHAPES[0])
    blocks = [cm.zeros(m.shape) for _ in range(4)]
    fusing.flush()
    del blocks  # The next matrices get these zeros.
    with recording(fusing) if is_recorded else contextlib.nullcontext() as tape:
        dead = m + 1
        live = dead * 3
        seen_through_a_view = (live + 1)[:, 1:]
        address = dead._buffer.address
        del dead
    if is_recorded:
        play(tape)
    fusing.copy_out(left := np.empty(np.size(m), np.float32), address)
    assert not left.any() and (np.asarray(live) == 6).all() and (np.asarray(seen_through_a_view) == 7).all()


def test_a_recording_stores_older_matrices_that_it_drops(fusing):
    state, total = cm.ones(SHAPES[0]), cm.zeros(SHAPES[0])
    with recording(fusing) as tape:
        total += state
        state *= 2
        del state
    for _ in range(3):
        play(tape)
    assert (np.asarray(total) == 7).all()


def test_a_chain_with_the_most_operands_fits(rng):
    values = arrays(rng, *[SHAPES[0]] * 36)
    matrices = [*map(cm.array, values)]
    for keep in (0, 2):
        for at in range(0, 36, 3):
            matrices[at].mult(matrices[at + 1], matrices[at + 2], keep)
        for at in range(0, 36, 3):
            np.testing.assert_array_equal(np.asarray(matrices[at + 2]), values[at] * values[at + 1] * (1 + keep))


def test_ops_on_lent_memory_are_not_deferred(fusing):
    m = cm.ones(SHAPES[0])
    m.add(1).mult(3)
    address = m._buffer.lend()
    with recording(fusing) as tape:
        m.add(1).mult(3)
    assert len(tape) == 2
    fusing.copy_out(values := np.empty(np.size(m), np.float32), address)
    assert (values == 6).all()


def test_threads_share_a_backlog():
    def count(step):
        m = cm.zeros(SHAPES[step % 2])
        for done in range(1, 41):
            m = (m + 2 * step) - step
            assert done % 8 or (np.asarray(m) == done * step).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(1, 5)))


def test_fused_ops_round_as_they_do_alone(fusing, device, rng):
    """Covers the formulas that NumPy rounds differently. An emulated op that runs alone has the CPU's rounding."""
    shape = SHAPES[1]
    x, y = map(cm.array, arrays(rng, shape, shape))
    steps = [lambda m, name=name, v=v: apply_formula(name, m, v, m) for name in FORMULAS for v in (0.7, y)]
    steps += [
        *(operator.methodcaller(name, y) for name in dir(x) if name.startswith("apply_") and name.endswith("_deriv")),
        *map(operator.methodcaller, ["apply_sigmoid", "apply_relu_squash", "fill_with_rand", "fill_with_randn"]),
        *map(operator.methodcaller, ["sample_bernoulli", "sample_gaussian", "perturb_energy_for_softmax_sampling"]),
        *(operator.methodcaller(name, y, 0.3) for name in ("add_mult", "add_mult_sign", "rms_prop")),
        *(lambda m, f=f: f(m, y) for f in (cm.cross_entropy, cm.cross_entropy_bernoulli, cm.correct_preds)),
        *(cm.log_1_plus_exp, cm.gamma, cm.lgamma, lambda m: m.mult(y, m, 0.3), lambda m: m.dropout(0.3, 1, 2)),
    ]
    for number, step in enumerate(steps):
        results = []
        for between in (fusing.flush, lambda: None):
            cm.CUDAMatrix.init_random(1)
            m = x * 1.1
            between()
            step(m)
            between()
            results.append(np.asarray(m.add(0.1)))
        tolerance = 0 if device.is_gpu else 1e-5
        np.testing.assert_allclose(*results, tolerance, tolerance, err_msg=f"step {number}: {step}")
