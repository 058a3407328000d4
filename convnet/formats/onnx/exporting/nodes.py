"""An ONNX graph's nodes and constants, as they are added."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from convnet.formats.pbtxt.edges.base import Shape

OPSET = 17


class Value(NamedTuple):
    """A tensor that is NCHW or, if it `is_flat`, has a row for each case."""

    name: str
    is_flat: bool = False


class Nodes:
    """New tensors are named after `scope`, and never as any that is `reserved`."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self.scope, self.opset = "", OPSET
        self._taken = set(reserved)
        self._shared: dict[tuple[str, tuple[int, ...]], Value] = {}

    def add(self, operator: str, x: Value, *others: Value | np.ndarray | float, **attributes: Any) -> Value:
        """The result is as flat as `x`. Numbers become float32 constants, and arrays of integers int64 ones."""
        inputs = [operand.name if isinstance(operand, Value) else self._constant(operand) for operand in (x, *others)]
        name = self.unique(f"{self.scope}/{operator}")
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return x._replace(name=name)

    def next_output(self) -> Value:
        """Gives the last node one more."""
        self.nodes[-1].output.append(name := self.unique(self.nodes[-1].name))
        return Value(name)

    def shared(self, name: str, values: np.ndarray) -> Value:
        """A constant that is stored once, however many nodes ask for it by that name."""
        if (key := (name, values.shape)) not in self._shared:
            self._shared[key] = Value(self._constant(values))
        return self._shared[key]

    def regroup(self, x: Value, frames: int, shape: Shape) -> Value:
        """Takes several frames from the channels into the batch, or back, which gives images of that `shape`."""
        return x if frames == 1 else self.reshape(x, *shape.channels_first)

    def flat(self, x: Value) -> Value:
        return x if x.is_flat else self.add("Flatten", x, axis=1)._replace(is_flat=True)

    def image(self, x: Value, shape: Shape) -> Value:
        return self.reshape(x, shape.channels, shape.height, shape.width) if x.is_flat else x

    def reshape(self, x: Value, *shape: int) -> Value:
        """`shape` is that of one case."""
        return self.add("Reshape", x, np.array([-1, *shape]))._replace(is_flat=len(shape) == 1)

    def named(self, x: Value, name: str, is_new: bool) -> Value:
        """If `x` `is_new`, it is the last node's result, and nothing else refers to it."""
        if not is_new:
            self.add("Identity", x)
        self.nodes[-1].output[0] = name
        return x._replace(name=name)

    def unique(self, name: str) -> str:
        free, number = name, 1
        while free in self._taken:
            free = f"{name}_{(number := number + 1)}"
        self._taken.add(free)
        return free

    def _constant(self, values: np.ndarray | float) -> str:
        is_whole = isinstance(values, np.ndarray) and values.dtype.kind == "i"
        self.constants[name := self.unique(f"{self.scope}/constant")] = np.asarray(values, "<i8" if is_whole else "<f4")
        return name
