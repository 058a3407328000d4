"""Tests the CPU's convolution with each instruction set, and each way of dividing the work among threads."""

import os
import subprocess
import sys

import numpy as np
import pytest
import reference
from engines import CPU, assert_matches, run, run_with_sums

from cudamat.ops import conv, conv_packed
from cudamat.ops.conv_gemm import Prologue
from cudamat.ops.epilogue import Activation, Dropout, Epilogue, PixelSums
from cudamat.ops.images import Window
from cudamat.runtime.dtypes import INT64
from cudamat.runtime.program import Program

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
    "several passes through several panels": ((2, 4, 5, 333), 130, 1, Window((3, 2), (1, 2), (1, 1))),
    "Winograd tiles past both edges": ((3, 13, 9, 37), 64 + 48 + 3, 1, SAME),
    "Winograd blocks that cut lines": ((2, 30, 46, 32), 33, 1, Window((3, 3))),
    "Winograd tiles in the padding": ((1, 3, 4, 40), 200, 1, Window((3, 3), padding=(4, 0), end_padding=(1, 5))),
    "a stem": ((2, 23, 29, 3), 24, 1, Window((7, 7), (2, 2), (3, 3))),
    "fully connected": ((600, 2, 2, 30), 50, 1, Window((2, 2))),
}


def check_all_passes(cpu, rng, shape, count, groups, window):
    """Checks all three passes. The epilogues show whether each value is finished exactly once."""
    engine = CPU._replace(device=cpu)
    x, x_values = engine.random(rng, shape)
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3] // groups))
    dy, dy_values = engine.random(rng, (shape[0], *window.positions(*shape[1:3]), count))
    bias, bias_values = engine.random(rng, (1, 1, 1, count))
    y, fixed_y, dx, dw = results = [engine.poisoned(buffer.shape) for buffer in (dy, dy, x, filters)]
    launches = (
        conv.forward(x, filters, y, window, Epilogue(bias=bias, activation=Activation.RELU))
        + conv.forward(x, filters, fixed_y, window, Epilogue(1, bias, None, dy, Activation.RELU), fixed_filters=True)
        + conv.input_gradient(dy, filters, dx, window, Epilogue(addend=x))
        + conv.weight_gradient(x, dy, dw, window, Epilogue(0.5))
    )
    run(launches)
    plain_y = reference.conv(x_values, filter_values, window)
    plain_dx, plain_dw = reference.conv_gradients(x_values, filter_values, dy_values, window)
    assert_matches(y, np.maximum(plain_y + bias_values, 0), 5e-5)
    assert_matches(fixed_y, np.maximum(plain_y + bias_values + dy_values, 0), 5e-5)
    assert_matches(dx, plain_dx + x_values, 5e-5)
    assert_matches(dw, 0.5 * plain_dw, 5e-5)
    first_bits = [result.download().tobytes() for result in results]
    run(launches)
    assert [result.download().tobytes() for result in results] == first_bits


@pytest.mark.parametrize("case", CASES)
def test_instruction_sets(cpu, rng, instruction_set, case):
    check_all_passes(cpu, rng, *CASES[case])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("count", [1, 3, 16])
def test_thread_counts(cpu, rng, set_thread_count, count, case):
    set_thread_count(count)
    check_all_passes(cpu, rng, *CASES[case])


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
    check_all_passes(cpu, rng, shape, groups * count, groups, window)


def test_a_gated_hard_swish_rounds_alike_in_any_batch(cpu, rng, instruction_set):
    """In a batch of one, the gate has one value for each channel, and so the microkernel applies it itself."""
    engine, results = CPU._replace(device=cpu), []
    x, gate = rng.standard_normal((3, 5, 6, 8)), rng.uniform(size=(3, 1, 1, 32))
    filters, _ = engine.random(rng, (32, 1, 1, 8))
    for count in (1, 3):
        y = engine.poisoned((count, 5, 6, 32))
        epilogue = Epilogue(multiplier=engine.put(gate[:count]), activation=Activation.HARD_SWISH)
        run(conv.forward(engine.put(x[:count]), filters, y, Window((1, 1)), epilogue, fixed_filters=True))
        results.append(y.download()[0])
    assert np.isfinite(results).all() and np.array_equal(*results)


