"""Checks training in float16. The CPU computes in float32, with the same loss scaling.

The tests that take the fixture `way` also compare float16 training of each kind of edge with a float64 reference.
"""

import shutil

import h5py
import numpy as np
import pytest
from jobs import Jobs, take_run
from project import assert_same, read

from convnet.compiler.describing import describe_device
from convnet.formats.checkpoint import FINITE_STEPS, LOSS_SCALE
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.precision import stated_precision
from convnet.formats.pbtxt.reader import read_config
from convnet.ir import stores
from convnet.ir.values import Precision
from convnet.training.trainer import Trainer
from cudamat.ops.loss_scale import GROWTH_INTERVAL, MAX_SCALE
from cudamat.runtime.dtypes import BFLOAT16, FLOAT16
from cudamat.runtime.gpu import DescribedGpu

SGD = "epsilon: 0.05 final_momentum: 0.9"
RECIPES = {  # Each has the weights' optimizer, and fields of the model.
    "momentum": (f"{SGD} l2_decay: 0.01 weight_norm_limit: 0.8", ""),
    "look-ahead": (f"{SGD} nesterov_momentum: true", "ema_decay: 0.9"),
    "adamw": ("epsilon: 0.01 optimizer_type: ADAMW l2_decay: 0.1 adam_epsilon: 0.01", "ema_decay: 0.9"),
    "adagrad": (f"{SGD} optimizer_type: ADAGRAD_SGD gradient_clip: 0.1", ""),
    "rmsprop": ("epsilon: 0.01 optimizer_type: RMSPROP_SGD rms_prop_factor: 0.9", ""),
    "lbfgs": ("epsilon: 0.05 optimizer_type: LBFGS lbfgs_memory: 2 l2_decay: 1", ""),
    "clipped": (f"{SGD} max_gradient_norm: 0.3", "max_gradient_norm: 0.35"),
    "accumulated": (SGD, "accumulate_steps: 2 ema_decay: 0.9"),
}


@pytest.fixture
def project(project, monkeypatch):
    """Has no kinks that rounding could cross, a batch norm, and one weight that counts as large."""
    monkeypatch.setattr(stores, "LARGE", 100)
    project.edit("net.pbtxt", "seed: 3", "seed: 3 precision: FLOAT16")
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "TANH batch_normalize: true")
    project.edit("net.pbtxt", "MAXPOOL kernel_size: 2", "AVERAGE_POOL kernel_size: 1")
    project.edit("net.pbtxt", "shared_bias: true", "has_no_bias: true")
    return project


@pytest.fixture(params=RECIPES)
def recipe(request, project):
    optimizer, fields = RECIPES[request.param]
    project.edit("net.pbtxt", SGD, optimizer)
    project.edit("net.pbtxt", "seed: 3", f"seed: 3 {fields}")


def train(project, *flags, device):
    project.train("--deterministic", *flags, device=device)
    return read(project.newest())


def trainer_on(device):
    model = read_config("net.pbtxt", schema.Model)
    model.train_dataset.CopyFrom(read_config("train.pbtxt", schema.DatasetConfig))
    return Trainer(model, device)


def started_on(device):
    trainer = trainer_on(device)
    initialize(trainer.store, trainer.model)
    return trainer


def learned_state(store):
    state = {"ema": store.ema.flat.download(), "ema steps": store.ema.steps.download()} if store.ema else {}
    for parameter in store.parameters:
        values = store.read(parameter)
        own = values._asdict() | (values.memory or {}) | {"step": None, "memory": None}
        own["operand"] = store.operand(parameter).download() if parameter.is_operand else None
        state |= {f"{parameter.name} {key}": value for key, value in own.items() if value is not None}
    return state


def assert_follows_float32(project, device_name):
    scaled = train(project, "--max-iter", 4, device=device_name)
    plain = train(project, "--max-iter", 4, "--precision", "float32", device=device_name)
    start = train(project, "--max-iter", 1, "--precision", "float32", device=device_name)
    assert scaled.keys() - plain.keys() == {LOSS_SCALE, FINITE_STEPS}
    for name in (name for name in plain if ":" in name):
        moved = np.linalg.norm(plain[name] - start[name].astype(float))
        assert np.linalg.norm(scaled[name] - plain[name]) <= (0.03 * moved if device_name == "cuda" else 0), name


