import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from project import assert_same, read, without_record

from convnet.data.device import feed
from convnet.formats import checkpoint
from convnet.training.live_report import LiveReport
from cudamat.runtime.dtypes import FLOAT32

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
def test_a_run_learns_and_leaves_torontos_files(project, device, device_name, precision):
    printed = project.train("--max-iter", 62, "--precision", precision, device=device_name)
    assert re.search(r"conv +conv 3x3, relu +4x4x3 +76 +1.7 k", printed)
    assert re.search(r"step 60  train  loss [\d.]+  accuracy [\d.]+%  [\d,]+ images/s  0:00:\d\d left", printed)
    assert re.search(r"step 62  valid  loss [\d.]+  accuracy 100.00%", printed)
    lacks_tf32 = device.is_gpu and FLOAT32 not in device.chip.tensor_core_dtypes
    is_slow = device.is_gpu and (precision == "float32" or (precision == "tf32" and lacks_tf32))
    assert ("faster in 16 bits" in printed) == is_slow
    assert np.loadtxt(project.newest("_train.log")).shape == (12, 3)
    assert np.loadtxt(project.newest("_valid.log"))[-1].tolist() == [60, 1]
    saved = read(project.newest())
    assert saved["input:conv:weight"].shape == saved["input:conv:weight_gradient_history"].shape == (18, 4)
    assert saved["pool:output:bias"].shape == (3, 1)
    assert saved["__current_iter__"] == saved["pool:output:bias_step"] == 62
    extensions = {path.name.removeprefix(project.newest().stem) for path in Path("runs").iterdir()}
    assert extensions == {".pbtxt", ".h5", ".h5best", "_train.log", "_valid.log", "_history.jsonl"}


@pytest.mark.parametrize("how", ["--resume", "the saved model"])
def test_a_resumed_run_equals_a_straight_one_bit_for_bit(project, device_name, how):
    project.edit("net.pbtxt", "epsilon: 0.05 }", "epsilon: 0.05 optimizer_type: RMSPROP_SGD rms_prop_factor: 0.9 }")
    plateau_rule = "reduce_lr_factor: 0.5 reduce_lr_num_steps: 2 reduce_lr_max: 3 reduce_lr_threshold: 9"
    project.edit("net.pbtxt", "validate_after: 5", f"validate_after: 2 {plateau_rule}")
    project.edit("train.pbtxt", '"images"', '"images" can_flip: true')
    project.edit("train.pbtxt", "batch_size", "randomize_cpu: true chunk_size: 20 batch_size")
    project.train(device=device_name)
    straight = read(project.newest())
    assert straight["__lr_reduce_counter__"] == 2
    shutil.rmtree("runs")
    project.train("--max-iter", 7, device=device_name)
    first, before = project.newest(), read(project.newest())
    if how == "--resume":
        printed = project.train("--resume", device=device_name)
    else:
        printed = project.run("train", project.newest(".pbtxt"), "--max-iter", 20, device=device_name)
    assert "Resuming from step 7" in printed
    assert_same(read(project.newest()), straight)
    assert_same(read(first), before)
    assert project.newest(".pbtxt").read_text().count("timestamp") == 2
    assert "at step 20 already" in project.train("--resume", device=device_name)


def test_resuming_nothing_starts_from_scratch_and_says_so(project):
    assert "starting from scratch" in project.train("--resume")


def test_the_seed_decides_the_run(project):
    runs = []
    for seed in ("seed: 3", "seed: 3", "seed: 4"):
        project.edit("net.pbtxt", "seed: 3", seed)
        project.train()
        runs.append(read(project.newest())["input:conv:weight"])
    assert (runs[0] == runs[1]).all()
    assert (runs[0] != runs[2]).all()


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(project, no_autosave, device_name):
    project.edit("net.pbtxt", "epsilon: 0.05 f", "epsilon: 1e30 l2_decay: 1 start_optimization_after: 6 f")
    project.edit("net.pbtxt", "seed: 3", "seed: 3 save_after: 5")
    assert re.search(r"stopped being finite at step \d+; .* keeps step 5", project.train(device=device_name, status=1))
    assert read(project.newest())["__current_iter__"] == 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, None])
def test_a_signal_or_a_closed_output_saves_and_stops(project, number):
    command = [
        sys.executable,
        ROOT / "run_convnet.py",
        "net.pbtxt",
        "--max-iter",
        "2000000000",
        "train.pbtxt",
        "--device",
        "cpu",
    ]
    heed = number and (lambda: signal.signal(number, signal.SIG_DFL))  # The tests may run with it ignored.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        assert any("images/s" in line for line in process.stdout)
        if number:
            process.send_signal(number)
            assert "--resume" in process.stdout.read()
    assert process.returncode == (128 + number if number else 1)
    assert read(project.newest())["__current_iter__"] >= 5