ACTIVATIONS = {
    Activation.LINEAR: lambda x: x,
    Activation.RELU6: lambda x: np.clip(x, 0, 6),
    Activation.HARD_SWISH: lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    Activation.LEAKY_RELU: lambda x: np.where(x < 0, 0.25 * x, x),
}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.name)
@pytest.mark.parametrize(
    "scale, bias_pixels, multiplier_shape",
    [
        *((1, pixels, None) for pixels in (None, (1, 1), (9, 10))),
        (0.5, (1, 1), None),
        *((1, (1, 1), shape) for shape in ((1, 1, 1, 75), (2, 1, 1, 75), (2, 1, 1, 1))),
    ],
)
@pytest.mark.parametrize("groups, side", [(1, 3), (1, 1), (5, 3), (75, 3)])
def test_epilogues_of_fixed_filters(
    cpu, rng, instruction_set, set_thread_count, groups, side, scale, bias_pixels, multiplier_shape, activation
):
    set_thread_count(5)
    engine, window = CPU._replace(device=cpu), SAME if side == 3 else Window((1, 1))
    (x, x_values), (addend, addend_values) = (engine.random(rng, (2, 9, 10, 75)) for _ in range(2))
    filters, filter_values = engine.random(rng, (75, side, side, 75 // groups))
    bias, bias_values = engine.random(rng, (1, *bias_pixels, 75)) if bias_pixels else (None, 0)
    multiplier, factors = engine.random(rng, multiplier_shape) if multiplier_shape else (None, 1)
    y = engine.poisoned(x.shape)
    epilogue = Epilogue(scale, bias, multiplier, addend, activation, slope=0.25)
    run(conv.forward(x, filters, y, window, epilogue, fixed_filters=True))
    plain = (scale * reference.conv(x_values, filter_values, window) + bias_values) * factors + addend_values
    assert_matches(y, ACTIVATIONS[activation](plain), 5e-5)


@pytest.mark.parametrize("side", [2, 3, 5, 7])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(1, 7, 7, 200), (3, 20, 27, 21), (2, 1, 2, 9), (2, 5, 16, 3)])
def test_a_depthwise_convolution_sums_its_pixels(cpu, rng, instruction_set, set_thread_count, shape, stride, side):
    engine, window = CPU._replace(device=cpu), Window((side, side), (stride, stride), (side // 2, side // 2))
    (x, x_values), (filters, values) = (engine.random(rng, each) for each in (shape, (shape[3], side, side, 1)))
    expected, results = reference.activate("SILU", reference.conv(x_values, values, window)), set()
    for thread_count in (1, 5):
        set_thread_count(thread_count)
        y, sums = engine.poisoned(expected.shape), PixelSums()
        epilogue = Epilogue(activation=Activation.SILU, pixel_sums=sums)
        run_with_sums(conv.forward(x, filters, y, window, epilogue, fixed_filters=True), sums)
        assert_matches(y, expected)
        assert_matches(sums.parts, expected.sum(2, keepdims=True))
        results.add(y.download().tobytes() + sums.parts.download().tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("shape", [(1, 7, 7, 200), (3, 20, 27, 21), (700, 1, 1, 9), (2, 5, 16, 3)])
def test_a_gate_is_applied_to_the_source(cpu, rng, instruction_set, set_thread_count, shape):
    set_thread_count(3)
    engine, window = CPU._replace(device=cpu), Window((1, 1))
    x, x_values = engine.random(rng, shape)
    (gate, gate_values), (filters, values) = (engine.random(rng, (n, 1, 1, shape[3])) for n in (shape[0], 150))
    y = engine.poisoned((*shape[:3], 150))
    run(conv.forward(x, filters, y, window, fixed_filters=True, prologue=Prologue(gate=gate)))
    assert_matches(y, reference.conv(x_values * gate_values, values, window))


def test_a_packed_convolution_follows_the_step_of_its_dropout(cpu):
    engine, step = CPU._replace(device=cpu), cpu.zeros((1,), INT64)
    x, filters, y = engine.put(np.ones((1, 9, 9, 4))), engine.put(np.ones((4, 1, 1, 4))), engine.poisoned((1, 9, 9, 4))
    epilogue, masks = Epilogue(dropout=Dropout(0.5, 7, step)), []
    program = Program(conv.forward(x, filters, y, Window((1, 1)), epilogue, fixed_filters=True))
    for number in (0, 1, 0):
        step.upload([number])
        program()
        masks.append(y.download().tobytes())
    assert masks[0] == masks[2] != masks[1]


def test_winograd_is_as_accurate_as_the_direct_sum(cpu, rng, monkeypatch):
    engine, errors = CPU._replace(device=cpu), {}
    x_values, filter_values = np.float32(rng.random((1, 14, 14, 256))), np.float32(rng.normal(size=(64, 3, 3, 256)))
    expected = reference.conv(x_values.astype(float), filter_values.astype(float), SAME)
    for min_channels in (256 + 1, 1):
        monkeypatch.setattr(conv_packed, "MIN_WINOGRAD_CHANNELS", min_channels)
        x, filters, y = engine.put(x_values), engine.put(filter_values), engine.poisoned(expected.shape)
        run(conv.forward(x, filters, y, SAME, fixed_filters=True))
        errors[conv_packed.method_for(x, filters, SAME).name] = np.std(y.download() - expected)
    assert errors["WINOGRAD"] < 1.5 * errors["DIRECT"]


@pytest.mark.parametrize("groups", [1, 32])
def test_a_nan_reaches_only_the_windows_that_hold_it(cpu, rng, groups):
    engine, values = CPU._replace(device=cpu), rng.standard_normal((1, 9, 9, 32))
    values[0, 4, 5] = np.nan
    filters, y = engine.random(rng, (32, 3, 3, 32 // groups))[0], engine.put(np.zeros(values.shape))
    run(conv.forward(engine.put(values), filters, y, SAME, Epilogue(activation=Activation.RELU), fixed_filters=True))
    is_nan = np.isnan(y.download()[0])
    assert is_nan[3:6, 4:7].all() and is_nan.sum() == 9 * 32


def test_a_nan_passes_the_relu_of_fixed_filters(cpu, rng, instruction_set):
    engine = CPU._replace(device=cpu)
    values = rng.standard_normal((1, 1, 8, 5))
    values[0, 0, 3, 2] = np.nan
    filters, y = engine.random(rng, (70, 1, 1, 5))[0], engine.put(np.zeros((1, 1, 8, 70)))
    epilogue = Epilogue(activation=Activation.RELU)
    run(conv.forward(engine.put(values), filters, y, Window((1, 1)), epilogue, fixed_filters=True))
    assert np.isnan(y.download()).sum(axis=3).ravel().tolist() == [0, 0, 0, 70, 0, 0, 0, 0]


@pytest.mark.parametrize("case", CASES)
def test_fixed_filters_are_read_once_and_threads_change_no_bit(cpu, rng, set_thread_count, case):
    shape, count, groups, window = CASES[case]
    engine = CPU._replace(device=cpu)
    x, x_values = engine.random(rng, shape)
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3] // groups))
    expected = reference.conv(x_values, filter_values, window)
    y = engine.poisoned(expected.shape)
    packing, product = conv.forward(x, filters, y, window, fixed_filters=True)
    assert filters not in product.reads and x not in packing.reads
    Program([packing], keep=packing.writes)()
    filters.upload(np.full(filters.shape, np.nan))
    results = set()
    for thread_count in (1, 2, 7):
        set_thread_count(thread_count)
        y.upload(np.full(y.shape, np.nan))
        run([product])
        assert_matches(y, expected, 5e-5)
        results.add(y.download().tobytes())
    assert len(results) == 1


def test_fixed_filters_need_no_blas():
    script = """
import sys, numpy as np
from cudamat.ops import conv, images
from cudamat.runtime import devices, dtypes, program
x, filters, y = (devices.get_device("cpu").array(np.ones((4, 1, 1, 4)), dtypes.FLOAT32) for _ in range(3))
program.Program(conv.forward(x, filters, y, images.Window((1, 1)), fixed_filters=True))()
print(y.download().sum(), *{"scipy", "threadpoolctl"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["64.0"]


@pytest.mark.parametrize(
    "chosen, spins", [({}, 10000), ({"GOMP_SPINCOUNT": "77"}, 77), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_idle_threads_spin_briefly_unless_told_otherwise(chosen, spins):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name} | chosen
    command = [sys.executable, "-c", "import os, cudamat; print(os.environ.get('GOMP_SPINCOUNT'))"]
    process = subprocess.run(command, env=environment | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True)
    assert process.stdout.strip() == str(chosen.get("GOMP_SPINCOUNT"))
    if "GOMP_SPINCOUNT" not in process.stderr:
        pytest.skip("needs GCC's OpenMP")
    assert f"GOMP_SPINCOUNT = '{spins}'" in process.stderr
