"""`run_grad_check` passes right gradients, whatever makes them hard to measure, and fails wrong ones."""

import re
from pathlib import Path

import numpy as np
import pytest
import recurrent_models
from awkward_models import CLASSES, IMAGE, MODELS, NORM, SAME, layer, model_of
from project import read
from reference_network import ReferenceNetwork

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.edges import CELLS
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.schema import FINAL_STATE_TYPES, INITIAL_STATE_TYPES
from convnet.ir.tape import Tape
from convnet.support.seeds import generator_for
from convnet.training.checking import compiled
from cudamat.ops import pool
from cudamat.ops.epilogue import Epilogue

SETTINGS = {
    "FC": "",
    "CONVOLUTIONAL": "kernel_size: 3 padding: 1",
    "LOCAL": "kernel_size: 3 padding: 1",
    "CONV_ONETOONE": "",
    "MAXPOOL": "kernel_size: 2",
    "AVERAGE_POOL": "kernel_size: 2",
    "RESPONSE_NORM": NORM.removeprefix("RESPONSE_NORM"),
    "UPSAMPLE": "sample_factor: 3",
    "DOWNSAMPLE": "sample_factor: 2",
    "RGBTOYUV": "",
    "IDENTITY": "",
}
# Each op reads a 4x6x4 layer. Those that end in "+" read a second one as an operand.
TYPED_OPS = [
    *("clip { min: -0.3 max: 0.4 }", "softmax { axis: HEIGHT }", "softmax { axis: CHANNELS log: true }"),
    *("slice { step: [1, 2, 1] }", "gather { rows: [0, 0, 3] }", "pad { before: [1, 2, 1] mode: REFLECT }"),
    *("reshape { shape: [8, 3, 4] }", "transpose { perm: [2, 0, 1] }", "scale { scale: 3 shift: 1 }"),
    *("binary { } +", "binary { function: PRELU weight_shape: [0, 1, 1] }"),
    "constant { trainable: true } initialization: DENSE_GAUSSIAN",
    *("reduce { over_height: true }", "reduce { function: STD over_channels: true }"),
    *("layer_norm { }", "layer_norm { rms: true }", "group_norm { groups: 2 }", "l2_norm { }"),
    *("global_response_norm { } initialization: DENSE_GAUSSIAN", "stochastic_depth { probability: 0.3 }"),
    *("conv_transpose { channels: 3 kernel_size: 3 stride: 2 }", "resize { size: [9, 3] }", "pixel_shuffle { }"),
    *("adaptive_pool { size: [4, 3] }", "matmul { groups: 6 } +", "matmul { transpose_a: true } +"),
    "reframe { frames: 2 }",
    *("matmul { transpose_b: true groups: 2 } +", "matmul { transpose_a: true transpose_b: true groups: 6 } +"),
]


def check(project, layers=None, batch_size=6, **options):
    """The verdicts, by the name of an edge and its part."""
    if layers:
        Path("net.pbtxt").write_text(str(model_of(*layers)))
    printed = project.run("run_grad_check", 0, "net.pbtxt", "check.h5", batch_size, **options)
    return dict(
        re.findall(r"^(.*? (?:weights|bias|source|operand 1)\w*): (.*) \(off by", printed, re.MULTILINE)
    ), printed


def chain(edge, first="", last=CLASSES, hidden="activation: RECTIFIED_LINEAR"):
    return [
        layer("in", IMAGE),
        layer("a", f"num_channels: 3 {hidden}", f"in {SAME} {first}"),
        layer("b", "num_channels: 3", f"a {edge}"),
        layer("out", last, "b FC"),
    ]


def spoil(monkeypatch, factor, label="edge 'a:b'"):
    """Makes the backward pass of one edge multiply by `factor`."""
    right = Tape.on_gradients

    def on_gradients(tape, outputs, backward):
        def wrong(*gradients):
            backward(*(dy and tape.pointwise(dy, Epilogue(scale=factor)) for dy in gradients))

        right(tape, outputs, wrong if tape.label == label else backward)

    monkeypatch.setattr(Tape, "on_gradients", on_gradients)
    # An identity has no backward pass of its own, unless it copies.
    monkeypatch.setattr("convnet.ir.ops.identity.cast", lambda tape, x, dtype: copied(tape, x))


def copied(tape, x):
    tape.record(x, y := tape.pointwise(x), lambda dy: dy)
    return y


@pytest.mark.parametrize("kind", SETTINGS)
def test_each_edge_type_passes_when_right_and_fails_when_wrong(project, device_name, monkeypatch, kind):
    layers = chain(f"{kind} {SETTINGS[kind]} grad_check: true")
    verdicts, printed = check(project, layers, device=device_name)
    assert list(verdicts) in (["a:b weights", "a:b bias"], ["a:b source"])
    assert all(re.fullmatch("passed(, allowing.*)?", verdict) for verdict in verdicts.values())
    assert "all are checked" not in printed
    spoil(monkeypatch, 1.03)
    verdicts, printed = check(project, layers, device=device_name, status=1)
    assert set(verdicts.values()) == {"FAILED"}
    assert "Failed: a:b." in printed
    assert "a:b_epsilon_values" in read("check.h5")


