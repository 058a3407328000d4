"""Provides advisory locks on GPUs between processes. The module is also called `cudamat.gpu_lock`.

A lock is a symbolic link `gpu_lock_<id>` in `/dev/shm`.
Boards are numbered as `cuda_set_device` numbers them, so all who share locks must have the same CUDA_VISIBLE_DEVICES.
The CPU is never locked: every program that runs on it gets board 0.
"""

import atexit
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from cudamat.runtime import lock_watcher
from cudamat.runtime.devices import gpu_count

__all__ = ["board_ids", "free_lock", "nvidia_gpu_stats", "obtain_lock_id", "obtain_lock_id_to_hog", "owner_of_lock"]

LOCK_FOLDER = Path("/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir())

_watchers: list[subprocess.Popen] = []


def board_ids() -> list[int]:
    """Returns the boards' numbers. Where cudamat runs on the CPU, that is board 0."""
    return list(range(gpu_count() or 1))


def obtain_lock_id(pid: int | None = None, pref: int = 0) -> int:
    """Locks board `pref`, or else the lowest free one, until the process `pid` (by default this one) ends.

    Returns the board, or -1 if none is free.
    """
    if not gpu_count():
        return 0
    token, holder = uuid.uuid4().hex, os.getpid() if pid is None else int(pid)
    board = _lock(pref, token)
    if board >= 0:
        link = str(_link(board))
        # A separate process watches, since a killed process cannot clean up and other users may not remove its link.
        command = [sys.executable, "-I", "-S", lock_watcher.__file__, str(holder), link, token]
        quiet = subprocess.DEVNULL
        _watchers.append(subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True))
        atexit.register(lambda: lock_watcher.release(link, token) if os.getpid() == holder else None)
    return board


def obtain_lock_id_to_hog(pref: int = 0) -> int:
    """Works like `obtain_lock_id`, but the lock lasts until `free_lock`."""
    return _lock(pref, os.devnull) if gpu_count() else 0


def free_lock(id: int) -> bool:
    """Removes a board's lock. Returns whether there was a lock that this user could remove.

    On the CPU it returns True and removes nothing, because a lock on board 0 belongs to a program on a GPU.
    """
    if not gpu_count():
        return True
    try:
        _link(id).unlink()
    except OSError:
        return False
    return True


def owner_of_lock(id: int) -> str:
    """Returns the name of the user who holds a board's lock, or "" if the board is free."""
    import pwd

    if not gpu_count():
        return ""
    try:
        user = _link(id).lstat().st_uid
    except OSError:
        return ""
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return str(user)


def nvidia_gpu_stats() -> tuple[list[str], list[str], list[str], list[str]]:
    """Returns each board's utilization, used memory, fan speed and temperature from nvidia-smi, or "N/A" without it."""
    fields = "utilization.gpu,memory.used,fan.speed,temperature.gpu"
    try:
        printed = subprocess.check_output(["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"], text=True)
    except (OSError, subprocess.CalledProcessError):
        printed = ""
    rows = [line.split(", ") for line in printed.splitlines() if line.count(", ") == 3]
    use, memory, fan, temperature = map(list, zip(*(rows or [["N/A"] * 4] * len(board_ids())), strict=True))
    return use, memory, fan, temperature


def _link(board: int) -> Path:
    return LOCK_FOLDER / f"gpu_lock_{int(board)}"


def _lock(preferred: int, token: str) -> int:
    for board in sorted(board_ids(), key=lambda board: board != preferred):
        try:
            _link(board).symlink_to(token)
        except FileExistsError:
            continue
        return board
    return -1
