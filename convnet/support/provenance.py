"""Records which command wrote a file, outside the file's content, so that no reader of any format is disturbed.

The record is an extended attribute. Where the file system has none, it is a hidden file beside the output.
"""

import contextlib
import json
import os
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from convnet.support.atomic import replacing

ATTRIBUTE = "user.convnet.provenance"
MAX_CHECKSUMMED_BYTES = 64 << 20
MAX_RECORD_BYTES = 8192


class Provenance(NamedTuple):
    """Records a file's origin.

    `name` is the name that the file was written under. Files that make up one output share a `group`.
    """

    command: str
    name: str
    group: str
    fingerprint: str


def fingerprint(path: Path) -> str:
    """Returns a string that changes when the file does: a checksum or, for a large file, the modification time."""
    status = path.stat()
    is_large = status.st_size > MAX_CHECKSUMMED_BYTES
    return f"{status.st_size}:{status.st_mtime_ns if is_large else zlib.crc32(path.read_bytes())}"


def record(partial: Path, path: Path, command: str, group: str) -> None:
    """Records the provenance of a complete partial file, which is about to become `path`."""
    text = json.dumps(Provenance(command, path.name, group, fingerprint(partial))).encode()
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setxattr(partial, ATTRIBUTE, text)
            return
    with replacing(_hidden_file(path)) as (file,):
        file.write(text)


def read(path: Path) -> Provenance | None:
    """Returns the file's record, if it has one. The file may have changed since: compare the fingerprint."""
    try:
        return Provenance(*map(str, json.loads(_stored_record(path))))
    except (OSError, ValueError, TypeError):
        return None


def remove(path: Path) -> None:
    """Removes a file and its record."""
    _hidden_file(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _stored_record(path: Path) -> bytes:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(path, ATTRIBUTE)
    with open(_hidden_file(path), "rb") as file:
        return file.read(MAX_RECORD_BYTES)


def _hidden_file(path: Path) -> Path:
    folder, name = os.path.split(os.path.realpath(path))
    return Path(folder, f".{name}.convnet")
