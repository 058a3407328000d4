"""Converts ONNX's comparisons, logical operators and Where. A mask is data that holds zeros and ones."""

import functools
from collections.abc import Callable

import numpy as np

from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.graph.node import Node
from convnet.formats.onnx.operators.arithmetic import LARGEST, RELU, binary, combined, operands_of
from convnet.formats.onnx.operators.operands import Operand, data_of
from convnet.formats.onnx.tensors.storage import part_name
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views

# For each comparison of a and b: whether it starts from b - a, the function of that difference, and whether it is true
# where the function is 0.
COMPARISONS = {
    "Equal": (False, "ABS", True),
    "Greater": (False, RELU, False),
    "GreaterOrEqual": (True, RELU, True),
    "Less": (True, RELU, False),
    "LessOrEqual": (False, RELU, True),
    "Xor": (False, "ABS", False),
}


def compared(views: Views, name: str, kind: str, a: Operand, b: Operand) -> View:
    """Returns the mask of one of the COMPARISONS."""
    is_swapped, function, is_negated = COMPARISONS[kind]
    difference = combined(views, part_name(name, "difference"), "SUBTRACT", *((b, a) if is_swapped else (a, b)))
    excess = views.activated(part_name(name, "excess"), difference, function)
    mask = views.activated(part_name(name, "sign") if is_negated else name, excess, "SIGN")
    return views.scaled(name, mask, -1, 1) if is_negated else mask


def _comparison(views: Views, node: Node) -> View:
    a, b = operands_of(node)
    return compared(views, node.result, node.kind, a, b)


def _where(views: Views, node: Node) -> View:
    """Multiplies each choice by a mask, and adds the results."""
    mask, first, second = operands_of(node)
    check_size(shape := np.broadcast_shapes(mask.shape, first.shape, second.shape), 8)
    inverse = views.scaled(node.part("inverse"), mask, -1, 1) if isinstance(mask, View) else np.asarray(1.0 - mask)
    terms: list[Operand] = []
    for own, choice in ((mask, first), (inverse, second)):
        if isinstance(choice, np.ndarray):
            choice = np.asarray(np.clip(choice.astype(float), -LARGEST, LARGEST))
        if isinstance(own, np.ndarray) and isinstance(choice, np.ndarray):
            terms.append(np.where(own, choice, 0))
        else:
            terms.append(combined(views, node.part("masked"), "MULTIPLY", own, choice))
    return views.broadcast(node.result, combined(views, node.result, "ADD", terms[0], terms[1]), shape)


MASKS: dict[str, Callable[[Views, Node], View]] = {
    **dict.fromkeys(COMPARISONS, _comparison),
    "And": functools.partial(binary, "MULTIPLY"),
    "Not": lambda views, node: views.scaled(node.result, data_of(node), -1, 1),
    "Or": functools.partial(binary, "MAXIMUM"),
    "Where": _where,
}
