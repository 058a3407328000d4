"""Networks with recurrent edges, through the commands, against PyTorch and against NumPy in float64."""

import re
from pathlib import Path

import numpy as np
import pytest
from awkward_models import REGRESSION, layer, model_of
from pairs import BATCH, BATCHES, PARAMETER, Pair, streams, write
from project import assert_same, read
from recurrent_models import BOTH, COUNTED, MODELS, SEQUENCE, STEPS, whole_numbers
from reference_recurrent import GATES, in_numpy, in_torch
from scipy import stats

from convnet.cli import main
from convnet.inference.opening import open_model
from convnet.ir import stores

LENGTHS = np.array([2, 4, 1, 3, 4, 2])


@pytest.fixture(params=[in_numpy, in_torch], ids=["numpy", "torch"])
def recur(request):
    if request.param is in_torch:
        pytest.importorskip("torch", reason="needs PyTorch to compare with")
    return request.param


def looked_up(name, channels, frames=1):
    """Each frame of each case has a row of weights to itself, so their gradient is the layer's, unit by unit."""
    keys = layer(f"{name}_key", f"num_channels: {BATCH * frames} image_size_t: {frames} one_hot: true")
    layers = keys + layer(name, f"num_channels: {channels}", f"{name}_key CONV_ONETOONE has_no_bias: true")
    return layers, {f"{name}_key": np.arange(BATCH * frames).reshape(BATCH, frames)}


@pytest.mark.parametrize("way", ["fused", "bfloat16", "float16"], indirect=True)
@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize(
    ("fields", "uses"),
    [
        ("", "y"),
        (BOTH, "y"),
        (BOTH, "lengths final"),
        (BOTH, "lengths initial y final"),
    ],
)
def test_outputs_final_states_and_every_gradient(project, device_name, way, recur, cell, fields, uses):
    """`uses` names what the edge is given, and what the loss depends on."""
    states, channels = ["STATE", "CELL"][: 1 + (cell == "LSTM")], 10 if fields else 5
    sources, given = looked_up("x", 3, STEPS)
    edges = [f"x {cell} {fields}"]
    if "lengths" in uses:
        sources, given = sources + layer("lengths", "num_channels: 1"), given | {"lengths": LENGTHS}
        edges.append("lengths LENGTHS")
    for state in states * ("initial" in uses):
        layers, rows = looked_up(f"first_{state}", 2 * channels)
        sources, given = sources + layers, given | rows
        edges.append(f"first_{state} INITIAL_{state}")
    results = [layer("y", REGRESSION, f"cells IDENTITY block_backprop: {'y' not in uses}")]
    results += [
        layer(state, REGRESSION, f"cells FINAL_{state} block_backprop: {'final' not in uses}") for state in states
    ]
    layers = [sources, layer("cells", f"num_channels: {channels}", *edges), *results]
    # With the first seed, one ReLU of this case gets -4e-5, which is positive in float16 and then dominates a gradient.
    seed = 2 if cell == "RNN_RELU" and "initial" in uses else 1
    pair = Pair(project, device_name, layers, way, 1, recur, given, seed)
    assert pair.reference.optimizers.keys() == pair.reference.weights.keys()
    pair.train_until(1)
    assert all(
        abs(own.v - 0.02 * own.config.l2_decay * own.w).max() > 1e-6 for own in pair.reference.optimizers.values()
    )
    pair.extract()


def paired(project, device_name, layers, way="fused", batches=BATCHES):
    return Pair(project, device_name, layers, way, batches, given=whole_numbers(layers, BATCH * batches))


@pytest.mark.parametrize("name", MODELS)
def test_steps_and_features(project, device_name, way, name):
    pair = paired(project, device_name, MODELS[name], way)
    pair.train_until(1)
    pair.train_until(3)
    pair.extract()


@pytest.mark.parametrize("name", MODELS)
def test_types_agree_on_a_gpu(project, monkeypatch, name):
    kernels = paired(project, "cpu", MODELS[name]).kernels_on_a_described_gpu(monkeypatch)
    assert "recurrent" in {kernel.name for kernel in kernels}


def test_final_states_are_extracted_on_their_own(project, device_name):
    pair = paired(project, device_name, MODELS["tied encoder and decoder"])
    pair.train_until(1)
    pair.extract("cell")


