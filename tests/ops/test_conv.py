import numpy as np
import pytest
import reference
from engines import CONV_ENGINES, assert_matches, assert_sums_match, each_conv_engine, run, run_with_sums

from cudamat.ops import conv
from cudamat.ops.epilogue import (
    Activation,
    ActivationBackward,
    ChannelSums,
    Dropout,
    Epilogue,
    multiplier_shapes,
    pointwise,
)
from cudamat.ops.images import Window
from cudamat.runtime.dtypes import FLOAT32, INT64, UINT8
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.ranges import ChannelRange

# The image's shape, the number of filters, and the window.
CASES = {
    "one of everything": ((1, 1, 1, 1), 1, Window((1, 1))),
    "grey stem": ((5, 13, 11, 1), 48, Window((4, 4))),
    "colour stem": ((3, 21, 23, 3), 24, Window((7, 7), (2, 2), (1, 1))),
    "odd channels": ((3, 9, 7, 13), 19, Window((3, 2), (1, 2), (2, 0))),
    "whole slabs": ((4, 10, 10, 128), 64, Window((3, 3), (1, 1), (1, 1))),
    "ragged slabs": ((3, 12, 9, 96), 200, Window((5, 5), (2, 2))),
    "pointwise": ((7, 5, 6, 72), 136, Window((1, 1))),
    "stride past the window": ((2, 11, 10, 40), 16, Window((2, 1), (3, 4))),
    "padding past the window": ((2, 4, 5, 8), 8, Window((2, 2), (1, 1), (3, 2))),
    "stride past the copy engine": ((2, 20, 20, 32), 32, Window((3, 3), (9, 9), (1, 1))),
    "fully connected": ((37, 3, 3, 50), 10, Window((3, 3))),
    "deep and narrow": ((5, 1, 1, 3001), 70, Window((1, 1))),
    "many points": ((33, 30, 31, 16), 3, Window((3, 3), (1, 1), (1, 1))),
    "dilated": ((3, 11, 13, 40), 24, Window((3, 3), (1, 1), (2, 3), dilation=(2, 3))),
    "dilated and strided": ((2, 15, 16, 32), 40, Window((3, 4), (2, 4), (1, 3), dilation=(3, 2))),
    "dilated past the copy engine": ((1, 2, 140, 32), 8, Window((1, 3), (1, 1), (0, 130), dilation=(1, 130))),
    "unequal padding": ((3, 8, 9, 40), 16, Window((3, 3), (2, 1), (0, 2), (1, 0))),
    "as large as the image, but padded after it": ((3, 3, 2, 8), 5, Window((3, 2), end_padding=(2, 1))),
    "only padding is seen": ((2, 1, 1, 8), 8, Window((1, 1), (2, 2), (1, 1))),
}
# The same, and the number of groups.
GROUPED_CASES = {
    "depthwise": ((3, 14, 9, 40), 40, Window((3, 3), (1, 1), (1, 1)), 40),
    "depthwise and strided": ((2, 12, 11, 19), 19, Window((5, 3), (2, 2), (1, 0), (2, 1)), 19),
    "depthwise and dilated": ((2, 11, 9, 3), 3, Window((3, 2), (2, 1), (2, 2), dilation=(2, 3)), 3),
    "depthwise over the whole image": ((5, 7, 7, 16), 16, Window((7, 7)), 16),
    "multiplier": ((2, 6, 7, 7), 21, Window((3, 3), (1, 1), (1, 1)), 7),
    "many groups of fours": ((2, 7, 6, 68), 204, Window((3, 3), (1, 2), (1, 1)), 17),
    "tall groups of fours": ((2, 9, 5, 52), 52, Window((5, 2), (2, 1), (2, 0)), 13),
    "many odd groups": ((2, 5, 6, 39), 26, Window((2, 3), (1, 1), (1, 0)), 13),
    "few odd groups": ((3, 6, 5, 15), 21, Window((3, 3), (1, 1), (1, 1)), 3),
    "two wide groups": ((3, 9, 8, 96), 144, Window((3, 3), (1, 1), (2, 1), dilation=(1, 2)), 2),
    "bundles of groups": ((2, 7, 6, 256), 256, Window((3, 3), (1, 2), (1, 1)), 32),
    "pointwise groups": ((4, 3, 5, 48), 216, Window((1, 1)), 3),
}
EVERY_CASE = {name: (*case, 1) for name, case in CASES.items()} | GROUPED_CASES


