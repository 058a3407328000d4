"""MAXPOOL and AVERAGE_POOL edges."""

from convnet.edges.base import Backward, Edge, Shape, describe_window, window_of
from convnet.graph.batch_norm import Affine
from convnet.graph.graph import Graph
from convnet.graph.nodes import ImageOp, Node, Pointwise
from convnet.parameters import ParameterStore
from cudamat.ops import pool
from cudamat.ops.epilogue import PLAIN, Activation, Epilogue, Gate
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

RELU = Epilogue(activation=Activation.RELU)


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
        return Kind.FIRST_MAXIMUM if graph.training and graph.precision.dtype.itemsize == 2 else Kind.EVERY_MAXIMUM


class Pooling(ImageOp):
    def __init__(self, label: str, x: Buffer, y: Buffer, window: Window, kind: Kind) -> None:
        super().__init__(label, [x], y, self._forward)
        self.x, self.y, self.window, self.kind, self.positive_only = x, y, window, kind, False
        self.winners = pool.winners_for(y, window) if kind is Kind.FIRST_MAXIMUM else None
        self.outputs += filter(None, [self.winners])
        self._table: Buffer | None = None

    def absorb_earlier(self, earlier: Node) -> bool:
        """A batch norm and its ReLU, whose large output is then never written."""
        if not (self.winners and isinstance(earlier, Affine) and earlier.epilogue == RELU):
            return False
        self.x, self._table = self.inputs = earlier.inputs
        return True

    def _forward(self, y: Buffer, epilogue: Epilogue) -> list[Launch]:
        return pool.forward(self.x, y, self.window, self.kind, self.winners, self.positive_only, epilogue, self._table)


class PoolingGradient(ImageOp):
    def __init__(self, pooling: Pooling, dy: Buffer, dx: Buffer) -> None:
        x, y = (pooling.x, pooling.y) if pooling.kind is Kind.EVERY_MAXIMUM else (None, None)

        def emit(out: Buffer, epilogue: Epilogue) -> list[Launch]:
            return pool.backward(dy, out, pooling.window, pooling.kind, x, y, pooling.winners, epilogue)

        super().__init__(pooling.label, [dy, x, y, pooling.winners], dx, emit)
        self._pooling = pooling

    def absorb(self, later: Pointwise) -> bool:
        """The gate of a ReLU before the pool goes into the winners, which saves reading the large image again."""
        is_own_relu = later.epilogue == Epilogue(gate=Gate(Activation.RELU, self._pooling.x))
        if not (is_own_relu and self._pooling.winners and self.epilogue == PLAIN):
            return super().absorb(later)
        self._pooling.positive_only, self.outputs[0] = True, later.outputs[0]
        return True