def test_a_bad_row_found_late_costs_no_training(project, monkeypatch):
    project.images[30, 0] = np.inf
    project.store(images=project.images)
    project.edit("train.pbtxt", "randomize_gpu: true", "")
    monkeypatch.setattr(feed, "MAX_RESIDENT_FRACTION", 0)
    assert re.search("row 30 .* keeps step 3", project.train(status=1))
    saved = read(project.newest())
    assert saved["__current_iter__"] == saved["pool:output:bias_step"] == 3


def test_validation_scores_each_row_once_whatever_its_config_says(project):
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX performance_metric: CROSS_ENTROPY_MULTINOMIAL")
    project.train()
    plain = project.newest("_valid.log").read_text()
    project.edit("valid.pbtxt", "batch_size", "chunk_size: 10 max_reuse_count: 3 randomize_gpu: true batch_size")
    project.train()
    assert project.newest("_valid.log").read_text() == plain


def test_a_falling_loss_is_no_plateau(project):
    project.store(labels=np.eye(3)[project.labels])
    project.edit("net.pbtxt", "SOFTMAX", "LOGISTIC loss_function: CROSS_ENTROPY_BINARY")
    project.edit("net.pbtxt", "seed: 3", "seed: 3 reduce_lr_factor: 0.1 reduce_lr_num_steps: 2 reduce_lr_max: 9")
    assert "plateau" not in project.train()
    project.edit("net.pbtxt", "seed: 3", "seed: 3 smaller_is_better: false")
    assert "plateau" in project.train()


def test_settings_without_effect_get_a_warning(project):
    assert "warning" not in project.train()
    project.edit("net.pbtxt", "edge_type: FC", 'kernel_size: 3 pretrained_model: "old.h5"')
    assert "would not start from it; add 'initialization: PRETRAINED'" in project.train(status=1)
    project.edit("net.pbtxt", "pretrained_model", "initialization: KAIMING_NORMAL pretrained_model")
    printed = project.train()
    assert "warning: edge 'pool:output': kernel_size has no effect with edge_type FC." in printed
    assert "pretrained_model has no effect without 'initialization: PRETRAINED'" in printed


def test_a_continued_run_goes_to_its_own_checkpoint_dir(project, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    project.train()
    project.edit(project.newest(".pbtxt"), '"runs"', '"~/tuned"')
    project.run("train", project.newest(".pbtxt"), "--max-iter", 21)
    (saved,) = Path("home/tuned").glob("*.h5")
    assert read(saved)["__current_iter__"] == 21


def test_print_weights_gives_each_edges_mean_column_norm(project, device_name):
    project.edit("net.pbtxt", "seed: 3", "seed: 3 print_weights: true")
    lines = re.findall(r"step 20  edge +(\S+)  mean weight norm (\S+)", project.train(device=device_name))
    assert [edge for edge, _ in lines] == ["input:conv", "pool:output"]
    for edge, norm in lines:
        columns = read(project.newest())[f"{edge}:weight"].astype(np.float64)
        assert float(norm) == pytest.approx(np.linalg.norm(columns, axis=0).mean(), rel=1e-5)


@pytest.mark.parametrize(("period", "steps"), [("", [5, 10, 15, 20]), ("display_after: 10", [10, 20])])
def test_display_refreshes_the_page_at_its_period_and_at_the_end(project, monkeypatch, period, steps):
    calls = []
    monkeypatch.setattr(LiveReport, "refresh", lambda _, step, final=False: calls.append((step, final)))
    project.edit("net.pbtxt", "seed: 3", f"seed: 3 display: true {period}")
    assert project.train().count(".html") == 1
    assert calls == [*((step, False) for step in steps), (20, True)]


def test_reducing_learning_rates_skips_torontos_batch_norm(project):
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true")
    project.edit("net.pbtxt", "final_momentum: 0.9", "")
    plateau_rule = "reduce_lr_factor: 0 reduce_lr_num_steps: 2 reduce_lr_max: 1 reduce_lr_threshold: 9"
    project.edit("net.pbtxt", "seed: 3", f"seed: 3 {plateau_rule}")
    project.train("--max-iter", 15)
    before = read(project.newest())
    project.train()
    after = read(project.newest())
    assert (after["input:conv:weight"] == before["input:conv:weight"]).all()
    assert (after["conv:gamma"] != before["conv:gamma"]).all()


def test_a_terminal_gets_a_progress_bar(project, monkeypatch):
    assert "\x1b" not in project.train()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"20/20.*━.*loss [\d.]+  [\d,]+ images/s  0:00:00 left", project.train())


