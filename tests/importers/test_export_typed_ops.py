"""Checks that every typed op gives the same results in ONNX Runtime, and once its export is imported again."""

import pytest
from awkward_models import layer, model_of
from test_export import assert_agrees, folder, save  # noqa: F401

from convnet.formats.pbtxt import schema

# Each + stands for an operand.
OPS = [
    *("clip { min: -0.3 }", "softmax { }", "softmax { axis: HEIGHT }", "softmax { axis: CHANNELS log: true }"),
    *("slice { start: [0, 5, 0] step: [1, -2, 1] }", "gather { channels: [3, 1] rows: [0, 0, 3] }"),
    *(f"pad {{ before: [1, 2, 1] after: [0, 7, 0] mode: {mode} }}" for mode in ("REFLECT", "EDGE", "WRAP")),
    *("pad { interior: [0, 1, 2] value: 2 }", "reshape { shape: [8, 3, 4] }", "transpose { perm: [2, 0, 1] }"),
    *("scale { scale: 3 shift: [1, 2, 3, 4] }", "scale { per_element: true }", "reframe { frames: 2 }"),
    *("binary { } +", "constant { }", "reduce { over_width: true }", "stochastic_depth { probability: 0.3 }"),
    *("layer_norm { }", "layer_norm { rms: true }", "group_norm { groups: 2 }", "group_norm { }", "l2_norm { }"),
    *("global_response_norm { }", "pixel_shuffle { }", "pixel_shuffle { inverse: true }"),
    "conv_transpose { channels: 6 kernel_size: 3 stride: 2 padding: 1 output_padding: [1, 3] groups: 2 }",
    *("resize { size: [9, 3] }", "resize { scale: 1.7 mode: CUBIC }", "resize { size: 3 antialias: true }"),
    *("resize { scale: 2 mode: NEAREST }", "resize { size: 7 coordinates: ALIGN_CORNERS }", "resize { } +"),
    *("adaptive_pool { size: [4, 3] }", "adaptive_pool { size: [4, 3] maximum: true }", "adaptive_pool { size: 2 }"),
    *("matmul { groups: 6 } +", "matmul { transpose_a: true } +", "matmul { transpose_b: true groups: 2 } +"),
    *("attention { heads: 2 } ++", "attention { heads: 2 groups: 3 biases: 6 scale: 0.3 } ++"),
]


def test_every_op_is_listed():
    assert {op.split()[0] for op in OPS} == {*schema.OP_FIELDS}


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("op", OPS)
def test_typed_ops(rng, op, frames):
    op = op if frames == 1 else op.replace("frames: 2", "")
    layers = [layer("in", f"num_channels: 3 image_size_y: 6 image_size_x: 4 image_size_t: {frames}")]
    layers += [layer(name, "num_channels: 4", "in CONV_ONETOONE") for name in "abc"[: 1 + op.count("+")]]
    operands = [f"{name} OPERAND" for name in "bc"[: op.count("+")]]
    assert_agrees(save(model_of(*layers, layer("out", "", f"a {op.rstrip('+')}", *operands)), rng))
