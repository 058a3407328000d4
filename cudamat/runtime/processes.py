"""Provides what is needed to start Python subprocesses: their import path, and the cores that they can share."""

import math
import os
import sys
from pathlib import Path

PF_FORKNOEXEC = 0x40  # One of Linux's process flags.
_IMPORTING_PID = os.getpid()


def import_path() -> dict[str, str]:
    """Returns the PYTHONPATH that lets a subprocess, started with -P, import the same modules as this process."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def allowed_cores() -> set[int]:
    """Returns the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cores() -> int:
    """Returns the number of allowed cores, up to a container's quota."""
    cores = len(allowed_cores())
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


def is_forked() -> bool:
    """Returns whether this process is a fork that has not called exec, even if it imported us after the fork."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        flags = 0
    return os.getpid() != _IMPORTING_PID or bool(flags & PF_FORKNOEXEC)