def test_a_slow_run_logs_between_its_lines_and_repeats_none(project, monkeypatch):
    monkeypatch.setattr("convnet.training.progress.MAX_QUIET_SECONDS", -1)
    steps = [int(step) for step in re.findall(r"step +(\d+)  train", project.train())]
    assert steps == sorted(set(steps)) and set(steps) > {5, 10, 15, 20}


def test_a_failed_save_harms_no_earlier_checkpoint(project, no_autosave, monkeypatch):
    def sync_once(_):
        if list(Path("runs").glob("*.h5")):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync_once)
    project.edit("net.pbtxt", "seed: 3", "seed: 3 save_after: 5")
    assert "No space left" in project.train(status=1)
    assert read(project.newest())["__current_iter__"] == 5
    assert not list(Path("runs").glob("*.partial"))


@pytest.mark.parametrize(
    ("kind", "std", "bound"),
    [
        ("DENSE_GAUSSIAN", 2, None),
        ("DENSE_GAUSSIAN_SQRT_FAN_IN", 2 / 18**0.5, None),
        ("DENSE_UNIFORM", 2 / 3**0.5, 2),
        ("DENSE_UNIFORM_SQRT_FAN_IN", 2 / 18**0.5, 2 * (3 / 18) ** 0.5),
        ("KAIMING_NORMAL", 2 * (2 / 18) ** 0.5, None),
        ("KAIMING_UNIFORM", 2 * (2 / 18) ** 0.5, 2 * (6 / 18) ** 0.5),
        ("KAIMING_NORMAL_FAN_OUT", 2 * (2 / 9000) ** 0.5, None),
        ("CONSTANT", 0, 2),
    ],
)
def test_initial_weights(project, kind, std, bound):
    project.edit("net.pbtxt", "num_channels: 4", "num_channels: 1000")
    project.edit(
        "net.pbtxt",
        "kernel_size: 3",
        f"kernel_size: 3 block_backprop: true initialization: {kind} init_wt: 2 init_bias: 0.5",
    )
    project.train("--max-iter", 1)
    saved = read(project.newest())
    weights = saved["input:conv:weight"]
    assert weights.std() == pytest.approx(std, rel=0.02)
    assert weights.mean() == pytest.approx(0 if std else 2, abs=0.03 * std)
    assert abs(weights).max() == pytest.approx(bound, rel=0.01) if bound else abs(weights).max() > 3 * std
    assert (saved["input:conv:bias"] == 0.5).all()


def test_pretrained_edges_need_no_optimizer_state_and_may_be_renamed(project):
    with h5py.File("old.h5", "w") as file:
        file["a:b:weight"], file["a:b:bias"] = np.arange(72) / 100, np.zeros(4)
    settings = 'initialization: PRETRAINED pretrained_model: "old.h5" pretrained_edge_name: "a:b" block_backprop: true'
    project.edit("net.pbtxt", "kernel_size: 3", f"kernel_size: 3 {settings}")
    project.train()
    np.testing.assert_allclose(read(project.newest())["input:conv:weight"].ravel(), np.arange(72) / 100)


def test_a_checkpoint_of_format_1_opens_whole(project):
    """tests/formats/v1.h5 was written by this model at step 7. It must never be written again."""
    project.edit("net.pbtxt", "epsilon: 0.05 }", "optimizer_type: RMSPROP_SGD start_optimization_after: 99 }")
    project.edit("net.pbtxt", "final_momentum: 0.9", "start_optimization_after: 99")
    Path("runs").mkdir()
    shutil.copyfile(ROOT / "tests" / "formats" / "v1.h5", "runs/net_20200101000000.h5")
    expected = read(project.newest())
    assert expected["__format_version__"] == 1
    project.train("--resume", "--max-iter", 8)
    expected |= {name: 8 for name in expected if name.endswith(("_step", "__current_iter__"))}
    saved = {name: value for name, value in read(project.newest()).items() if not name.startswith(("__log", "__chunk"))}
    assert_same(
        without_record(saved), expected | {"__format_version__": checkpoint.FORMAT_VERSION, "__batch_size__": 8}
    )


def test_a_newer_or_mismatched_checkpoint_is_refused(project):
    project.train()
    project.newest(".pbtxt").unlink()
    with h5py.File(project.newest(), "a") as file:
        del file["__network__"]
    project.edit("net.pbtxt", "num_channels: 4", "num_channels: 5")
    assert re.search(
        r"'input:conv:weight' in .* \(18, 4\), but the model needs \(18, 5\)", project.train("--resume", status=1)
    )
    with h5py.File(project.newest(), "a") as file:
        file.attrs["__format_version__"] = checkpoint.FORMAT_VERSION + 1
    assert "upgrade" in project.train("--resume", status=1)
