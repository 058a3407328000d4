"""Removes a GPU's lock when its holder exits. Usage: lock_watcher.py PID LINK TOKEN. See `gpu_lock2`."""

import contextlib
import os
import sys
import time

POLL_SECONDS = 0.2


def holds(link: str, token: str) -> bool:
    """Returns whether the link is still the lock with this token, and not a later one."""
    try:
        return os.readlink(link) == token
    except OSError:
        return False


def release(link: str, token: str) -> None:
    if holds(link, token):
        with contextlib.suppress(OSError):
            os.unlink(link)


def is_running(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[0] != b"Z"  # A zombie has exited, but is not yet reaped.
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


if __name__ == "__main__":
    _, holder, link, token = sys.argv
    while is_running(int(holder)) and holds(link, token):
        time.sleep(POLL_SECONDS)
    release(link, token)
