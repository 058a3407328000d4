"""Evaluates the nodes that do not depend on the data: transforms of weights, masks and shape arithmetic."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convnet.formats.onnx.folding.moves import MOVES
from convnet.formats.onnx.folding.reference import can_evaluate, evaluate
from convnet.formats.onnx.graph.file import MAX_TENSOR_BYTES, check_size, dtype_of, type_name
from convnet.formats.onnx.graph.node import Node, counted
from convnet.formats.onnx.tensors.batches import TRIAL_BATCHES, ByBatch, at_trial, by_batch
from convnet.support.errors import ConvnetError

MAX_TOTAL_BYTES = 4 * MAX_TENSOR_BYTES


def shape_slice(node: Node, shape: Sequence[int]) -> np.ndarray:
    """Returns the result of a Shape node whose input has `shape`."""
    return np.array(shape[node.get("start", 0) : node.get("end", len(shape))], np.int64)


class ConstantFolder:
    """Evaluates nodes, and counts the bytes of their results so that a small file cannot exhaust the memory."""

    def __init__(self) -> None:
        self._bytes = 0

    def can_fold(self, node: Node) -> bool:
        are_known = all(operand is None or isinstance(operand, np.ndarray | ByBatch) for operand in node.operands)
        return are_known and self.knows(node)

    def knows(self, node: Node) -> bool:
        """Returns whether the node's operator can be evaluated on constants."""
        return node.kind in FOLDS or can_evaluate(node)

    def fold(self, node: Node) -> Sequence[np.ndarray | ByBatch]:
        """Returns the node's outputs."""
        if node.is_constant:
            return self._evaluate(node)
        trials = [self._evaluate(at_trial(node, trial)) for trial in range(len(TRIAL_BATCHES))]
        return [by_batch(arrays) for arrays in zip(*trials, strict=True)]

    def release(self, value: np.ndarray | ByBatch) -> None:
        """Stops counting a result that nothing needs any more."""
        self._bytes -= sum(array.nbytes for array in (value.arrays if isinstance(value, ByBatch) else [value]))

    def _evaluate(self, node: Node) -> list[np.ndarray]:
        result = FOLDS.get(node.kind, evaluate)(node)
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


def _modulo(node: Node) -> np.ndarray:
    return _elementwise(np.fmod if node.get("fmod", 0) else np.mod, node)


def _reduce(function: Callable[..., Any], node: Node) -> np.ndarray:
    x, axes = node.constant(0), node.setting("axes", 1, [])
    axis = tuple(axes) or (() if node.get("noop_with_empty_axes", 0) else None)
    node.ignore("noop_with_empty_axes")
    return np.asarray(function(_widened(x), axis, keepdims=bool(node.get("keepdims", 1)))).astype(x.dtype)


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.dtype == np.float16 else x


def _batch_norm(node: Node) -> np.ndarray:
    """Evaluates the first output of a batch norm. PyTorch standardizes weights with one that is in training mode."""
    x = node.constant(0)
    gamma, beta, mean, variance = (_widened(node.constant(i)).reshape(-1, *[1] * (x.ndim - 2)) for i in range(1, 5))
    node.require("spatial", 1)
    node.ignore("is_test", "momentum")
    if node.get("training_mode", 0) or any(node.outputs[1:]):
        axes = (0, *range(2, x.ndim))
        mean, variance = _widened(x).mean(axes, keepdims=True), _widened(x).var(axes, keepdims=True)
    return ((x - mean) * (gamma / np.sqrt(variance + node.get("epsilon", 1e-5))) + beta).astype(x.dtype, copy=False)


def _range(node: Node) -> np.ndarray:
    start, limit, step = (node.constant(index).reshape(()) for index in range(3))
    check_size([count := max(math.ceil((limit - start) / step), 0)], 8)
    return (start + step * np.arange(count)).astype(start.dtype)


def _tile(node: Node) -> np.ndarray:
    x, repeats = node.constant(0), node.constant(1).tolist()
    check_size([size * count for size, count in zip(x.shape, repeats, strict=True)], x.itemsize)
    return np.tile(x, repeats)


def _scatter(node: Node) -> np.ndarray:
    if node.get("reduction", "none") != "none":
        return evaluate(node)[0]
    result = node.constant(0).copy()
    result[tuple(np.moveaxis(node.constant(1), -1, 0))] = node.constant(2)
    return result


def _softmax(node: Node) -> np.ndarray:
    """Evaluates a Softmax or a LogSoftmax. Before opset 13, it spans all axes from `axis` on."""
    x, is_old = node.constant(0), node.opset < 13
    (axis,) = counted([node.get("axis", 1 if is_old else -1)], x.ndim)
    axes = tuple(range(axis, x.ndim if is_old else axis + 1))
    shifted = _widened(x) - x.max(axes, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))
    return (logs if node.kind == "LogSoftmax" else np.exp(logs)).astype(x.dtype)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceMax": np.max,
    "ReduceMean": np.mean,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{kind: getattr(np, kind.lower()) for kind in ("Abs", "Add", "Ceil", "Cos", "Equal", "Exp", "Floor", "Log")},
    **{kind: getattr(np, kind.lower()) for kind in ("Greater", "Less", "Reciprocal", "Sign", "Sin", "Sqrt", "Tanh")},
    **{kind: getattr(np, f"logical_{kind.lower()}") for kind in ("And", "Not", "Or")},
    "Div": _divide,
    "GreaterOrEqual": np.greater_equal,
    "LessOrEqual": np.less_equal,
    "Max": lambda *operands: functools.reduce(np.maximum, operands),
    "Min": lambda *operands: functools.reduce(np.minimum, operands),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": lambda base, exponent: np.power(base, exponent).astype(base.dtype),
    "Sub": np.subtract,
    "Where": lambda condition, a, b: np.where(condition, a, b),
}
# These are the operators that exporters commonly apply to constants. `evaluate` takes the others.
FOLDS: dict[str, Callable[[Node], np.ndarray | list[np.ndarray]]] = {
    **{kind: functools.partial(_elementwise, function) for kind, function in _ELEMENTWISE.items()},
    **dict.fromkeys(MOVES, _moved),
    **{kind: functools.partial(_reduce, function) for kind, function in _REDUCTIONS.items()},
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": lambda node: node.constant(0).astype(node.constant(1).dtype, copy=False),
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": lambda node: _broadcast(
        node.get("value", np.zeros(1, np.float32)).reshape(()), node.constant(0).tolist()
    ),
    "Expand": lambda node: _broadcast(node.constant(0), node.constant(1).tolist()),
    "Identity": lambda node: node.constant(0),
    "Mod": _modulo,
    "Range": _range,
    "ScatterND": _scatter,
    "Shape": lambda node: shape_slice(node, node.constant(0).shape),
    "Size": lambda node: np.array(node.constant(0).size),
    "Tile": _tile,
}
