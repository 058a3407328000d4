"""Provides what is needed to start Python subprocesses: their import path, and the cores that they can share."""

import os
import sys


def import_path() -> dict[str, str]:
    """Returns the PYTHONPATH that lets a subprocess, started with -P, import the same modules as this process."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def allowed_cores() -> set[int]:
    """Returns the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
