"""Stores compiled kernels and autotuning results on disk, for any number of concurrent processes and users.

An entry is its SHA-256 digest followed by its bytes. A damaged entry reads as missing.
"""

import contextlib
import errno
import functools
import hashlib
import logging
import os
import uuid
from pathlib import Path

DIGEST_BYTES = 32
# The writer's umask is overridden, so that the folder's permissions alone decide who shares the cache.
READABLE_BY_ALL = 0o644


def folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cudamat")
    return Path(os.path.expanduser(os.environ.get("CUDAMAT_CACHE_DIR") or default))


def read(key: str) -> bytes | None:
    """Returns an entry's content, or None if it is missing or damaged."""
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
