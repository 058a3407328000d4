import numpy as np
import pytest
import reference_cells
from engines import CPU, ENGINES, GPU_BFLOAT16, GPU_FLOAT32, ROUNDING, run

from cudamat.ops import recurrent
from cudamat.ops.recurrent import Cell, Recurrence, SavedStates, States
from cudamat.runtime.dtypes import FLOAT32

SIZES = {  # Samples, steps and hidden units.
    "one of everything": (1, 1, 1),
    "odd": (11, 7, 21),
    "held in registers": (64, 4, 512),
    "blocks take turns": (1100, 3, 40),
    "too large to hold": (3, 2, 2200),
}
engines = pytest.mark.parametrize(
    "engine", [CPU, GPU_FLOAT32, GPU_BFLOAT16, ENGINES[4], ENGINES[6]], indirect=True, ids=str
)


def values_of(buffer):
    whole = buffer.view((buffer.shape[0], buffer.pitch)).download().astype(float)
    assert (whole[:, buffer.shape[3] :] == 0).all()
    return whole[:, : buffer.shape[3]]


def check(engine, rng, cell, sizes, has_options):
    (samples, steps, hidden), states = sizes, 1 + (cell is Cell.LSTM)
    gates, frames, tolerance = cell.gates * hidden, samples * steps, 1e-5 + 3 * ROUNDING[engine.dtype]

    def given(rows, channels, is_there=True):
        buffer, values = engine.random(rng, (rows, 1, 1, channels))
        return (buffer, values[:, 0, 0]) if is_there else (None, 0 * values[:, 0, 0])

    def new_states():
        return States(*(engine.poisoned((samples, 1, 1, hidden)) for _ in range(states)))

    weights = engine.put(rng.standard_normal((gates, 1, 1, hidden)) / np.sqrt(hidden))
    (projected, inputs), (dy, dy_values) = given(frames, gates), given(frames, hidden)
    initial, (h, c) = zip(*(given(samples, hidden, has_options and i < states) for i in range(2)), strict=True)
    of_final, (dh, dc) = zip(*(given(samples, hidden, has_options and i < states) for i in range(2)), strict=True)
    bias, bias_values = engine.random(rng, (1, 1, 1, gates), FLOAT32) if has_options else (None, np.zeros(gates))
    lengths = rng.integers(steps + 1, size=samples) if has_options else np.full(samples, steps)
    recurrence = Recurrence(
        cell, steps, has_options, engine.put(lengths.reshape(-1, 1, 1, 1), FLOAT32) if has_options else None
    )
    y, final, of_initial, of_projected = (
        engine.poisoned(dy.shape),
        new_states(),
        new_states(),
        engine.poisoned(projected.shape),
    )
    of_recurrent = engine.poisoned(projected.shape) if cell is Cell.GRU else of_projected
    trace = SavedStates.like(y, cell, is_for_training=True)
    launches = recurrent.forward(recurrence, projected, weights, bias, States(*initial), y, final, trace)
    launches += recurrent.backward(
        recurrence, trace, weights, dy, States(*of_final), of_projected, of_recurrent, of_initial
    )
    run(launches + launches)

    def results(inputs=inputs, h=h, c=c, extra=np.zeros_like(inputs)):  # noqa: B008
        shape, own = (samples, steps, gates), (values_of(weights), bias_values.ravel())
        y, h, c = reference_cells.sweep(
            cell.name, inputs.reshape(shape), *own, h, c, lengths, has_options, extra.reshape(shape)
        )
        return y.reshape(frames, hidden), h, c

    for buffer, expected in zip((y, *final[:states]), results(), strict=False):
        np.testing.assert_allclose(values_of(buffer), expected, rtol=tolerance, atol=2 * tolerance)
    wrt = {
        "inputs": (inputs, of_projected),
        "extra": (0 * inputs, of_recurrent),
        "h": (h, of_initial[0]),
        "c": (c, of_initial[1]),
    }
    for name, (values, buffer) in wrt.items():
        if buffer:  # This checks each sample's derivative along a direction of its own.
            direction = rng.standard_normal(values.shape)
            moved = results(**{name: values + 1e-30j * direction})
            slopes = sum(
                (1e30 * r.imag * d).reshape(samples, -1).sum(1) for r, d in zip(moved, (dy_values, dh, dc), strict=True)
            )
            terms = (values_of(buffer) * direction).reshape(samples, -1)
            has_kinks = cell is Cell.RELU and engine.dtype is not FLOAT32  # Rounding may cross a kink.
            errors = abs(terms.sum(1) - slopes) / (np.linalg.norm(terms, axis=1) + 0.1)
            assert (np.quantile(errors, 0.6) if has_kinks else errors.max()) < 8 * tolerance, name


@engines
@pytest.mark.parametrize("has_options", [False, True], ids=["plain", "reversed, with lengths, states and a bias"])
@pytest.mark.parametrize("cell", Cell, ids=lambda cell: cell.name)
def test_each_cell(engine, rng, cell, has_options):
    check(engine, rng, cell, SIZES["odd"], has_options)


@engines
@pytest.mark.parametrize(
    ("cell", "sizes"),
    [
        (Cell.LSTM, "one of everything"),
        (Cell.LSTM, "held in registers"),
        (Cell.GRU, "held in registers"),
        (Cell.GRU, "blocks take turns"),
        (Cell.TANH, "too large to hold"),
    ],
)
def test_each_plan(engine, rng, cell, sizes):
    check(engine, rng, cell, SIZES[sizes], has_options=sizes != "one of everything")


@engines
def test_a_nan_of_all_ones_spreads_and_does_not_hang(engine):
    nan = np.full((1, 1, 1, 8), -1, f"i{engine.dtype.itemsize}")
    state, y = engine.poisoned(nan.shape), engine.poisoned((3, 1, 1, 8))
    engine.device.copy_in(state.address, nan)
    projected, weights, final = (
        engine.put(np.ones(y.shape)),
        engine.put(np.ones((8, 1, 1, 8))),
        States(engine.poisoned(nan.shape)),
    )
    run(
        recurrent.forward(
            Recurrence(Cell.RELU, 3),
            projected,
            weights,
            None,
            States(state),
            y,
            final,
            SavedStates.like(y, Cell.RELU, False),
        )
    )
    assert np.isnan(y.download()).all()
