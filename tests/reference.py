"""Each op in plain float64 NumPy, from its definition. Images are (cases, height, width, channels)."""

import numpy as np


def _taps(shape, window):
    """For each tap: its position, and the slice of the padded image that it meets."""
    (height, width), (down, across), (pad_y, pad_x) = window
    rows, columns = (shape[1] + 2 * pad_y - height) // down + 1, (shape[2] + 2 * pad_x - width) // across + 1
    for r in range(height):
        for s in range(width):
            yield r, s, np.s_[:, r : r + (rows - 1) * down + 1 : down, s : s + (columns - 1) * across + 1 : across]


def _pad(x, window, value=0.0):
    pad_y, pad_x = window[2]
    return np.pad(x, [(0, 0), (pad_y, pad_y), (pad_x, pad_x), (0, 0)], constant_values=value)


def _unpad(x, window):
    pad_y, pad_x = window[2]
    return x[:, pad_y : x.shape[1] - pad_y, pad_x : x.shape[2] - pad_x]


def conv(x, filters, window):
    padded = _pad(x, window)
    return sum(padded[met] @ filters[:, r, s].T for r, s, met in _taps(x.shape, window))


def conv_gradients(x, filters, dy, window):
    padded = _pad(x, window)
    dx, dw = np.zeros_like(padded), np.zeros_like(filters)
    for r, s, met in _taps(x.shape, window):
        dx[met] += dy @ filters[:, r, s]
        dw[:, r, s] = np.tensordot(dy, padded[met], [(0, 1, 2), (0, 1, 2)])
    return _unpad(dx, window), dw


def _windows(x, window, value):
    padded = _pad(x, window, value)
    return np.stack([padded[met] for _, _, met in _taps(x.shape, window)])


def pool(x, window, average):
    return np.nanmean(_windows(x, window, np.nan), 0) if average else _windows(x, window, -np.inf).max(0)


def pool_gradient(x, dy, window, average, first_only=False):
    values = _windows(x, window, np.nan)
    if average:
        shares = ~np.isnan(values) / (~np.isnan(values)).sum(0)
    else:
        shares = values == np.nanmax(values, 0)
        shares &= (shares.cumsum(0) == 1) | (not first_only)
    dx = np.zeros_like(_pad(x, window))
    for share, (_, _, met) in zip(shares, _taps(x.shape, window), strict=True):
        dx[met] += share * dy
    return _unpad(dx, window)


def _neighbours(channels, size, blocked):
    """[j, i] is whether channel j sums channel i."""
    j, i = np.ogrid[:channels, :channels]
    start = j // size * size if blocked else j - size // 2
    return ((start <= i) & (i < start + size)).astype(float)


def response_norm(x, size, add_scale, power, blocked):
    return x * (1 + add_scale * x**2 @ _neighbours(x.shape[-1], size, blocked).T) ** -power


def response_norm_gradient(x, dy, size, add_scale, power, blocked):
    neighbours = _neighbours(x.shape[-1], size, blocked)
    base = 1 + add_scale * x**2 @ neighbours.T
    return dy * base**-power - 2 * add_scale * power * x * ((dy * x * base ** (-power - 1)) @ neighbours)


def flat(x):
    """A row per case, ordered [channel][y][x]."""
    return x.transpose(0, 3, 1, 2).reshape(len(x), -1)


def unflat(rows, shape):
    return rows.reshape(len(rows), shape[3], shape[1], shape[2]).transpose(0, 2, 3, 1)


def softmax(x):
    powers = np.exp(x - x.max((1, 2, 3), keepdims=True))
    return powers / powers.sum((1, 2, 3), keepdims=True)


def logistic(x):
    return 1 / (1 + np.exp(-x))
