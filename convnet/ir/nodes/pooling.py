"""Pools as nodes. A max pool can take over the ReLU before it, and the batch norm before that, in both passes."""

from collections.abc import Callable

from convnet.ir.nodes.batch_norm import Affine, Measuring
from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import Call, ImageOp, Node, Pointwise
from cudamat.ops import pool
from cudamat.ops.epilogue import PLAIN, Activation, Epilogue, Gate
from cudamat.ops.images import Window
from cudamat.ops.pool import Kind
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

RELU = Epilogue(activation=Activation.RELU)


class Pooling(ImageOp):
    def __init__(self, label: str, x: Buffer, y: Buffer, window: Window, kind: Kind) -> None:
        super().__init__(label, [x], y, self._forward)
        self.x, self.y, self.window, self.kind, self.positive_only = x, y, window, kind, False
        self.winners = pool.winners_for(y, window) if pool.has_winners(y, kind) else None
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
        x, y = (pooling.x, pooling.y) if pool.needs_values(dx, pooling.kind) else (None, None)

        def emit(out: Buffer, epilogue: Epilogue) -> list[Launch]:
            return pool.backward(dy, out, pooling.window, pooling.kind, x, y, pooling.winners, epilogue)

        super().__init__(pooling.label, [dy, x, y, pooling.winners], dx, emit)
        self._pooling, self._dy = pooling, dy

    def absorb(self, later: Pointwise) -> bool:
        """The gate of a ReLU before the pool goes into the winners, which saves reading the large image again."""
        is_own_relu = later.epilogue == Epilogue(gate=Gate(Activation.RELU, self._pooling.x))
        if not (is_own_relu and self._pooling.winners and self.epilogue == PLAIN):
            return super().absorb(later)
        self._pooling.positive_only, self.outputs[0] = True, later.outputs[0]
        return True

    def merged_with(self, measuring: Node, affine: Node) -> tuple[Node, Node] | None:
        """Replacements for a batch norm's backward nodes, if these are such, that need nothing of this one's output."""
        pooling, dy, winners = self._pooling, self._dy, self._pooling.winners
        if not (winners and self.epilogue == PLAIN and isinstance(measuring, Measuring) and isinstance(affine, Affine)):
            return None
        x, table = measuring.sums.paired, measuring.outputs[0]
        if x is not pooling.x or affine.inputs != [self.outputs[0], table, x] or x.dtype is not dy.dtype:
            return None
        if x.dtype.itemsize != 2:  # see Target.summed
            return None

        def measure() -> list[Launch]:
            launches, parts = pool.gradient_sums(dy, x, pooling.window, winners)
            return launches + measuring.emit(parts)

        def apply(out: Buffer, epilogue: Epilogue) -> list[Launch]:
            return pool.backward(dy, out, pooling.window, pooling.kind, x, None, winners, epilogue, table)

        return (
            Call(measuring.label, [dy, winners, *measuring.inputs[1:]], measuring.outputs, measure),
            ImageOp(affine.label, [dy, winners, x, table], affine.outputs[0], apply, affine.epilogue),
        )


def pool_frames(
    graph: Graph, label: str, x: Buffer, y: Buffer, frames: int, window: Window, kind: Kind
) -> Callable[[Buffer], Buffer]:
    """Over time, as if each frame were one row of an image. Returns what takes the gradient of `y` to that of `x`."""
    cases = x.shape[0] // frames

    def rows(buffer: Buffer) -> Buffer:
        return buffer.view((cases, buffer.shape[0] // cases, x.shape[1] * x.shape[2], x.shape[3]), buffer.pitch)

    winners = pool.winners_for(rows(y), window) if pool.has_winners(y, kind) else None
    graph.add(Call(label, [x], [y, winners], lambda: pool.forward(rows(x), rows(y), window, kind, winners)))

    def backward(dy: Buffer) -> Buffer:
        dx, values = graph.temporary(x.shape), [x, y] if pool.needs_values(y, kind) else []

        def emit() -> list[Launch]:
            inputs, maxima = map(rows, values) if values else (None, None)
            return pool.backward(rows(dy), rows(dx), window, kind, inputs, maxima, winners)

        return graph.add(Call(label, [dy, winners, *values], [dx], emit))

    return backward