@pytest.mark.parametrize(
    "optimizer",
    ["", "optimizer_type: ADAM adam_epsilon: 0.01", "optimizer_type: LBFGS lbfgs_memory: 1 epsilon: 0.5 l2_decay: 0.5"],
)
@pytest.mark.parametrize(("own", "joint"), [(0.1, 100), (0, 0.1), (0.1, 0.2)])
def test_clipping_by_norm(project, device_name, monkeypatch, optimizer, own, joint):
    """Of tied weights, and of some that have update launches of their own."""
    monkeypatch.setattr(stores, "LARGE", 100)
    layers = [
        text.replace(BOTH, f"{BOTH} weight_optimizer {{ {optimizer} max_gradient_norm: {own} }}")
        for text in MODELS["tied encoder and decoder"]
    ]
    pair = paired(project, device_name, [*layers, f"max_gradient_norm: {joint}"], batches=1)
    pair.train_until(3)
    assert 0.2 < pair.reference.joint_norm < 100


def trained(project, device_name, steps, *flags):
    project.run("train", "net.pbtxt", "train.pbtxt", "train.pbtxt", "--max-iter", steps, *flags, device=device_name)
    return read(project.newest())


def test_the_logs_are_means_over_the_frames_that_count_and_validation_drops_nothing(project, device_name):
    layers = [text.replace(BOTH, f"{BOTH} stack_dropprob: 0.5") for text in MODELS["tagger"]]
    pair = paired(project, device_name, [*layers, "validate_after: 2"])
    saved = trained(project, device_name, 2)
    for name, value in pair.reference.weights.items():
        value[:] = saved[name]
    pair.reference.forward(pair.data)
    expected = [pair.reference.score(last, pair.data[last.name]) for last in pair.reference.outputs]
    np.testing.assert_allclose(np.loadtxt(project.newest("_valid.log"), ndmin=2)[-1, -2:], expected, rtol=1e-4)


@pytest.mark.parametrize("averaging", ["", "polyak_after: 1 polyak_queue_size: 3"])
def test_resuming_changes_no_bit_and_no_log(project, device_name, averaging):
    layers = [text.replace(BOTH, f"{BOTH} stack_dropprob: 0.5") for text in MODELS["tagger"]]
    paired(project, device_name, [*layers, f"validate_after: 5 max_gradient_norm: 0.5 {averaging}"])
    project.edit("net.pbtxt", "print_after: 1", "print_after: 5")
    results = []
    for stops in ([5], [2, 3, 5]):
        for stop in stops:
            saved = trained(project, device_name, stop, "--resume", "--deterministic")
        logs = {end: np.loadtxt(project.newest(f"_{end}.log"), ndmin=2)[-1, -2:] for end in ("train", "valid")}
        results.append({name: value for name, value in saved.items() if ":" in name} | logs)
        Path("runs").rename(f"runs{len(stops)}")
    assert_same(*results)


def test_polyak_averages_every_recurrent_weight(project, device_name):
    paired(project, device_name, [*MODELS["tagger"], "polyak_after: 1 polyak_queue_size: 2"])
    *_, second, third = (trained(project, device_name, step, "--resume") for step in (1, 2, 3))
    averaged = {name: value for name, value in read(project.newest(".h5polyak")).items() if re.search(PARAMETER, name)}
    assert len(averaged) == 16 + 6
    for name, value in averaged.items():
        np.testing.assert_allclose(value, (second[name] + third[name]) / 2, atol=1e-6, equal_nan=False)


def test_a_subnet_brings_its_recurrent_weights(project, device_name):
    pair = paired(project, device_name, MODELS["tied encoder and decoder"])
    pair.train_until(1)
    pair.extract("out")
    merged = "".join(f'merge_layer {{ subnet_layer: "{name}" net_layer: "{name}" }}' for name in ("in", "lengths"))
    subnet = f'subnet {{ name: "s" model_file: "net.pbtxt" parameters_file: "{project.newest()}" {merged} }}'
    Path("outer.pbtxt").write_text(f'name: "outer" seed: 1 {SEQUENCE} {COUNTED} {subnet}')
    expected = read("features.h5")["out"]
    project.edit("features.pbtxt", 'layer: "out"', 'layer: "s_out"')
    project.extract(model="outer.pbtxt", device=device_name)
    np.testing.assert_array_equal(read("features.h5")["s_out"], expected)


