"""Evaluates, on the host, the nodes that do not depend on the data: aliases of weights, and shape arithmetic."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from convnet.formats.onnx.file import dtype_of, type_name
from convnet.formats.onnx.moves import MAX_BYTES, MOVES, check_size
from convnet.formats.onnx.node import Node
from convnet.support.errors import ConvnetError

TRIAL_BATCHES = (1009, 2)
MAX_TOTAL_BYTES = 4 * MAX_BYTES


@dataclass
class ByBatch:
    """Holds a constant that depends on the size of a dynamic batch, as its value for each of TRIAL_BATCHES."""

    arrays: list[np.ndarray]


def by_batch(arrays: Sequence[np.ndarray]) -> np.ndarray | ByBatch:
    return arrays[0] if all(np.array_equal(arrays[0], other) for other in arrays[1:]) else ByBatch(list(arrays))


def shape_slice(node: Node, shape: Sequence[int]) -> np.ndarray:
    """Returns the result of a Shape node whose input has `shape`."""
    return np.array(shape[node.get("start", 0) : node.get("end", len(shape))], np.int64)


class ConstantFolder:
    """Evaluates nodes, and counts the bytes of their results so that a small file cannot exhaust the memory."""

    def __init__(self) -> None:
        self._bytes = 0

    def can_fold(self, node: Node) -> bool:
        are_known = all(operand is None or isinstance(operand, np.ndarray | ByBatch) for operand in node.operands)
        return are_known and node.kind in FOLDS

    def fold(self, node: Node) -> Sequence[np.ndarray | ByBatch]:
        """Returns the node's outputs."""
        if node.is_constant:
            return self._evaluate(node)
        operands, trials = node.operands, []
        for trial in range(len(TRIAL_BATCHES)):
            node.operands = [given.arrays[trial] if isinstance(given, ByBatch) else given for given in operands]
            trials.append(self._evaluate(node))
        return [by_batch(arrays) for arrays in zip(*trials, strict=True)]

    def _evaluate(self, node: Node) -> list[np.ndarray]:
        result = FOLDS[node.kind](node)
        results = [np.asarray(array) for array in (result if isinstance(result, list) else [result])]
        self._bytes += sum(array.nbytes for array in results)
        if self._bytes > MAX_TOTAL_BYTES:
            raise ConvnetError(f"the model computes over {MAX_TOTAL_BYTES >> 30} GiB of constants; check it.")
        return results


def _constant(node: Node) -> np.ndarray:
    types = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
    for name, dtype in types.items():
        if name in node.attributes:
            return np.array(node.get(name, None), dtype)
    return node.get("value", np.zeros(0))


def _broadcast(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    shape = np.broadcast_shapes(values.shape, tuple(shape))
    check_size(shape, max(values.itemsize, 4))
    return np.broadcast_to(values, shape)


def _cast(node: Node) -> np.ndarray:
    node.ignore("saturate", "round_mode")
    if type_name(node.get("to", 0)) == "BFLOAT16":
        bits = node.constant(0).astype(np.float32).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)  # This rounds to nearest even.
    return node.constant(0).astype(dtype_of(node.get("to", 0)), copy=False)


def _concat(node: Node) -> np.ndarray:
    check_size([sum(part.size for part in map(node.constant, range(len(node.operands))))], node.constant(0).itemsize)
    return np.concatenate(node.operands, node.get("axis", 1))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _elementwise(function: Callable[..., np.ndarray], node: Node) -> np.ndarray:
    operands = [node.constant(index) for index in range(len(node.operands))]
    if isinstance(function, np.ufunc) and len(operands) != function.nin:
        raise ValueError(f"it takes {function.nin} inputs")
    check_size(np.broadcast_shapes(*(operand.shape for operand in operands)), 8)
    node.ignore("broadcast")
    return function(*operands)


def _moved(node: Node) -> np.ndarray:
    return MOVES[node.kind](node, node.constant(0))


def _reduce_prod(node: Node) -> np.ndarray:
    x, axes = node.constant(0), node.setting("axes", 1, [])
    return x.prod(
        tuple(axes) or (() if node.get("noop_with_empty_axes", 0) else None), keepdims=node.get("keepdims", 1)
    )


_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Max": lambda *operands: functools.reduce(np.maximum, operands),
    "Min": lambda *operands: functools.reduce(np.minimum, operands),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": lambda base, exponent: np.power(base, exponent).astype(base.dtype),
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": lambda condition, a, b: np.choose(condition, [b, a]),
}
FOLDS: dict[str, Callable[[Node], np.ndarray | list[np.ndarray]]] = {
    **{kind: functools.partial(_elementwise, function) for kind, function in _ELEMENTWISE.items()},
    **dict.fromkeys(MOVES, _moved),
    "Cast": _cast,
    "CastLike": lambda node: node.constant(0).astype(node.constant(1).dtype, copy=False),
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": lambda node: _broadcast(
        node.get("value", np.zeros(1, np.float32)).reshape(()), node.constant(0).tolist()
    ),
    "Expand": lambda node: _broadcast(node.constant(0), node.constant(1).tolist()),
    "Identity": lambda node: node.constant(0),
    "ReduceProd": _reduce_prod,
    "Shape": lambda node: shape_slice(node, node.constant(0).shape),
}
