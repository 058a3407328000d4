"""Compares the exports of binary, constant and reduce edges with ONNX Runtime."""

import pytest
from test_export import INPUT, assert_agrees, folder, one_edge, save  # noqa: F401

from convnet.formats.pbtxt import schema

FUNCTIONS = schema.Edge().binary.Function.keys()
POSITIVE = f"""{INPUT} layer {{ name: "full" activation: LOGISTIC }} layer {{ name: "out" }}
edge {{ source: "in" dest: "full" edge_type: IDENTITY }}
layer {{ name: "flat" num_channels: 6 activation: EXP }} edge {{ source: "full" dest: "flat" }}"""


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_binary_edges(rng, function, is_reversed):
    fields, source = f"function: {function} reversed: {is_reversed}", "in" if function == "PRELU" else "full"
    operand = 'edge { source: "flat" dest: "out" edge_type: OPERAND }'
    assert_agrees(save(f'{POSITIVE} edge {{ source: "{source}" dest: "out" binary {{ {fields} }} }} {operand}', rng))
    if (function, is_reversed) != ("POWER", True):  # The random weights would be negative bases.
        edge = f'edge {{ source: "flat" dest: "out" binary {{ {fields} weight_shape: [0, 2, 1] }} }}'
        assert_agrees(save(f"{POSITIVE} {edge}", rng))


@pytest.mark.parametrize("activation", ["LINEAR", "GELU"])  # GELU needs an opset in which the axes are an input.
@pytest.mark.parametrize("axes", ["over_height: true", "over_channels: true over_width: true"])
@pytest.mark.parametrize("function", schema.Edge().reduce.Function.keys())
def test_reductions(rng, function, axes, activation):
    assert_agrees(save(one_edge(f"reduce {{ function: {function} {axes} }}", f"activation: {activation}"), rng))


@pytest.mark.parametrize(
    "edge", ["constant { }", "constant { shape: [3, 1, 1] }", "stochastic_depth { probability: 0.5 }"]
)
def test_other_edges(rng, edge):
    assert_agrees(save(one_edge(edge), rng))
