"""Stores compiled kernels and autotuning results on disk, for any number of concurrent processes and users.

An entry is its SHA-256 digest followed by its bytes. A damaged entry reads as missing. Its modification time is
that of its last use, and the least recently used entries are removed to keep the cache within its size limit.
"""

import contextlib
import errno
import functools
import hashlib
import logging
import os
import re
import time
import uuid
from pathlib import Path

from cudamat.runtime.errors import CUDAMatException

DIGEST_BYTES = 32
# The writer's umask is overridden, so that the folder's permissions alone decide who shares the cache.
READABLE_BY_ALL = 0o644
DEFAULT_LIMIT_MIB, BLOCK_BYTES = 1024, 4096
ABANDONED_SECONDS = 24 * 3600  # A partial file this old belongs to a process that was killed.

# For each folder, the bytes that this process may add before it has to measure the cache again.
_allowances: dict[Path, int] = {}


def folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cudamat")
    return Path(os.path.expanduser(os.environ.get("CUDAMAT_CACHE_DIR") or default))


def limit_bytes() -> int:
    text = os.environ.get("CUDAMAT_CACHE_MIB", "").strip() or str(DEFAULT_LIMIT_MIB)
    if not re.fullmatch(r"\d{1,12}", text):
        raise CUDAMatException(f"CUDAMAT_CACHE_MIB is '{text}'; give the cache's limit as a whole number of MiB.")
    return int(text) << 20


def read(key: str) -> bytes | None:
    """Returns an entry's content, or None if it is missing or damaged."""
    if (content := _content(key)) is not None:
        with contextlib.suppress(OSError):  # The entry may be another user's.
            os.utime(folder() / key)
    return content


def _content(key: str) -> bytes | None:
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    digest, content = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(key: str, content: bytes) -> None:
    """Writes an entry atomically. If the cache cannot be written, the only cost is a compile in the next run."""
    try:
        _store(key, content)
        _allowances[folder()] = allowance = _allowances.get(folder(), 0) - _on_disk(DIGEST_BYTES + len(content))
        if allowance < 0:
            _allowances[folder()] = reserve = limit_bytes() // 16
            _prune(limit_bytes() - reserve)
    except OSError as error:
        if read(key) is None:  # In a sticky folder, an entry that another user wrote first cannot be replaced.
            _warn_once(folder(), error.strerror)


def write_problem() -> str | None:
    """Returns why the cache cannot be written, or None if it can.

    It attempts a write, since permission bits do not reveal read-only mounts or full disks.
    """
    key = f"{uuid.uuid4().hex}.trial"
    try:
        _store(key, b"")
        (folder() / key).unlink()
    except OSError as error:
        return error.strerror
    return None


def _prune(max_bytes: int) -> None:
    """Removes the least recently used entries until the rest fit. Other programs' files are left alone."""
    entries = []
    for file in os.scandir(folder()):
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            if re.fullmatch(r"[0-9a-f]{64}", file.name):
                entries.append((file.stat().st_mtime_ns, _on_disk(file.stat().st_size), file.name))
            elif re.fullmatch(r"[0-9a-f]{64}\.[0-9a-f]{32}\.partial", file.name) and (
                file.stat().st_mtime < time.time() - ABANDONED_SECONDS
            ):
                os.unlink(file)
    excess = sum(size for _, size, _ in entries) - max_bytes
    for _, size, key in sorted(entries):
        if excess <= 0:
            return
        with contextlib.suppress(OSError):
            if _content(key) is not None:  # Only its checksum proves that a file is ours.
                (folder() / key).unlink()
        excess -= size


def _on_disk(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES) * BLOCK_BYTES


def _store(key: str, content: bytes) -> None:
    partial = folder() / f"{key}.{uuid.uuid4().hex}.partial"
    # This happens in a container with an unnamed user. A folder named ~ would be dangerous to remove.
    if partial.parts[0] == "~":
        raise OSError(errno.ENOENT, "This user has no home folder")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            partial.chmod(READABLE_BY_ALL)
        partial.replace(folder() / key)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@functools.cache
def _warn_once(path: Path, problem: str) -> None:
    logging.getLogger("cudamat").warning(
        f"cudamat: cannot add to the kernel cache {path} ({problem}), so what it lacks is compiled on every run. "
        "CUDAMAT_CACHE_DIR names another folder."
    )
