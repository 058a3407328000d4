"""Optimizers, schedules and lengths in epochs, through the command. An epoch of the project's data is 5 steps."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from project import ROWS, assert_same, read

from convnet.data.device import feed
from convnet.formats import checkpoint, initialization
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.ignored import ignored_settings
from convnet.formats.pbtxt.reader import read_config
from convnet.training.trainer import Trainer

WEIGHTS = "epsilon: 0.05 final_momentum: 0.9"
STANDARD, ADAM = f"{WEIGHTS} momentum_form: STANDARD", "epsilon: 0.05 optimizer_type: ADAM"


def trained(project, *flags, **options):
    shutil.rmtree("runs", ignore_errors=True)
    assert "warning" not in project.train(*flags, **options)
    return read(project.newest())


def whole_model():
    model = read_config("net.pbtxt", schema.Model)
    model.train_dataset.CopyFrom(read_config("train.pbtxt", schema.DatasetConfig))
    model.valid_dataset.CopyFrom(read_config("valid.pbtxt", schema.DatasetConfig))
    return model


@pytest.mark.parametrize(
    ("settings", "state"),
    [
        (f"{STANDARD} nesterov_momentum: true epsilon_decay: COSINE epsilon_decay_epochs: 4", {"momentum"}),
        (f"{ADAM} warmup_epochs: 2 start_optimization_after: 2", {"adam_mean", "adam_square", "adam_step"}),
        (f"{ADAM}W l2_decay: 0.1", {"adam_mean", "adam_square", "adam_step"}),
    ],
    ids=["standard", "adam", "adamw"],
)
def test_resuming_is_exact(project, device_name, settings, state):
    project.edit("net.pbtxt", WEIGHTS, settings)
    project.edit("train.pbtxt", '"images"', '"images" crop_padding: 1 can_translate: true can_flip: true')
    straight = trained(project, device=device_name)
    assert {name.partition("_")[2] for name in straight if name.startswith("input:conv:weight_")} == {"step", *state}
    trained(project, "--max-iter", 7, device=device_name)
    assert "warning" not in project.run("train", project.newest(".pbtxt"), "--max-iter", 20, device=device_name)
    assert_same(read(project.newest()), straight)


@pytest.mark.parametrize(
    ("before", "after"),
    [(WEIGHTS, STANDARD), (STANDARD, WEIGHTS), (ADAM, STANDARD), (f"{STANDARD} optimizer_type: ADAGRAD_SGD", STANDARD)],
)
def test_a_velocity_that_means_something_else_starts_from_zero(project, before, after):
    project.edit("net.pbtxt", WEIGHTS, before)
    trained(project)
    project.edit("net.pbtxt", before, f"{after} start_optimization_after: 99")
    printed = project.train("--resume", "--max-iter", 21)
    assert printed.count("another optimizer or momentum_form for edge 'input:conv'") == printed.count("warning") == 1
    saved = read(project.newest())
    assert not saved["input:conv:weight" + ("_momentum" if after == STANDARD else "_gradient_history")].any()
    assert saved["input:conv:weight_step"] == 21


def test_adam_taken_up_late_corrects_its_bias_from_then_on(project):
    before = trained(project, "--max-iter", 3)["input:conv:weight"]
    project.edit("net.pbtxt", WEIGHTS, ADAM)
    project.train("--resume", "--max-iter", 4)
    np.testing.assert_allclose(abs(read(project.newest())["input:conv:weight"] - before), 0.05, rtol=1e-3)


@pytest.mark.parametrize("chunks", ["", "chunk_size: 20 max_reuse_count: 1"])
def test_epochs_mean_their_steps_and_are_saved_as_such(project, chunks):
    project.edit("train.pbtxt", "batch_size", f"{chunks} batch_size")
    schedule = "epsilon_decay: MILESTONES decay_factor: 0.5 milestones: [5, 12] warmup_steps: 1"
    project.edit("net.pbtxt", WEIGHTS, f"{WEIGHTS} {schedule}")
    project.edit("net.pbtxt", "seed: 3", "seed: 3 save_after: 10")
    in_steps, model = trained(project), read_config(project.newest(".pbtxt"), schema.Model)
    project.edit("net.pbtxt", "milestones: [5, 12] warmup_steps: 1", "milestone_epochs: [1, 2.4] warmup_epochs: 0.01")
    project.edit("net.pbtxt", "save_after: 10 max_iter: 20", "save_after_epochs: 2 max_epochs: 4")
    project.edit("net.pbtxt", "print_after: 5 validate_after: 5", "print_after_epochs: 1 validate_after_epochs: 1")
    assert_same(trained(project), in_steps)
    saved = read_config(project.newest(".pbtxt"), schema.Model)
    saved.timestamp[:] = model.timestamp
    assert saved == model
    assert trained(project, "--max-iter", 3)["__current_iter__"] == 3


def test_a_trainer_has_steps_and_leaves_the_given_model_alone(project, cpu, monkeypatch):
    monkeypatch.setattr(feed, "MAX_RESIDENT_FRACTION", 0)  # chunks of one batch
    project.edit("net.pbtxt", "max_iter: 20", "max_epochs: 3")
    default = "epsilon_decay: MILESTONES decay_factor: 0.5 milestones: [2, 3] warmup_steps: 7"
    project.edit("net.pbtxt", WEIGHTS, default)
    project.edit("net.pbtxt", "edge_type: FC", "weight_optimizer { milestone_epochs: 2 warmup_epochs: 0 }")
    project.edit("net.pbtxt", "epsilon: 0.05 }", "epsilon: 0.05 epsilon_decay: COSINE }")
    model = whole_model()
    trainer = Trainer(model, cpu)
    assert (trainer.model.max_iter, model) == (15, whole_model())
    rules = [(rule.milestones, rule.warmup_steps, rule.decay_timescale) for rule in trainer.store.rules.values()]
    assert rules == [((2, 3), 7, 0), ((), 0, 15), ((10,), 0, 0), ((), 0, 15)]


def test_a_new_end_for_a_resumed_cosine_gets_a_warning(project):
    project.edit("net.pbtxt", WEIGHTS, f"{WEIGHTS} epsilon_decay: COSINE")
    trained(project, "--max-iter", 7)
    assert "the COSINE was to end at step 7, and now ends at step 20" in project.train("--resume")


def test_a_pretrained_edge_follows_the_new_runs_schedule(project):
    trained(project)
    shutil.move(project.newest(), "old.h5")
    project.edit("net.pbtxt", WEIGHTS, f"{STANDARD} epsilon_decay: COSINE")
    project.edit("net.pbtxt", "kernel_size: 3", 'kernel_size: 3 initialization: PRETRAINED pretrained_model: "old.h5"')
    saved = trained(project, "--max-iter", 5)
    assert (saved["input:conv:weight_step"], saved["input:conv:bias_step"]) == (5, 25)
    assert (saved["input:conv:weight"] != read("old.h5")["input:conv:weight"]).any()


def test_smoothing_sets_a_floor_under_the_loss_and_top_k_is_named(project, device_name):
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX label_smoothing: 0.3 top_k: 2")
    printed = project.train("--max-iter", 60, device=device_name)
    loss = float(re.search(r"step 60  valid  loss ([\d.]+)  top-2 accuracy 100.00%", printed)[1])
    entropy = -0.8 * np.log(0.8) - 0.2 * np.log(0.1)
    assert entropy < loss < entropy + 0.1


def test_validation_cuts_padded_images_at_the_centre(project):
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX performance_metric: CROSS_ENTROPY_MULTINOMIAL")
    project.train()
    plain = project.newest("_valid.log").read_text()
    project.edit("valid.pbtxt", '"images"', '"images" crop_padding: 2 can_translate: true')
    assert "can_translate has no effect in validation" in project.train()
    assert project.newest("_valid.log").read_text() == plain


def test_padding_may_make_up_the_layers_size(project, device_name, rng):
    images = rng.integers(1, 256, (ROWS, 2, 4, 3), np.uint8)
    project.store(images=images)
    project.edit("features.pbtxt", '"pool"', '"input"')
    project.edit("features.pbtxt", '"images"', '"images" image_size_y: 4 image_size_x: 3 crop_padding: 1')
    assert "no effect" not in project.extract(device=device_name)
    expected = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)]).reshape(ROWS, 60)
    np.testing.assert_array_equal(read("features.h5")["input"], expected)


def test_initial_weights_depend_on_neither_device_nor_threads(project, cpu, device, monkeypatch):
    monkeypatch.setattr(initialization, "BLOCK_SIZE", 54)  # three of the four filters
    project.edit("net.pbtxt", "seed: 3", "seed: 3 precision: BFLOAT16")
    weights = []
    for place, threads in ((cpu, "1"), (device, "3")):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        store = Trainer(whole_model(), place).store
        initialization.initialize(store, whole_model())
        weights.append({parameter.name: store.read(parameter).value for parameter in store.parameters})
    assert_same(*weights)
    assert np.unique(weights[0]["input:conv:weight"]).size == 72
    value, operand = store.value(store.parameters[0]).download(), store.operand(store.parameters[0])
    np.testing.assert_array_equal(operand.download(), operand.dtype.decode(operand.dtype.encode(value)))


IDLE = [
    ("dropprob: 0.1", field, f"layer 'pool': {field.split()[0].rstrip(':')} has no effect {reason}")
    for field, reason in [
        ("bn_f: 0.5", "without batch_normalize"),
        ("bn_form: STANDARD", "without batch_normalize"),
        ("gamma_optimizer { epsilon: 1 }", "without batch_normalize"),
        ("leaky_slope: 0.2", "without 'activation: LEAKY_RELU'"),
        ("label_smoothing: 0.1", "except on an output layer"),
    ]
] + [
    ("num_channels: 2", "num_channels: 2 activation: TANH", "activation has no effect on an input layer"),
    ("MAXPOOL kernel_size: 2", "IDENTITY scale_gradients: 2", "scale_gradients has no effect with edge_type IDENTITY"),
    ("SOFTMAX", "SOFTMAX top_k: 2 performance_metric: SQUARED_ERROR", "top_k has no effect without the metric"),
    ("SOFTMAX", "SOFTMAX label_smoothing: 0.1 loss_function: SQUARED_ERROR", "label_smoothing .* without the loss"),
    ("kernel_size: 3", "kernel_size: 3 ceil_mode: true", "ceil_mode has no effect with edge_type CONVOLUTIONAL"),
    ("MAXPOOL", "MAXPOOL average_counts_padding: true", "average_counts_padding .* with edge_type MAXPOOL"),
    ("MAXPOOL", "MAXPOOL dilation_x: 2", "dilation_x has no effect with edge_type MAXPOOL"),
    ("MAXPOOL", "MAXPOOL initialization: KAIMING_NORMAL", "initialization has no effect with edge_type MAXPOOL"),
    ("edge_type: FC", "groups: 2", "groups has no effect with edge_type FC"),
    ("edge_type: FC", "padding_right: 1", "padding_right has no effect with edge_type FC"),
    ("edge_type: FC", "bias_optimizer { adam_beta1: 0.5 }", "'pool:output': bias_optimizer: adam_beta1 .* without"),
    (WEIGHTS, f"{ADAM} final_momentum: 0.9", "default_weight_optimizer: final_momentum .* with optimizer_type ADAM"),
    (WEIGHTS, "milestone_epochs: [1, 2]", "milestone_epochs has no effect without 'epsilon_decay: MILESTONES'"),
    (WEIGHTS, "epsilon_decay: COSINE decay_factor: 0.1", "decay_factor has no effect without .*MILESTONES"),
]


@pytest.mark.parametrize(("old", "new", "sentence"), IDLE, ids=[case[1][-40:] for case in IDLE])
def test_idle_settings(project, old, new, sentence):
    project.edit("net.pbtxt", old, new)
    (warning,) = ignored_settings(whole_model())
    assert re.search(sentence, warning)


def test_a_default_that_one_edge_heeds_is_not_idle(project):
    project.edit("net.pbtxt", WEIGHTS, f"{WEIGHTS} adam_beta2: 0.9")
    project.edit("net.pbtxt", "edge_type: FC", "weight_optimizer { optimizer_type: ADAMW }")
    assert not list(ignored_settings(whole_model()))


def test_padding_that_no_crop_reaches_is_idle(project):
    project.edit("train.pbtxt", '"images"', '"images" crop_padding: 2')
    assert "crop_padding has no effect without can_translate" in project.train()


def test_format_1_with_batch_norm_and_adam_opens_whole(project, device):
    """tests/formats/v1_batch_norm.h5 was written by this model at step 7. It must never be written again."""
    project.edit("net.pbtxt", WEIGHTS, ADAM)
    project.edit("net.pbtxt", "{ epsilon: 0.05 }", f"{{ {STANDARD} }}")
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true bn_form: STANDARD")
    project.edit("net.pbtxt", "dropprob: 0.1", "batch_normalize: true")
    stored, store = Path(__file__).parents[1] / "formats" / "v1_batch_norm.h5", Trainer(whole_model(), device).store
    checkpoint.save(Path("again.h5"), store, checkpoint.load(stored, store))
    expected = read(stored)
    assert {"conv:running_variance", "pool:running_deviation", "conv:gamma_adam_mean", "pool:beta_momentum"} < {
        *expected
    }
    assert_same(read("again.h5"), expected | {"__format_version__": checkpoint.FORMAT_VERSION})