def staged(engine, is_depthwise, values):
    """Returns the values if tensor cores compute a depthwise convolution, which rounds them before its epilogue."""
    return values if is_depthwise and engine.tier in ("mma", "wgmma") else None


def check_all_three(engine, rng, shape, count, window, groups=1):
    noise = 4e-3 if engine.tf32 else 5e-5
    x, x_values = engine.random(rng, shape)
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3] // groups))
    expected = reference.conv(x_values, filter_values, window)
    dy, dy_values = engine.random(rng, expected.shape)
    y, dx, dw = engine.poisoned(dy.shape), engine.poisoned(shape), engine.poisoned(filters.shape, FLOAT32)
    run(
        conv.forward(x, filters, y, window, **engine.options)
        + conv.input_gradient(dy, filters, dx, window, **engine.options)
        + conv.weight_gradient(x, dy, dw, window, **engine.options)
    )
    expected_dx, expected_dw = reference.conv_gradients(x_values, filter_values, dy_values, window)
    assert_matches(y, expected, noise, slack=engine.slack(expected))
    sparseness = np.prod(window.stride) ** 0.5  # Most of dx may be zeros.
    assert_matches(dx, expected_dx, noise * sparseness, slack=engine.slack(expected_dx))
    assert_matches(dw, expected_dw, noise, slack=engine.slack(expected_dw))


@pytest.mark.parametrize("case", EVERY_CASE)
@each_conv_engine
def test_awkward_shapes(engine, rng, case):
    check_all_three(engine, rng, *EVERY_CASE[case])


@pytest.mark.parametrize("seed", range(6))
@each_conv_engine
def test_random_shapes(engine, seed):
    rng = np.random.default_rng(seed)
    size, stride, padding = (tuple(rng.integers(low, high, 2).tolist()) for low, high in [(1, 6), (1, 3), (0, 3)])
    shape = rng.integers([1, *size, 1], [9, 15, 15, 90]).tolist()
    check_all_three(engine, rng, tuple(shape), int(rng.integers(1, 150)), Window(size, stride, padding))


@pytest.mark.parametrize("seed", range(6))
@each_conv_engine
def test_random_groups_and_windows(engine, seed):
    rng = np.random.default_rng(seed)
    ranges = [(1, 4), (1, 3), (0, 3), (0, 3), (1, 4)]
    window = Window(*(tuple(rng.integers(low, high, 2).tolist()) for low, high in ranges))
    groups, channels, count = (int(rng.choice(sizes)) for sizes in ([1, 2, 6, 16], [1, 3, 4, 32], [1, 5, 8, 32]))
    shape = (*rng.integers([1, 7, 7], [4, 12, 12]).tolist(), groups * channels)
    check_all_three(engine, rng, shape, groups * count, window, groups)


@pytest.mark.parametrize(
    "case",
    [
        "odd channels",
        "ragged slabs",
        "fully connected",
        "stride past the window",
        "depthwise and strided",
        "two wide groups",
        "pointwise groups",
    ],
)
@each_conv_engine
def test_epilogues(engine, rng, case):
    shape, count, window, groups = EVERY_CASE[case]
    x, x_values = engine.random(rng, shape)
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3] // groups))
    plain = reference.conv(x_values, filter_values, window)
    bias, bias_values = engine.random(
        rng, (1, *plain.shape[1:]) if count % 2 or groups == 3 else (1, 1, 1, count), FLOAT32
    )
    (dy, dy_values), (addend, addend_values) = engine.random(rng, plain.shape), engine.random(rng, shape)
    y, dx = engine.poisoned(plain.shape), engine.poisoned(shape)
    forward = Epilogue(0.5, bias, addend=dy, activation=Activation.RELU)
    backward = Epilogue(addend=addend, backward=ActivationBackward(Activation.RELU, x, 0.5))
    run(
        conv.forward(x, filters, y, window, forward, **engine.options)
        + conv.input_gradient(dy, filters, dx, window, backward, **engine.options)
    )
    noise = 8e-3 if engine.tf32 else 5e-5
    expected = np.maximum(0.5 * plain + bias_values + dy_values, 0)
    assert_matches(y, expected, noise, staged(engine, groups == count, 0.5 * plain), engine.slack(0.5 * plain))
    plain_dx = reference.conv_gradients(x_values, filter_values, dy_values, window)[0]
    expected = 2 * (plain_dx + addend_values) * (x_values > 0)
    assert_matches(dx, expected, noise, staged(engine, groups == count, 2 * plain_dx), engine.slack(2 * plain_dx))


