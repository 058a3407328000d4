"""Collects the ONNX nodes and constants into which ops export themselves. It does not import `onnx`, which is slow."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from convnet.ir.parameters import Parameter
from convnet.ir.values import Shape
from convnet.ir.weights import Weights

OPSET = 17
AXES_INPUT_OPSET = 18  # From this opset on, every reduction takes its axes as an input.
FLOAT, INT32, BOOL = 1, 6, 9  # These are ONNX's numbers for the types of tensors.


class Tensor(NamedTuple):
    """Names a tensor that is NCHW or, if it `is_flat`, has a row for each image."""

    name: str
    is_flat: bool = False


ABSENT = Tensor("")  # It stands for an optional input that is left out.


class OnnxNode(NamedTuple):
    operator: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class OnnxWriter:
    """Names new tensors after `scope`, and never gives them a name that is `reserved`."""

    def __init__(self, weights: Weights, reserved: Iterable[str]) -> None:
        self.nodes: list[OnnxNode] = []
        self.constants: dict[str, np.ndarray] = {}
        self.scope, self.opset = "", OPSET
        self._weights, self._taken = weights, set(reserved)
        self._shared: dict[tuple[Parameter, tuple[int, ...]], Tensor] = {}

    def add(self, operator: str, x: Tensor, *others: Tensor | np.ndarray | float, **attributes: Any) -> Tensor:
        """Adds a node whose result is as flat as `x`. Arrays of integers become int64, and other numbers float32."""
        inputs = [operand.name if isinstance(operand, Tensor) else self._constant(operand) for operand in (x, *others)]
        name = self.unique(f"{self.scope}/{operator}")
        self.nodes.append(OnnxNode(operator, name, inputs, [name], attributes))
        return x._replace(name=name)

    def next_output(self) -> Tensor:
        """Gives the last node one more output."""
        self.nodes[-1].outputs.append(name := self.unique(self.nodes[-1].name))
        return Tensor(name)

    def array(self, parameter: Parameter) -> np.ndarray:
        """Returns a parameter's values, channels first."""
        return self._weights[parameter.name].transpose(0, 3, 1, 2)

    def shared(self, parameter: Parameter, values: np.ndarray) -> Tensor:
        """Returns a constant that is stored once, however many ops share the parameter."""
        if (key := (parameter, values.shape)) not in self._shared:
            self._shared[key] = Tensor(self._constant(values))
        return self._shared[key]

    def flat(self, x: Tensor) -> Tensor:
        return x if x.is_flat else self.add("Flatten", x, axis=1)._replace(is_flat=True)

    def image(self, x: Tensor, shape: Shape) -> Tensor:
        return self.reshape(x, *shape.channels_first) if x.is_flat else x

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        """Reshapes `x` to (-1, *shape)."""
        return self.add("Reshape", x, np.array([-1, *shape]))._replace(is_flat=len(shape) == 1)

    def named(self, x: Tensor, name: str, is_new: bool) -> Tensor:
        """Gives `x` a name. If `x` `is_new`, it must be the last node's result, which nothing else refers to yet."""
        if not is_new:
            self.add("Identity", x)
        self.nodes[-1].outputs[0] = name
        return x._replace(name=name)

    def finish(self) -> None:
        """Adapts the nodes, which ops write for `OPSET`, to the later opset that one of the ops may have chosen."""
        for node in self.nodes:
            if self.opset >= AXES_INPUT_OPSET and node.operator.startswith("Reduce") and "axes" in node.attributes:
                self.scope = node.name
                node.inputs.append(self._constant(np.array(node.attributes.pop("axes"))))

    def unique(self, name: str) -> str:
        free, number = name, 1
        while free in self._taken:
            free = f"{name}_{(number := number + 1)}"
        self._taken.add(free)
        return free

    def _constant(self, values: np.ndarray | float) -> str:
        is_int = isinstance(values, np.ndarray) and values.dtype.kind == "i"
        self.constants[name := self.unique(f"{self.scope}/constant")] = np.asarray(values, "<i8" if is_int else "<f4")
        return name
