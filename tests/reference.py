"""Each op in plain float64 NumPy, from its definition. Images are (cases, height, width, channels)."""

from typing import NamedTuple

import numpy as np
from scipy.special import erf, ndtr


class Geometry(NamedTuple):
    """The fields of a window, of which a plain tuple may give the first few."""

    size: tuple
    stride: tuple
    padding: tuple
    end_padding: tuple | None = None
    dilation: tuple = (1, 1)
    ceil: bool = False


def _axes(shape, window):
    """For each axis: the padding before and after the image, what hangs over that, and where each window starts."""
    window = Geometry(*window)
    for axis, extent in enumerate(shape[1:3]):
        before, after, stride = window.padding[axis], (window.end_padding or window.padding)[axis], window.stride[axis]
        last = before + extent + after - window.dilation[axis] * (window.size[axis] - 1) - 1
        starts = list(range(0, last + 1, stride))
        if window.ceil and last not in starts and len(starts) * stride < before + extent:
            starts.append(len(starts) * stride)
        yield before, after, max(starts[-1] - last, 0), starts


def _taps(shape, window):
    """For each tap: its position, and the slice of the padded image that it meets."""
    (height, width), (down, across), _, _, (gap_y, gap_x), _ = Geometry(*window)
    bottom, right = (starts[-1] + 1 for *_, starts in _axes(shape, window))
    for r in range(height):
        for s in range(width):
            yield r, s, np.s_[:, r * gap_y : r * gap_y + bottom : down, s * gap_x : s * gap_x + right : across]


def _pad(x, window, value=0.0, overhang_value=None):
    axes = list(_axes(x.shape, window))
    padded = np.pad(x, [(0, 0), *(axis[:2] for axis in axes), (0, 0)], constant_values=value)
    overhang_value = value if overhang_value is None else overhang_value
    return np.pad(padded, [(0, 0), *((0, axis[2]) for axis in axes), (0, 0)], constant_values=overhang_value)


def _unpad(padded, window, shape):
    top, left = window[2]
    return padded[:, top : top + shape[1], left : left + shape[2]]


def conv(x, filters, window):
    if (groups := x.shape[3] // filters.shape[3]) > 1:
        parts = zip(np.split(x, groups, 3), np.split(filters, groups), strict=True)
        return np.concatenate([conv(*part, window) for part in parts], 3)
    padded = _pad(x, window)
    return sum(padded[met] @ filters[:, r, s].T for r, s, met in _taps(x.shape, window))


def conv_gradients(x, filters, dy, window):
    if (groups := x.shape[3] // filters.shape[3]) > 1:
        parts = zip(np.split(x, groups, 3), np.split(filters, groups), np.split(dy, groups, 3), strict=True)
        dx, dw = zip(*(conv_gradients(*part, window) for part in parts), strict=True)
        return np.concatenate(dx, 3), np.concatenate(dw)
    padded = _pad(x, window)
    dx, dw = np.zeros_like(padded), np.zeros_like(filters)
    for r, s, met in _taps(x.shape, window):
        dx[met] += dy @ filters[:, r, s]
        dw[:, r, s] = np.tensordot(dy, padded[met], [(0, 1, 2), (0, 1, 2)])
    return _unpad(dx, window, x.shape), dw


def local(x, filters, window):
    """A filter's channels are [y][x][channel of x], where y and x are those of the result."""
    padded = _pad(x, window)
    met = np.stack([padded[met] for _, _, met in _taps(x.shape, window)])
    return np.einsum("tnyxc,ftyxc->nyxf", met, filters.reshape(len(filters), len(met), *met.shape[2:]))


def _windows(x, window, value):
    padded = _pad(x, window, value)
    return np.stack([padded[met] for _, _, met in _taps(x.shape, window)])


def pool(x, window, average):
    return np.nanmean(_windows(x, window, np.nan), 0) if average else _windows(x, window, -np.inf).max(0)


def padded_average(x, window):
    """The padding counts as zeros, but what a last window hangs over that does not count."""
    padded = _pad(x, window, 0.0, np.nan)
    return np.nanmean([padded[met] for _, _, met in _taps(x.shape, window)], 0)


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
    return _unpad(dx, window, x.shape)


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


def standardise(x, epsilon):
    return (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + epsilon)


def activate(name, x, slope=0.0):
    return {
        "LINEAR": lambda: x,
        "LOGISTIC": lambda: logistic(x),
        "RELU": lambda: np.maximum(x, 0),
        "LEAKY_RELU": lambda: np.where(x > 0, x, slope * x),
        "RELU6": lambda: np.clip(x, 0, 6),
        "TANH": lambda: np.tanh(x),
        "GELU": lambda: x * ndtr(x),
        "SILU": lambda: x * logistic(x),
        "ELU": lambda: np.where(x > 0, x, np.expm1(x)),
        "SELU": lambda: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
        "HARD_TANH": lambda: np.clip(x, -1, 1),
        "RAMP": lambda: np.maximum(x, 0) + 0.1 * x,
        "LOGGY": lambda: 2 * logistic(x) - 1,
        "LHTAN": lambda: np.clip(x, 0, 1) + 0.001 * (x - np.clip(x, 0, 1)),
        "PLSE": lambda: np.clip(x, -4, 4) / 8 + 0.5 + 0.01 * (x - np.clip(x, -4, 4)),
        "STAIR": lambda: x // 2 + (x % 1) * (np.floor(x) % 2),
        "GELU_TANH": lambda: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        "QUICK_GELU": lambda: x * logistic(1.702 * x),
        "HARD_SIGMOID": lambda: np.clip(x + 3, 0, 6) / 6,
        "HARD_SWISH": lambda: x * np.clip(x + 3, 0, 6) / 6,
        "SOFTPLUS": lambda: np.logaddexp(x, 0),
        "MISH": lambda: x * np.tanh(np.logaddexp(x, 0)),
        "SOFTSIGN": lambda: x / (1 + abs(x)),
        "ABS": lambda: abs(x),
        "SQUARE": lambda: x**2,
        "SQRT": lambda: np.sqrt(x),
        "RECIPROCAL": lambda: 1 / x,
        "EXP": lambda: np.exp(x),
        "LOG": lambda: np.log(x),
        "ERF": lambda: erf(x),
        "SIN": lambda: np.sin(x),
        "COS": lambda: np.cos(x),
        "FLOOR": lambda: np.floor(x),
        "CEIL": lambda: np.ceil(x),
        "ROUND": lambda: np.rint(x),
        "SIGN": lambda: np.sign(x),
        "SOFTMAX": lambda: softmax(x),
    }[name.replace("RECTIFIED_LINEAR", "RELU")]()
