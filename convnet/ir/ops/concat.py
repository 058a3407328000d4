"""Defines the concatenation of values along their channels, and its inverse."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.nodes import ChannelCopy
from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Op
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from cudamat.ops.channels import Piece
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class Concat(Op):
    """Places each input at its first channel in `starts`, which rise. The rest of the `channels` are zeros."""

    non_finite = NonFinite.KEEPS_SIGN

    starts: Sequence[int]
    channels: int

    def describe(self) -> str:
        return "concat"

    def output_shape(self) -> Shape:
        return self.x.shape._replace(channels=self.channels)

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        return [concatenate(tape, inputs, self.starts, self.channels)]

    def export(self, onnx: OnnxWriter, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        parts = [onnx.image(x, value.shape) for x, value in zip(inputs, self.inputs, strict=True)]
        widths = [value.shape.channels for value in self.inputs]
        if sum(widths) == self.channels:
            return [onnx.add("Concat", *parts, axis=1)]
        padded = [
            onnx.add("Pad", part, np.array([0, start, 0, 0, 0, self.channels - start - width, 0, 0]))
            for part, start, width in zip(parts, self.starts, widths, strict=True)
        ]
        return [functools.reduce(functools.partial(onnx.add, "Add"), padded)]


def concatenate(tape: Tape, parts: Sequence[Buffer], starts: Sequence[int], channels: int) -> Buffer:
    """Adds the nodes of a concatenation, and records its backward pass."""

    def backward(dy: Buffer) -> None:
        for part, start in zip(parts, starts, strict=True):
            tape.add_gradient(part, _copy(tape, [Piece(dy, start, part.shape[3])]))

    y = _place(tape, parts, starts, channels)
    tape.on_gradients([y], backward)
    return y


def take_channels(tape: Tape, x: Buffer, channels: range) -> Buffer:
    """Adds the nodes that copy consecutive channels, and records their backward pass."""
    y = _copy(tape, [Piece(x, channels.start, len(channels))])
    tape.record(x, y, lambda dy: _place(tape, [dy], [channels.start], x.shape[3]))
    return y


def _place(tape: Tape, parts: Sequence[Buffer], starts: Sequence[int], channels: int) -> Buffer:
    pieces, end = [], 0
    for part, start in zip(parts, starts, strict=True):
        pieces += [Piece(None, 0, start - end), Piece(part, 0, part.shape[3])]
        end = start + part.shape[3]
    return _copy(tape, [piece for piece in (*pieces, Piece(None, 0, channels - end)) if piece.channels])


def _copy(tape: Tape, pieces: Sequence[Piece]) -> Buffer:
    source = next(piece.source for piece in pieces if piece.source)
    out = tape.temporary((*source.shape[:3], sum(piece.channels for piece in pieces)), source.dtype)
    return tape.add(ChannelCopy(pieces, out))
