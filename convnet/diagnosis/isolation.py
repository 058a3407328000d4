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

from convnet.diagnosis.findings import in_words
from convnet.support.children import import_path
from convnet.support.exceptions import ConvnetError

T = TypeVar("T")
PATIENCE = 300  # seconds


def isolated(function: Callable[..., T], *arguments: object, **environment: str) -> T:
    """What it prints is dropped. However it fails, the error here is a ConvnetError."""
    with tempfile.TemporaryDirectory() as folder:
        outcome, log = Path(folder, "outcome"), Path(folder, "log")
        try:
            with open(log, "wb") as output:  # a pipe would be kept open by any process that the child leaves behind
                status = subprocess.run(
                    [sys.executable, "-P", "-m", __name__, outcome],
                    input=pickle.dumps((function, arguments)),
                    stdout=output,
                    stderr=output,
                    env=os.environ | environment | import_path() | {"TMPDIR": folder},
                    timeout=PATIENCE,
                ).returncode
        except subprocess.TimeoutExpired:
            raise ConvnetError(f"it gave no answer in {PATIENCE} s") from None
        if not outcome.exists():
            ending = f"died of {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
            last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
            raise ConvnetError(": ".join([f"its process {ending}", *last_words]))
        result, problem = pickle.loads(outcome.read_bytes())
    if problem:
        raise ConvnetError(problem)
    return result


def _serve(outcome: Path) -> None:
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        result, problem = function(*arguments), ""
    except Exception as error:
        result, problem = None, in_words(error)
    outcome.write_bytes(pickle.dumps((result, problem)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
