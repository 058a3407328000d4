"""Stands between a terminal and MPI's launcher, which may kill its ranks unsaved on a signal or a closed output."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from convnet.stopping import StopSignals

PR_SET_PDEATHSIG = 1
LOOK_SECONDS = 0.05
ROLL = "_CONVNET_ROLL"  # names a folder with an empty file for each rank, whose name is its process id


def enrol() -> None:
    """Tells any supervisor that this rank now stops well on a signal."""
    if folder := os.environ.get(ROLL):
        with contextlib.suppress(OSError):
            Path(folder, str(os.getpid())).touch()


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its status. Any signal to stop, or a closed output, reaches its ranks as one SIGTERM."""
    is_cut_off, is_stopping = threading.Event(), False
    with (
        StopSignals() as signals,
        tempfile.TemporaryDirectory(prefix="convnet-ranks-") as roll,
        subprocess.Popen(
            command,
            env={**environment, ROLL: roll},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="backslashreplace",
            start_new_session=True,
            preexec_fn=_dying_with_this_process(),
        ) as job,
    ):
        pairs = (job.stdout, sys.stdout), (job.stderr, sys.stderr)
        relays = [threading.Thread(target=_relay, args=(*pair, is_cut_off)) for pair in pairs]
        for relay in relays:
            relay.start()
        for relay in relays:
            while relay.is_alive():
                relay.join(LOOK_SECONDS)
                if not is_stopping and (is_stopping := bool(signals.received or is_cut_off.is_set())):
                    _stop([*map(int, os.listdir(roll))] or [job.pid])
    if signals.received:
        return signals.status
    return 1 if is_cut_off.is_set() or job.returncode < 0 else job.returncode


def _stop(processes: Iterable[int]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGTERM)


def _dying_with_this_process() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _relay(lines: Iterable[str], output: TextIO, is_cut_off: threading.Event) -> None:
    for line in lines:
        try:
            print(line, end="", file=output, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
            is_cut_off.set()