def test_all_start_uniform_within_one_over_the_root_of_the_hidden_size(project, device_name):
    layers = [SEQUENCE, layer("out", f"num_channels: 128 {REGRESSION}", f"in LSTM {BOTH}")]
    write("rows.h5", {"in": np.ones((BATCH, 3 * STEPS)), "out": np.ones((BATCH, 128 * STEPS))})
    Path("net.pbtxt").write_text(str(model_of(*layers)).replace("epsilon: 0.02", "epsilon: 1e-30"))
    Path("train.pbtxt").write_text(f"{streams('rows.h5', ['in', 'out'])} batch_size: {BATCH}")
    values = [
        8 * value.ravel() for name, value in trained(project, device_name, 1).items() if re.search(PARAMETER, name)
    ]
    assert len({value[0] for value in values}) == 16
    assert min(stats.kstest(value, stats.uniform(-1, 2).cdf).pvalue for value in values) > 1e-4


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (["in GRU", "five INITIAL_CELL"], "only an LSTM has a cell.*use INITIAL_STATE"),
        (["in GRU num_stacks: 2", "five INITIAL_STATE"], "source is 5x1x1, but .* takes 10x1x1.*num_channels: 10"),
        (["in GRU", "in INITIAL_STATE"], "source is 4 frames of 3x1x1, but"),
        (["in GRU", "five INITIAL_STATE", "five INITIAL_STATE"], "another INITIAL_STATE"),
        (["in GRU", "five LENGTHS"], "takes 1x1x1: a sample's number of frames"),
        (["in GRU", "learned LENGTHS"], "plain input layer"),
        (["in CONV_ONETOONE", "five INITIAL_STATE"], "exactly one recurrent edge into layer 'cells', which has 0"),
        (["five INITIAL_STATE"], "which has 0"),
        (["in GRU", "five>b2 INITIAL_STATE"], "no layer_slice 'b2'"),
        (["five FINAL_STATE"], "into layer 'five', which has 0"),
        (["gru FINAL_CELL"], "only an LSTM has a cell.*use FINAL_STATE"),
        (["in GRU bidirectional: true"], "an even number"),
        (["in GRU num_stacks: 0"], "num_stacks must be 1 or more"),
        (["in GRU num_stacks: 2000000000"], "num_stacks is 2,000,000,000, over the limit"),
        (["in GRU num_stacks: 2 stack_dropprob: 1"], "below 1"),
        (['five GRU tied_to: "in:gru"'], "to which it is tied"),
        (['in LSTM tied_to: "in:gru"'], "repeat that edge_type"),
    ],
)
def test_mistakes_name_the_edge_and_the_remedy(project, edges, message):
    others = [SEQUENCE, layer("five", "num_channels: 5"), layer("learned", "num_channels: 1", "five FC")]
    model = model_of(*others, layer("gru", "num_channels: 5", "in GRU"), layer("cells", "num_channels: 5", *edges))
    Path("net.pbtxt").write_text(str(model))
    assert re.search(f"edge.*cells.*{message}", " ".join(project.run("layers", "net.pbtxt", status=1).split()))


@pytest.mark.parametrize(
    ("name", "value"), [("lengths", 5), ("lengths", -1), ("lengths", 1.5), ("words", 7), ("out", -2)]
)
def test_numbers_out_of_range_are_refused(project, name, value):
    data = paired(project, "cpu", MODELS["tagger"]).data
    data[name] = data[name].astype(float)
    data[name][3] = value
    write("rows.h5", data)
    assert re.search(
        f"row 3.*layer '{name}'|layer '{name}'.*row 3",
        project.run("train", "net.pbtxt", "train.pbtxt", "--max-iter", 1, status=1),
    )


@pytest.mark.parametrize("name", ["tagger", "tied encoder and decoder"])
def test_tables_drawings_and_reports_show_them(project, name):
    paired(project, "cpu", MODELS[name]).train_until(1)
    assert re.search("x2 both ways of (words|in), lengths from lengths", project.run("layers", "net.pbtxt"))
    assert main(["pbtxt2dot", "net.pbtxt", "net.dot"]) == 0
    assert 'label="lengths"' in Path("net.dot").read_text()
    project.run("report", project.newest(), "--output", "page.html")
    page = Path("page.html").read_text()
    assert "x2 both ways</text>" in page
    assert ("<h3>words:lone" if name == "tagger" else "are recurrent, and have no filters") in page


def test_a_new_head_keeps_the_frames_and_the_alphabet(project):
    named = " ".join(f'class_name: "{letter}"' for letter in "abcdefg")
    layers = [text.replace("one_hot: true", f"one_hot: true {named}") for text in MODELS["tagger"][:-1]]
    paired(project, "cpu", layers).train_until(1)
    printed = project.run("import", project.newest(".pbtxt"), "--output", "new.pbtxt", "--classes", 9, "--freeze")
    assert "finds 9 classes from 'cells'" in printed and "99 of" in printed
    network, weights, *_ = open_model("new.pbtxt", random_weights=True)
    assert (network.last_output.activation, network.last_output.frames) == ("FRAME_SOFTMAX", STEPS)
    assert "".join(network.layer("words").config.class_name) == "abcdefg"
    name = "words:cells:weight_hh_l1_reverse"
    np.testing.assert_array_equal(weights[name].reshape(15, 5).T, read(project.newest())[name])
