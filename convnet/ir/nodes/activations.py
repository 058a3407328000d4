"""A layer's activation and dropout as nodes."""

from convnet.ir.nodes.graph import Graph
from convnet.ir.nodes.nodes import ImageOp
from cudamat.ops.epilogue import PLAIN, Activation, Dropout, Epilogue, Gate
from cudamat.ops.noise import GaussianDropout, gaussian_dropout
from cudamat.runtime.memory import Buffer

FLAT_AT_ZERO = (Activation.LOGISTIC, Activation.RELU)  # their slope is 0 where their output is


def activate(
    graph: Graph, label: str, x: Buffer, activation: Activation, slope: float, dropout: Dropout | None
) -> Buffer:
    """`slope` is a leaky ReLU's."""
    forward = Epilogue(activation=activation, slope=slope, dropout=dropout)
    if forward == PLAIN:
        return x
    if activation is Activation.LINEAR:
        out, backward = graph.pointwise(label, x, forward), forward
    elif activation in FLAT_AT_ZERO:
        out = graph.pointwise(label, x, forward)
        backward = Epilogue(gate=Gate(activation, out, 1 - dropout.probability if dropout else 1))
    else:
        active = graph.pointwise(label, x, forward._replace(dropout=None))
        out = graph.pointwise(label, active, Epilogue(dropout=dropout)) if dropout else active
        gate = Gate(activation, x if activation.needs_input else active, slope=slope)
        backward = Epilogue(dropout=dropout, gate=gate)

    def on_gradient(dy: Buffer) -> None:
        dx = graph.pointwise(label, dy, backward)
        is_wide = dx.dtype is not graph.precision.dtype  # at an output layer
        graph.add_gradient(label, x, graph.pointwise(label, dx, PLAIN, graph.precision.dtype) if is_wide else dx)

    graph.on_gradient(out, on_gradient)
    return out


def add_noise(graph: Graph, label: str, x: Buffer, dropout: GaussianDropout) -> Buffer:
    def apply(dy: Buffer | None) -> Buffer:
        out = graph.temporary(x.shape, (dy or x).dtype)
        return graph.add(ImageOp(label, [x, dy], out, lambda to, ending: gaussian_dropout(x, dy, to, dropout, ending)))

    y = apply(None)
    graph.on_gradient(y, lambda dy: graph.add_gradient(label, x, apply(dy)))
    return y