def test_it_follows_float32(project, recipe, device_name):
    assert_follows_float32(project, device_name)


def test_gradients_below_the_range_of_float16_survive(project, device_name):
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX loss_function_weight: 1e-8")
    project.edit("net.pbtxt", "epsilon: 0.05 f", "epsilon: 5e6 f")
    project.edit("net.pbtxt", "epsilon: 0.05 }", "epsilon: 5e6 }")
    assert_follows_float32(project, device_name)


def test_a_step_that_overflows_changes_only_the_scale_and_the_schedules(project, recipe, device):
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX loss_function_weight: 4")
    trainer = started_on(device)
    store, scale = trainer.store, trainer.store.loss_scale.scale
    trainer.train(3)
    before = learned_state(store)
    scale.upload(np.array([2.0**127]))
    trainer.train(1)
    assert_same(learned_state(store), before)
    assert (scale.download()[0], trainer.skipped_steps()) == (2.0**126, 1)
    assert (store.optimizer.steps.download() == 4).all()
    scale.upload(np.array([64]))
    trainer.train(1)
    after = learned_state(store)
    assert all((after[f"{p.name} value"] != before[f"{p.name} value"]).any() for p in store.parameters)
    assert all(np.isfinite(value).all() for value in after.values()) and trainer.skipped_steps() == 1


def test_the_scale_falls_until_the_gradients_fit_and_doubles_after_an_interval_without_overflow(project, device):
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX loss_function_weight: 4")
    trainer = started_on(device)
    scale, finite_steps = trainer.store.loss_scale.scale, trainer.store.loss_scale.finite_steps
    scale.upload(np.array([2.0**127]))
    finite_steps.upload(np.array([GROWTH_INTERVAL - 1]))
    trainer.train(150)
    assert 0 < trainer.skipped_steps() < 130 and scale.download()[0] == 2.0 ** (127 - trainer.skipped_steps())
    assert 0 < finite_steps.download()[0] <= 150 - trainer.skipped_steps()
    scale.upload(np.array([4]))
    finite_steps.zero()
    for steps, expected in ((GROWTH_INTERVAL - 1, 4), (1, 8), (1, 8)):
        trainer.train(steps)
        assert scale.download()[0] == expected


def test_a_gradient_of_zero_does_not_let_the_scale_grow_without_bound(project, device):
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX loss_function_weight: 0")
    trainer = started_on(device)
    trainer.store.loss_scale.scale.upload(np.array([MAX_SCALE]))
    trainer.store.loss_scale.finite_steps.upload(np.array([GROWTH_INTERVAL - 1]))
    trainer.train(1)
    assert trainer.store.loss_scale.scale.download()[0] == MAX_SCALE


def test_resuming_is_exact(project, device_name):
    train(project, "--max-iter", 2, device=device_name)
    with h5py.File(project.newest(), "r+") as file:
        file[LOSS_SCALE][0], file.attrs[FINITE_STEPS] = 2.0**-10, GROWTH_INTERVAL - 5
    shutil.copytree("runs", "start")
    straight = train(project, "--resume", device=device_name)
    assert (straight[LOSS_SCALE], straight[FINITE_STEPS]) == (2.0**-9, 13)
    shutil.rmtree("runs")
    shutil.move("start", "runs")
    train(project, "--resume", "--max-iter", 5, device=device_name)
    assert_same(train(project, "--resume", device=device_name), straight)


def test_a_run_can_change_its_precision(project, device_name):
    assert LOSS_SCALE not in train(project, "--max-iter", 2, "--precision", "float32", device=device_name)
    saved = train(project, "--max-iter", 5, "--resume", device=device_name)
    assert (saved[LOSS_SCALE], saved[FINITE_STEPS]) == (256, 3)
    assert LOSS_SCALE not in train(project, "--resume", "--precision", "float32", device=device_name)


@pytest.mark.parametrize("scale", [[0.0], [-1.0], [1.0, 1.0]])
def test_a_damaged_scale_is_refused(project, scale):
    train(project, "--max-iter", 2, device="cpu")
    with h5py.File(project.newest(), "r+") as file:
        del file[LOSS_SCALE]
        file[LOSS_SCALE] = scale
    assert "is not a loss scale; the file is damaged" in project.train("--resume", status=1)