@pytest.mark.parametrize("case", ["odd channels", "fully connected", "multiplier", "two wide groups"])
@pytest.mark.parametrize("kind", range(3))
def test_broadcast_operands_of_epilogues(engine, rng, case, kind):
    shape, count, window, groups = EVERY_CASE[case]
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3] // groups))
    (dy, dy_values), dx = engine.random(rng, (shape[0], *window.positions(*shape[1:3]), count)), engine.poisoned(shape)
    multiplier, factors = engine.random(rng, multiplier_shapes(dx)[kind])
    addend, terms = engine.random(rng, (shape[0], 1, 1, shape[3]))
    run(conv.input_gradient(dy, filters, dx, window, Epilogue(multiplier=multiplier, addend=addend), engine.tf32))
    scaled = factors * reference.conv_gradients(np.zeros(shape), filter_values, dy_values, window)[0]
    assert_matches(dx, scaled + terms, 2e-2 if engine.tf32 else 5e-5, scaled)


@pytest.mark.parametrize("case", ["colour stem", "odd channels", "whole slabs", "unequal padding", "depthwise"])
@pytest.mark.parametrize(("has_addend", "has_relu"), [(False, False), (False, True), (True, True)])
@each_conv_engine
def test_the_epilogues_of_inference(engine, rng, case, has_addend, has_relu):
    shape, count, window, groups = EVERY_CASE[case]
    x, x_values = engine.random(rng, shape)
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3] // groups))
    plain = reference.conv(x_values, filter_values, window)
    bias, bias_values = engine.random(rng, (1, 1, 1, count), FLOAT32)
    addend, addend_values = engine.random(rng, plain.shape) if has_addend else (None, 0)
    y, activation = engine.poisoned(plain.shape), Activation.RELU if has_relu else Activation.LINEAR
    epilogue = Epilogue(bias=bias, addend=addend, activation=activation)
    run(conv.forward(x, filters, y, window, epilogue, **engine.options))
    expected = np.maximum(plain + bias_values + addend_values, 0 if has_relu else -np.inf)
    rounded = plain if (biased := staged(engine, groups == count, plain + bias_values)) is None else biased
    assert_matches(y, expected, 8e-3 if engine.tf32 else 5e-5, rounded, engine.slack(plain, bias_values))


@pytest.mark.parametrize("engine", [e for e in CONV_ENGINES if e.device != "cpu"], indirect=True, ids=str)
def test_a_range_of_channels_is_written_alone(engine, rng):
    shape, count, window = CASES["unequal padding"]
    (x, x_values), (filters, filter_values) = (engine.random(rng, s) for s in (shape, (count, *window.size, shape[3])))
    plain = reference.conv(x_values, filter_values, window)
    whole, expected = engine.random(rng, (*plain.shape[:3], 8 + count + 8))
    run(conv.forward(x, filters, ChannelRange(whole, 8, count), window, **engine.options))
    expected[..., 8:-8] = plain
    slack = np.pad(engine.slack(plain), [(0, 0)] * 3 + [(8, 8)])
    assert_matches(whole, expected, 8e-3 if engine.tf32 else 5e-5, slack=slack)


