"""Whatever happens to one rank, the job ends, says why once, and keeps a whole checkpoint."""

import contextlib
import importlib.util
import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from jobs import LONGEST, RANK, assert_alike, on_both_transports, take_run, under_mpi
from project import IMAGES, LABELS, ROWS, read

from convnet.cli import main
from convnet.formats import checkpoint
from convnet.parallel import supervising

FILES = "net.pbtxt", "train.pbtxt", "valid.pbtxt"


def before(function, action, rank=1, turn=1):
    """Returns code that makes one rank do `action` before that call of a function of convnet's."""
    owner, name = f"convnet.{function}".rsplit(".", 1)
    return f"""
import itertools, os, pkgutil, signal
from convnet import ConvnetError
from cudamat.runtime.errors import DeviceError
owner, turns = pkgutil.resolve_name("{owner}"), itertools.count(1)
def wrapper(*arguments, function=owner.{name}, **options):
    if rank == {rank} and next(turns) == {turn}:
        {action}
    return function(*arguments, **options)
owner.{name} = wrapper
"""


def others_work_here():
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if link.parent.name != str(os.getpid()) and link.samefile("."):
                return True
    return False


def saved_step(project):
    return checkpoint.position_in(project.newest()).iteration


@pytest.mark.parametrize("victim", [0, 1])
@on_both_transports
def test_a_killed_rank_ends_the_job_within_30_seconds(project, jobs, device_name, victim):
    project.edit("net.pbtxt", "print_after: 5 validate_after: 5", "print_after: 100000 save_after: 3")
    first = RANK.format("import os; open(f'rank {rank}', 'w').write(str(os.getpid()))")
    device = "cuda:0" if device_name == "cuda" else "cpu"
    job = jobs.start(2, "-c", first, "train", *FILES, "--max-iter", 10**9, "--device", device)
    began = time.monotonic()
    while not any(Path("runs").glob("net_*.h5")):
        assert job.poll() is None and time.monotonic() - began < LONGEST
        time.sleep(0.01)
    os.kill(int(Path(f"rank {victim}").read_text()), signal.SIGKILL)
    printed = job.communicate(timeout=30)[0]
    assert job.returncode
    assert re.findall(r"rank (\d) (?:\(.*\) died|died of signal 9)", printed) == [str(victim)], printed
    assert not jobs.mpiexec or printed.count("run the same command again with --resume") == 1
    flags = "--batch-size", 16, "--max-iter", saved_step(project) + 2
    assert "Resuming from" in project.train("--resume", *flags, device=device_name)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("train", *FILES), "again with --resume."),
        (("extract", "net.pbtxt", "--feature-config", "features.pbtxt", "--random-weights"), "again."),
    ],
)
def test_devices_says_how_to_resume_after_a_death(project, monkeypatch, capsys, words, advice):
    def run_ranks(count, command, how_to_resume, real=supervising.run_ranks):
        return real(count, [sys.executable, "-c", "import os; os.abort()"], how_to_resume)

    monkeypatch.setattr(supervising, "run_ranks", run_ranks)
    assert main([*words, "--devices", "cpu,cpu"]) == 1
    assert re.search(rf"rank \d died of signal 6 .* run the same command {advice}$", capsys.readouterr().err)


@pytest.mark.parametrize("function", ["training.trainer.Trainer.train", "training.validation.Validation._totals_over"])
def test_a_signal_to_one_rank_stops_all_and_loses_nothing(project, jobs, function):
    printed = jobs.train(2, first=before(function, "signal.raise_signal(signal.SIGTERM)", turn=3), fails=True)
    assert printed.count("Stopped early") == 1 and 0 < saved_step(project) < 20
    project.train("--resume", "--batch-size", 16)
    resumed = take_run(project)
    project.train("--batch-size", 16)
    assert_alike(take_run(project), resumed)


@pytest.mark.parametrize("cause", ["SIGHUP", "SIGINT", "a closed output"])
def test_a_job_that_devices_started_saves_as_one_process_does(project, jobs, cause):
    job = jobs.start(None, "-m", "convnet", "train", *FILES, "--max-iter", 10**9, "--devices", "cpu,cpu")
    assert any(line.startswith("step") for line in job.stdout)
    if cause in signal.Signals.__members__:
        job.send_signal(signal.Signals[cause])
        assert job.stdout.read().count("Stopped early") == 1
    job.stdout.close()
    assert job.wait(LONGEST) == (128 + signal.Signals[cause] if cause.startswith("SIG") else 1)
    assert saved_step(project) >= 5


def test_killing_the_command_kills_its_ranks(project, jobs):
    job = jobs.start(None, "-m", "convnet", "train", *FILES, "--max-iter", 10**9, "--devices", "cpu,cpu")
    assert any(line.startswith("step") for line in job.stdout)
    assert others_work_here()
    job.kill()
    began = time.monotonic()
    while others_work_here():
        assert time.monotonic() - began < 30
        time.sleep(0.05)


@pytest.mark.parametrize("turn", [3, 7])
def test_a_signal_during_a_collective_ends_an_extraction(project, jobs, turn):
    first = before("parallel.shared_stderr.SharedStderr.take", "signal.raise_signal(signal.SIGTERM)", turn=turn)
    files = os.listdir()
    words = "extract", "net.pbtxt", "--feature-config", "features.pbtxt", "--random-weights"
    printed = jobs.run(2, *words, first=first, fails=True)
    assert "ends the job" not in printed and "error" not in printed
    assert set(os.listdir()) == {*files, *["features.h5.partial"] * ("to resume" in printed)}


