"""Compiled kernels and timed choices on disk, for any number of processes and users at once.

An entry is its SHA-256 and then its bytes; a damaged one reads as missing.
"""

import contextlib
import errno
import functools
import hashlib
import os
import sys
import uuid
from pathlib import Path

DIGEST_BYTES = 32
READABLE_BY_ALL = 0o644  # whatever the writer's umask, so that the folder's permissions alone say who shares it


def folder() -> Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cudamat")
    return Path(os.path.expanduser(os.environ.get("CUDAMAT_CACHE_DIR") or usual))


def read(key: str) -> bytes | None:
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    digest, content = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(key: str, content: bytes) -> None:
    """Readers see a whole entry or none. A cache that cannot be written only costs the next run a compile."""
    try:
        _store(key, content)
    except OSError as error:
        if read(key) is None:  # in a sticky folder, another user who was quicker keeps the name
            _announce(folder(), error.strerror)


def write_problem() -> str | None:
    """Why nothing can be added, or None. It tries, since permission bits do not tell of mounts and full disks."""
    key = f"{uuid.uuid4().hex}.trial"
    try:
        _store(key, b"")
        (folder() / key).unlink()
    except OSError as error:
        return error.strerror
    return None


def _store(key: str, content: bytes) -> None:
    partial = folder() / f"{key}.{uuid.uuid4().hex}.partial"
    if partial.parts[0] == "~":  # as in a container with an unnamed user. A folder called ~ would be a trap
        raise OSError(errno.ENOENT, "This user has no home folder")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        with contextlib.suppress(OSError):  # not every file system has permissions
            partial.chmod(READABLE_BY_ALL)
        partial.replace(folder() / key)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@functools.cache
def _announce(place: Path, problem: str) -> None:
    print(
        f"cudamat: cannot add to the kernel cache {place} ({problem}), so what it lacks is compiled on every run. "
        "CUDAMAT_CACHE_DIR names another folder.",
        file=sys.stderr,
    )
