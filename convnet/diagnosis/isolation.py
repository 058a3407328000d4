"""Calls a function in a process of its own, since a broken driver or library may crash or hang whoever loads it."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from convnet.diagnosis.findings import describe_error
from convnet.support.exceptions import ConvnetError
from cudamat.runtime.processes import import_path

T = TypeVar("T")
TIMEOUT = 300  # seconds


def isolated(function: Callable[..., T], *arguments: object, **environment: str) -> T:
    """Returns the function's result, and discards its output. However it fails, the error here is a ConvnetError."""
    with tempfile.TemporaryDirectory() as folder:
        outcome, log = Path(folder, "outcome"), Path(folder, "log")
        try:
            with open(log, "wb") as output:  # Any process that the child leaves behind would keep a pipe open.
                status = subprocess.run(
                    [sys.executable, "-P", "-m", __name__, outcome],
                    input=pickle.dumps((function, arguments)),
                    stdout=output,
                    stderr=output,
                    env=os.environ | environment | import_path() | {"TMPDIR": folder},
                    timeout=TIMEOUT,
                ).returncode
        except subprocess.TimeoutExpired:
            raise ConvnetError(f"it gave no answer in {TIMEOUT} s") from None
        if not outcome.exists():
            cause = f"died of {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
            last_line = log.read_text(errors="replace").strip().splitlines()[-1:]
            raise ConvnetError(": ".join([f"its process {cause}", *last_line]))
        result, problem = pickle.loads(outcome.read_bytes())
    if problem:
        raise ConvnetError(problem)
    return result


def _serve(outcome: Path) -> None:
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        result, problem = function(*arguments), ""
    except Exception as error:
        result, problem = None, describe_error(error)
    outcome.write_bytes(pickle.dumps((result, problem)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
