"""Checks the moving average of weights, layer-wise learning rates, gradient accumulation and early stopping."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from project import ROWS, assert_same, read

from convnet.compiler.depth import relative_depths
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.runs.history import history_of
from convnet.ir import stores
from convnet.training.trainer import Trainer
from cudamat.runtime.dependencies import dependencies
from cudamat.runtime.gpu import DescribedGpu

WEIGHTS = [f"{edge}:{role}" for edge in ("input:conv", "pool:output") for role in ("weight", "bias")]


@pytest.fixture(autouse=True)
def one_large_weight(monkeypatch):
    monkeypatch.setattr(stores, "LARGE", 72)


@pytest.fixture
def project(project):
    project.edit("net.pbtxt", "num_channels: 4", "num_channels: 3")  # The head alone is then large.
    project.edit("net.pbtxt", "kernel_size: 2", "kernel_size: 1")
    return project


def add(project, fields):
    project.edit("net.pbtxt", "seed: 3", f"seed: 3 {fields}")


def with_batch_norm(project):
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true")


def train(project, *flags, device="cpu"):
    project.train("--deterministic", *flags, device=device)
    return read(project.newest())


def history(project):
    return [epoch | {"seconds": 0} for epoch in history_of(project.newest())]


def test_the_moving_average_covers_weights_and_statistics_and_is_what_validation_scores(project, device_name):
    with_batch_norm(project)
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX performance_metric: CROSS_ENTROPY_MULTINOMIAL")
    steps = [train(project, "--max-iter", step, "--resume", device=device_name) for step in range(1, 6)]
    shutil.rmtree("runs")
    add(project, "ema_decay: 0.2")
    live = train(project, "--max-iter", 5, device=device_name)
    assert_same({name: value for name, value in live.items() if not name.startswith("__ema")}, steps[-1])

    average, best = read(project.newest(".h5polyak")), read(project.newest(".h5best"))
    for name in [*WEIGHTS, "conv:gamma", "conv:running_mean", "conv:running_deviation"]:
        expected = 0.0
        for decay, step in zip([0, 1 / 11, 2 / 12, 0.2, 0.2], steps, strict=True):
            expected = decay * expected + (1 - decay) * step[name].astype(np.float64)
        np.testing.assert_allclose(average[name], expected, rtol=1e-6, atol=1e-7, equal_nan=False)
        np.testing.assert_array_equal(best[name], average[name])
    project.extract("--weights", project.newest(".h5polyak"), device=device_name)
    scores = read("features.h5")["output"][np.arange(ROWS), project.labels]
    assert history(project)[-1]["valid_loss"] == pytest.approx(-np.log(scores).mean(), rel=1e-4)


def test_validating_the_moving_average_leaves_16_bit_training_as_it_was(project, gpu):
    plain = train(project, "--precision", "bfloat16", device="cuda")
    add(project, "ema_decay: 0.9")
    averaging = train(project, "--precision", "bfloat16", device="cuda")
    assert_same(plain, {name: value for name, value in averaging.items() if not name.startswith("__ema")})


def test_an_average_may_begin_on_resuming_and_keeps_frozen_weights(project):
    before = train(project, "--max-iter", 3)
    project.edit("net.pbtxt", "seed: 3", "seed: 3 ema_decay: 0.9")
    project.edit("net.pbtxt", "edge_type: FC", "edge_type: FC block_backprop: true")
    live, average = train(project, "--max-iter", 4, "--resume"), read(project.newest(".h5polyak"))
    assert live["__ema_steps__"] == 1 and "__ema__pool:output:weight" not in live
    np.testing.assert_array_equal(average["pool:output:weight"], before["pool:output:weight"])
    np.testing.assert_array_equal(average["input:conv:weight"], live["input:conv:weight"])


def residual_network(blocks, layers_per_block):
    """Returns a stem, blocks with batch norms and projection shortcuts, and a head."""
    model = schema.Model(name="net", seed=1)
    model.layer.add(name="input", num_channels=1, image_size_y=1, image_size_x=1)

    def connect(source, dest):
        if dest not in (layer.name for layer in model.layer):
            model.layer.add(name=dest, num_channels=2, batch_normalize=dest != "output")
        model.edge.add(source=source, dest=dest)
        return dest

    last = connect("input", "block0")
    for block in range(1, blocks + 1):
        first = last
        for layer in range(1, layers_per_block):
            last = connect(last, f"block{block}_{layer}")
        connect(first, last := connect(last, f"block{block}"))
    connect(last, "output")
    return Network(model)


@pytest.mark.parametrize("layers_per_block", [2, 5])
def test_a_blocks_depth_hardly_depends_on_its_number_of_layers(layers_per_block):
    depths = {p.name: depth for p, depth in relative_depths(residual_network(12, layers_per_block).graph).items()}
    assert (depths["input:block0:weight"], depths["block12:output:weight"]) == (1, 0)
    for block in range(1, 13):
        depth = depths[f"block{block}_{layers_per_block - 1}:block{block}:weight"]
        assert depth == depths[f"block{block - 1}:block{block}:weight"] == depths[f"block{block}:gamma"]
        assert depth == pytest.approx(1 - block / 12, abs=0.05)


def test_layer_decay_multiplies_the_learning_rates_and_their_floors(project, device_name):
    with_batch_norm(project)
    schedule = "epsilon_decay: LINEAR epsilon_decay_timescale: 3 minimum_epsilon"
    project.edit("net.pbtxt", "default_bias_optimizer { epsilon: 0.05 }", "")
    project.edit("net.pbtxt", "final_momentum", f"{schedule}: 0.01 final_momentum")
    add(project, "layer_decay: 0.9")
    decayed = train(project, "--max-iter", 6, device=device_name)
    assert history(project)[-1]["lr"] == 0.01
    own = f"_optimizer {{ epsilon: {0.05 * 0.9**12} minimum_epsilon: {0.01 * 0.9**12} }}"
    project.edit("net.pbtxt", "layer_decay: 0.9", "")
    project.edit("net.pbtxt", "shared_bias", f"weight{own} shared_bias")
    project.edit("net.pbtxt", "batch_normalize", f"gamma{own} batch_normalize")
    explicit = train(project, "--max-iter", 6, device=device_name)
    for name in [*WEIGHTS, "conv:gamma", "conv:beta"]:
        np.testing.assert_allclose(decayed[name], explicit[name], rtol=1e-4, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    ("batches", "optimizer", "order"),
    [
        (4, "optimizer_type: ADAMW l2_decay: 0.1 epsilon_decay: COSINE warmup_epochs: 1", "randomize_gpu: true"),
        (2, "final_momentum: 0.9 nesterov_momentum: true max_gradient_norm: 0.5", "randomize_cpu: true chunk_size: 20"),
    ],
)
def test_accumulated_batches_equal_one_large_batch(project, device_name, batches, optimizer, order):
    project.edit("net.pbtxt", "dropprob: 0.1", "")
    project.edit("net.pbtxt", "final_momentum: 0.9", optimizer)
    project.edit("net.pbtxt", "max_iter: 20", "max_epochs: 3 max_gradient_norm: 0.7")
    project.edit("train.pbtxt", "randomize_gpu: true", order)
    large, epochs = train(project, device=device_name), history(project)
    add(project, f"accumulate_steps: {batches}")
    accumulated = train(project, "--batch-size", 8 // batches, device=device_name)
    assert accumulated.keys() == large.keys() and accumulated["__current_iter__"] == 15
    for name, value in large.items():
        np.testing.assert_allclose(accumulated[name], value, rtol=0, atol=2e-5 * np.abs(value).max(), err_msg=name)
    assert history(project) == [pytest.approx(epoch, rel=1e-4) for epoch in epochs]


def test_a_run_with_the_whole_recipe_resumes_exactly(project, device_name):
    with_batch_norm(project)
    add(project, "ema_decay: 0.5 layer_decay: 0.9 accumulate_steps: 3 early_stopping: 9 max_gradient_norm: 1")
    project.edit("train.pbtxt", "batch_size: 8", "batch_size: 3")

    def outcome():
        files = [project.newest(ending) for ending in (".h5", ".h5polyak", ".h5best")]
        return {f"{path.suffix} {name}": value for path in files for name, value in read(path).items()}

    train(project, "--max-iter", 13, device=device_name)
    straight, epochs = outcome(), history(project)
    shutil.rmtree("runs")
    for steps in (9, 13):
        assert "warning" not in project.train("--deterministic", "--max-iter", steps, "--resume", device=device_name)
    assert_same(outcome(), straight)
    assert history(project) == epochs and [epoch["step"] for epoch in epochs] == [4, 8, 12, 13]


def test_divergence_is_reported_by_its_step_and_not_its_batch(project):
    add(project, "accumulate_steps: 3")
    project.edit("net.pbtxt", "epsilon: 0.05 f", "epsilon: 1e30 start_optimization_after: 1 f")
    project.edit("train.pbtxt", "batch_size: 8", "batch_size: 2")
    assert "the loss stopped being finite at step 3;" in project.train(status=1)


def planned_for_a_gpu(monkeypatch):
    """Returns the name of each kernel of the trainer's program, and the launches that each waits for."""
    model, gpu = read_config("net.pbtxt", schema.Model), DescribedGpu("sm_90a")
    model.train_dataset.CopyFrom(read_config("train.pbtxt", schema.DatasetConfig))
    monkeypatch.setattr(gpu, "compile", lambda kernels: {})
    launches = Trainer(model, gpu).program.launches
    return [launch.kernel.name for launch in launches], dependencies(launches)