@pytest.mark.parametrize("case", ["multiplier", "pointwise groups"])
@each_conv_engine
def test_groups_drop_the_units_that_any_other_op_would(engine, case):
    shape, count, window, groups = GROUPED_CASES[case]
    x, filters = engine.put(np.ones(shape)), engine.put(np.ones((count, *window.size, shape[3] // groups)))
    plain, fused, apart = (engine.poisoned((*shape[:3], count)) for _ in range(3))
    dropping = Epilogue(dropout=Dropout(0.5, 7, engine.device.zeros((1,), INT64)))
    run(
        conv.forward(x, filters, fused, window, dropping, **engine.options)
        + conv.forward(x, filters, plain, window, **engine.options)
        + pointwise(plain, apart, dropping)
    )
    assert 0.4 < np.mean(apart.download() == 0) < 0.6
    assert_matches(fused, apart.download())


@pytest.mark.parametrize("engine", [e for e in CONV_ENGINES if e.dtype.name == "bfloat16"], indirect=True, ids=str)
@pytest.mark.parametrize("case", ["depthwise", "many groups of fours", "two wide groups", "bundles of groups"])
def test_groups_apply_a_relus_bit_mask_and_fuse_channel_sums_or_leave_them(engine, rng, case):
    shape, count, window, groups = GROUPED_CASES[case]
    filters, filter_values = engine.random(rng, (count, *window.size, shape[3] // groups))
    dy, dy_values = engine.random(rng, (shape[0], *window.positions(*shape[1:3]), count))
    dx, sums = engine.poisoned(shape), ChannelSums()
    is_open = rng.random((*shape[:3], dx.pitch)) < 0.5
    signs = engine.device.array(np.packbits(is_open.reshape(-1, dx.pitch), 1, bitorder="little"), UINT8)
    epilogue = Epilogue(backward=ActivationBackward(Activation.RELU, signs), sums=sums)
    run_with_sums(conv.input_gradient(dy, filters, dx, window, epilogue, **engine.options), sums)
    plain = reference.conv_gradients(np.zeros(shape), filter_values, dy_values, window)[0]
    assert_matches(dx, plain * is_open[..., : shape[3]], 5e-5, slack=engine.slack(plain))
    assert_sums_match(sums, dx)


@pytest.mark.parametrize("case", ["depthwise", "two wide groups"])
@each_conv_engine
def test_the_weight_gradient_of_groups_has_an_epilogue(engine, rng, case):
    shape, count, window, groups = GROUPED_CASES[case]
    x, x_values = engine.random(rng, shape)
    dy, dy_values = engine.random(rng, (shape[0], *window.positions(*shape[1:3]), count))
    addend, addend_values = engine.random(rng, (count, *window.size, shape[3] // groups), FLOAT32)
    dw = engine.poisoned(addend.shape, FLOAT32)
    run(conv.weight_gradient(x, dy, dw, window, Epilogue(0.25, addend=addend), **engine.options))
    plain = reference.conv_gradients(x_values, addend_values, dy_values, window)[1]
    assert_matches(dw, 0.25 * plain + addend_values, 4e-3 if engine.tf32 else 5e-5, slack=engine.slack(0.25 * plain))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (7, 3, 5, 13), (100, 25, 25, 48), (3, 1, 1, 5000)], ids=str)
@pytest.mark.parametrize("is_shared", [True, False])
def test_bias_gradient(engine, rng, shape, is_shared):
    dy, values = engine.random(rng, shape)
    expected = 0.25 * values.sum((0, 1, 2) if is_shared else 0, keepdims=True)
    db = engine.poisoned(expected.shape, FLOAT32)
    run(conv.bias_gradient(dy, db, Epilogue(0.25)))
    assert_matches(db, expected)


def test_shapes_that_do_not_fit_are_named(engine):
    x, filters, y = (engine.poisoned(shape) for shape in [(2, 5, 5, 3), (4, 3, 3, 3), (2, 4, 3, 4)])
    with pytest.raises(ShapeError, match=r"expected \w+\[2, 3, 3, 4\], but got \w+\[2, 4, 3, 4\]"):
        conv.forward(x, filters, y, Window((3, 3)))


@pytest.mark.parametrize(("count", "channels"), [(4, 4), (4, 2), (4, 12)])
def test_groups_must_be_equal(engine, count, channels):
    x, filters, y = (engine.poisoned(shape) for shape in [(2, 3, 3, 6), (count, 1, 1, channels), (2, 3, 3, count)])
    with pytest.raises(ShapeError, match="equal groups"):
        conv.forward(x, filters, y, Window((1, 1)))
