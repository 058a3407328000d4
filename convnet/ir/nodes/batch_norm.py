"""Batch norm as nodes: one that makes each channel's coefficients, and one that applies them."""

from collections.abc import Callable, Sequence

from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import Call, ImageOp, Node
from cudamat.ops import batch_norm
from cudamat.ops.batch_norm import BatchNorm
from cudamat.ops.epilogue import ChannelSums, Epilogue
from cudamat.ops.images import pixels_of
from cudamat.runtime.dtypes import DType
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer


class Measuring(Node):
    """Makes a table from the `sums` of its first input. `emit(parts)` gets them if that input's producer made them."""

    def __init__(
        self,
        label: str,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        sums: ChannelSums,
        emit: Callable[[Buffer | None], list[Launch]],
    ) -> None:
        super().__init__(label, inputs, outputs)
        self.sums, self.emit = sums, emit

    def launches(self) -> list[Launch]:
        return self.emit(self.sums.parts)


class Affine(ImageOp):
    """Its second output, if it is given one, has the signs of its first."""

    def __init__(self, label: str, x: Buffer, table: Buffer, out: Buffer, second: Buffer | None = None) -> None:
        def emit(to: Buffer, epilogue: Epilogue) -> list[Launch]:
            return batch_norm.affine(x, table, to, epilogue, second, *self.outputs[1:])

        super().__init__(label, [x, table, second], out, emit)


def normalise_as_before(graph: Graph, label: str, x: Buffer, norm: BatchNorm, dtype: DType) -> Buffer:
    """By the running statistics, into that type."""

    def apply(source: Buffer, norm: BatchNorm, dtype: DType) -> Buffer:
        table = batch_norm.table_for(source)
        graph.add(Call(label, [], [table], lambda: batch_norm.recall(norm, table)))
        return graph.add(Affine(label, source, table, graph.temporary(source.shape, dtype)))

    def backward(dy: Buffer) -> None:
        zeros = graph.device.zeros(norm.beta.shape, norm.beta.dtype, norm.beta.pitch)
        graph.add_gradient(label, x, apply(dy, norm._replace(beta=zeros, running_mean=zeros), dy.dtype))

    y = apply(x, norm, dtype)
    graph.on_gradient(y, backward)
    return y


def normalise(
    graph: Graph,
    label: str,
    x: Buffer,
    cases: int,
    norm: BatchNorm,
    dtype: DType,
    gradients: Callable[[], tuple[Buffer, Buffer]],
) -> Buffer:
    """By the batch's statistics. `gradients` gives the places for gamma's and beta's."""
    table = batch_norm.table_for(x)

    def forward(parts: Buffer | None) -> list[Launch]:
        return batch_norm.measure(x, norm, table, parts)

    graph.add(Measuring(label, [x], [table, norm.running_mean, norm.running_spread], ChannelSums(), forward))
    y = graph.add(Affine(label, x, table, graph.temporary(x.shape, dtype)))

    def backward(dy: Buffer) -> None:
        back_table, places = batch_norm.table_for(x), gradients()
        scale = 1 / (cases if norm.standard else pixels_of(x))

        def emit(parts: Buffer | None) -> list[Launch]:
            return batch_norm.measure_gradient(x, None if parts else dy, table, back_table, places, scale, parts)

        graph.add(Measuring(label, [dy, x, table], [back_table, *places], ChannelSums(x), emit))
        graph.add_gradient(label, x, graph.add(Affine(label, dy, back_table, graph.temporary(x.shape), x)))

    graph.on_gradient(y, backward)
    return y
