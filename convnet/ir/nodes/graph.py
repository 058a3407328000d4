"""Collects a forward pass, and derives its backward pass."""

from collections.abc import Callable, Sequence

from convnet.formats.pbtxt.precision import Precision
from convnet.ir.nodes.nodes import Node, Pointwise
from cudamat.ops.conv_engines import Engine
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import images
from cudamat.runtime.dtypes import DType
from cudamat.runtime.memory import Buffer, Device


class Graph:
    """Nodes in the order they run. Gradients that nothing needs may be added freely: a pass removes them."""

    def __init__(self, device: Device, precision: Precision, training: bool) -> None:
        self.device, self.precision, self.training = device, precision, training
        self.engines: dict[str, Engine] = {}  # by the names of the edges that have one
        self.nodes: list[Node] = []
        self.after_backward_pass: list[Callable[[], None]] = []
        self._tape: list[tuple[Sequence[Buffer], Callable[..., None]]] = []
        self._gradients: dict[Buffer, Buffer] = {}

    def temporary(self, shape: Sequence[int], dtype: DType | None = None) -> Buffer:
        return images(self.device, shape, dtype or self.precision.dtype)

    def add(self, node: Node) -> Buffer:
        """Returns the node's first output."""
        self.nodes.append(node)
        return node.outputs[0]

    def pointwise(self, label: str, x: Buffer, epilogue: Epilogue, dtype: DType | None = None) -> Buffer:
        return self.add(Pointwise(label, x, self.temporary(x.shape, dtype or x.dtype), epilogue))

    def sum(self, label: str, first: Buffer, second: Buffer) -> Buffer:
        def backward(gradient: Buffer) -> None:
            self.add_gradient(label, first, gradient)
            self.add_gradient(label, second, gradient)

        total = self.pointwise(label, second, Epilogue(addend=first))
        self.on_gradient(total, backward)
        return total

    def on_gradient(self, value: Buffer, backward: Callable[[Buffer], None]) -> None:
        """`backward` will get the whole gradient of `value`, if it has any, to pass on with `add_gradient`."""
        self._tape.append(([value], backward))

    def on_gradients(self, values: Sequence[Buffer], backward: Callable[..., None]) -> None:
        """Likewise, if any of them has one; the others' are None."""
        self._tape.append((values, backward))

    def add_gradient(self, label: str, value: Buffer, gradient: Buffer) -> None:
        if earlier := self._gradients.get(value):
            gradient = self.pointwise(label, gradient, Epilogue(addend=earlier))
        self._gradients[value] = gradient

    def add_backward_pass(self) -> None:
        for values, backward in reversed(self._tape):
            if any(gradients := [self._gradients.get(value) for value in values]):
                backward(*gradients)
        for finish in self.after_backward_pass:
            finish()
