"""A program that removes a GPU's lock when its holder ends: lock_watcher.py PID LINK TOKEN. See `gpu_lock2`."""

import contextlib
import os
import sys
import time

POLL_SECONDS = 0.2


def holds(link: str, token: str) -> bool:
    """Whether the link is still that lock, and not a later one."""
    try:
        return os.readlink(link) == token
    except OSError:
        return False


def release(link: str, token: str) -> None:
    if holds(link, token):
        with contextlib.suppress(OSError):
            os.unlink(link)


def is_running(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as facts:
        return facts.read().rpartition(b")")[2].split()[0] != b"Z"  # ended, though its parent has not noticed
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
