"""Tests that every plan that the cost model or autotuning could pick is correct, with batch norm's epilogues."""

import numpy as np
import pytest
import reference
from engines import ENGINES, assert_matches, assert_sums_match, run, run_with_sums

from cudamat.ops import conv, conv_bf16x6, conv_choice, conv_cluster_split_k
from cudamat.ops.conv_bf16x6 import STEP_CYCLES
from cudamat.ops.conv_gemm import Prologue, Shortcut
from cudamat.ops.conv_halo import Banding
from cudamat.ops.conv_tiling import MMA_TILES, WGMMA_TILES
from cudamat.ops.epilogue import Activation, ActivationBackward, ChannelSums, Epilogue
from cudamat.ops.images import Window, pitch_of
from cudamat.runtime.dtypes import FLOAT32, UINT8

SAME = Window((3, 3), (1, 1), (1, 1))
FEW_CHANNELS = {
    "sixteen": ((9, 16, 16, 16), 16, SAME),
    "thirty-two": ((7, 8, 16, 32), 32, SAME),
    "ragged": ((5, 13, 11, 21), 37, SAME),
    "strided stem": ((3, 29, 31, 3), 64, Window((7, 7), (2, 2), (3, 3))),
    "stem": ((4, 12, 13, 1), 48, Window((4, 4))),
    "odd stride and few filters": ((3, 28, 31, 4), 3, Window((5, 3), (3, 3), (2, 0))),
    "strided": ((3, 19, 20, 8), 90, Window((3, 3), (2, 2), (1, 1))),
    "pointwise": ((6, 9, 9, 64), 24, Window((1, 1))),
    "dilated": ((4, 11, 12, 8), 16, Window((3, 2), (1, 1), (2, 0), (1, 3), (2, 3))),
}


def engines(*tiers, dtypes=("bfloat16",)):
    """Adds float16 on the `mma` tier, because the tensor cores of sm_75 take nothing else."""
    chosen = [e for e in ENGINES if e.tier in tiers and (e.dtype.name in dtypes or str(e) == "cuda-float16-mma")]
    return pytest.mark.parametrize("engine", chosen, indirect=True, ids=str)


@pytest.fixture
def pick(monkeypatch):
    """Returns `pick(choose)`, which makes every GEMM use `choose(its plans)` on a GPU so small that blocks loop."""

    def use(gpu, choose):
        monkeypatch.setattr(gpu, "chip", gpu.chip._replace(multiprocessors=5))
        monkeypatch.setattr(conv_choice, "_shortlists", {})
        monkeypatch.setattr(conv_choice, "shortlist", lambda *job: [choose(conv_choice.all_plans(*job))])

    return use


def signs_of(engine, positive):
    padding = pitch_of(engine.device, positive.shape[3]) - positive.shape[3]
    bits = np.packbits(np.pad(positive, [(0, 0)] * 3 + [(0, padding)]), -1, "little")
    return engine.device.array(bits.reshape(-1, bits.shape[3]), UINT8)


def check_layer(engine, rng, shape, count, window):
    """Returns how many of the two ops fused their channel sums."""
    noise = 8e-3 if engine.tf32 else 1e-4
    (x, x_values), (filters, filter_values) = (engine.random(rng, s) for s in (shape, (count, *window.size, shape[3])))
    plain = reference.conv(x_values, filter_values, window)
    (dy, dy_values), (bias, bias_values) = (
        engine.random(rng, plain.shape),
        engine.random(rng, (1, 1, 1, count), FLOAT32),
    )
    (addend, addend_values), (paired, paired_values) = (engine.random(rng, shape) for _ in range(2))
    y, dx, dw = engine.poisoned(dy.shape), engine.poisoned(shape), engine.poisoned(filters.shape, FLOAT32)
    backward = ActivationBackward(
        Activation.RELU, signs_of(engine, x_values > 0) if engine.dtype.itemsize == 2 and shape[3] > 4 else x
    )
    sums = ChannelSums(), ChannelSums(paired)
    launches = [
        *conv.forward(x, filters, y, window, Epilogue(bias=bias, sums=sums[0]), engine.tf32),
        *conv.input_gradient(
            dy, filters, dx, window, Epilogue(addend=addend, backward=backward, sums=sums[1]), engine.tf32
        ),
        *conv.weight_gradient(x, dy, dw, window, tf32=engine.tf32),
    ]
    run_with_sums(launches, *sums)
    plain_dx, plain_dw = reference.conv_gradients(x_values, filter_values, dy_values, window)
    assert_matches(y, plain + bias_values, noise, plain)
    assert_matches(dx, (plain_dx + addend_values) * (x_values > 0), noise * np.prod(window.stride), plain_dx)
    assert_matches(dw, plain_dw, noise)
    assert_sums_match(sums[0], y)
    assert_sums_match(sums[1], dx, paired_values)
    return sum(bool(each.parts) for each in sums)


