"""Holds the nodes of an ONNX graph, with their attributes and operands, and sorts them."""

import contextlib
import graphlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from convnet.formats.draft import plain_name
from convnet.formats.onnx.graph.file import AGAIN
from convnet.formats.pbtxt.schema import OUTPUT
from convnet.support.errors import ConvnetError, concerning

MIXES_SAMPLES = "it works across the batch, which is the input's first axis; an imported network may not mix samples."


@dataclass(eq=False)
class Node:
    """Holds one node. `operands` has an array or a `View` for each input, or None for an input that is left out."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    opset: int
    attributes: dict[str, Any]
    operands: list[Any] = field(default_factory=list)
    refusal: str = ""  # It says which of the node's attributes is not supported.
    written_kind: str = ""  # Messages name this, because patterns change `kind`.
    is_exact: bool = False  # If True, its constant is applied as written, and not merged into a scale and a shift.
    _read: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.written_kind = self.written_kind or self.kind

    @property
    def label(self) -> str:
        return f"node '{self.name}'" if self.name else f"the node that makes '{self.outputs[0]}'"

    @property
    def result(self) -> str:
        """Returns the name for the layer that holds the node's result."""
        is_generic = self.outputs[0] in (f"{self.name}_output_0", OUTPUT)
        return plain_name(self.name or self.kind) if is_generic else self.outputs[0]

    def part(self, role: str) -> str:
        """Returns the name for a layer that holds an intermediate result."""
        return f"{plain_name(self.result)}.{role}"

    def get(self, name: str, default: Any) -> Any:
        """Returns an attribute, which must have the type of `default` unless that is None."""
        self._read.add(name)
        value = self.attributes.get(name, default)
        if default is not None and type(value) is not type(default):
            raise ConvnetError(f"its attribute {name} is not of the right type; {AGAIN}.")
        return value

    def ignore(self, *names: str) -> None:
        """Accepts attributes that make no difference to inference."""
        self._read.update(names)

    def require(self, name: str, value: Any) -> None:
        if self.get(name, value) != value:
            self.refuse(f"{name}={self.attributes[name]!r} is not supported; only {value!r} is.")

    def refuse(self, reason: str) -> NoReturn:
        """Refuses the node for a reason that holds at any shape of its data, so that it can be listed with others."""
        self.refusal = reason
        raise ConvnetError(reason)

    def constant(self, index: int) -> np.ndarray:
        if (operand := self.optional(index)) is None:
            raise ConvnetError(f"it lacks its input number {index + 1}; {AGAIN}.")
        return operand

    def optional(self, index: int) -> np.ndarray | None:
        operand = self.operands[index] if index < len(self.operands) else None
        if operand is not None and not isinstance(operand, np.ndarray):
            raise ConvnetError(
                f"its input '{self.inputs[index]}' is supported only as a constant, which depends on neither the data "
                "nor the batch size."
            )
        return operand

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """Returns an attribute that later opsets made an input: as a list if `default` is one, else as a scalar."""
        if (operand := self.optional(index)) is None:
            return self.get(name, default)
        return operand.ravel().tolist() if isinstance(default, list) else operand.item()

    def axes(self, axes: Iterable[int], rank: int) -> tuple[int, ...]:
        """Returns the axes counted from the front. It refuses the batch axis, which only constants lack."""
        if 0 in (own := counted(axes, rank)) and not self.is_constant:
            raise ConvnetError(MIXES_SAMPLES)
        return own

    @property
    def is_constant(self) -> bool:
        return all(operand is None or isinstance(operand, np.ndarray) for operand in self.operands)

    @contextlib.contextmanager
    def converting(self) -> Iterator[None]:
        """Names the node in any error, and refuses the attributes that nothing asked for."""
        with concerning(f"{self.label} ({self.written_kind})"):
            try:
                with np.errstate(all="ignore"):
                    yield
            except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
                raise ConvnetError(f"its inputs and attributes do not fit together ({error}); {AGAIN}.") from None
            if unread := sorted(self.attributes.keys() - self._read - {"consumed_inputs"}):
                self.refuse(f"its attribute {unread[0]} is not supported.")


def counted(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Returns the axes counted from the front."""
    if not all(-rank <= axis < rank for axis in axes):
        raise ConvnetError(f"the axes {list(axes)} do not fit {rank} dimensions; {AGAIN}.")
    return tuple(axis % rank for axis in axes)


def in_order(nodes: Sequence[Node], given: Iterable[str], wanted: Iterable[str]) -> list[Node]:
    """Returns the nodes between the tensors `given` and `wanted`, in the file's order if that is topological."""
    producers: dict[str, Node | None] = dict.fromkeys(["", *given])
    for node in nodes:
        for name in filter(None, node.outputs):
            if producers.setdefault(name, node) is not node:
                raise ConvnetError(f"{node.label} makes '{name}', which exists already; {AGAIN}.")
    needs: dict[Node, list[Node]] = {}
    waiting = list(wanted)
    while waiting:
        if (name := waiting.pop()) not in producers:
            raise ConvnetError(f"no node, input or dense initializer gives the tensor '{name}'; {AGAIN}.")
        if (producer := producers[name]) and producer not in needs:
            needs[producer] = [before for before in map(producers.get, producer.inputs) if before]
            waiting += producer.inputs
    positions = {node: index for index, node in enumerate(nodes) if node in needs}
    if all(positions[before] < index for node, index in positions.items() for before in needs[node]):
        return list(positions)
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ConvnetError(f"{error.args[1][0].label} is part of a cycle; {AGAIN}.") from None
