"""The fork's normalisations in float64, on arrays [C, Y, X, N]. Each gives y and dx."""

import numpy as np
from scipy import sparse


def windows(length, size, blocked=False):
    """Row i has ones over the window of position i."""
    starts = [i // size * size if blocked else i - size // 2 for i in range(length)]
    spans = [np.arange(max(start, 0), min(start + size, length)) for start in starts]
    ends = np.cumsum([0, *map(len, spans)])
    return sparse.csr_array((np.ones(ends[-1]), np.concatenate(spans), ends), (length, length))


def normalized(x, m, g, sum_windows, add_scale, power, min_div):
    denominators = min_div + add_scale * sum_windows(m**2, False)
    y = x * denominators**-power
    return (
        y,
        g * denominators**-power - 2 * add_scale * power * m * sum_windows(g * y / denominators, True),
        denominators,
    )


def across_maps(x, m, g, size, add_scale, power, blocked, min_div=1):
    table = windows(len(x), size, blocked)

    def sum_windows(values, backward):
        return ((table.T if backward else table) @ values.reshape(len(x), -1)).reshape(x.shape)

    return normalized(x, m, g, sum_windows, add_scale, power, min_div)[:2]


def within_map(x, m, g, size, add_scale, power):
    """It gives the denominators too."""
    down, across = (windows(length, size).toarray() for length in x.shape[1:3])

    def sum_windows(values, backward):
        return np.einsum("yY,xX,cyxn->cYXn" if backward else "Yy,Xx,cyxn->cYXn", down, across, values, optimize=True)

    return normalized(x, m, g, sum_windows, add_scale, power, 1)
