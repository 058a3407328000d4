import numpy as np
import pytest
import reference
from engines import GPU_BFLOAT16, GPU_FLOAT16, Engine, assert_matches, assert_sums_match, each_type, run, run_with_sums

from cudamat.ops.epilogue import (
    TABLE_ROWS,
    Activation,
    ActivationBackward,
    ChannelSums,
    Dropout,
    Epilogue,
    multiplier_shapes,
    pointwise,
)
from cudamat.ops.sums import pointwise_with_sums
from cudamat.runtime.dtypes import FLOAT32, INT64
from cudamat.runtime.errors import ShapeError


def dropped_ones(engine, shape, probability, key=7, step=0):
    out, dropout = engine.poisoned(shape), Dropout(probability, key, engine.device.array(np.array([step]), INT64))
    run(pointwise(engine.put(np.ones(shape)), out, Epilogue(dropout=dropout)))
    return out.download()


@each_type
@pytest.mark.parametrize("shape", [(3, 5, 7, 11), (2, 1, 1, 3), (1, 2, 2, 5000)], ids=str)
def test_logistic_and_its_backward_pass(engine, rng, shape):
    (x, values), (bias, bias_values) = engine.random(rng, shape), engine.random(rng, (1, 1, 1, shape[3]), FLOAT32)
    outputs = rng.integers(0, 32, shape) / 16
    y, dx = engine.poisoned(shape, FLOAT32), engine.poisoned(shape)
    run(
        pointwise(x, y, Epilogue(2.0, bias, activation=Activation.LOGISTIC))
        + pointwise(x, dx, Epilogue(backward=ActivationBackward(Activation.LOGISTIC, engine.put(outputs), 0.5)))
    )
    assert_matches(y, reference.logistic(2 * values + bias_values))
    assert_matches(dx, values * 2 * (outputs / 2) * (1 - outputs / 2))


@each_type
@pytest.mark.parametrize("activation", [a for a in Activation if a > Activation.RELU], ids=lambda a: a.name)
def test_activations_and_their_backward_passes(engine, rng, activation):
    shape = (3, 4, 5, 11)
    values, (dy, dy_values) = (rng.integers(-40, 40, shape) + 0.5) / 4, engine.random(rng, shape)
    values.flat[:2] = -100.5, 100.5  # Like the other values, these are away from every kink.
    if activation.name in ("SQRT", "LOG"):
        values = abs(values)
    elif activation.name in ("EXP", "ROUND", "FLOOR", "CEIL"):
        values = values.clip(-7.25, 7.25)
    ahead, expected, behind = (reference.activate(activation.name, values + h, 0.25) for h in (1e-6, 0, -1e-6))
    x, y, dx = engine.put(values), engine.poisoned(shape), engine.poisoned(shape)
    operand = x if activation.needs_input else y
    run(
        pointwise(x, y, Epilogue(activation=activation, slope=0.25))
        + pointwise(dy, dx, Epilogue(backward=ActivationBackward(activation, operand, slope=0.25)))
    )
    assert_matches(y, expected)
    from_rounded_output = 2 * dy_values if activation.name in ("TANH", "ELU", "SELU", "LOGGY") else None
    gradient = dy_values * (ahead - behind) / 2e-6
    if activation.name in ("SQRT", "RECIPROCAL", "EXP"):
        from_rounded_output = 2 * gradient
    assert_matches(dx, gradient, rounded=from_rounded_output)


@each_type
@pytest.mark.parametrize("shape", [(3, 5, 7, 11), (2, 1, 1, 3), (1, 2, 3, 16), (5, 3, 1, 1), (2, 2, 2, 2500)], ids=str)
@pytest.mark.parametrize("kind", range(3))
def test_broadcast_operands_and_a_residual(engine, rng, shape, kind):
    (x, values), (residual, residuals), y = engine.random(rng, shape), engine.random(rng, shape), engine.poisoned(shape)
    bias, biases = engine.random(rng, (1, 1, 1, shape[3]), FLOAT32)
    multiplier, factors = engine.random(rng, multiplier_shapes(y)[kind], FLOAT32 if kind else None)
    addend, terms = engine.random(rng, (shape[0], 1, 1, shape[3]))
    run(pointwise(x, y, Epilogue(0.5, bias, multiplier, addend, Activation.RELU, residual=residual)))
    assert_matches(y, np.maximum((0.5 * values + biases) * factors + terms, 0) + residuals)