@engines("wgmma", "mma", "fma", dtypes=("bfloat16", "float32"))
@pytest.mark.parametrize("position", range(max(len(WGMMA_TILES), len(MMA_TILES), len(STEP_CYCLES))))
def test_every_tile(engine, rng, pick, position):
    def choose(plans):
        direct = [plan for plan in plans if not isinstance(plan, Banding) and not getattr(plan, "epilogue_warps", 0)]
        tiles = [plan for plan in direct if plan.splits == 1]
        return tiles[position % len(tiles)]._replace(splits=1 + position % 2)

    pick(engine.device, choose)
    taken = check_layer(engine, rng, (5, 17, 17, 96 if engine[1:3] == (FLOAT32, "wgmma") else 72), 264, Window((2, 2)))
    assert taken == (2 if (position % 2 or engine.tier == "mma") and engine.dtype.itemsize == 2 else 0)


FLOAT32_LAYERS = {
    "whole steps": ((3, 17, 15, 64), 160, Window((3, 2), (2, 1), (1, 0), dilation=(1, 2))),
    "ragged steps": ((3, 11, 13, 44), 37, SAME),
    "pointwise": ((5, 9, 9, 100), 136, Window((1, 1))),
    "strided pointwise": ((5, 15, 15, 40), 72, Window((1, 1), (2, 2))),
}


@engines("wgmma", dtypes=("float32",))
@pytest.mark.parametrize("splits_filters_first", [False, True])
@pytest.mark.parametrize("case", FLOAT32_LAYERS)
def test_float32_operands_arrive_by_tma_or_by_threads(engine, pick, monkeypatch, case, splits_filters_first):
    rng = np.random.default_rng([splits_filters_first, len(case)])
    monkeypatch.setattr(conv_bf16x6, "MIN_ROWS_TO_SPLIT_FILTERS", 1 if splits_filters_first else 1 << 30)
    for _ in range(3):
        pick(engine.device, lambda plans: plans[rng.integers(len(plans))])
        check_layer(engine, rng, *FLOAT32_LAYERS[case])


@engines("wgmma")
@pytest.mark.parametrize("tile", WGMMA_TILES, ids=str)
@pytest.mark.parametrize("keeps_filters", [False, True])
def test_every_staged_tile_fuses_the_sums(engine, rng, pick, tile, keeps_filters):
    def choose(plans):
        staged = [plan for plan in plans if plan.epilogue_warps and (plan.rows, plan.columns) == tile]
        return (staged or plans)[-1 if staged and keeps_filters else 0]

    pick(engine.device, choose)
    assert check_layer(engine, rng, (7, 17, 17, 69), 136, Window((1, 1) if keeps_filters else (2, 2))) == 2


@engines("wgmma", dtypes=("bfloat16", "float16"))
@pytest.mark.parametrize("window", [Window((1, 1)), Window((3, 3), (2, 2), (1, 1)), Window((8, 8))], ids=str)
def test_staged_tiles_are_placed_like_any(engine, rng, pick, window):
    pick(engine.device, lambda plans: next((plan for plan in plans if plan.epilogue_warps), plans[0]))
    assert check_layer(engine, rng, (12, 8, 8, 64), 128, window) >= 1


@engines("mma", dtypes=("bfloat16", "float16"))
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", FEW_CHANNELS)
def test_bands(engine, pick, case, seed):
    rng, used = np.random.default_rng([seed, engine.dtype.name == "float16"]), []

    def choose(plans):
        bandings = [plan for plan in plans if isinstance(plan, Banding)]
        used.append(bool(bandings))
        return bandings[rng.integers(len(bandings))] if bandings else plans[0]

    pick(engine.device, choose)
    assert check_layer(engine, rng, *FEW_CHANNELS[case]) >= 1
    assert used[0]
    assert used[-1]


PATCHED = {
    "sixty-four": ((5, 16, 24, 64), 64, SAME),
    "ragged channels": ((9, 16, 16, 37), 45, SAME),
    "two blocks of channels": ((7, 24, 16, 72), 40, Window((2, 3), padding=(1, 0), end_padding=(0, 2))),
    "dilated": ((7, 16, 24, 32), 136, Window((3, 2), (1, 1), (2, 0), (2, 3), (2, 3))),
    "phases of a stride": ((7, 32, 32, 8), 32, Window((3, 3), (2, 2), (1, 1))),
    "strided rows": ((7, 32, 16, 32), 32, Window((3, 3), (2, 1), (1, 1))),
    "stem": ((5, 32, 48, 3), 64, Window((7, 7), (2, 2), (3, 3))),
    "small stem": ((7, 31, 32, 4), 21, Window((3, 3), (2, 2), (1, 1))),
    "stem without padding": ((7, 50, 36, 1), 200, Window((3, 6), (3, 2), dilation=(2, 1))),
}


@engines("wgmma", dtypes=("bfloat16", "float16"))
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", PATCHED)
def test_patches(engine, pick, case, seed):
    rng, used = np.random.default_rng([seed, engine.dtype.name == "float16"]), []

    def choose(plans):
        patched = [plan for plan in plans if plan.has_patches]
        used.append(bool(patched))
        return patched[rng.integers(len(patched))] if patched else plans[0]

    pick(engine.device, choose)
    assert check_layer(engine, rng, *PATCHED[case]) >= (case != "phases of a stride")
    assert any(used)