def test_a_gpu_counts_a_batch_only_after_its_gradients_are_accumulated(project, monkeypatch):
    add(project, "accumulate_steps: 2 precision: BFLOAT16")
    names, waits = planned_for_a_gpu(monkeypatch)
    averages = [at for at, name in enumerate(names) if name == "update_average"]
    assert len(averages) == 2 and all(waits[at] for at in averages) and "update_weights" not in names
    assert names[-1] == "count_step" and sorted(waits[-1]) == averages


def test_a_gpus_step_averages_each_weight_after_its_update(project, monkeypatch):
    add(project, "ema_decay: 0.9 precision: BFLOAT16")
    names, waits = planned_for_a_gpu(monkeypatch)
    averages = [at for at, name in enumerate(names) if name == "update_average"]
    assert [[names[earlier] for earlier in waits[at]] for at in averages] == [["update_weights"]] * 2
    assert names[-1] == "count_step" and sorted(waits[-1]) == averages


@pytest.fixture
def worsening(project):
    """Returns a project whose validation labels are wrong, so that its first validation is its best."""
    project.store(wrong=(project.labels + 1) % 3)
    project.edit("valid.pbtxt", '"labels"', '"wrong"')
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX performance_metric: CROSS_ENTROPY_MULTINOMIAL")
    project.edit("net.pbtxt", "print_after: 5 validate_after: 5", "validate_after: 2 early_stopping: 3")
    return project


