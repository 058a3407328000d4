"""Whatever stops a run, it resumes to the end that it would have had."""

import contextlib
import itertools
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from project import IMAGES, ROWS, assert_same, read, without_record

from convnet.data.device import feed
from convnet.formats import checkpoint
from convnet.formats.runs import files as runs
from convnet.support import atomic
from convnet.training.trainer import Trainer

ROOT = Path(__file__).resolve().parents[2]
KILLS = int(os.environ.get("CONVNET_TEST_KILLS", "2"))
STATEFUL = (
    "validate_after: 2 reduce_lr_factor: 0.5 reduce_lr_num_steps: 2 reduce_lr_max: 3 reduce_lr_threshold: 9 "
    "polyak_after: 2 polyak_queue_size: 3"
)


@pytest.fixture
def project(project):
    """Returns a project with every kind of state that a run has."""
    project.edit("net.pbtxt", "validate_after: 5", STATEFUL)
    project.edit("net.pbtxt", "RECTIFIED_LINEAR", "RECTIFIED_LINEAR batch_normalize: true")
    project.edit("net.pbtxt", "SOFTMAX", "SOFTMAX performance_metric: CROSS_ENTROPY_MULTINOMIAL")
    project.edit("net.pbtxt", "epsilon: 0.05 }", "epsilon: 0.05 optimizer_type: RMSPROP_SGD rms_prop_factor: 0.9 }")
    project.edit("train.pbtxt", '"images"', '"images" can_flip: true can_translate: true crop_padding: 1')
    project.edit("train.pbtxt", "batch_size", "randomize_cpu: true chunk_size: 20 batch_size")
    return project


def outcome(project):
    """Returns the last checkpoint and average, and the logs' metrics. Of two lines for one step, the later counts."""
    result = read(project.newest()) | {f"mean {k}": v for k, v in read(project.newest(".h5polyak")).items()}
    for kind in ("train", "valid"):
        lines = [line for path in sorted(Path("runs").glob(f"*_{kind}.log")) for line in path.read_text().splitlines()]
        result |= {f"{kind} {line.split()[0]}": float(line.split()[-1]) for line in lines}
    return result


def unbroken(project, *flags, device="cpu"):
    project.train("--deterministic", *flags, device=device)
    result = outcome(project)
    shutil.rmtree("runs")
    return result


def call_before(monkeypatch, owner, name, turn, action):
    """Makes `action` come before that call of the function, counted from 1."""
    function, calls = getattr(owner, name), []

    def wrapper(*arguments, **options):
        calls.append(None)
        if len(calls) == turn:
            action()
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)


def with_views(project, monkeypatch):
    project.edit("train.pbtxt", "batch_size", "multiplicity: 3 batch_size")


def with_color_noise(project, monkeypatch):
    project.store(pixel_mean=np.zeros((1, 2)), pixel_std=np.ones((1, 2)), S=np.ones((1, 2)), U=np.eye(2))
    noise = 'pixelwise_normalize: true mean_file: "data.h5" num_colors: 2 pca_noise_stddev: 0.3'
    project.edit("train.pbtxt", "can_flip", f"{noise} can_flip")


def with_gaussian_dropout(project, monkeypatch):
    project.edit("net.pbtxt", "dropprob: 0.1", "dropprob: 0.1 gaussian_dropout: true")


def with_lbfgs(project, monkeypatch):
    project.edit("net.pbtxt", "edge_type: FC", "weight_optimizer { optimizer_type: LBFGS lbfgs_memory: 3 }")


