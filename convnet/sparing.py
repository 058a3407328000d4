"""Guards the files that a command must not write over."""

import os
from collections.abc import Iterable
from pathlib import Path

from convnet.checkpoint import is_checkpoint
from convnet.errors import ConvnetError


def spare(output: Path, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuses an output that is one of the `inputs`, or any checkpoint."""
    spare_paths([output], inputs)
    if is_checkpoint(output):
        raise ConvnetError(f"the output {output} is a checkpoint, and would be lost; name another file.")


def spare_paths(outputs: Iterable[Path], inputs: Iterable[str | Path | None]) -> None:
    existing = {_identity(output): output for output in outputs if output.is_file()}
    for path in filter(None, inputs) if existing else ():
        if output := existing.get(_identity(os.path.expanduser(path))):
            raise ConvnetError(f"the output {output} is also an input, and would be lost; name another file.")


def spare_other_files(path: Path, suffixes: tuple[str, ...], start: str) -> None:
    """Refuses to replace a file that neither has one of the `suffixes`, nor begins with `start`."""
    if path.is_file() and not os.path.realpath(path).lower().endswith(suffixes):
        with open(path, "rb") as file:
            if file.read(len(start)) not in (b"", start.encode()):
                raise ConvnetError(f"the output {path} holds something else, which would be lost; name another file.")


def _identity(path: str | Path) -> tuple[int, int] | None:
    """What `samefile` compares, if the file exists."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
