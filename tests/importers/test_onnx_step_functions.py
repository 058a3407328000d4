"""Tests that arithmetic before a step function rounds as it does in ONNX Runtime, on values that lie on the steps."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graphs import Graph, runtime_outputs

import convnet

FORMULAS = {
    "quotient": lambda g, c: g.Div("x", c),
    "moved quotient": lambda g, c: g.Transpose(g.Relu(g.Div("x", c)), perm=[0, 1, 3, 2]),
    "product and quotient": lambda g, c: g.Div(g.Mul("x", c), c * c),
    "shifted quotient": lambda g, c: g.Sub(3.0, g.Div(g.Add("x", c), c)),
    "quotient by channels": lambda g, c: g.Div("x", np.array([c, 1, 2 * c], np.float32).reshape(3, 1, 1)),
}
STEPS = {
    "floor": lambda g, x: g.Floor(x),
    "ceil": lambda g, x: g.Ceil(x),
    "round": lambda g, x: g.Round(x),
    "equal": lambda g, x: g.Cast(g.Equal(x, g.Round(x)), to=TensorProto.FLOAT),
    "less": lambda g, x: g.Cast(g.Less(x, 1.0), to=TensorProto.FLOAT),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("formula", FORMULAS)
def test_values_on_the_steps(tmp_path, device_name, formula, step):
    for constant in (7.0, 41.0, 255.0):
        graph = Graph((3, 8, 8))
        STEPS[step](graph, FORMULAS[formula](graph, constant))
        x = constant * np.arange(-192, 192, dtype=np.float32).reshape(2, 3, 8, 8) / 2
        (expected,) = runtime_outputs(path := graph.save(tmp_path), x).values()
        actual = convnet.load(path, device=device_name, precision="float32").predict(x)
        np.testing.assert_array_equal(actual, expected)
