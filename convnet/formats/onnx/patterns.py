"""Finds the groups of ONNX nodes that make up one op, and rewrites the last node of each group."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from convnet.formats.onnx.node import Node


class Patterns:
    """Rewrites SiLU, GELU, and MatMul with a bias. The other nodes of a group are left for pruning."""

    def __init__(self, nodes: Sequence[Node], constants: Mapping[str, np.ndarray], outputs: Sequence[str]) -> None:
        self._nodes, self._constants = nodes, constants
        self._producers = {node.outputs[0]: node for node in nodes}
        self._readers = Counter([*outputs, *(name for node in nodes for name in node.inputs)])

    def rewrite(self) -> None:
        for node in self._nodes:
            for first, second in self._pairs(node, "Mul"):
                if self._inputs(second, "Sigmoid") == [first]:
                    node.kind, node.inputs = "Swish", [first]
            if x := self._gelu_input(node):
                node.kind, node.inputs = "Gelu", [x]
            for matmul, bias in self._pairs(node, "Add"):
                if self._is_bias(matmul, bias):
                    node.kind, node.inputs = "MatMul", [*self._inputs(matmul, "MatMul"), bias]

    def _is_bias(self, matmul: str, bias: str) -> bool:
        inputs = self._inputs(matmul, "MatMul")
        if len(inputs) != 2 or self._readers[matmul] > 1 or not {inputs[1], bias} <= self._constants.keys():
            return False
        matrix = self._constants[inputs[1]]
        return matrix.ndim == 2 and self._constants[bias].shape in (matrix.shape[1:], (1, matrix.shape[1]))

    def _gelu_input(self, node: Node) -> str | None:
        """Returns x if the node computes x * (1 + erf(x / sqrt(2))) * 0.5, with the factors in any order."""
        for outer, inner in self._pairs(node, "Mul"):
            for others in self._pairs(self._producers.get(inner), "Mul"):
                for x, half, step in ((outer, *others), (others[0], outer, others[1]), (*others, outer)):
                    if self._is_near(half, 0.5) and self._is_step_of(step, x):
                        return x
        return None

    def _is_step_of(self, step: str, x: str) -> bool:
        for erf, one in self._pairs(self._producers.get(step), "Add"):
            if self._is_near(one, 1) and (inputs := self._inputs(erf, "Erf")):
                scaling = self._producers.get(inputs[0])
                factors = [(*pair, math.sqrt(0.5)) for pair in self._pairs(scaling, "Mul")]
                factors += [(*pair, math.sqrt(2)) for pair in self._pairs(scaling, "Div")[:1]]
                return any(name == x and self._is_near(factor, value) for name, factor, value in factors)
        return False

    def _pairs(self, node: Node | None, kind: str) -> list[tuple[str, str]]:
        """Returns the node's two inputs in both orders if the node is of that kind, and otherwise nothing."""
        if not node or node.kind != kind or len(node.inputs) != 2 or node.attributes:
            return []
        first, second = node.inputs
        return [(first, second), (second, first)]

    def _inputs(self, name: str, kind: str) -> list[str]:
        producer = self._producers.get(name)
        return producer.inputs if producer and producer.kind == kind and not producer.attributes else []

    def _is_near(self, name: str, value: float) -> bool:
        """Returns whether a tensor is a scalar constant that equals `value` to the precision of its type."""
        constant = self._constants.get(name, np.zeros(0))
        if constant.shape not in ((), (1,)) or constant.dtype.kind != "f":
            return False
        return math.isclose(constant.item(), value, rel_tol=max(float(np.finfo(constant.dtype).eps), 1e-6))
