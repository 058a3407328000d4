"""The nodes of a graph. Each buffer is written by one node, before any node reads it."""

from collections.abc import Callable, Sequence

from cudamat.ops.epilogue import PLAIN, Epilogue, pointwise
from cudamat.runtime.launch import Launch, buffers_in
from cudamat.runtime.memory import Buffer


class Node:
    """`label` names the layer or edge that it works for."""

    def __init__(self, label: str, inputs: Sequence[Buffer | None], outputs: Sequence[Buffer | None]) -> None:
        self.label = label
        self.inputs, self.outputs = [*filter(None, inputs)], [*filter(None, outputs)]

    def reads(self) -> list[Buffer]:
        return self.inputs

    def launches(self) -> list[Launch]:
        raise NotImplementedError

    def absorb(self, later: "Pointwise") -> bool:
        """Takes over the work and the output of `later`, the only reader of this node's first output, if it can."""
        return False

    def absorb_earlier(self, earlier: "Node") -> bool:
        """Takes over the work of `earlier`, whose first output is this node's first input and no other's, if it can."""
        return False


class Call(Node):
    """An op without an epilogue. `emit` is called only if the node's results are needed."""

    def __init__(
        self,
        label: str,
        inputs: Sequence[Buffer | None],
        outputs: Sequence[Buffer | None],
        emit: Callable[[], list[Launch]],
    ) -> None:
        super().__init__(label, inputs, outputs)
        self._emit = emit

    def launches(self) -> list[Launch]:
        return self._emit()


class ImageOp(Node):
    """An op that writes through an epilogue: `emit(out, epilogue)`."""

    can_write_a_range = True  # of a wider image's channels, on a GPU

    def __init__(
        self,
        label: str,
        inputs: Sequence[Buffer | None],
        out: Buffer,
        emit: Callable[[Buffer, Epilogue], list[Launch]],
        epilogue: Epilogue = PLAIN,
    ) -> None:
        super().__init__(label, inputs, [out])
        self._emit, self.epilogue = emit, epilogue

    def reads(self) -> list[Buffer]:
        paired = self.epilogue.sums and self.epilogue.sums.paired
        return [*self.inputs, *buffers_in((self.epilogue, paired))]

    def launches(self) -> list[Launch]:
        return self._emit(self.outputs[0], self.epilogue)

    def absorb(self, later: "Pointwise") -> bool:
        joined = self.epilogue.then(later.epilogue)
        if joined is None or later.outputs[0].dtype is not self.outputs[0].dtype:
            return False
        self.outputs[0], self.epilogue = later.outputs[0], joined
        return True


class Pointwise(ImageOp):
    """An epilogue on its own, until fusion finds it a producer."""

    def __init__(self, label: str, x: Buffer, out: Buffer, epilogue: Epilogue) -> None:
        super().__init__(label, [x], out, lambda out, epilogue: pointwise(x, out, epilogue), epilogue)

    def orders(self) -> list["Pointwise"]:
        """Itself and, if it is a plain sum, the same with its operands swapped."""
        addend, (x,), (out,) = self.epilogue.addend, self.inputs, self.outputs
        if addend and self.epilogue == Epilogue(addend=addend) and x.dtype is out.dtype:
            return [self, Pointwise(self.label, addend, out, Epilogue(addend=x))]
        return [self]
