"""IDENTITY edges."""

from convnet.edges.base import Backward, Edge, Shape
from convnet.graph.graph import Graph
from convnet.graph.nodes import Pointwise
from convnet.parameters import ParameterStore
from cudamat.ops.epilogue import PLAIN
from cudamat.runtime.memory import Buffer


class Identity(Edge):
    """The compiler skips its copy, unless that changes the type or blocks the gradient."""

    def describe(self) -> str:
        return "identity"

    def resolve(self, channels: int) -> Shape:
        return self.source

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        graph.add(Pointwise(self.label, x, out, PLAIN))
        return lambda dy: dy
