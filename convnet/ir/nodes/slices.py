"""Ranges of a layer's channels as nodes."""

import itertools
from collections.abc import Sequence

from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import ImageOp
from cudamat.ops.channels import Piece, assemble
from cudamat.runtime.memory import Buffer


class Assembly(ImageOp):
    def __init__(self, label: str, pieces: Sequence[Piece], out: Buffer) -> None:
        super().__init__(
            label, [piece.source for piece in pieces], out, lambda to, ending: assemble(pieces, to, ending)
        )
        self.pieces = [piece for piece in pieces if piece.channels]


def take(graph: Graph, label: str, x: Buffer, channels: range) -> Buffer:
    out = _assemble(graph, label, [Piece(x, channels.start, len(channels))])

    def backward(dy: Buffer) -> None:
        pieces = Piece(None, 0, channels.start), Piece(dy, 0, len(channels)), Piece(None, 0, x.shape[3] - channels.stop)
        graph.add_gradient(label, x, _assemble(graph, label, pieces))

    graph.on_gradient(out, backward)
    return out


def join(graph: Graph, label: str, parts: Sequence[tuple[Buffer | None, int]]) -> Buffer:
    """Lays buffers side by side, each given with its channels. None stands for zeros."""
    out = _assemble(graph, label, [Piece(part, 0, channels) for part, channels in parts])

    def backward(dy: Buffer) -> None:
        starts = itertools.accumulate((channels for _, channels in parts), initial=0)
        for (part, channels), start in zip(parts, starts, strict=False):
            if part:
                graph.add_gradient(label, part, _assemble(graph, label, [Piece(dy, start, channels)]))

    graph.on_gradient(out, backward)
    return out


def _assemble(graph: Graph, label: str, pieces: Sequence[Piece]) -> Buffer:
    sources = [piece.source for piece in pieces if piece.source]
    out = graph.temporary((*sources[0].shape[:3], sum(piece.channels for piece in pieces)), sources[0].dtype)
    return graph.add(Assembly(label, pieces, out))