SMALL_GEMMS = {
    "ragged": ((1, 13, 11, 200), 77, Window((3, 3), (2, 1), (1, 0))),
    "deeper than the ring": ((2, 5, 5, 1100), 136, SAME),
    "pointwise": ((3, 7, 7, 512), 64, Window((1, 1))),
    "fully connected": ((5, 4, 4, 40), 3, Window((4, 4))),
}


@engines("wgmma")
@pytest.mark.parametrize("splits", conv_cluster_split_k.SPLITS)
@pytest.mark.parametrize("columns", conv_cluster_split_k.WIDTHS)
@pytest.mark.parametrize("case", SMALL_GEMMS)
def test_cluster_split_k_in_a_chain(engine, rng, monkeypatch, case, columns, splits):
    """Checks that the second kernel, which starts while the first runs, can add the first one's result."""

    def shortlist(*job):
        return [plan for plan in conv_choice.all_plans(*job) if plan[:2] == (columns, splits)]

    monkeypatch.setattr(conv_choice, "_shortlists", {})
    monkeypatch.setattr(conv_choice, "shortlist", shortlist)
    monkeypatch.setattr(conv_cluster_split_k, "MAX_STEPS", 1000)
    shape, count, window = SMALL_GEMMS[case]
    (x, x_values), (filters, filter_values) = (engine.random(rng, s) for s in (shape, (count, *window.size, shape[3])))
    plain = reference.conv(x_values, filter_values, window)
    bias, bias_values = engine.random(rng, (1, *plain.shape[1:]) if splits == 2 else (1, 1, 1, count), FLOAT32)
    first, second = engine.poisoned(plain.shape), engine.poisoned(plain.shape)
    launches = [
        *conv.forward(x, filters, first, window, Epilogue(bias=bias), fixed_filters=True),
        *conv.forward(
            x, filters, second, window, Epilogue(addend=first, activation=Activation.RELU), fixed_filters=True
        ),
    ]
    assert [launch.kernel.name for launch in launches] == ["conv_cluster_split_k"] * 2
    run(launches)
    assert_matches(first, plain + bias_values, 1e-4, plain)
    assert_matches(second, np.maximum(plain + first.download(), 0), 1e-4, plain)


@engines("wgmma", "mma", "fma", dtypes=("bfloat16", "float16", "float32"))
@pytest.mark.parametrize("shape", [(5, 9, 7, 32), (3, 14, 14, 200), (70, 1, 1, 44), (2, 7, 7, 672)], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_a_gate_multiplies_the_input(engine, pick, monkeypatch, shape, seed):
    rng, window = np.random.default_rng([seed, *shape, len(str(engine))]), Window((1, 1))
    pick(engine.device, lambda plans: plans[rng.integers(len(plans))])
    if is_small := seed == 0:  # With all of its multiprocessors, Hopper uses cluster split-K.
        monkeypatch.setattr(engine.device, "chip", engine.device.chip._replace(multiprocessors=132))
    (x, x_values), (gate, factors) = (engine.random(rng, s) for s in (shape, (shape[0], 1, 1, shape[3])))
    (filters, filter_values), y = engine.random(rng, (40, 1, 1, shape[3])), engine.poisoned((*shape[:3], 40))
    run(conv.forward(x, filters, y, window, tf32=engine.tf32, fixed_filters=is_small, prologue=Prologue(gate=gate)))
    gated = engine.dtype.decode(engine.dtype.encode(x_values * factors)).astype(float)
    assert_matches(y, reference.conv(gated, filter_values, window), 8e-3 if engine.tf32 else 1e-4)


@engines("wgmma", "mma", "fma", dtypes=("bfloat16", "float32"))
@pytest.mark.parametrize(
    ("shape", "window", "channels"),
    [((5, 9, 7, 32), Window((1, 1)), 200), ((3, 13, 14, 136), Window((1, 1), (2, 2)), 24), ((2, 6, 5, 40), SAME, 3)],
    ids=["pointwise", "strided", "3x3"],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_shortcut_is_added(engine, pick, monkeypatch, shape, window, channels, seed):
    rng = np.random.default_rng([seed, *shape, len(str(engine))])
    pick(engine.device, lambda plans: plans[rng.integers(len(plans))])
    monkeypatch.setattr(conv_bf16x6, "MIN_ROWS_TO_SPLIT_FILTERS", 1 if seed else 1 << 30)
    if is_small := seed == 0:
        monkeypatch.setattr(engine.device, "chip", engine.device.chip._replace(multiprocessors=132))
    grid = shape[0], *window.positions(*shape[1:3])
    shapes = shape, (72, *window.size, shape[3]), (*grid, channels), (72, 1, 1, channels)
    (x, filters, *shortcut), values = zip(*(engine.random(rng, own) for own in shapes), strict=True)
    y = engine.poisoned((*grid, 72))
    run(conv.forward(x, filters, y, window, tf32=engine.tf32, fixed_filters=is_small, shortcut=Shortcut(*shortcut)))
    expected = reference.conv(*values[:2], window) + reference.conv(*values[2:], Window((1, 1)))
    assert_matches(y, expected, 8e-3 if engine.tf32 else 1e-4)
