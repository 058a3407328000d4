"""Tests the tensor-core kernels of depthwise and narrowly grouped convolutions, with plans drawn at random."""

import numpy as np
import pytest
import reference
from engines import ENGINES, assert_matches, assert_sums_match, run_with_sums

from cudamat.ops import conv, conv_group_tiles
from cudamat.ops.conv_gemm import Prologue
from cudamat.ops.epilogue import TABLE_ROWS, Activation, ActivationBackward, ChannelSums, Epilogue, PixelSums
from cudamat.ops.images import Window
from cudamat.runtime.dtypes import FLOAT32

# The image's shape, the channels of a group, and the window.
CASES = {
    "3x3": ((3, 19, 37, 40), 1, Window((3, 3), (1, 1), (1, 1))),
    "strided 5x5": ((3, 23, 18, 72), 1, Window((5, 5), (2, 2), (2, 2))),
    "7x7 on small images": ((7, 7, 7, 96), 1, Window((7, 7), (1, 1), (3, 3))),
    "same padding": ((2, 12, 34, 19), 1, Window((3, 3), (2, 2), (0, 0), (1, 1))),
    "one row": ((2, 5, 21, 16), 1, Window((1, 11), (1, 1), (0, 5))),
    "stride past the window": ((2, 11, 14, 8), 1, Window((2, 1), (3, 4))),
    "dilated and strided": ((2, 13, 15, 24), 2, Window((3, 3), (2, 2), (4, 1), dilation=(3, 2))),
    "fours with padding channels": ((3, 9, 6, 52), 4, Window((3, 2), (1, 3), (1, 3))),
    "eights": ((5, 6, 5, 56), 8, Window((3, 3), (2, 1), (1, 1))),
    "twenty-fours": ((3, 14, 14, 168), 24, Window((3, 3), (1, 1), (1, 1))),
    "strided forty-eights": ((2, 10, 9, 96), 48, Window((3, 3), (2, 2), (1, 1))),
    "one pixel": ((40, 1, 1, 32), 16, Window((1, 1))),
}


@pytest.mark.parametrize(
    "engine", [e for e in ENGINES if e.tier == "mma" and e.dtype.itemsize == 2], indirect=True, ids=str
)
@pytest.mark.parametrize("case", CASES)
def test_every_pass_and_its_sums(engine, monkeypatch, case):
    def shortlist(chip, problem):
        plans = list(conv_group_tiles.all_plans(chip, problem))
        return [plans[rng.integers(len(plans))]]

    is_fixed = engine.dtype.name == "float16"
    rng, (shape, group, window) = np.random.default_rng([is_fixed, len(case)]), CASES[case]
    monkeypatch.setattr(engine.device, "chip", engine.device.chip._replace(multiprocessors=1))  # Blocks must loop.
    monkeypatch.setattr(conv_group_tiles, "shortlist", shortlist)
    (x, x_values), (filters, weights) = (engine.random(rng, s) for s in (shape, (shape[3], *window.size, group)))
    prologue, inputs = None, x_values
    if not is_fixed:  # These coefficients make results that are exact in float32, and so round alike on both sides.
        rows = rng.integers(-8, 9, (1, 1, TABLE_ROWS, shape[3])) / 4
        prologue = Prologue(engine.put(rows, FLOAT32), Activation.RELU6)
        inputs = engine.put(np.clip(rows[0, 0, 0] * x_values + rows[0, 0, 1], 0, 6)).download().astype(float)
    plain = reference.conv(inputs, weights, window)
    (dy, dy_values), (bias, biases) = engine.random(rng, plain.shape), engine.random(rng, (1, 1, 1, shape[3]), FLOAT32)
    y, dx, dw = engine.poisoned(plain.shape), engine.poisoned(shape), engine.poisoned(filters.shape, FLOAT32)
    sums, paired_sums, pixel_sums = ChannelSums(), ChannelSums(x), PixelSums()
    forward = Epilogue(bias=bias, activation=Activation.RELU, sums=sums, pixel_sums=pixel_sums)
    backward = Epilogue(backward=ActivationBackward(Activation.RELU, x), sums=paired_sums)
    launches = [
        *conv.forward(x, filters, y, window, forward, fixed_filters=is_fixed, prologue=prologue),
        *conv.input_gradient(dy, filters, dx, window, backward),
        *conv.weight_gradient(x, dy, dw, window, prologue=prologue),
    ]
    assert [launch.kernel.name for launch in launches[:3]] == [*["conv_groups_mma"] * 2, "conv_groups_mma_weights"]
    assert sums.parts and paired_sums.parts
    run_with_sums(launches, sums, paired_sums, pixel_sums)

    plain_dx, plain_dw = reference.conv_gradients(inputs, weights, dy_values, window)
    assert_matches(y, np.maximum(plain + biases, 0), 5e-5)
    assert_matches(dx, plain_dx * (x_values > 0), 2e-4)
    assert_matches(dw, plain_dw, 5e-5)
    assert_sums_match(sums, y)
    assert_sums_match(paired_sums, dx, x_values)
    totals = pixel_sums.parts.download().sum((1, 2), float)
    np.testing.assert_allclose(totals, y.download().sum((1, 2), float), 1e-5, equal_nan=False)
