"""Compiled kernels on disk. An entry is its SHA-256 and then its bytes; a damaged one reads as missing."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("CUDAMAT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cudamat"


def read(key: str) -> bytes | None:
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    digest, content = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(key: str, content: bytes) -> None:
    """Readers see a whole entry or none. A cache that cannot be written only costs the next run a compile."""
    partial = folder() / f"{key}.{uuid.uuid4().hex}.partial"
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(folder() / key)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
