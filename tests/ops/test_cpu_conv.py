"""The CPU's convolution, with each instruction set and each way of sharing the work among threads."""

import numpy as np
import pytest
import reference
from engines import CPU, assert_matches, run

from cudamat.cpu import loops, threads
from cudamat.ops import conv
from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.ops.images import Window

SAME = Window((3, 3), padding=(1, 1))
# The image's shape, the number of filters, the number of groups, and the window.
CASES = {
    "every width of kernel": ((2, 5, 7, 64 + 48 + 9), 64 + 32 + 3, 1, SAME),
    "every width of depthwise kernel": ((3, 9, 8, 64 + 48 + 15), 64 + 48 + 15, 64 + 48 + 15, SAME),
    "depthwise by two vectors": ((3, 9, 8, 32), 32, 32, Window((3, 3), (2, 2), (1, 1))),
    "narrow groups": ((4, 12, 11, 15), 35, 5, SAME),
    "blocks that cut images": ((5, 61, 67, 20), 16, 1, SAME),
    "few lines and many filters": ((1, 2, 9, 200), 300, 1, SAME),
    "pixels that no tap meets": ((9, 14, 13, 24), 40, 1, Window((1, 2), (3, 3), (2, 3))),
    "one pixel padded at its end": ((3, 1, 1, 5), 7, 1, Window((1, 1), end_padding=(1, 2))),
    "a dilated window as large as the image": ((3, 2, 2, 5), 7, 1, Window((2, 2), end_padding=(1, 1), dilation=(2, 2))),
    "fully connected": ((600, 2, 2, 30), 50, 1, Window((2, 2))),
}


@pytest.fixture(params=[16, 8, 4, 1], ids=["avx512", "avx2", "portable", "scalar"])
def instruction_set(request):
    try:
        if not loops.limit_vector_lanes(request.param):
            pytest.skip(f"this processor has no vectors of {request.param} floats")
        yield
    finally:
        loops.limit_vector_lanes(16)


@pytest.fixture
def set_thread_count():
    yield loops.set_thread_count
    loops.set_thread_count(threads.usable_cores())


def check_all_three(cpu, rng, shape, count, groups, window):
    """The epilogues show whether each value is finished exactly once."""
    engine = CPU._replace(device=cpu)
    x, x_values = engine.random(rng, shape)
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3] // groups))
    dy, dy_values = engine.random(rng, (shape[0], *window.positions(*shape[1:3]), count))
    bias, bias_values = engine.random(rng, (1, 1, 1, count))
    y, dx, dw = results = [engine.poisoned(buffer.shape) for buffer in (dy, x, filters)]
    launches = (
        conv.forward(x, filters, y, window, Epilogue(bias=bias, activation=Activation.RELU))
        + conv.input_gradient(dy, filters, dx, window, Epilogue(addend=x))
        + conv.weight_gradient(x, dy, dw, window, Epilogue(0.5))
    )
    run(launches)
    plain_y = reference.conv(x_values, filter_values, window)
    plain_dx, plain_dw = reference.conv_gradients(x_values, filter_values, dy_values, window)
    assert_matches(y, np.maximum(plain_y + bias_values, 0), 5e-5)
    assert_matches(dx, plain_dx + x_values, 5e-5)
    assert_matches(dw, 0.5 * plain_dw, 5e-5)
    first_bits = [result.download().tobytes() for result in results]
    run(launches)
    assert [result.download().tobytes() for result in results] == first_bits


@pytest.mark.parametrize("case", CASES)
def test_instruction_sets(cpu, rng, instruction_set, case):
    check_all_three(cpu, rng, *CASES[case])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("count", [1, 3, 16])
def test_thread_counts(cpu, rng, set_thread_count, count, case):
    set_thread_count(count)
    check_all_three(cpu, rng, *CASES[case])


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes(cpu, instruction_set, set_thread_count, seed):
    rng = np.random.default_rng(seed)
    set_thread_count(rng.integers(1, 8))
    ranges = [(1, 5), (1, 4), (0, 4), (0, 4), (1, 3)]
    window = Window(*(tuple(rng.integers(low, high, 2).tolist()) for low, high in ranges))
    groups, channels, count = (int(rng.choice(sizes)) for sizes in ([1, 1, 2, 19], *[[1, 1, 3, 16, 21, 70]] * 2))
    span = (np.array(window.size) - 1) * window.dilation + 1
    least = np.maximum(span - window.padding - window.end_padding, 1)
    shape = (int(rng.integers(1, 6)), *(least + rng.integers(0, rng.choice([1, 18]), 2)).tolist(), groups * channels)
    check_all_three(cpu, rng, shape, groups * count, groups, window)
