"""Collects the nodes into which ops lower themselves, and records how to differentiate them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from convnet.ir.nodes import Call, Emit, ImageNode, Node, Pointwise
from convnet.ir.parameters import Parameter
from convnet.ir.stores import ParameterStore
from convnet.ir.values import Precision, Value, ValueType
from cudamat.ops.conv_engines import Engine
from cudamat.ops.epilogue import PLAIN, Dropout, Epilogue, pointwise
from cudamat.ops.images import images
from cudamat.runtime.dtypes import FLOAT32, DType
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer


@dataclass
class Tape:
    """Holds nodes in the order in which they run. An op may add gradients that nothing needs: a pass removes them."""

    store: ParameterStore
    precision: Precision
    batch_size: int
    training: bool
    dropout: Callable[..., Dropout]  # dropout(probability, *names) has a mask of its own for each list of names.
    engines: Mapping[str, Engine]  # The key is the name of a convolution.
    totals: Mapping[str, Buffer]  # Each loss op adds its metrics to the buffer of its name.
    shared: Collection[Parameter]  # Several ops use these.

    label: str = ""  # New nodes get this label, which is that of the op being lowered.
    mix: Buffer | None = None  # It says how the step's samples are mixed, if they are.
    nodes: list[Node] = field(default_factory=list)
    gradients: dict[Buffer, Buffer] = field(default_factory=dict)
    parameter_gradients: dict[Parameter, list[Buffer]] = field(default_factory=dict)
    records: list[tuple[str, Sequence[Buffer], Callable[..., None]]] = field(default_factory=list)

    def temporary(self, shape: Sequence[int], dtype: DType | None = None) -> Buffer:
        """Returns a batch of images, by default in the compute type, which gradients have too."""
        return images(self.store.device, shape, dtype or self.precision.dtype)

    def dtype_of(self, value: Value) -> DType:
        return FLOAT32 if value.dtype is ValueType.FLOAT32 else self.precision.dtype

    def buffer_for(self, value: Value) -> Buffer:
        return self.temporary((self.batch_size * value.frames, *value.shape), self.dtype_of(value))

    def add(self, node: Node) -> Buffer:
        """Appends a node, and returns its first output."""
        node.label = self.label
        self.nodes.append(node)
        return node.outputs[0]

    def emit(self, inputs: Sequence[Buffer | None], out: Buffer, launches: Emit, epilogue: Epilogue = PLAIN) -> Buffer:
        """Adds work that writes through an epilogue. Fusion may change both arguments of `launches(out, epilogue)`."""
        return self.add(ImageNode(inputs, out, launches, epilogue))

    def call(
        self, inputs: Sequence[Buffer | None], outputs: Sequence[Buffer | None], launches: Callable[[], list[Launch]]
    ) -> Buffer:
        """Adds work that has no epilogue, and returns its first output."""
        return self.add(Call(inputs, outputs, launches))

    def pointwise(self, x: Buffer, epilogue: Epilogue = PLAIN, dtype: DType | None = None) -> Buffer:
        return self.add(Pointwise(x, self.temporary(x.shape, dtype or x.dtype), epilogue))

    def record(self, x: Buffer, y: Buffer, backward: Callable[[Buffer], Buffer]) -> None:
        """Records that `backward` turns the gradient of `y` into a part of the gradient of `x`."""
        self.on_gradients([y], lambda dy: self.add_gradient(x, backward(dy)))

    def on_gradients(self, outputs: Sequence[Buffer], backward: Callable[..., None]) -> None:
        """Records that `backward` takes the gradient of each output, or None, and calls `add_gradient`."""
        self.records.append((self.label, outputs, backward))

    def add_gradient(self, x: Buffer, gradient: Buffer) -> None:
        earlier = self.gradients.get(x)
        self.gradients[x] = self.pointwise(gradient, Epilogue(addend=earlier)) if earlier else gradient

    def gradient_of(self, parameter: Parameter) -> Buffer:
        """Returns the float32 buffer that an op overwrites with the batch's mean gradient of a parameter."""
        own = self.temporary(parameter.shape, FLOAT32) if parameter in self.shared else self.store.gradient(parameter)
        self.parameter_gradients.setdefault(parameter, []).append(own)
        return own

    def add_backward_pass(self) -> None:
        for self.label, outputs, backward in reversed(self.records):  # noqa: B020
            if any(gradients := [self.gradients.get(output) for output in outputs]):
                backward(*gradients)
        for parameter, parts in self.parameter_gradients.items():
            if parameter in self.shared and parameter.learns:
                self._sum_shared_gradient(parameter, parts)

    def _sum_shared_gradient(self, parameter: Parameter, parts: list[Buffer]) -> None:
        self.label = parameter.owner_label
        total = parts[0] if parts[1:] else None
        for part in parts[1:] or parts:
            out = self.store.gradient(parameter) if part is parts[-1] else self.temporary(part.shape, FLOAT32)
            total = self.call([part, total], [out], functools.partial(pointwise, part, out, Epilogue(addend=total)))
