"""MAXPOOL and AVERAGE_POOL edges."""

from convnet.edges.base import Backward, Edge, Shape, describe_window, window_of
from convnet.graph.graph import Graph
from convnet.graph.pooling import Pooling, PoolingGradient
from convnet.parameters import ParameterStore
from cudamat.ops import pool
from cudamat.ops.pool import Kind
from cudamat.runtime.memory import Buffer


class AveragePool(Edge):
    def describe(self) -> str:
        return f"average {describe_window(self.window)}"

    def kind(self, graph: Graph) -> Kind:
        return Kind.PADDED_AVERAGE if self.config.average_counts_padding else Kind.AVERAGE

    def resolve(self, channels: int) -> Shape:
        window, (height, width, _) = window_of(self.config), self.source
        rows, columns = window.size
        self.window = window._replace(size=(rows if rows > 0 else height, columns if columns > 0 else width))
        return Shape(*pool.positions(self.window, height, width), self.source.channels)

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        pooling = Pooling(self.label, x, out, self.window, self.kind(graph))
        graph.add(pooling)
        return lambda dy: graph.add(PoolingGradient(pooling, dy, graph.temporary(x.shape)))


class MaxPool(AveragePool):
    def describe(self) -> str:
        return f"max {describe_window(self.window)}"

    def kind(self, graph: Graph) -> Kind:
        has_false_ties = graph.precision.dtype.itemsize == 2  # from rounding
        is_first_only = self.config.first_maximum_only or has_false_ties
        return Kind.FIRST_MAXIMUM if graph.training and is_first_only else Kind.EVERY_MAXIMUM