@each_type
@pytest.mark.parametrize("shape", [(3, 5, 7, 11), (2, 9, 30, 24)], ids=str)
def test_a_backward_pass_recomputes_a_batch_norm_and_takes_its_sums(engine, rng, shape):
    (x, values), (dy, gradients), dx = engine.random(rng, shape), engine.random(rng, shape), engine.poisoned(shape)
    (table, rows), sums = engine.random(rng, (1, 1, TABLE_ROWS, shape[3]), FLOAT32), ChannelSums(x)
    backward = ActivationBackward(Activation.SILU, x, table=table)
    launches = pointwise_with_sums(dy, dx, Epilogue(backward=backward, sums=sums))
    assert bool(sums.parts) == (engine.dtype.itemsize == 2)
    run_with_sums(launches, sums)
    ahead, behind = (reference.activate("SILU", rows[0, 0, 0] * values + rows[0, 0, 1] + h) for h in (1e-6, -1e-6))
    assert_matches(dx, gradients * (ahead - behind) / 2e-6)
    assert_sums_match(sums, dx, values)


def test_a_multiplier_must_be_the_same_for_all_pixels(cpu):
    x = Engine(cpu, FLOAT32).poisoned((2, 3, 3, 4))
    with pytest.raises(ShapeError, match="cannot multiply"):
        pointwise(x, x, Epilogue(multiplier=x))


SMOOTH = ["LOGISTIC", "SILU", "GELU", "GELU_TANH", "QUICK_GELU", "SOFTPLUS", "MISH"]


def both_passes(engine, name, values):
    """Returns the activation and its slope in float32."""
    activation, values = Activation[name], np.reshape(values, (1, 1, 1, -1))
    x, y, dx = engine.put(values), engine.poisoned(values.shape), engine.poisoned(values.shape)
    backward = Epilogue(backward=ActivationBackward(activation, x if activation.needs_input else y))
    run(pointwise(x, y, Epilogue(activation=activation)) + pointwise(engine.put(np.ones(values.shape)), dx, backward))
    return y.download().ravel(), dx.download().ravel()


@pytest.mark.parametrize("name", SMOOTH)
def test_huge_inputs_do_not_overflow(device, name):
    values = np.array([50, 89, 200, 1e10, 1e20, 3e38], np.float32)
    y, slope = both_passes(Engine(device, FLOAT32), name, [-values, values])
    expected = (1, 0) if name == "LOGISTIC" else (values, 1)
    np.testing.assert_allclose([y[:6], slope[:6]], 0, atol=1e-19)
    np.testing.assert_allclose(y[6:], expected[0], rtol=1e-6)
    np.testing.assert_allclose(slope[6:], expected[1], atol=1e-6)


@pytest.mark.parametrize("engine", [GPU_FLOAT16], indirect=True, ids=str)
@pytest.mark.parametrize("name", SMOOTH)
def test_approximations_are_within_the_rounding_of_every_float16(engine, name):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].astype(float)
    y, slope = both_passes(engine, name, values)
    with np.errstate(over="ignore"):
        ahead, expected, behind = (reference.activate(name, values + h) for h in (1e-5, 0, -1e-5))
    np.testing.assert_allclose(y, expected, rtol=1.1 * 2**-11, atol=2**-24, equal_nan=False)
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-5, atol=1.1 * 2**-11, equal_nan=False)
    assert np.isnan(both_passes(engine, name, [np.nan])[0]).all()


