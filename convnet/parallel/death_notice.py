"""Reports this process's sudden death under an MPI launcher, which kills the other ranks before they could."""

import atexit
import contextlib
import os
import subprocess

# The shell prints its argument if its input ends without a line. It ignores the signals that a launcher passes on, and
# dies silently of the SIGKILL with which a launcher ends the process groups of the other ranks.
SCRIPT = """trap '' INT TERM HUP; read -r dismissed || printf '%s\\n' "$0" >&2"""


class DeathNotice:
    """Has a child process print `text` if this process ends without a normal exit or a call of `cancel`."""

    def __init__(self, text: str) -> None:
        # MPICH's launcher ends the job when this connection closes, so the child keeps it open until it has printed.
        connection = os.environ.get("PMI_FD", "")
        kept = [int(connection)] if connection.isdecimal() and os.path.exists(f"/dev/fd/{connection}") else []
        self._child = subprocess.Popen(["/bin/sh", "-c", SCRIPT, text], stdin=subprocess.PIPE, pass_fds=kept)
        atexit.register(self.cancel)

    def cancel(self) -> None:
        with contextlib.suppress(ValueError):  # It is canceled already.
            self._child.communicate(b"\n")
