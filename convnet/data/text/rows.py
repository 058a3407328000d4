"""Reads a text file as indices into an alphabet, and the rows of a TEXT stream, which are sequences of those."""

import functools
import math
import os
import sys
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import MAX_LISTED_CHOICES, ConvnetError
from convnet.support.text import decode_exactly, read_bytes
from cudamat.runtime.dtypes import FLOAT32, UINT8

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


class TextRows:
    """Splits a text into sequences. An input gets each without its last character, and an output without its first.

    `overlap` is the number of sequences that contain each character.
    """

    def __init__(self, config: schema.DataStreamConfig, layer: Layer) -> None:
        if not (layer.config.one_hot or layer.activation == "FRAME_SOFTMAX"):
            raise ConvnetError(f"TEXT feeds a one_hot input or a FRAME_SOFTMAX output, and {layer.label} is neither.")
        if config.is_sequence:
            raise ConvnetError("TEXT is split into sequences of the input's image_size_t; remove is_sequence.")
        stride = config.stride if config.HasField("stride") else layer.frames
        if stride < 1:
            raise ConvnetError(f"stride is {stride}; it must be 1 or more.")
        self.name, self.width, self.row_shape = f"'{config.file_pattern}'", layer.frames, [layer.frames]
        self.dtype, self.overlap = UINT8 if layer.classes <= 256 else FLOAT32, max(layer.frames / stride, 1)
        text = read_text(config.file_pattern)
        part = self._part(config, len(text.codes))
        self._first, self._stride = part.start, stride
        self._indices = _indices(text, part, layer, config.file_pattern).astype(self.dtype.storage)
        sequences = np.lib.stride_tricks.sliding_window_view(text.codes[part], self.width + 1)[::stride]
        self._sequences, self.count = sequences[:, :-1] if layer.is_input else sequences[:, 1:], len(sequences)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._indices[self._sequences[rows]]

    def location(self, row: int) -> str:
        return f"character {self._first + row * self._stride + 1:,} of {self.name}"

    def _part(self, config: schema.DataStreamConfig, length: int) -> slice:
        if not 0 <= config.text_start < config.text_end <= 1:
            raise ConvnetError(
                f"text_start is {config.text_start:g} and text_end {config.text_end:g}; they must rise, from 0 to 1."
            )
        start, end = (
            Fraction(str(np.float32(fraction))) for fraction in (config.text_start, config.text_end)
        )  # the decimals as typed
        part = slice(int(start * length), int(end * length))
        if part.stop - part.start <= self.width:
            of_part = " in the part from text_start to text_end" * (end - start < 1)
            raise ConvnetError(
                f"{self.name} {f'has {length:,} characters' if length else 'is empty'}, but "
                f"{math.ceil((self.width + 1) / (end - start)):,} characters are needed, for a sequence of "
                f"{self.width} and the one after it{of_part}; give a longer text"
                f"{', or lower image_size_t' * (length > 1)}."
            )
        return part


def _indices(text: Text, part: slice, layer: Layer, path: str) -> np.ndarray:
    """Returns the index in the layer's alphabet of each character in the text's alphabet."""
    alphabet = alphabet_of(layer)
    indices = np.array([alphabet.get(character, -1) for character in text.alphabet])
    if indices.min() < 0 and (is_unknown := (indices < 0)[text.codes[part]]).any():
        at = part.start + int(is_unknown.argmax())
        line = 1 + np.count_nonzero(text.codes[:at] == text.alphabet.index("\n")) if "\n" in text.alphabet else 1
        raise ConvnetError(
            f"{path}, line {line}: {describe_characters(text.alphabet[text.codes[at]])} is not in the alphabet of "
            f"{layer.label}; remove it, or train from scratch with a model without class_name fields."
        )
    return indices.clip(0)


def check_widths(streams: Sequence[TextRows]) -> None:
    if len(widths := sorted({rows.width for rows in streams})) > 1:
        raise ConvnetError(
            f"TEXT gives each frame the next character as its target, but its layers have {widths[0]} and {widths[-1]} "
            "frames; make them equal."
        )
