"""The CPU's convolution loops, on the shapes that choose between them."""

import numpy as np
import pytest
import reference
from engines import CPU, assert_matches

from cudamat.cpu import loops
from cudamat.ops.epilogue import PLAIN
from cudamat.ops.images import Window


def by_groups(x, filters, dy, window):
    groups = x.shape[3] // filters.shape[3]
    parts = zip(np.split(x, groups, 3), np.split(filters, groups), np.split(dy, groups, 3), strict=True)
    y, dx, dw = zip(
        *((reference.conv(x, w, window), *reference.conv_gradients(x, w, dy, window)) for x, w, dy in parts),
        strict=True,
    )
    return np.concatenate(y, 3), np.concatenate(dx, 3), np.concatenate(dw)


def check_all_three(cpu, rng, shape, count, groups, window):
    engine = CPU._replace(device=cpu)
    x, x_values = engine.random(rng, shape)
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3] // groups))
    dy, dy_values = engine.random(rng, (shape[0], *window.positions(*shape[1:3]), count))
    y, dx, dw = (engine.poisoned(buffer.shape) for buffer in (dy, x, filters))
    loops.conv_forward(x, filters, y, window, PLAIN)
    loops.conv_input_gradient(dy, filters, dx, window, PLAIN)
    loops.conv_weight_gradient(x, dy, dw, window, PLAIN)
    for actual, expected in zip((y, dx, dw), by_groups(x_values, filter_values, dy_values, window), strict=True):
        assert_matches(actual, expected, 1e-4)


@pytest.mark.parametrize("seed", range(100))
def test_random_shapes(cpu, seed):
    rng = np.random.default_rng(seed)
    ranges = [(1, 5), (1, 4), (0, 4), (0, 4), (1, 3)]
    window = Window(*(tuple(rng.integers(low, high, 2).tolist()) for low, high in ranges))
    groups, channels, count = (int(rng.choice(sizes)) for sizes in ([1, 1, 2, 19], *[[1, 1, 3, 16, 21, 70]] * 2))
    span = (np.array(window.size) - 1) * window.dilation + 1
    least = np.maximum(span - window.padding - window.end_padding, 1)
    shape = (int(rng.integers(1, 6)), *(least + rng.integers(0, rng.choice([1, 18]), 2)).tolist(), groups * channels)
    check_all_three(cpu, rng, shape, groups * count, groups, window)