@on_both_transports
def test_a_signal_before_the_first_step(project, jobs):
    first = before("training.trainer.Trainer.record", "signal.raise_signal(signal.SIGINT)")
    assert jobs.train(3, first=first, fails=True).count("Stopped before the first step.") == 1
    assert not Path("runs").exists()


def test_a_bad_row_that_only_one_rank_reads_is_named_and_the_run_is_saved(project, jobs):
    project.images[29, 4] = np.nan
    project.store(images=project.images)
    Path("train.pbtxt").write_text(IMAGES + LABELS + "batch_size: 4 chunk_size: 8")
    first = "from convnet.data.device import chunking; chunking.ALWAYS_HELD_ON_CPU = 0"
    printed = jobs.run(2, "train", *FILES[:2], first=first, fails=True)
    assert printed.count("error:") == 1 and re.search(r"error: row 29 .* keeps step 3\.", printed)
    assert saved_step(project) == 3


def test_a_loss_that_diverges_in_one_rank_stops_all(project, jobs):
    project.edit("net.pbtxt", "print_after: 5", "save_after: 1")
    project.store(images=np.where(np.arange(ROWS)[:, None] == 29, np.float32(3e38), project.images))
    Path("train.pbtxt").write_text(IMAGES + LABELS + "batch_size: 4")
    printed = jobs.run(2, "train", *FILES[:2], fails=True)
    assert printed.count("error:") == 1 and "finite" in printed
    assert saved_step(project) >= 3 and all(np.isfinite(value).all() for value in read(project.newest()).values())


@on_both_transports
def test_a_save_that_fails_ends_all_ranks(project, jobs):
    project.edit("net.pbtxt", "print_after: 5 validate_after: 5", "save_after: 4")
    printed = jobs.train(
        2, first=before("formats.checkpoint.save", "raise ConvnetError('Full.')", 0, turn=2), fails=True
    )
    assert printed.count("error: Full.") == 1 and "ends the job" not in printed and saved_step(project) == 8


@on_both_transports
def test_a_device_that_fails_within_a_step_ends_the_job(project, jobs):
    transport = "mpi.MpiTransport" if jobs.mpiexec else "local.LocalTransport"
    first = before(f"parallel.{transport}.average", "raise DeviceError('It fell off the bus.')", turn=6)
    printed = jobs.train(2, first=first, fails=True)
    assert printed.count("error: It fell off the bus.") == printed.count("Rank 1 ends the job.") == 1
    assert "died" not in printed


@on_both_transports
def test_a_bug_in_one_rank_ends_the_job(project, jobs):
    first = RANK.format(before("training.trainer.Trainer.train", "1 / 0"))
    assert "ZeroDivisionError" in jobs.python(2, "-c", first, "train", *FILES, fails=True)


def test_a_damaged_checkpoint_gives_way_to_the_one_before_in_all_ranks(project, jobs):
    project.train("--max-iter", 5, "--batch-size", 16)
    project.train("--max-iter", 10, "--batch-size", 16, "--resume")
    os.truncate(project.newest(), 1000)
    printed = jobs.train(2, "--resume")
    assert printed.count("Going back to the checkpoint before it") == printed.count("Resuming from step 5") == 1


@pytest.mark.parametrize(
    ("first", "flags", "problem"),
    [
        ("", ["--batch-size", 22], "batch_size is 22 on each of 2 ranks, but the data has only 43 rows"),
        ("sys.argv += ['--max-iter', str(5 + rank)]", [], "ranks 0 and 1 differ in the model"),
        ("sys.argv[-1] = ['cpu', 'cuda:999'][rank]", [], "Cannot use cuda:999"),
        ("import os; os.mkdir(str(rank)); rank and os.chdir('1')", [], "cannot read net.pbtxt"),
    ],
)
def test_mistakes_are_reported_once(project, jobs, first, flags, problem):
    printed = jobs.train(2, *flags, first=first, fails=True)
    assert printed.count("error:") == printed.count(problem) == 1 and not Path("runs").exists()
    assert "ends the job" not in printed


@under_mpi
def test_a_launcher_of_another_mpi_is_refused(project, jobs):
    jobs.environment["MV2_COMM_WORLD_SIZE"] = "2"
    assert "belong to different MPIs" in jobs.run(None, "train", *FILES, fails=True)


@under_mpi
def test_ranks_run_on_their_own_if_told_to(project, jobs):
    jobs.environment["CONVNET_MPI"] = "off"
    assert jobs.train(2).count("Saved step 20") == len(list(Path("runs").glob("*.h5"))) == 2


def test_without_mpi4py(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "convnet.parallel.mpi", None)
    assert main(["train", *FILES, "--devices", "cpu"]) == 0
    assert "leave out one" in project.train("--devices", "cpu,cpu", status=1)
    with monkeypatch.context() as slurm:
        slurm.setenv("PMIX_RANK", "0")
        slurm.setenv("SLURM_STEP_NUM_TASKS", "1")
        assert "Saved step 20" in project.train()
    monkeypatch.setenv("PMI_SIZE", "1")
    assert "Saved step 20" in project.train()
    monkeypatch.setenv("PMI_SIZE", "2")
    if importlib.util.find_spec("mpi4py"):
        assert re.search(r"mpi4py cannot be loaded .*LD_LIBRARY_PATH", project.train(status=1))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert re.search(r"mpi4py cannot be loaded .*\[mpi\]", project.train(status=1))
    flags = "--board=01", "--model=net.pbtxt", "--train=train.pbtxt"
    assert "does the work of the 2 boards" in project.run("train_convnet_data_parallel", *flags)
