"""Reads the rows of a TEXT stream: sequences of characters, as indices into an alphabet."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from convnet.data.text.characters import Text, alphabet_of, describe_characters, read_text
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError
from cudamat.runtime.dtypes import FLOAT32, UINT8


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
