"""IDENTITY edges, and what others that end in a copy share with them."""

from collections.abc import Callable
from typing import NamedTuple

from convnet.formats.pbtxt.edges.base import Backward, Edge, Shape
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import Pointwise
from convnet.ir.parameters import ParameterStore
from cudamat.ops.epilogue import PLAIN, Dropout
from cudamat.runtime.memory import Buffer


class Surroundings(NamedTuple):
    """`beside` has what layers hold apart from their activations, by their names and the type of edge that carries it.

    `dropout(probability, *names)` has a mask of its own for each such name.
    """

    graph: Graph
    store: ParameterStore
    beside: dict[tuple[str, str], Buffer]
    dropout: Callable[..., Dropout]


class Copy(Edge):
    """Passes on what it has prepared. The copy is skipped unless it changes the type or blocks the gradient."""

    def prepare(self, around: Surroundings, x: Buffer) -> Buffer:
        """Any nodes that it adds must see to their own gradients."""
        return x

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        graph.add(Pointwise(self.label, x, out, PLAIN))
        return lambda dy: dy


class Identity(Copy):
    def describe(self) -> str:
        return "identity"

    def resolve(self, channels: int) -> Shape:
        return self.source
