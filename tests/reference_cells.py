"""One direction of a recurrent stack in float64. It takes complex numbers too, which gives derivatives to rounding."""

import numpy as np


def logistic(x):
    return 1 / (1 + np.exp(-x))


def step(cell, of_input, of_state, h, c):
    if cell == "LSTM":
        i, f, g, o = np.split(of_input + of_state, 4, axis=1)
        c = logistic(f) * c + logistic(i) * np.tanh(g)
        return logistic(o) * np.tanh(c), c
    if cell == "GRU":
        r, z, _ = np.split(logistic(of_input + of_state), 3, axis=1)
        hidden = h.shape[1]
        return (1 - z) * np.tanh(of_input[:, -hidden:] + r * of_state[:, -hidden:]) + z * h, c
    a = of_input + of_state
    return np.tanh(a) if cell == "TANH" else a * (a.real > 0), c


def sweep(cell, projected, weights, bias, h, c, lengths, is_reversed=False, extra=0):
    """`projected` and `extra`, which joins the state's share, are (cases, steps, gates). Returns y and both states."""
    steps, extra = projected.shape[1], np.broadcast_to(extra, projected.shape)
    y = [None] * steps
    for t in reversed(range(steps)) if is_reversed else range(steps):
        counts = (t < lengths)[:, None]
        new_h, new_c = step(cell, projected[:, t], h @ weights.T + bias + extra[:, t], h, c)
        h, c, y[t] = np.where(counts, new_h, h), np.where(counts, new_c, c), new_h * counts
    return np.stack(y, axis=1), h, c
