"""MAXPOOL and AVERAGE_POOL edges."""

from convnet.formats.pbtxt.edges.base import (
    Backward,
    Edge,
    Shape,
    describe_stacking,
    describe_window,
    stacking_of,
    window_of,
)
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.pooling import Pooling, PoolingGradient, pool_frames
from convnet.ir.parameters import ParameterStore
from cudamat.ops import pool
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.runtime.memory import Buffer


class AveragePool(Edge):
    def describe(self) -> str:
        return f"average {describe_window(self.window)}{describe_stacking(self.stacking)}"

    def kind(self, graph: Graph) -> Kind:
        return Kind.PADDED_AVERAGE if self.config.average_counts_padding else Kind.AVERAGE

    def resolve(self, channels: int) -> Shape:
        window, (height, width, _) = window_of(self.config), self.source
        rows, columns = window.size
        self.window = window._replace(size=(rows if rows > 0 else height, columns if columns > 0 else width))
        self.stacking = _, size, stride, padding = stacking_of(self.config, self.source_frames)
        self._in_time = Window((size, 1), (stride, 1), (padding, 0), ceil=window.ceil)
        self.frames = self._in_time.positions(self.source_frames, 1)[0]
        return Shape(*pool.positions(self.window, height, width), self.source.channels)

    def forward(self, graph: Graph, store: ParameterStore, x: Buffer, out: Buffer) -> Backward:
        """Each frame, and then over time, which gives the same values and gradients as both at once."""
        is_2d, kind = self.is_by_frame, self.kind(graph)
        pooled = out if is_2d else graph.temporary((x.shape[0], *self.shape))
        pooling = Pooling(self.label, x, pooled, self.window, kind)
        graph.add(pooling)
        back = None if is_2d else pool_frames(graph, self.label, pooled, out, self.source_frames, self._in_time, kind)
        return lambda dy: graph.add(PoolingGradient(pooling, back(dy) if back else dy, graph.temporary(x.shape)))


class MaxPool(AveragePool):
    def describe(self) -> str:
        return f"max {describe_window(self.window)}{describe_stacking(self.stacking)}"

    def kind(self, graph: Graph) -> Kind:
        has_false_ties = graph.precision.dtype.itemsize == 2  # from rounding
        is_first_only = self.config.first_maximum_only or has_false_ties
        return Kind.FIRST_MAXIMUM if graph.training and is_first_only else Kind.EVERY_MAXIMUM
