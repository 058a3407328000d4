import numpy as np
import pytest
import reference
from engines import Engine, assert_matches, each_type, run

from cudamat.ops.epilogue import Activation, ActivationBackward, Dropout, Epilogue, pointwise
from cudamat.runtime.dtypes import FLOAT32, INT64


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
    ahead, expected, behind = (reference.activate(activation.name, values + h, 0.25) for h in (1e-6, 0, -1e-6))
    x, y, dx = engine.put(values), engine.poisoned(shape), engine.poisoned(shape)
    operand = x if activation.needs_input else y
    run(
        pointwise(x, y, Epilogue(activation=activation, slope=0.25))
        + pointwise(dy, dx, Epilogue(backward=ActivationBackward(activation, operand, slope=0.25)))
    )
    assert_matches(y, expected)
    from_rounded_output = 2 * dy_values if activation.name in ("TANH", "ELU", "SELU", "LOGGY") else None
    assert_matches(dx, dy_values * (ahead - behind) / 2e-6, rounded=from_rounded_output)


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