@pytest.mark.parametrize("op", TYPED_OPS)
def test_each_typed_op_passes_when_right_and_fails_when_wrong(project, device_name, monkeypatch, op):
    layers = [
        layer("in", "num_channels: 3 image_size_y: 6 image_size_x: 4"),
        *(layer(name, "num_channels: 4 activation: TANH", f"in {SAME}") for name in ("a", "other")),
        layer("b", "", f"a {op.removesuffix('+')}", *["other OPERAND"] * op.endswith("+")),
        layer("out", CLASSES, "b FC", "a FC", "other FC"),
    ]
    verdicts, _ = check(project, layers, device=device_name)
    own = [part for part in verdicts if part.startswith("a:b")]
    assert own and ("a:b operand 1" in own) == op.endswith("+")
    assert all(re.fullmatch("passed(, allowing.*)?", verdict) for verdict in verdicts.values())
    spoil(monkeypatch, 1.03)
    verdicts, _ = check(project, layers, device=device_name, status=1)
    assert {verdicts[part] for part in own} == {"FAILED"}


def test_every_typed_op_with_a_backward_pass_is_checked():
    assert {op.split()[0] for op in TYPED_OPS} == {*schema.OP_FIELDS} - {"attention"}


@pytest.mark.parametrize("factor", [0.0, -1.0, 0.97, 1e38])
@pytest.mark.parametrize("settings", ["", "grad_check_epsilon: 1e-9", "grad_check_num_params: 2"])
def test_no_setting_hides_a_wrong_gradient(project, monkeypatch, factor, settings):
    """The first weights of a LOCAL edge meet only padding."""
    layers = chain(f"LOCAL {SETTINGS['LOCAL']} grad_check: true {settings}")
    check(project, layers)
    spoil(monkeypatch, factor)
    assert check(project, layers, status=1)[0]["a:b weights"] == "FAILED"


@pytest.mark.parametrize("name", MODELS)
def test_with_no_edge_marked_all_are_checked(project, device_name, name):
    verdicts, printed = check(project, MODELS[name], device=device_name)
    edges = model_of(*MODELS[name]).edge
    assert "No edge has grad_check, so all are checked" in printed
    assert printed.count("block_backprop") == sum(edge.block_backprop for edge in edges)
    assert sum(not part.endswith("bias") for part in verdicts) == sum(not edge.block_backprop for edge in edges)


@pytest.mark.parametrize(
    "layers",
    [
        chain(
            "FC", hidden="activation: RECTIFIED_LINEAR dropprob: 0.5 batch_normalize: true", first="has_no_bias: true"
        ),
        chain("FC", hidden="activation: LOGISTIC dropprob: 0.5 gaussian_dropout: true max_act_gaussian_dropout: 0.6"),
        chain("FC", last="num_channels: 5 activation: LOGISTIC loss_function: SQUARED_ERROR loss_function_weight: 7"),
        chain("FC", last="num_channels: 5 activation: RECTIFIED_LINEAR loss_function: LINEAR_ERROR"),
        chain("FC", first="init_wt: 1e-4 scale_gradients: 0"),
        chain("FC", first="init_wt: 100"),
    ],
    ids=["batch norm", "clipping", "logistic output", "relu output", "tiny", "huge"],
)
def test_what_is_hard_to_measure(project, device_name, monkeypatch, layers):
    verdicts, _ = check(project, layers, device=device_name)
    assert re.fullmatch("passed(, allowing.*)?", verdicts["in:a weights"])
    spoil(monkeypatch, 1.1)
    verdicts, _ = check(project, layers, device=device_name, status=1)
    assert (verdicts["in:a weights"], verdicts["b:out weights"][:6]) == ("FAILED", "passed")


def test_a_gradient_that_must_be_zero(project, device_name, monkeypatch):
    monkeypatch.setattr("convnet.ir.stores.LARGE", 10)
    verdicts, _ = check(project, chain("FC", hidden="batch_normalize: true"), device=device_name)
    assert "is 0" in verdicts["in:a bias"]
    verdicts, _ = check(project, chain("FC block_backprop: true"), device=device_name)
    assert "is 0" in verdicts["in:a weights"]


def test_tied_maxima_excuse_no_fault_of_a_pool(project, device_name, monkeypatch):
    layers = chain("MAXPOOL kernel_size: 3 first_maximum_only: false", first="grad_check: true")
    layers[-1:] = layer("c", "", "b MAXPOOL kernel_size: 2 first_maximum_only: false"), layer("out", CLASSES, "c FC")
    assert "tied maxima" in check(project, layers, device=device_name)[0]["in:a weights"]
    right = pool.backward

    def backward(dy, dx, window, kind, *others):
        is_spoilt = kind is pool.Kind.EVERY_MAXIMUM
        return right(dy, dx, window, kind, *others[:3], others[3]._replace(scale=1.5 if is_spoilt else 1.0))

    monkeypatch.setattr(pool, "backward", backward)
    check(project, layers, device=device_name, status=1)


