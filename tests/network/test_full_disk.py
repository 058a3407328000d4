"""A full disk gives a message and harms nothing, and the next run removes what a killed one left."""

import errno
import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from writers import NAMES, Writers

from convnet.support import atomic

# It runs in a process of its own, because the fault that it looks for is a crash.
SWEEP = """
import contextlib, io, json, resource, sys
from pathlib import Path
from convnet.cli import main

def run(words, limit):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
        status = main(words)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    return status, errors.getvalue()

hard, steps = resource.getrlimit(resource.RLIMIT_FSIZE)[1], int(sys.argv[2])
for words, output in json.loads(sys.argv[1]):
    assert run([*words, "--overwrite"], hard)[0] == 0, words
    before = Path(output).read_bytes()
    for limit in range(0, len(before) * 99 // 100, len(before) // steps + 1):
        status, errors = run(words, limit)
        assert status == 1 and "error: cannot write" in errors and "File too large" in errors, (words, limit, errors)
        left = list(Path().rglob("*.partial"))  # Only an extraction's saved work may stay.
        assert "Traceback" not in errors and left == [Path(f"{output}.partial")] * ("to resume" in errors), errors
        assert Path(output).read_bytes() == before, (words, limit)
    if left:
        status, errors = run(words, hard)
        assert status == 0 and "Resuming" in errors and Path(output).read_bytes() == before, (words, errors)
"""


@pytest.fixture
def writers(project, monkeypatch):
    monkeypatch.setenv("CUDAMAT_DEVICE", "cpu")
    return Writers(project)


def test_the_disk_fills_at_any_point_of_any_output(writers):
    commands = json.dumps([writers.command(name) for name in NAMES], default=str)
    done = subprocess.run([sys.executable, "-c", SWEEP, commands, "6"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_standard_output_on_a_full_disk(writers):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "convnet", *writers.command("export")[0]]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].endswith("No space left on device")
    assert "Exception" not in done.stderr


@pytest.mark.parametrize("name", ["extract HDF5", "extract .npy", "export", "compute_mean", "show_plots"])
def test_a_killed_runs_partial_file_is_removed(writers, name):
    words, output = writers.command(name)
    abandoned, foreign = Path(f"{output}.0123abcd.partial"), Path(f"{output}.zip.0123abcd.partial")
    for path in (abandoned, foreign):
        path.write_text("half")
    writers.run(*words)
    assert list(Path().rglob("*.partial")) == [foreign]


def test_partial_files_of_other_layers_are_removed(writers):
    Path("out.conv.npy.0123abcd.partial").write_text("half")
    writers.extract("out.npy")
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_running_writer_keeps_its_partial_file(tmp_path, monkeypatch, has_locks):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    path, old = tmp_path / "out", tmp_path / "out.0123abcd.partial"
    old.touch()
    os.utime(old, (0, 0))
    with atomic.replacing(path) as (first,):
        first.write(b"first")
        with atomic.replacing(path) as (second,):
            second.write(b"second")
    assert path.read_bytes() == b"first" and os.listdir(tmp_path) == ["out"]
