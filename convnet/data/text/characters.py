"""Reads a text file as indices into its alphabet, and checks a layer's alphabet."""

import functools
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import MAX_LISTED_CHOICES, ConvnetError
from convnet.support.text import decode_exactly, read_bytes

BLOCK_CHARACTERS = 1 << 20  # characters that are converted at a time


class Text(NamedTuple):
    """Holds a sorted `alphabet`, and in `codes` the index into it of each character of the text."""

    alphabet: str
    codes: np.ndarray


def read_text(path: str | Path) -> Text:
    if not os.path.isfile(path):
        problem = "it is not a plain file; put the text in one" if os.path.exists(path) else "there is no such file"
        raise ConvnetError(f"cannot read {path}: {problem}.")
    status = os.stat(path)
    return _read_once(Path(path), (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=2)
def _read_once(path: Path, version: tuple[int, ...]) -> Text:
    """Reads a text. `version` only keys the cache, so that a changed file is read again."""
    text = decode_exactly(read_bytes(path), path, is_prose=True).replace("\r\n", "\n")
    blocks = [slice(start, start + BLOCK_CHARACTERS) for start in range(0, len(text), BLOCK_CHARACTERS)]
    is_used = np.zeros(sys.maxunicode + 1, bool)
    for block in blocks:
        is_used[_code_points(text[block])] = True
    points = np.flatnonzero(is_used)
    index = (np.cumsum(is_used) - 1).astype(np.min_scalar_type(max(len(points) - 1, 0)))
    codes = np.empty(len(text), index.dtype)
    for block in blocks:
        codes[block] = index[_code_points(text[block])]
    return Text("".join(map(chr, points.tolist())), codes)


def _code_points(block: str) -> np.ndarray:
    return np.frombuffer(block.encode("utf-32-le"), "<u4")


def alphabet_of(layer: Layer) -> dict[str, int]:
    """Returns the index of each of the layer's characters."""
    names = layer.config.class_name
    alphabet = {name: index for index, name in enumerate(names) if len(name) == 1}
    if not names:
        raise ConvnetError(
            f"{layer.label} has no alphabet; use the .pbtxt that its training wrote, beside the weights."
        )
    if len(alphabet) < len(names):
        odd = next(name for index, name in enumerate(names) if alphabet.get(name) != index)
        raise ConvnetError(f"each class_name of {layer.label} must be one character, given once; fix {odd!r}.")
    return alphabet


def describe_characters(characters: Iterable[str]) -> str:
    """Returns a list of the characters for a message, with their code points."""
    names = [f"{character!r} (U+{ord(character):04X})" for character in characters]
    return ", ".join(names[:MAX_LISTED_CHOICES]) + f" and {len(names) - MAX_LISTED_CHOICES} more" * (
        len(names) > MAX_LISTED_CHOICES
    )
