"""Training uses every row, and the learning rates and schedules that the model asks for."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from project import MODEL, ROWS, assert_same, read

from convnet.data.device import feed

WEIGHTS, BIASES = "epsilon: 0.05 final_momentum: 0.9", "default_bias_optimizer { epsilon: 0.05 }"
LOSS = "SOFTMAX performance_metric: CROSS_ENTROPY_MULTINOMIAL"
ROW_COUNTER = """name: "net" seed: 1 checkpoint_dir: "runs" default_weight_optimizer { epsilon: 0.000001 }
layer { name: "input" num_channels: 43 image_size_y: 1 image_size_x: 1 }
layer { name: "output" num_channels: 1 loss_function: SQUARED_ERROR }
edge { source: "input" dest: "output" has_no_bias: true initialization: CONSTANT init_wt: 0 }
"""


def trained(project, *flags, **options):
    shutil.rmtree("runs", ignore_errors=True)
    project.train("--deterministic", *flags, **options)
    return read(project.newest())


@pytest.mark.parametrize("batch_size", [1, 10, 42, 64])
def test_validation_scores_every_row(project, device_name, batch_size):
    project.edit("net.pbtxt", "SOFTMAX", LOSS)
    project.edit("valid.pbtxt", "batch_size: 10", f"batch_size: {batch_size}")
    project.train("--max-iter", 5, device=device_name)
    project.extract(device=device_name)
    losses = -np.log(read("features.h5")["output"][np.arange(ROWS), project.labels])
    assert np.loadtxt(project.newest("_valid.log"))[1] == pytest.approx(losses.mean(), rel=1e-4)
    project.edit("valid.pbtxt", "batch_size", "drop_last: true batch_size")
    project.train("--max-iter", 5, device=device_name)
    whole = ROWS - ROWS % min(batch_size, ROWS)
    assert np.loadtxt(project.newest("_valid.log"))[1] == pytest.approx(losses[:whole].mean(), rel=1e-4)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("settings", ["", "chunk_size: 20", "chunk_size: 43", "drop_last: true"])
def test_unshuffled_training_visits_every_row_equally(project, device, device_name, monkeypatch, settings, is_streamed):
    """Each row has a weight of its own, which moves by the same amount whenever the row is trained on."""
    project.store(images=np.eye(ROWS), labels=np.ones(ROWS))
    Path("net.pbtxt").write_text(ROW_COUNTER)
    project.edit("train.pbtxt", "randomize_gpu: true", settings + " chunk_size: 43" * ("drop" in settings))
    if is_streamed and "20" in settings:
        monkeypatch.setattr(type(device), "free_bytes", lambda _: 1 << 30)
        monkeypatch.setattr(feed, "MAX_RESIDENT_FRACTION", 30 * 176 / 2**30)
    elif is_streamed and not settings:
        monkeypatch.setattr(feed, "MAX_RESIDENT_FRACTION", 0)
    project.run("train", "net.pbtxt", "train.pbtxt", "--max-iter", ROWS, device=device_name)
    visits = np.rint(read(project.newest())["input:output:weight"].ravel() * 8e6)
    assert visits.sum() == 8 * ROWS
    assert visits[40:].tolist() == [0] * 3 if "drop" in settings else (visits == 8).all()


@pytest.mark.parametrize(("setting", "copies"), [("", 1), ("first_maximum_only: false", 4)])
def test_tied_maxima_get_the_gradient_once(project, device_name, setting, copies):
    project.store(images=np.ones((8, 4)), labels=np.zeros(8))
    Path("net.pbtxt").write_text(
        'name: "net" seed: 1 checkpoint_dir: "runs" max_iter: 1 default_weight_optimizer { epsilon: 0.125 }'
        'layer { name: "input" num_channels: 1 image_size_y: 2 image_size_x: 2 } layer { name: "h" num_channels: 1 }'
        'layer { name: "output" loss_function: SQUARED_ERROR }'
        'edge { source: "input" dest: "h" edge_type: CONV_ONETOONE has_no_bias: true initialization: CONSTANT'
        f' init_wt: 1 }} edge {{ source: "h" dest: "output" edge_type: MAXPOOL kernel_size: 2 {setting} }}'
    )
    project.run("train", "net.pbtxt", "train.pbtxt", device=device_name)
    assert read(project.newest())["input:h:weight"].item() == pytest.approx(1 - 0.125 * copies)


@pytest.mark.parametrize("settings", [WEIGHTS, "epsilon: 0.01 optimizer_type: ADAM epsilon_decay: COSINE"])
@pytest.mark.parametrize("place", ["the default", "each edge"])
def test_biases_and_batch_norms_follow_the_weights_optimizer(project, settings, place):
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true")
    project.edit("net.pbtxt", WEIGHTS, settings)
    project.edit("net.pbtxt", BIASES, f"default_bias_optimizer {{ {settings} }}")
    explicit = trained(project)
    assert explicit["conv:beta"].all() and explicit["pool:output:bias"].all()
    project.edit("net.pbtxt", f"default_bias_optimizer {{ {settings} }}", "")
    if place == "each edge":
        project.edit("net.pbtxt", f"default_weight_optimizer {{ {settings} }}", "")
        for edge in ("edge_type: CONVOLUTIONAL", "edge_type: FC"):
            project.edit("net.pbtxt", edge, f"{edge} weight_optimizer {{ {settings} }}")
    assert_same(trained(project), explicit)


def test_a_bias_keeps_its_own_learning_rate_and_takes_no_norm_constraint(project):
    project.edit("net.pbtxt", BIASES, "")
    project.edit("net.pbtxt", WEIGHTS, f"{WEIGHTS} weight_norm_constraint: 5")
    project.edit("net.pbtxt", "edge_type: FC", "bias_optimizer { epsilon: 0 }")
    saved = trained(project, "--max-iter", 2)
    assert not saved["pool:output:bias"].any()
    assert 0 < np.linalg.norm(saved["input:conv:bias"]) < 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (MODEL.splitlines()[1] + "\n" + BIASES, "", "the model has no learning rate"),
        (WEIGHTS, "final_momentum: 0.9", "edge 'input:conv' has no learning rate"),
        (f"{WEIGHTS} }}\n{BIASES}", "epsilon: 0 }", "every learning rate is 0"),
        (WEIGHTS, f"{WEIGHTS} epsilon_decay: EXPONENTIAL", "give it an epsilon_decay_timescale"),
        (WEIGHTS, f"{WEIGHTS} epsilon_decay: EXPONENTIAL_STEP epsilon_decay_timescale: 5", "give a decay_factor"),
        (WEIGHTS, f"{WEIGHTS} milestones: 5 decay_factor: 0.1", "has no effect without 'epsilon_decay"),
        (WEIGHTS, f"{WEIGHTS} epsilon_decay: COSINE minimum_epsilon: 0.1", "cannot decay"),
        ("validate_after: 5", "reduce_lr_factor: 0.1 reduce_lr_num_steps: 2", "without validate_after"),
        ("seed: 3", "seed: 3 reduce_lr_num_steps: 2 reduce_lr_max: 2", "without a reduce_lr_factor"),
        ("seed: 3", "seed: 3 reduce_lr_factor: 10 reduce_lr_num_steps: 2", "must be from 0 to 1"),
        ("seed: 3", "seed: 3 reduce_lr_factor: 0.1", "reduce_lr_num_steps is 0; set it to 2 or more"),
        ("seed: 3", "seed: 3 polyak_queue_size: 3", "without polyak_after"),
    ],
)
def test_a_learning_rate_or_a_schedule_that_would_do_nothing_is_refused(project, old, new, message):
    project.edit("net.pbtxt", old, new)
    assert message in project.train(status=1)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("short", "complete"),
    [
        ("epsilon_decay: LINEAR", "epsilon_decay_timescale: 20"),
        ("initial_momentum: 0.5", "momentum_transition_timescale: 500"),
    ],
)
def test_a_schedule_without_a_length_gets_one(project, short, complete):
    constant = trained(project)["input:conv:weight"]
    project.edit("net.pbtxt", WEIGHTS, f"{WEIGHTS} {short}")
    scheduled = trained(project)
    assert not np.allclose(scheduled["input:conv:weight"], constant)
    project.edit("net.pbtxt", short, f"{short} {complete}")
    assert_same(trained(project), scheduled)


def test_a_saved_model_resumes_when_an_edge_overrides_the_default_schedule(project):
    project.edit("net.pbtxt", WEIGHTS, f"{WEIGHTS} epsilon_decay: MILESTONES milestones: 5 decay_factor: 0.1")
    project.edit("net.pbtxt", "edge_type: FC", "weight_optimizer { epsilon_decay: NONE }")
    straight = trained(project)
    project.train("--max-iter", 3)
    project.run("train", project.newest(".pbtxt"), "--max-iter", 20)
    assert_same(read(project.newest()), straight)


@pytest.mark.parametrize(("labels", "has_plateau"), [("labels", False), ("other", True)])
def test_a_plateau_is_judged_in_the_direction_of_its_metric(project, labels, has_plateau):
    project.store(other=(project.labels + 1) % 3)
    project.edit("valid.pbtxt", '"labels"', f'"{labels}"')
    project.edit("net.pbtxt", "SOFTMAX", LOSS)
    project.edit("net.pbtxt", "seed: 3", "seed: 3 reduce_lr_factor: 0.5 reduce_lr_num_steps: 2")
    assert (trained(project)["__lr_reduce_counter__"] > 0) == has_plateau


def test_a_frozen_subnet_keeps_its_batch_norms(project, device_name):
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true")
    before = trained(project)
    project.newest().rename("tower.h5")
    Path("net.pbtxt").rename("tower.pbtxt")
    ends = "".join(line for line in MODEL.splitlines(True) if not re.search('"conv"|"pool"', line))
    Path("net.pbtxt").write_text(
        f'{ends} edge {{ source: "s_pool" dest: "output" }} subnet {{ name: "s" model_file: "tower.pbtxt" '
        'parameters_file: "tower.h5" block_backprop: true remove_layer: "output" '
        'merge_layer { subnet_layer: "input" net_layer: "input" } }'
    )
    after = trained(project, device=device_name)
    for role in ("gamma", "beta", "running_mean", "running_deviation"):
        np.testing.assert_array_equal(after[f"s_conv:{role}"], before[f"conv:{role}"], role)