def test_the_datasets_hold_the_first_parameters_of_the_checkpoint(project, device_name, rng, monkeypatch):
    marks = "grad_check: true grad_check_num_params: 7 grad_check_epsilon: [0.01, 0.003]"
    Path("net.pbtxt").write_text(
        Path("net.pbtxt").read_text().replace("shared_bias: true", f"shared_bias: true {marks}")
    )
    project.edit("net.pbtxt", "dropprob: 0.1", "")
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "TANH")
    project.edit("net.pbtxt", "MAXPOOL", "AVERAGE_POOL")
    project.train()
    Path("net.pbtxt").write_text(project.newest(".pbtxt").read_text())
    monkeypatch.setattr(compiled, "random_targets", lambda layer, rows, generator: project.labels[:rows])
    check(project, device=device_name)

    model = read_config(Path("net.pbtxt"), schema.Model)
    rows = {"input": generator_for(3, "gradient check", "input").standard_normal((6, 60)), "output": project.labels[:6]}
    reference = ReferenceNetwork(model, rng)
    reference.forward(rows)
    for name, value in reference.weights.items():
        value[:] = read(project.newest())[name]
    reference.step(rows)
    written = read("check.h5")
    np.testing.assert_array_equal(written.pop("input:conv_epsilon_values"), np.float32([0.01, 0.003]))
    for part, role in (("weights", "weight"), ("bias", "bias")):
        expected = reference.optimizers[f"input:conv:{role}"].v.ravel()[:7] / 0.05
        np.testing.assert_allclose(written.pop(f"input:conv_{part}_analytical"), expected, 1e-3, 1e-6)
        np.testing.assert_allclose(written.pop(f"input:conv_{part}_numerical"), [expected] * 2, 1e-2, 1e-4)
    assert not written


@pytest.mark.parametrize("epsilon", ["0", "-0.1"])
def test_a_step_must_be_positive(project, epsilon):
    _, printed = check(project, chain(f"FC grad_check: true grad_check_epsilon: {epsilon}"), status=1)
    assert re.search("edge 'a:b': grad_check_epsilon .*positive", printed)
    assert not Path("check.h5").exists()


def test_no_input_is_written_over(project):
    assert "also an input" in project.run("run_grad_check", 0, "net.pbtxt", "net.pbtxt", status=1)


def test_no_edge_type_is_left_out():
    assert {*SETTINGS, "ADDER", *CELLS, *INITIAL_STATE_TYPES, *FINAL_STATE_TYPES, "LENGTHS", "OPERAND"} == {
        *schema.Edge.EdgeType.keys()
    }


@pytest.mark.parametrize("name", recurrent_models.MODELS)
def test_recurrent_networks_pass(project, name):
    verdicts, _ = check(project, recurrent_models.MODELS[name])
    assert any(part.endswith("weights_ih_l0") and "is 0" not in verdict for part, verdict in verdicts.items())


@pytest.mark.parametrize("cell", CELLS)
def test_a_wrong_gradient_of_final_states_fails(project, monkeypatch, cell):
    layers = [
        recurrent_models.SEQUENCE,
        layer("a", "num_channels: 5", f"in {cell}"),
        layer("out", CLASSES, "a FINAL_STATE"),
    ]
    verdicts, printed = check(project, layers)
    assert len(verdicts) == 4 and "a:out: it only carries values" in printed
    spoil(monkeypatch, 1.03, "edge 'in:a'")
    assert {*check(project, layers, status=1)[0].values()} == {"FAILED"}


def test_surrogate_gradients_are_said_to_be_unchecked(project):
    verdicts, printed = check(project, chain("ADDER kernel_size: 1"))
    assert [*verdicts] == ["b:out weights", "b:out bias"]
    assert "in:a: not checked, as its gradient comes through edge 'a:b'" in printed and "a:b: not checked" in printed


@pytest.mark.parametrize("value", ["-inf", "-1e9"])
def test_a_huge_fill_hides_no_wrong_gradient(project, monkeypatch, value):
    padded = f'layer {{ name: "b" }} edge {{ source: "a" dest: "b" pad {{ before: [0, 1, 1] value: {value} }} }}'
    pooled = layer("c", "", "b MAXPOOL kernel_size: 2")
    verdicts, _ = check(project, [*chain("IDENTITY")[:2], padded, pooled, layer("out", CLASSES, "c FC")])
    assert verdicts["a:b source"] == "passed"
    spoil(monkeypatch, 1.1)
    assert check(project, status=1)[0]["a:b source"] == "FAILED"


def test_a_model_that_cannot_learn_is_refused(project):
    _, printed = check(project, [layer("in", IMAGE), layer("out", "activation: SOFTMAX", "in MAXPOOL")], status=1)
    assert "nothing can learn" in printed
