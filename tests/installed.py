"""Runs the commands that pyproject.toml installs, without needing an install."""

import pkgutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


def run_script(name, *arguments):
    """Returns its exit status."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        return pkgutil.resolve_name(SCRIPTS[name])()
