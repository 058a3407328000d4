"""Runs the fuzzer. CONVNET_FUZZ_CASES=20000 runs more cases. A failure's files stay in pytest's temporary folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

CASES = int(os.environ.get("CONVNET_FUZZ_CASES", 100))
fuzz = pytest.importorskip("fuzz", reason="needs onnx, and the resource limits of Unix")


@pytest.mark.parametrize("name", [*fuzz.PROJECTS, "net.onnx", "net.cfg"])
def test_the_seed_projects_work_before_they_are_damaged(tmp_path, monkeypatch, rng, name):
    if name == "video":
        pytest.importorskip("av", reason="needs the extra `video`")
    fuzz.write_files(tmp_path, rng)
    monkeypatch.chdir(tmp_path)
    for file, text in fuzz.PROJECTS.get(name, {}).items():
        Path(file).write_text(text)
    model, commands = ("net.pbtxt", ["train", "extract"]) if name in fuzz.PROJECTS else (name, ["photos", "import"])
    for command in commands:
        assert fuzz.main(fuzz.COMMANDS[command].format(model).split()) == 0


def test_damaged_files_give_a_result_or_one_clear_error(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # Threads use address space.
    command = [sys.executable, fuzz.__file__, tmp_path, "0", str(CASES)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    ran, refused = map(int, re.match(r"(\d+) ran, (\d+) refused", result.stdout).groups())
    assert min(ran, refused) > CASES // 5
