"""Defines the nodes into which ops are lowered. One node writes each buffer, before any node reads it.

A node makes its launches only after pruning and fusion, which may give it another output and a longer epilogue.
"""

from collections.abc import Callable, Mapping, Sequence

from cudamat.ops import batch_norm
from cudamat.ops.broadcast import Term, broadcast
from cudamat.ops.channels import Piece, assemble
from cudamat.ops.conv_gemm import Prologue
from cudamat.ops.epilogue import PLAIN, Activation, ActivationBackward, ChannelSums, Epilogue, PixelSums
from cudamat.ops.sums import pointwise_with_sums
from cudamat.runtime.launch import Launch, buffers_in
from cudamat.runtime.memory import Buffer

Emit = Callable[[Buffer, Epilogue], list[Launch]]


class Node:
    """Stands for some launches. Its `label` names the layer or edge that it works for."""

    def __init__(self, inputs: Sequence[Buffer | None], outputs: Sequence[Buffer | None]) -> None:
        self.label = ""
        self.inputs, self.outputs = [*filter(None, inputs)], [*filter(None, outputs)]

    def reads(self) -> list[Buffer]:
        return self.inputs

    def launches(self) -> list[Launch]:
        raise NotImplementedError

    def absorb(self, later: "Pointwise") -> bool:
        """Takes over the work and the output of `later`, the only reader of this node's first output, if it can."""
        return False

    def absorb_earlier(self, earlier: "Node") -> bool:
        """Takes over the work of `earlier`, whose first output only this node reads, if it can."""
        return False

    def as_prologue(self) -> Prologue | None:
        """Returns the prologue that turns this node's first input into its only output, if there is one."""
        return None

    def can_recompute(self, buffer: Buffer, prologue: Prologue) -> bool:
        """Returns whether this node, which reads `buffer` once, can apply `prologue` to another buffer in its place."""
        return False

    def recompute(self, buffer: Buffer, prologue: Prologue, source: Buffer) -> None:
        """Makes this node read `source` through `prologue`, where it read `buffer`."""
        raise NotImplementedError

    def merged_into(self, readers: Sequence["Node"]) -> Mapping["Node", "Node | None"]:
        """Returns the replacements of other nodes with which the `readers` of its first output can do without it."""
        return {}


class Call(Node):
    """Stands for work without an epilogue."""

    def __init__(
        self, inputs: Sequence[Buffer | None], outputs: Sequence[Buffer | None], emit: Callable[[], list[Launch]]
    ) -> None:
        super().__init__(inputs, outputs)
        self._emit = emit

    def launches(self) -> list[Launch]:
        return self._emit()


class ImageNode(Node):
    """Stands for work that writes images through an epilogue, by the launches of `emit(out, epilogue)`."""

    can_write_channel_range = True  # On a GPU, its output may be some channels of a wider image.

    def __init__(self, inputs: Sequence[Buffer | None], out: Buffer, emit: Emit, epilogue: Epilogue = PLAIN) -> None:
        super().__init__(inputs, [out])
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

    def can_recompute(self, buffer: Buffer, prologue: Prologue) -> bool:
        """A ReLU's backward pass gives the same result from its input, which an epilogue can recompute."""
        is_relu = prologue.activation in (Activation.RELU, Activation.RELU6)
        return is_relu and self.epilogue.backward == ActivationBackward(prologue.activation, buffer)

    def recompute(self, buffer: Buffer, prologue: Prologue, source: Buffer) -> None:
        backward = ActivationBackward(prologue.activation, source, table=prologue.table)
        self.epilogue = self.epilogue._replace(backward=backward)


class Pointwise(ImageNode):
    """Runs an epilogue on its own, unless fusion moves it into the node before it."""

    def __init__(self, x: Buffer, out: Buffer, epilogue: Epilogue) -> None:
        super().__init__([x], out, lambda out, epilogue: pointwise_with_sums(x, out, epilogue), epilogue)

    def as_prologue(self) -> Prologue | None:
        gate = self.epilogue.multiplier
        return Prologue(gate=gate) if gate and self.epilogue == Epilogue(multiplier=gate) else None

    def equivalents(self) -> list["Pointwise"]:
        """Returns this node and, if it is a plain sum, the same with its operands swapped or with a later stage."""
        addend, (x,), (out,) = self.epilogue.addend, self.inputs, self.outputs
        if not (addend and self.epilogue == Epilogue(addend=addend) and addend.shape == x.shape):
            return [self]
        orders = [(x, addend), *[(addend, x)] * (x.dtype is out.dtype)]
        early = [Pointwise(first, out, Epilogue(addend=second)) for first, second in orders]
        return early + [Pointwise(first, out, Epilogue(residual=second)) for first, second in orders]


class ChannelStatistics(Node):
    """Makes a table from the channel `sums` of its first input. `emit(parts)` gets them if its producer made them."""

    needs_products = True  # If False, it needs only the sums of the values, which any `ChannelSums` have.

    def __init__(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        sums: ChannelSums,
        emit: Callable[[Buffer | None], list[Launch]],
    ) -> None:
        super().__init__(inputs, outputs)
        self.sums, self.emit = sums, emit

    def launches(self) -> list[Launch]:
        return self.emit(self.sums.parts)


class PixelSum(ImageNode):
    """Sums each channel over each image's pixels. It starts from the partial `sums` if its producer made them."""

    def __init__(self, x: Buffer, out: Buffer, epilogue: Epilogue) -> None:
        self.sums = sums = PixelSums()
        super().__init__([x], out, lambda to, fused: broadcast(Term.COPY, [sums.parts or x], to, fused), epilogue)


class Affine(ImageNode):
    """Applies a table of coefficients to each channel. A second output, if it gets one, has the signs of the first."""

    def __init__(self, x: Buffer, table: Buffer, out: Buffer, second: Buffer | None = None) -> None:
        super().__init__([x, table, second], out, self._launch)

    def _launch(self, out: Buffer, epilogue: Epilogue) -> list[Launch]:
        x, table, *others = self.inputs
        return batch_norm.affine(x, table, out, epilogue, *others, relu_mask=next(iter(self.outputs[1:]), None))

    def absorb_earlier(self, earlier: Node) -> bool:
        """Joins the batch norm whose result this one adds, as in a residual block with a projection, on a GPU."""
        own, out = self.epilogue, self.outputs[0]
        if not (isinstance(earlier, Affine) and earlier.epilogue == PLAIN and own.addend is earlier.outputs[0]):
            return False
        is_plain_sum = own.scale == 1 and not own.multiplier and own.addend.shape == out.shape
        if not (out.device.is_gpu and is_plain_sum and len(self.inputs) == len(earlier.inputs) == 2):
            return False
        self.inputs, self.epilogue = self.inputs + earlier.inputs, own._replace(addend=None)
        return True

    def as_prologue(self) -> Prologue | None:
        activation = self.epilogue.activation
        is_simple = self.epilogue == Epilogue(activation=activation) and not self.inputs[2:]
        return Prologue(self.inputs[1], activation) if is_simple else None


class ChannelCopy(ImageNode):
    """Copies ranges of channels, or zeros, side by side into its output."""

    def __init__(self, pieces: Sequence[Piece], out: Buffer) -> None:
        super().__init__([piece.source for piece in pieces], out, lambda to, epilogue: assemble(pieces, to, epilogue))
        self.pieces = [piece for piece in pieces if piece.channels]
