"""Tells the patterns which node makes each tensor, and which nodes read it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.file import FLOATS, type_name
from convnet.formats.onnx.graph.node import Node


class GraphIndex:
    """Indexes a graph whose nodes are in order. `constants` has the tensors that are known before any shape is."""

    def __init__(self, nodes: Sequence[Node], constants: Mapping[str, np.ndarray], outputs: Sequence[str]) -> None:
        self.constants = constants
        self.producers = {node.outputs[0]: node for node in nodes}
        self.positions = {name: index for index, node in enumerate(nodes) for name in node.outputs}
        self._readers: dict[str, set[Node | None]] = defaultdict(set, {name: {None} for name in outputs})
        self._static = {"", *constants}
        for node in nodes:
            for name in node.inputs:
                self._readers[name].add(node)
            if node.kind in ("Shape", "Size") or self._static.issuperset(
                node.inputs[: 1 if node.kind == "CastLike" else None]
            ):
                self._static.update(node.outputs)

    def is_data(self, name: str) -> bool:
        """Returns whether a tensor depends on the values of an input, and not just on shapes."""
        return name not in self._static

    def scalar(self, name: str) -> float | None:
        constant = self.constants.get(name)
        return float(constant.item()) if constant is not None and constant.size == 1 else None

    def is_zero(self, name: str) -> bool:
        """Returns whether a tensor is the number 0, which may have been cast to the type of some data."""
        if (node := self.producers.get(name)) and node.kind == "CastLike" and node.inputs:
            name = node.inputs[0]
        return self.scalar(name) == 0 and self.constants[name].ndim <= 1

    def is_private(self, nodes: Collection[Node], last: Node) -> bool:
        """Returns whether nothing but those nodes reads their results, apart from the result of the `last`."""
        readers = {
            reader
            for node in nodes
            if node is not last
            for name in node.outputs
            if name
            for reader in self._readers[name]
        }
        return readers <= {*nodes, last}

    def only_source(self, name: str, reader: Node, *kinds: str) -> Node | None:
        """Returns the node of one of those kinds that makes a tensor for `reader` alone, if there is one.

        Copies between the two do not count.
        """
        node = self.producers.get(name)
        while node and self.is_private([node], reader) and is_copy(node) and node.kind not in kinds:
            reader = node
            node = self.producers.get(reader.inputs[0])
        return node if node and node.kind in kinds and self.is_private([node], reader) else None

    def rewrite(self, node: Node, kind: str, inputs: Sequence[str], **attributes: Any) -> None:
        """Makes a node compute its result in another way. The nodes that it no longer needs are left for pruning."""
        for name in node.inputs:
            self._readers[name].discard(node)
        node.kind, node.inputs, node.attributes = kind, list(inputs), attributes
        for name in inputs:
            self._readers[name].add(node)

    def rename(self, node: Node, name: str) -> None:
        """Gives a node's result a new name, and the node none, because that result is about to change its meaning."""
        while name in self.positions or name in self._readers or name in self.constants:
            name += "_"
        self.positions[name], self.producers[name] = self.positions[node.outputs[0]], node
        node.name, node.outputs = "", [name]

    def remove(self, node: Node) -> None:
        """Forgets a node that nothing needs any more."""
        self.rewrite(node, "", [])


def is_copy(node: Node) -> bool:
    """Returns whether a node passes its one input on unchanged. Casts of data to floats round nothing."""
    to = node.attributes.get("to")
    is_cast = node.kind == "Cast" and isinstance(to, int) and type_name(to) in FLOATS
    return len(node.inputs) == 1 and (is_cast or (node.kind == "Identity" and not node.attributes))


def orders(node: Node | None, *kinds: str) -> list[tuple[str, str]]:
    """Returns the two inputs of a plain node of one of those kinds: in both orders if it is an Add or a Mul."""
    if not node or node.kind not in kinds or len(node.inputs) != 2 or node.attributes:
        return []
    first, second = node.inputs
    return [(first, second), (second, first)][: 2 if node.kind in ("Add", "Mul") else 1]
