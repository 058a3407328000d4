"""Runs benchmarks/cpu_inference.py on small networks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def test_both_sides_are_timed_and_agree():
    pytest.importorskip("onnxruntime", reason="needs onnxruntime: the benchmarks extra")
    script, model = ROOT / "benchmarks" / "cpu_inference.py", ROOT / "examples" / "cifar10" / "resnet20.pbtxt"
    workload = "timm:mobilenetv3_small_100:infer:1"
    flags = ["--threads=2", "--batch-size=3", "--rounds=1", "--seconds=0"]
    process = subprocess.run([sys.executable, script, model, workload, *flags], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    *lines, summary = map(json.loads, process.stdout.splitlines())
    assert [line["model"] for line in lines] == [str(model)] * 2 + [workload] * 2
    for start, speed in (lines[:2], lines[2:]):
        assert (speed["threads"], speed["batch_size"]) == (2, 3)
        assert min(start["one_photo_s"], speed["ms"], speed["onnxruntime_ms"]) > 0
        assert speed["error"] < 1e-4
    first, second = lines[1]["ratio"], lines[3]["ratio"]
    mean = pytest.approx((first * second) ** 0.5, abs=0.01)
    assert summary == {"threads": 2, "geometric_mean": mean, "minimum": min(first, second)}
