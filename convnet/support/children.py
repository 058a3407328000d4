"""Prepares the environment of the Python subprocesses that this package starts."""

import os
import sys


def import_path() -> dict[str, str]:
    """Returns the PYTHONPATH that lets a subprocess, started with -P, import the same modules as this process."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
