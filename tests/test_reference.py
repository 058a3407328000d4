"""The generated reference pages are current, and the references leave out no flag, public name or operator."""

import argparse
import os
import re
import subprocess
import sys

import pytest
from installed import ROOT

import cudamat
from convnet.cli.dispatch import COMMANDS, TOOLS, parser_for
from convnet.formats.onnx.operators.table import OPERATORS

REFERENCE = ROOT / "docs" / "reference"
# These are listed before any test runs, because `init` and `init_random` add attributes to the class.
MATRIX_NAMES = {name for name in dir(cudamat.CUDAMatrix) if name[0] != "_"}


def test_the_generated_pages_are_current(tmp_path):
    pytest.importorskip("grpc_tools")
    command = [sys.executable, ROOT / "scripts" / "build_reference.py", "--output", tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "37"}, check=True)
    is_current = {page.name: page.read_text() == (REFERENCE / page.name).read_text() for page in tmp_path.iterdir()}
    assert is_current and all(is_current.values()), f"run scripts/build_reference.py: {is_current}"


def test_every_flag_that_help_prints_is_in_the_reference():
    documented = set(re.findall(r"^\| `(--[\w-]+)", (REFERENCE / "commands.md").read_text(), re.M))
    for command in COMMANDS | TOOLS:
        parser = parser_for(command, command)
        parser.formatter_class = argparse.RawTextHelpFormatter
        assert set(re.findall(r"^  (--[\w-]+)", parser.format_help(), re.M)) - {"--help"} <= documented


def test_every_public_name_of_cudamat_is_in_the_reference():
    modules = cudamat, cudamat.learn, cudamat.cudamat_conv, cudamat.cudamat_conv_gemm, cudamat.gpu_lock2
    page = (REFERENCE / "cudamat.md").read_text()
    assert {f"{module.__name__}.{name}" for module in modules for name in module.__all__} <= set(page.split("`"))
    assert set(re.findall(r"\*\*`(\w+)", page)) >= MATRIX_NAMES


def test_every_supported_onnx_operator_is_listed():
    listed = re.findall(r"\w+", " ".join(re.findall(r"^\|([^|]*)", (REFERENCE / "onnx.md").read_text(), re.M)))
    assert not {name for name in OPERATORS if not name.startswith("fused.")} - set(listed)
