"""Guards the files that a tool must not write over."""

import os
from collections.abc import Iterable
from pathlib import Path

from convnet.checkpoint import is_checkpoint
from convnet.errors import ConvnetError


def spare(output: Path, inputs: Iterable[str | Path]) -> None:
    if output.is_file() and any(os.path.exists(path) and output.samefile(path) for path in inputs):
        raise ConvnetError(f"the output {output} is also an input, and would be lost; name another file.")
    if is_checkpoint(output):
        raise ConvnetError(f"the output {output} is a checkpoint, and would be lost; name another file.")
