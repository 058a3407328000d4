"""Runs the device's JPEG decoder on damaged files, in a host build with AddressSanitizer and UBSan."""

import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from jpeg_kit import mutated_files

ROOT = Path(__file__).resolve().parents[2]
FILES = 100_000
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def test_damaged_files_cause_no_fault_hang_or_race():
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    trial = subprocess.run([compiler, *SANITIZERS, "-xc++", "-", "-o", "empty"], input=b"int main() {}")
    if trial.returncode or subprocess.run("./empty").returncode:
        pytest.skip("needs a compiler and a system that run AddressSanitizer")
    folders = [f"-I{ROOT / folder}" for folder in ("cudamat/kernels", "convnet/data/images/device_jpeg")]
    source = Path(__file__).with_name("jpeg_sanitized.cpp")
    subprocess.run([compiler, "-std=c++17", "-O1", *SANITIZERS, *folders, source, "-o", "decode"], check=True)
    files = b"".join(struct.pack("I", len(file)) + file for file in mutated_files(0, FILES))
    done = subprocess.run("./decode", input=files, capture_output=True, timeout=1200)
    assert done.returncode == 0, done.stderr.decode()
    read, prepared, decoded = map(int, done.stdout.split())
    # Many files get past the parser and then fail on the device, and many are decoded to the end.
    assert read == FILES and prepared - decoded > FILES / 10 and decoded > FILES / 10
