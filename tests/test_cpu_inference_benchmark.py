"""Runs benchmarks/cpu_inference.py on a small network."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def test_both_sides_are_timed_and_agree():
    pytest.importorskip("onnxruntime", reason="needs onnxruntime: the benchmarks extra")
    script, model = ROOT / "benchmarks" / "cpu_inference.py", ROOT / "examples" / "cifar10" / "resnet20.pbtxt"
    flags = ["--threads=2", "--batch-size=3", "--rounds=1", "--seconds=0"]
    process = subprocess.run([sys.executable, script, model, *flags], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    start, speed = map(json.loads, process.stdout.splitlines())
    assert (speed["threads"], speed["batch_size"]) == (2, 3)
    assert min(start["one_photo_s"], speed["ms"], speed["onnxruntime_ms"]) > 0
    assert speed["error"] < 1e-4
