"""Tests chains of CPU convolutions against a reference, and against the launches that they replace."""

import numpy as np
import pytest
import reference
from engines import CPU, assert_matches, run, run_with_sums

import convnet
from convnet.builder import Builder
from cudamat.ops import conv, conv_chains
from cudamat.ops.conv_gemm import Prologue
from cudamat.ops.epilogue import Activation, Epilogue, PixelSums, pointwise
from cudamat.ops.images import Window
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.program import Program

SAME = Window((3, 3), padding=(1, 1))


@pytest.fixture
def engine(cpu):
    return CPU._replace(device=cpu)


@pytest.fixture
def any_size_gains(monkeypatch):
    monkeypatch.setattr(conv_chains, "_gains", lambda stages: True)


def packed_conv(x, filters, y, window, epilogue, prologue=None):
    packing, product = conv.forward(x, filters, y, window, epilogue, fixed_filters=True, prologue=prologue)
    Program([packing], keep=packing.writes)()
    return product


def random_window(rng, size):
    while True:
        ranges = [(1, 5), (1, 3), (0, 4), (0, 4), (1, 3)]
        window = Window(*(tuple(rng.integers(low, high, 2).tolist()) for low, high in ranges))
        span = (np.array(window.size) - 1) * window.dilation + 1
        if (span - window.padding - window.end_padding <= size).all():
            return window


def random_stage(engine, rng, x, x_values):
    """Returns a launch that reads `x`, its output, and the values that the output should have."""
    count, *size, channels = x.shape
    if rng.random() < 0.2:
        (gate, gate_values), (filters, values) = (engine.random(rng, (n, 1, 1, channels)) for n in (count, 19))
        y, window = engine.poisoned((count, *size, 19)), Window((1, 1))
        launch = packed_conv(x, filters, y, window, Epilogue(), Prologue(gate=gate))
        return launch, y, reference.conv(x_values * gate_values, values, window)
    window, is_depthwise = random_window(rng, size), rng.random() < 0.4
    shape = (channels, *window.size, 1) if is_depthwise else (int(rng.choice([3, 16, 37])), *window.size, channels)
    filters, filter_values = engine.random(rng, shape)
    plain = reference.conv(x_values, filter_values, window)
    (bias, bias_values), (addend, addend_values) = (engine.random(rng, s) for s in ((1, 1, 1, shape[0]), plain.shape))
    y, epilogue = engine.poisoned(plain.shape), Epilogue(bias=bias, addend=addend, activation=Activation.RELU)
    return packed_conv(x, filters, y, window, epilogue), y, np.maximum(plain + bias_values + addend_values, 0)


@pytest.mark.parametrize("seed", range(60))
def test_random_chains(engine, instruction_set, set_thread_count, seed):
    rng = np.random.default_rng(seed)
    set_thread_count(rng.integers(1, 8))
    y, expected = engine.random(rng, (int(rng.integers(1, 4)), *rng.integers(1, 70, 2).tolist(), 5))
    launches = []
    for _ in range(rng.integers(2, 5)):
        launch, y, expected = random_stage(engine, rng, y, expected)
        launches.append(launch)
    run([conv_chains.chain(launches)])
    assert_matches(y, expected, 1e-4)
    chained = y.download()
    run(launches)
    np.testing.assert_array_equal(chained, y.download())


@pytest.mark.parametrize(
    ("case", "count"),
    [("plain", 1), ("kept", 2), ("added to the result", 2), ("read later", 3), ("result replaces the source", 2)],
)
def test_a_result_is_stored_if_anything_else_needs_it(engine, rng, any_size_gains, case, count):
    x, filters = (engine.random(rng, shape)[0] for shape in ((2, 9, 8, 4), (4, 3, 3, 4)))
    inner, y, other = (engine.device.temporary(x.shape, FLOAT32) for _ in range(3))
    y = x if case == "result replaces the source" else y
    launches = [
        packed_conv(x, filters, inner, SAME, Epilogue()),
        packed_conv(inner, filters, y, SAME, Epilogue(addend=inner if case == "added to the result" else None)),
        *(pointwise(inner, other) if case == "read later" else []),
    ]
    assert len(conv_chains.chain_convolutions(launches, [y, inner] if case == "kept" else [y])) == count


@pytest.mark.parametrize(("shape", "count"), [((64, 8, 8, 64), 1), ((4096, 1, 1, 64), 2)])
def test_tiny_images_join_no_chain(engine, rng, monkeypatch, shape, count):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    x, filters = (engine.random(rng, each)[0] for each in (shape, (64, 1, 1, 64)))
    inner, y = (engine.device.temporary(shape, FLOAT32) for _ in range(2))
    launches = [packed_conv(a, filters, b, Window((1, 1)), Epilogue()) for a, b in ((x, inner), (inner, y))]
    assert len(conv_chains.chain_convolutions(launches, [y])) == count


def test_a_winograd_convolution_joins_no_chain(engine, rng, any_size_gains):
    x, filters = (engine.random(rng, shape)[0] for shape in ((1, 9, 8, 32), (32, 3, 3, 32)))
    inner, y = (engine.device.temporary(x.shape, FLOAT32) for _ in range(2))
    launches = [packed_conv(x, filters, inner, SAME, Epilogue()), packed_conv(inner, filters, y, SAME, Epilogue())]
    assert conv_chains.chain_convolutions(launches, [y]) == launches


def test_only_the_last_stage_sums_its_pixels(engine, rng, any_size_gains, set_thread_count):
    set_thread_count(3)
    x, filters = (engine.random(rng, shape)[0] for shape in ((2, 40, 9, 20), (20, 3, 3, 1)))
    first, second = (engine.device.temporary(x.shape, FLOAT32) for _ in range(2))
    y, sums = engine.poisoned(x.shape), PixelSums()
    launches = [
        packed_conv(x, filters, first, SAME, Epilogue()),
        packed_conv(first, filters, second, SAME, Epilogue(pixel_sums=sums)),
        packed_conv(second, filters, y, SAME, Epilogue()),
    ]
    chained = conv_chains.chain_convolutions(launches, [y])
    assert chained[1:] == launches[2:] and sums.parts in chained[0].writes
    second.memory.allocate()
    run_with_sums(chained, sums)
    assert_matches(sums.parts, second.download().sum(2, float, keepdims=True))


def test_a_network_gives_the_same_bits_with_chains(tmp_path, rng, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    net = Builder("blocks")
    stem = net.conv("stem", net.input("input", 3, 96, 80), 16, 3, stride=2, padding=1)
    x = net.conv("depthwise", net.conv("expand", stem, 64, 1), 64, 3, padding=1, groups=64)
    net.conv("output", net.add("sum", [net.conv("project", x, 16, 1), stem]), 8, 3, stride=2)
    net.write(tmp_path / "blocks.pbtxt")
    batch, lengths, chain = rng.standard_normal((3, 3, 96, 80), np.float32), [], conv_chains.chain

    def predict():
        return convnet.load(tmp_path / "blocks.pbtxt", random_weights=True, device="cpu").predict(batch)

    monkeypatch.setattr(conv_chains, "chain", lambda launches: lengths.append(len(launches)) or chain(launches))
    chained = predict()
    assert max(lengths) >= 3 and chained.std() > 0
    monkeypatch.setattr(conv_chains, "_gains", lambda stages: False)
    np.testing.assert_array_equal(chained, predict())