def with_jittered_images(project, monkeypatch):
    for row, pixels in enumerate(np.random.default_rng(1).integers(256, size=(ROWS, 12, 11, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"{row}.png")
    Path("images.txt").write_text("".join(f"{row}.png\n" for row in range(ROWS)))
    project.edit("net.pbtxt", "num_channels: 2", "num_channels: 3")
    stream = 'file_pattern: "images.txt" data_type: IMAGE_RAW raw_image_size: 8 image_size_y: 6 image_size_x: 5'
    jitter = "jitter_raw_image: true random_rotate_max_angle: 20 min_scale: 1.5"
    project.edit("train.pbtxt", 'file_pattern: "data.h5" dataset_name: "images"', f"{stream} {jitter}")
    project.edit("valid.pbtxt", IMAGES, f'data_config {{ layer_name: "input" {stream} }}\n')


def with_accumulated_images(project, monkeypatch):
    with_jittered_images(project, monkeypatch)
    project.edit("net.pbtxt", "seed: 3", "seed: 3 accumulate_steps: 2")
    project.edit("train.pbtxt", "batch_size: 8", "batch_size: 3")


def streamed(project, monkeypatch):
    monkeypatch.setattr(feed, "MAX_RESIDENT_FRACTION", 0)


def resident(project, monkeypatch):
    pass


@pytest.mark.parametrize(
    "vary",
    [
        resident,
        streamed,
        with_views,
        with_color_noise,
        with_gaussian_dropout,
        with_lbfgs,
        with_jittered_images,
        with_accumulated_images,
    ],
)
def test_20_steps_equal_7_and_13(project, device_name, monkeypatch, vary):
    vary(project, monkeypatch)
    straight = unbroken(project, device=device_name)
    assert straight["__lr_reduce_counter__"] == 2
    assert {"__polyak_2__input:conv:bias", "conv:running_mean", "train 10", "valid 8"} < straight.keys()
    project.train("--deterministic", "--max-iter", 7, device=device_name)
    assert "warning" not in project.train("--deterministic", "--resume", device=device_name)
    assert_same(outcome(project), straight)


def test_the_order_outlasts_a_change_of_free_memory(project, monkeypatch):
    with monkeypatch.context() as short_of_memory:
        streamed(project, short_of_memory)
        straight = unbroken(project)
        project.train("--max-iter", 7)
    project.train("--resume")
    assert_same(outcome(project), straight)


def test_the_only_line_of_a_log_covers_the_whole_run(project):
    project.edit("net.pbtxt", "print_after: 5", "")
    straight = unbroken(project)
    project.train("--max-iter", 7)
    project.train("--resume")
    assert outcome(project)["train 20"] == straight["train 20"]


def test_a_resume_with_another_batch_size_restarts_its_sums(project):
    project.train("--max-iter", 7)
    assert "step 10  train" in project.train("--resume", "--batch-size", 4)


@pytest.mark.parametrize(
    ("owner", "name", "turn", "saved"),
    [
        (Trainer, "__init__", 1, None),
        (runs, "RunFiles", 1, 0),
        (Trainer, "train", 1, 1),
        (Trainer, "validate", 4, 8),
        (Trainer, "validate", 10, 20),
        (checkpoint, "save", 2, 6),
    ],
)
def test_two_signals_at_any_moment_lose_nothing(project, no_autosave, monkeypatch, owner, name, turn, saved):
    def signal_twice():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)

    project.edit("net.pbtxt", "seed: 3", "seed: 3 save_after: 6")
    straight = unbroken(project)
    call_before(monkeypatch, owner, name, turn, signal_twice)
    assert "Stopped" in project.train(status=128 + signal.SIGTERM)
    if saved is None:
        assert not Path("runs").exists()
    else:
        state = read(project.newest())
        assert (state["__current_iter__"], "__owes_validation__" in state) == (saved, name == "validate")
    project.train("--resume")
    assert_same(outcome(project), straight)


def test_a_run_resumes_after_every_kill(project, device_name):
    """Every other kill waits for a save. CONVNET_TEST_KILLS gives their number."""
    project.edit("net.pbtxt", "seed: 3", "seed: 3 save_after: 3")
    arguments = ["net.pbtxt", "train.pbtxt", "valid.pbtxt", "--resume", "--deterministic", "--device", device_name]
    rng, hits = np.random.default_rng(5), 0
    for kill in range(KILLS):
        command = [sys.executable, ROOT / "run_convnet.py", *arguments, "--max-iter", str(1000 * KILLS)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            try:
                for line in itertools.islice(process.stdout, rng.integers(1, 40)):
                    assert not line.startswith(("warning", "error", "Traceback")), line
                time.sleep(rng.uniform(0, 0.05))
                while kill % 2 == 0 and process.poll() is None and not any(Path("runs").glob("*.h5*.partial")):
                    time.sleep(0.001)
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        hits += any(Path("runs").glob("*.h5*.partial"))
    logged = [int(line.split()[0]) for log in Path("runs").glob("*.log") for line in log.read_text().splitlines()]
    end = max(logged, default=0) + 10
    assert "warning" not in project.train("--resume", "--deterministic", "--max-iter", end, device=device_name)
    assert not list(Path("runs").glob("*.partial"))
    broken = outcome(project)
    shutil.rmtree("runs")
    assert_same(broken, unbroken(project, "--max-iter", end, device=device_name))
    print(f"{hits} of {KILLS} kills fell inside a save, in {end} steps.")


def test_the_whole_state_of_format_1_resumes(project):
    """tests/formats/v1_whole_state.h5 is this model's, stopped in step 8's validation. Never write it again."""
    with_lbfgs(project, None)
    stored = ROOT / "tests" / "formats" / "v1_whole_state.h5"
    Path("runs").mkdir()
    shutil.copyfile(stored, "runs/net_20200101000000.h5")
    with pytest.MonkeyPatch.context() as patch:
        call_before(patch, Trainer, "validate", 1, lambda: signal.raise_signal(signal.SIGTERM))
        assert "warning" not in project.train("--resume", status=128 + signal.SIGTERM)
    expected = read(stored)
    assert {"__owes_validation__", "__log_sums__", "__chunk_size__", "pool:output:weight_lbfgs_count"} < {*expected}
    assert project.newest().name != "net_20200101000000.h5"
    expected |= {"__format_version__": checkpoint.FORMAT_VERSION, "__batch_size__": 8}
    assert_same(without_record(read(project.newest())), expected)


def test_only_an_abandoned_partial_file_is_removed(project):
    Path("runs").mkdir()
    abandoned, foreign = Path("runs/net_20200101000000.h5.0123abcd.partial"), Path("runs/net_notes.partial")
    abandoned.write_text("half")
    foreign.write_text("someone's")
    with atomic.replacing(Path("runs/net_20200101000001.h5polyak")) as (file,):
        file.write(b"being written")
        project.train()
    assert Path("runs/net_20200101000001.h5polyak").read_bytes() == b"being written"
    assert list(Path("runs").glob("*.partial")) == [foreign]


def test_the_file_is_synced_before_its_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    with atomic.replacing(path) as (file,):
        file.write(b"whole")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_run_that_starts_during_another_harms_neither(project, monkeypatch):
    straight = unbroken(project)
    call_before(monkeypatch, checkpoint, "_write_with_checksums", 3, project.train)
    project.train()
    first, second = sorted(Path("runs").glob("*.h5"))
    assert_same(read(first), read(second))
    assert_same(outcome(project), straight)
    assert [len(np.loadtxt(log)) for log in Path("runs").glob("*_train.log")] == [4, 4]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(project):
    straight = unbroken(project)
    for end in (7, 11, 13):
        project.train("--resume", "--max-iter", end)
    _, middle, last = sorted(Path("runs").glob("*.h5"))
    last.write_bytes(last.read_bytes()[:5000])
    values = read(middle)["input:conv:weight"].tobytes()
    middle.write_bytes(middle.read_bytes().replace(values, values[4:] + values[:4]))
    printed = project.train("--resume")
    assert re.search(f"(?s)from step 7 .*warning: {last} .*warning: 'input:conv:weight' in {middle} ", printed)
    assert_same(outcome(project), straight)
    assert project.newest(".pbtxt").read_text().count("timestamp") == 2


def test_another_run_does_not_stand_in_for_a_damaged_one(project):
    project.train("--max-iter", 3)
    project.train("--max-iter", 5)
    project.newest().write_bytes(b"")
    assert "to resume an older run, move this one away" in project.train("--resume", status=1)


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("error")  # An error that h5py swallows becomes a warning.
def test_a_full_disk_at_any_byte_harms_no_checkpoint(project):
    straight = unbroken(project)
    project.train("--max-iter", 7)
    kept, before, failed = project.newest(), project.newest().read_bytes(), set()
    average = project.newest(".h5polyak").stat().st_size
    for size in (0, 500, 3000, average // 2, average + 500):
        with files_limited_to(size):
            printed = project.train("--resume", status=1)
        failed.add(re.search(r"error: .*cannot write runs/net_\d+(\S+): File too large", printed)[1])
        assert size < 3000 or f"{kept} keeps step 7" in printed
        assert (project.newest(), kept.read_bytes()) == (kept, before)
        assert not list(Path("runs").glob("*.partial"))
    assert failed == {".pbtxt", ".h5"}
    project.train("--resume")
    assert_same(outcome(project), straight)


def test_a_failed_average_does_not_cost_the_checkpoint(project, no_autosave, monkeypatch):
    def fail():
        raise OSError(28, "No space left on device")

    call_before(monkeypatch, checkpoint, "_write_with_checksums", 3, fail)
    assert re.search(r"cannot write \S+h5polyak: No space .* keeps step 20", project.train(status=1))


def test_a_log_that_cannot_grow_keeps_whole_lines_and_the_run(project, no_autosave, monkeypatch):
    straight, append = unbroken(project), runs._append

    def append_to_a_full_disk(path, text):
        with files_limited_to(path.stat().st_size + 3) if text.startswith("8 ") else contextlib.nullcontext():
            append(path, text)

    with monkeypatch.context() as full:
        full.setattr(runs, "_append", append_to_a_full_disk)
        assert re.search(r"cannot write \S+_valid.log: File too large. .* keeps step 8", project.train(status=1))
    assert np.loadtxt(project.newest("_valid.log"))[:, 0].tolist() == [2, 4, 6]
    project.train("--resume")
    assert_same(outcome(project), straight)


def overflow_at(project, step):
    """That step's update leaves weights that are finite, and make the next forward pass overflow."""
    project.edit("net.pbtxt", "batch_normalize: true", "")
    project.edit("net.pbtxt", "epsilon: 0.05 f", f"epsilon: 1e30 start_optimization_after: {step - 1} f")
    project.edit("net.pbtxt", "polyak_after: 2 polyak_queue_size: 3", "")


@pytest.mark.parametrize("first_leg", [0, 6])
def test_a_loss_that_turns_nan_names_its_step_and_the_last_good_checkpoint(
    project, no_autosave, device_name, first_leg
):
    overflow_at(project, 8)
    project.edit("net.pbtxt", STATEFUL.partition(" polyak")[0], "save_after: 6")
    if first_leg:
        project.train("--max-iter", first_leg, device=device_name)
    printed = project.train("--resume", device=device_name, status=1)
    assert re.search(f"stopped being finite at step 9; .* {project.newest()} keeps step 6", printed)
    assert read(project.newest())["__current_iter__"] == 6


def test_weights_that_fail_validation_replace_no_checkpoint(project, eager_autosave, device_name):
    overflow_at(project, 8)
    assert re.search("in the validation at step 8; .* keeps step 6", project.train(device=device_name, status=1))
    assert read(project.newest())["__current_iter__"] == 6


@pytest.mark.parametrize(
    ("folder", "absolute"), [("runs", False), (".", False), ("../all runs/é", False), ("runs", True)]
)
def test_a_saved_model_works_from_anywhere_after_its_project_moves(project, monkeypatch, tmp_path, folder, absolute):
    straight = unbroken(project)
    for name in ("old/work", "elsewhere"):
        Path(name).mkdir(parents=True)
    for name in ("net.pbtxt", "train.pbtxt", "valid.pbtxt", "data.h5"):
        shutil.move(name, "old/work")
    Path("elsewhere/data.h5").write_text("another project's")
    monkeypatch.chdir("old/work")
    project.edit("net.pbtxt", '"runs"', f'"{Path(folder).absolute() if absolute else folder}"')
    project.train("--max-iter", 7)
    monkeypatch.chdir(tmp_path / "elsewhere")
    for end, before, after in ((11, "old", "new"), (20, "new", "newer")):
        shutil.move(tmp_path / before, tmp_path / after)
        moved = Path("..", after, "work", folder)
        project.run("train", max(moved.glob("net_*.pbtxt")), "--max-iter", end)
    saved = read(max(moved.glob("net_*.h5")))
    assert_same(saved, {name: straight[name] for name in saved})
    assert os.listdir() == ["data.h5"]
