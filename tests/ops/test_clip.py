import numpy as np
import pytest
from engines import assert_matches, each_type, run

from convnet.ir.ops.clip import Clip
from cudamat.ops.epilogue import PLAIN, Epilogue

BOUNDS = [(-0.3, 0.7), (0.5, np.inf), (-np.inf, -0.25), (0.5, 0.5), (1.0, -1.0)]


@each_type
@pytest.mark.parametrize(("low", "high"), BOUNDS)
def test_forward_and_backward(engine, rng, low, high):
    shape, clip = (3, 5, 7, 13), Clip(min=low, max=high)
    (x, values), (dy, dy_values), (addend, added) = (engine.random(rng, shape) for _ in range(3))
    y, dx = engine.poisoned(shape), engine.poisoned(shape)
    run(clip.launches(x, None, y, PLAIN) + clip.launches(x, dy, dx, Epilogue(addend=addend)))
    assert_matches(y, np.minimum(np.maximum(values, low), high))
    assert_matches(dx, dy_values * ((low < values) & (values < high)) + added)


@each_type
@pytest.mark.parametrize(("low", "high"), [(-1, 2), (-np.inf, np.inf), (np.inf, np.inf), (2, -np.inf)])
def test_nan_propagates_and_infinities_are_clipped(engine, low, high):
    values = np.array([np.nan, np.inf, -np.inf, 0.5, 3]).reshape(1, 1, 1, 5)
    y = engine.poisoned(values.shape)
    run(Clip(min=low, max=high).launches(engine.put(values), None, y, PLAIN))
    np.testing.assert_array_equal(y.download(), np.minimum(np.maximum(values, low), high))
