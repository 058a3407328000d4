"""Tests the LSTM functions. The gradients are checked against central differences of a float64 step."""

import numpy as np
import pytest
from matrices import assert_holds, pair, poisoned
from scipy.special import expit

import cudamat as cm

SAMPLES, CELLS = 35, 3


def step(inputs, previous, peepholes, relu=False):
    """Returns h, c and the gates side by side, with samples as rows."""
    (i, f, a, o), (wi, wf, wo) = np.split(inputs, 4, 1), np.split(peepholes, 3, 1)
    i, f, a = expit(i + wi * previous), expit(f + wf * previous), np.maximum(a, 0) if relu else np.tanh(a)
    c = f * previous + i * a
    o = expit(o + wo * c)
    return np.hstack([o * (c if relu else np.tanh(c)), c, i, f, a, o])


def gradient(objective, values):
    result = np.zeros_like(values)
    for index in np.ndindex(values.shape):
        values[index] += 1e-6
        above = objective()
        values[index] -= 2e-6
        result[index] = (above - objective()) / 2e-6
        values[index] += 1e-6
    return result


@pytest.mark.parametrize("init", [False, True])
@pytest.mark.parametrize("relu", [False, True])
def test_with_samples_as_rows(rng, relu, init):
    s_in, before = pair(rng, (SAMPLES, 6 * CELLS), 0.1 if relu else -1, 1)
    (s_out, now), (d_in, d_before), (d_out, d_now) = (pair(rng, before.shape, -1, 1) for _ in range(3))
    shapes = (4 * CELLS, CELLS), (1, 3 * CELLS), (1, 4 * CELLS)
    (w_dense, dense), (w_diag, diag), (b, bias) = (pair(rng, shape, -1, 1) for shape in shapes)

    def forward():
        h, c = np.split(before[:, : 2 * CELLS] * (not init), 2, 1)
        return step(now[:, 2 * CELLS :] + h @ dense.T + bias, c, diag, relu)

    def objective():
        return (forward() * d_now)[:, : 2 * CELLS].sum()

    assert cm.lstm_fprop(s_in, s_out, w_dense, w_diag, b, relu, init) is None
    assert_holds(s_out, forward())
    assert cm.lstm_bprop(s_in, s_out, d_in, d_out, w_dense, w_diag, relu, init) is None
    assert_holds(d_out, np.hstack([d_now[:, : 2 * CELLS], gradient(objective, now)[:, 2 * CELLS :]]))
    if not init:
        d_before[:, CELLS : 2 * CELLS] = 0
    assert_holds(d_in, d_before + gradient(objective, before))
    sums, starts = zip(*(pair(rng, shape) for shape in shapes), strict=True)
    assert cm.lstm_outp(s_in, s_out, d_out, *sums, init) is None
    for total, start, values in zip(sums, starts, (dense, diag, bias), strict=True):
        assert_holds(total, start + gradient(objective, values))
    with pytest.raises(AssertionError):
        cm.lstm_fprop(s_in, s_out, w_dense, b, b)


@pytest.mark.parametrize("init", [False, True])
def test_with_samples_as_columns(rng, init):
    shape = CELLS, SAMPLES
    (gates, inputs), (w, peepholes) = pair(rng, (4 * CELLS, SAMPLES)), pair(rng, (CELLS, 3), -1, 1)
    (cell_prev, previous), (cell_deriv, dc), (output_deriv, dh) = (pair(rng, shape) for _ in range(3))
    cell, output, prev_deriv, gates_deriv = poisoned(shape), poisoned(shape), poisoned(shape), poisoned(inputs.shape)

    def forward():
        return np.split(step(inputs.T, previous.T * (not init), peepholes.T.reshape(1, -1)).T, [CELLS, 2 * CELLS])

    def objective():
        return (forward()[0] * dh + forward()[1] * dc).sum()

    if init:
        cm.lstm_fprop2_init(gates, cell, output, w)
        cm.lstm_bprop2_init(gates, gates_deriv, cell, cell_deriv, output_deriv, w)
    else:
        cm.lstm_fprop2(gates, cell_prev, cell, output, w)
        cm.lstm_bprop2(gates, gates_deriv, cell_prev, prev_deriv, cell, cell_deriv, output_deriv, w)
        assert_holds(prev_deriv, gradient(objective, previous))
    for matrix, expected in zip((output, cell, gates), forward(), strict=True):
        assert_holds(matrix, expected)
    assert_holds(gates_deriv, gradient(objective, inputs))
    c = forward()[1]
    through_h = gradient(lambda: (dh * expit(inputs[3 * CELLS :] + peepholes[:, 2:] * c) * np.tanh(c)).sum(), c)
    assert_holds(cell_deriv, dc + through_h)
    with pytest.raises(AssertionError):
        cm.lstm_fprop2_init(cell, cell, output, w)