def test_a_run_that_diverges_stops(project, device_name):
    project.edit("net.pbtxt", "TANH batch_normalize: true", "LINEAR")
    project.edit("net.pbtxt", "epsilon: 0.05 f", "epsilon: 1e30 f")
    printed = project.train(device=device_name, status=1)
    assert "the loss stopped being finite at step 2; lower epsilon" in printed
    assert ("use --precision float32" in printed) == (device_name == "cuda")


def take_roots_of_zero(project, rows):
    """Gives those rows a finite loss, and a gradient that is not finite at any scale. Rows come in order."""
    project.edit("net.pbtxt", "TANH batch_normalize: true", "SQRT")
    project.edit("net.pbtxt", "has_no_bias: true", "has_no_bias: true initialization: CONSTANT init_wt: 0.2")
    project.edit("net.pbtxt", "dropprob: 0.1", "")
    project.edit("net.pbtxt", "epsilon: 0.05 f", "epsilon: 0.001 f")
    project.edit("train.pbtxt", "randomize_gpu: true", "randomize_gpu: false")
    images = abs(project.images)
    images[rows] = 0
    project.store(images=images)


def test_a_run_whose_gradients_are_never_finite_stops(project, device_name):
    take_roots_of_zero(project, slice(None))
    printed = project.train("--max-iter", 100, device=device_name, status=1)
    assert "no loss scale made the gradients finite; lower epsilon" in printed


def test_resuming_on_repaired_data_does_not_keep_the_fallen_scale(project, device_name):
    take_roots_of_zero(project, slice(None))
    assert train(project, "--max-iter", 20, device=device_name)[LOSS_SCALE] == 2.0**-12
    project.store(images=abs(project.images) + 1)
    saved = train(project, "--max-iter", 23, "--resume", "--allow-changed-data", device=device_name)
    assert (saved[LOSS_SCALE], saved[FINITE_STEPS]) == (256, 3)


def test_all_ranks_skip_a_step_that_overflows_in_one(project, device_name):
    take_roots_of_zero(project, [21])
    skipped, jobs = "Loss scaling skipped 1 of 3 steps", Jobs(None)
    try:
        assert skipped in jobs.train(2, "--max-iter", 3, "--batch-size", 6, device=device_name)
    finally:
        jobs.stop()
    together = take_run(project)
    assert skipped in project.train("--max-iter", 3, "--batch-size", 12, device=device_name)
    alone = take_run(project)
    assert together[LOSS_SCALE] == alone[LOSS_SCALE] == 128
    for name in ("input:conv:weight_gradient_history", "pool:output:weight_gradient_history"):
        assert np.linalg.norm(together[name] - alone[name]) < 0.01 * np.linalg.norm(alone[name]), name


@pytest.fixture
def described(monkeypatch):
    def gpu_of(architecture):
        monkeypatch.setattr(gpu := DescribedGpu(architecture), "compile", lambda kernels: {})
        return gpu

    return gpu_of


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_75", FLOAT16), ("sm_80", BFLOAT16), ("sm_120", BFLOAT16)])
def test_float16_replaces_bfloat16_only_where_the_tensor_cores_lack_it(project, described, architecture, dtype):
    project.edit("net.pbtxt", "FLOAT16", "BFLOAT16")
    trainer = trainer_on(gpu := described(architecture))
    kernels = {kernel.name for kernel in trainer.program.kernels}
    assert trainer.precision.dtype is dtype and "conv_mma" in kernels and "conv_fma" not in kernels
    assert kernels & (of_scaling := {"gradient_squares", "rollback"}) == (of_scaling if dtype is FLOAT16 else set())
    assert stated_precision(gpu, trainer.network) == (None if dtype is FLOAT16 else Precision(BFLOAT16))
    assert describe_device(gpu, Precision()).endswith(f"try --precision {dtype}.")
    assert "try" not in describe_device(gpu, trainer.precision)


def test_a_run_says_when_float16_replaces_bfloat16(project, gpu):
    printed = project.train("--precision", "bfloat16", device="cuda")
    is_replaced = BFLOAT16 not in gpu.chip.tensor_core_dtypes
    assert printed.count("This GPU has no bfloat16 tensor cores") == is_replaced
    printed = project.extract("--precision", "bfloat16", device="cuda")
    assert ("--precision auto replaces bfloat16" in printed) == is_replaced