@pytest.mark.parametrize("name", [*SMOOTH, "EXP"])
def test_the_cpu_keeps_its_digits_in_the_tails(cpu, instruction_set, name):
    limit = 6 if "GELU" in name else 80
    values = np.linspace(-limit, limit, 4099, dtype=np.float32)
    y, _ = both_passes(Engine(cpu, FLOAT32), name, values)
    expected = reference.activate(name, values.astype(float))
    np.testing.assert_allclose(y, expected, rtol=5e-6 if "GELU" in name else 5e-7, atol=1e-15 * ("TANH" in name))


def test_every_activation_keeps_a_nan(cpu):
    for activation in Activation:
        assert np.isnan(both_passes(Engine(cpu, FLOAT32), activation.name, [np.nan, -np.nan])[0]).all(), activation.name


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("ROUND", [-2.5, -1.5, 0.5, 1.5, 2.5, 1e30], [-2, -2, 0, 2, 2, 1e30]),
        ("SIGN", [-np.inf, 0, 1e-30], [-1, 0, 1]),
        ("EXP", [-np.inf, -200, 0, 89, np.inf], [0, 0, 1, np.inf, np.inf]),
        ("LOG", [-1, 0, 1], [np.nan, -np.inf, 0]),
        ("HARD_SIGMOID", [-np.inf, -3, 0, 3, np.inf], [0, 0, 0.5, 1, 1]),
    ],
)
def test_exact_results(device, name, values, expected):
    np.testing.assert_array_equal(both_passes(Engine(device, FLOAT32), name, values)[0], np.float32(expected))


@each_type
def test_relu_keeps_a_nan(engine):
    out = engine.poisoned((1, 1, 1, 3))
    run(pointwise(engine.put(np.array([[[[-1, np.nan, 2]]]])), out, Epilogue(activation=Activation.RELU)))
    np.testing.assert_array_equal(out.download().ravel(), [0, np.nan, 2])


@each_type
def test_dropout_zeroes_its_fraction_independently_and_scales_the_rest(engine):
    shape = (50, 4, 5, 37)
    result = dropped_ones(engine, shape, 0.75)
    assert set(np.unique(result)) == {0, 4}
    kept = result > 0
    assert kept.mean() == pytest.approx(0.25, abs=0.01)
    others = [np.roll(kept, 1, axis) for axis in range(4)] + [np.roll(kept, 4, 3)]
    others += [dropped_ones(engine, shape, 0.75, **change) > 0 for change in ({"step": 1}, {"key": 8})]
    for other in others:
        assert (kept & other).mean() == pytest.approx(0.25**2, abs=0.006)
    np.testing.assert_array_equal(dropped_ones(engine, shape, 0.75), result)


@each_type
@pytest.mark.parametrize("channels", [3, 21, 2500])
def test_every_engine_drops_the_same_units(engine, cpu, channels):
    results = [dropped_ones(each, (3, 2, 5, channels), 0.5, 2**63 + 5, 9) for each in (engine, Engine(cpu, FLOAT32))]
    np.testing.assert_array_equal(*results)


def test_epilogues_join_only_in_the_order_of_their_stages():
    scale, relu = Epilogue(2.0), Epilogue(activation=Activation.RELU)
    assert scale.then(relu) == Epilogue(2.0, activation=Activation.RELU)
    assert relu.then(scale) is None
    assert relu.then(relu) is None


@pytest.mark.parametrize("engine", [GPU_BFLOAT16], indirect=True, ids=str)
def test_silu_is_close_for_every_bfloat16(engine):
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    values = values[np.isfinite(values)].astype(float)
    y, _ = both_passes(engine, "SILU", values)
    with np.errstate(over="ignore"):
        expected = reference.activate("SILU", values)
    np.testing.assert_allclose(y, expected, rtol=2**-8, atol=1e-4, equal_nan=False)
    np.testing.assert_allclose(y[values > -6], expected[values > -6], rtol=2**-7, atol=1e-37, equal_nan=False)
    assert np.isnan(both_passes(engine, "SILU", [np.nan])[0]).all()