def test_early_stopping_finishes_the_run_and_counts_across_resumes(worsening):
    assert "Early stopping: no improvement in 3 validations." in worsening.train()
    straight = read(worsening.newest())
    assert (straight["__current_iter__"], read(worsening.newest(".h5best"))["__current_iter__"]) == (8, 2)
    assert np.loadtxt(worsening.newest("_train.log"))[0] == history(worsening)[-1]["step"] == 8
    assert "unfinished" not in worsening.extract()
    assert "stopped early at step 8; to continue, raise early_stopping" in worsening.train("--resume")
    shutil.rmtree("runs")

    worsening.train("--max-iter", 5)
    assert_same(train(worsening, "--resume"), straight)
    worsening.edit("net.pbtxt", "early_stopping: 3", "early_stopping: 4")
    assert train(worsening, "--resume")["__current_iter__"] == 10


def test_other_validation_data_and_each_improvement_restart_the_count(worsening):
    worsening.train()
    worsening.edit("valid.pbtxt", '"wrong"', '"labels"')
    saved = train(worsening, "--resume", "--allow-changed-data")
    assert (saved["__current_iter__"], saved["__early_stopping_validations__"]) == (20, 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("ema_decay: 1", "net.pbtxt, line 1: ema_decay is 1; it must be below 1"),
        ("ema_decay: 0.9 polyak_after: 1 polyak_queue_size: 2", "net.pbtxt, line 1: ema_decay and polyak_after"),
        ("layer_decay: 0", "net.pbtxt, line 1: layer_decay is 0; it must be above 0"),
        ("accumulate_steps: 0", "net.pbtxt, line 1: accumulate_steps is 0"),
        ("accumulate_steps: 6", "batch_size is 8, with accumulate_steps 6, but the data has only 43 rows"),
        ("early_stopping: -1", "net.pbtxt, line 1: early_stopping is -1"),
        ("early_stopping: 2", "early_stopping has no effect without validate_after"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(project, fields, message):
    project.edit("net.pbtxt", "validate_after: 5", fields)
    assert re.fullmatch(f"error: .*{message}.*\n", project.train(status=1))
    assert not Path("runs").exists()
