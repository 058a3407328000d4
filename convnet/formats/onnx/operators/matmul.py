"""Converts ONNX's matmuls: MatMul, Gemm and Einsum.

All become one form: two operands are broadcast together, multiplied, and summed over their last axes.
"""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.operators.arithmetic import combined
from convnet.formats.onnx.operators.operands import Operand, data_of, data_rank, operand_of, per_sample, reshaped
from convnet.formats.onnx.operators.reductions import reduced
from convnet.formats.onnx.tensors.arrangement import Arrangement, Parts, arranged_array, count, whole, within
from convnet.formats.onnx.tensors.storage import part_name
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError

Labels = Sequence[Hashable]  # They name the axes of an operand.


def transposed(views: Views, x: Operand, perm: Sequence[int]) -> Operand:
    if list(perm) == sorted(perm):
        return x
    return views.transposed(x, perm) if isinstance(x, View) else x.transpose(perm)


def matmul(views: Views, name: str, a: Operand, b: Operand, bias: np.ndarray | None = None) -> View:
    """Multiplies the matrices in the last two axes of operands that have equal ranks."""
    if a.shape[-1] != b.shape[-2]:
        raise ConvnetError(f"matrices of the shapes {a.shape[-2:]} and {b.shape[-2:]} cannot be multiplied.")
    leading = range(len(a.shape) - 2)
    return _einsum(views, name, [(a, [*leading, "m", "k"]), (b, [*leading, "k", "n"])], [*leading, "m", "n"], bias)


def _einsum(
    views: Views, name: str, terms: Sequence[tuple[Operand, Labels]], result: Labels, bias: np.ndarray | None = None
) -> View:
    """Multiplies one or two operands, and sums over the labels that the result lacks."""
    labels = list(dict.fromkeys([*result, *(label for _, own in terms for label in own)]))
    operands = []
    for x, own in terms:
        sizes = dict(zip(own, x.shape, strict=True))
        x = transposed(views, x, [own.index(label) for label in labels if label in sizes])
        operands.append(reshaped(x, [sizes.get(label, 1) for label in labels]))
    if not all(operand.size for operand in operands):
        raise ConvnetError("one of its inputs is empty.")
    shape, summed = np.broadcast_shapes(*(x.shape for x in operands))[: len(result)], range(len(result), len(labels))
    shared = [axis for axis in summed if operands[1:] and min(x.shape[axis] for x in operands) > 1]
    own_name = part_name(name, "sum") if operands[1:] else name
    a, *others = (_summed(views, own_name, x, set(summed) - set(shared)) for x in operands)
    if others:
        a, b = (a, others[0]) if isinstance(a, View) else (others[0], a)
        assert isinstance(a, View)
        a = _of_data(views, name, a, b, shared) if isinstance(b, View) else _linear(views, name, a, b, shared, bias)
    assert isinstance(a, View)
    return a.reshaped(shape)


def _summed(views: Views, name: str, x: Operand, axes: set[int]) -> Operand:
    if isinstance(x, View):
        return reduced(views, name, x, axes, "SUM")
    return x.sum(tuple(axes), keepdims=True) if axes else x


def _roles(a: Operand, b: Operand, summed: Sequence[int]) -> tuple[list[int], list[int], list[int], list[int]]:
    """Returns the result's shape, and its axes that both operands have, that only a has, and that only b has."""
    shape = [1 if axis in summed else max(sizes) for axis, sizes in enumerate(zip(a.shape, b.shape, strict=True))]
    of_a, of_b = ({axis for axis, size in enumerate(x.shape) if size > 1 and axis not in summed} for x in (a, b))
    return shape, sorted(of_a & of_b), sorted(of_a - of_b), sorted(of_b - of_a)


def _linear(
    views: Views, name: str, x: View, weights: np.ndarray, summed: Sequence[int], bias: np.ndarray | None
) -> View:
    """Multiplies by a constant: a fully connected layer, or a 1x1 convolution with a group for each matrix.

    `bias` has a value for each output channel.
    """
    shape, paired, own, added = _roles(x, weights, summed)
    outputs = whole(shape, added)
    if not paired and not own:
        if not (x.order or views.existing_layer(x)) and x.selection.shape[0] == 1:
            # A row that is cut from a matrix, such as a class token, gets a layer that is a vector.
            x = views.of(views.layer(x, Shape(1, 1, x.size)), x.shape)
        matrix = arranged_array(weights, [outputs, whole(x.shape, summed)])
        return views.of(views.draft.fc(name, views.stored(x), x.as_stored(matrix).reshape(matrix.shape), bias), shape)
    stored = Arrangement.of(x)
    groups, inputs = within(stored.parts, paired), within(stored.parts, summed)
    arrangement = stored.rearranged(groups + inputs, within(stored.parts, own))
    source, filters = arrangement.layer(views, x), arranged_array(weights, [groups + outputs, inputs, (), ()])
    return arrangement._replace(channels=groups + outputs).result(
        views,
        name,
        shape,
        lambda own: views.draft.conv(own, source, filters, bias, groups=count(groups) if groups else None),
    )


def _of_data(views: Views, name: str, a: View, b: View, summed: Sequence[int]) -> View:
    """Adds a matmul op. Each operand is transposed by the op if its channels lie the other way round."""
    if not summed:
        return combined(views, name, "MULTIPLY", a, b)
    shape, paired, of_a, of_b = _roles(a, b, summed)
    groups, inner = (within(Arrangement.of(a).parts, axes) for axes in (paired, summed))

    def matrices(x: View, axes: Sequence[int]) -> tuple[Arrangement, Parts, bool]:
        """Returns an arrangement, the parts of x's own axes, and whether those are its channels."""
        stored = Arrangement.of(x)
        own, are_channels = within(stored.parts, axes), not within(stored.channels, summed)
        return stored.rearranged(*((own, groups + inner) if are_channels else (inner, groups + own))), own, are_channels

    (left, rows, is_a_transposed), (right, columns, is_b_plain) = matrices(a, of_a), matrices(b, of_b)
    sources = [left.layer(views, a), right.layer(views, b)]
    fields: dict[str, Any] = {
        "groups": count(groups) if groups else None,
        "transpose_a": is_a_transposed or None,
        "transpose_b": not is_b_plain or None,
    }
    result = Arrangement(columns, groups + rows) if is_a_transposed else left._replace(channels=columns)
    return result.result(views, name, shape, lambda own: views.draft.op(own, sources, "matmul", **fields))


def _rows_times(views: Views, name: str, x: View, matrix: np.ndarray, bias: np.ndarray | None) -> View:
    """Multiplies the last axis by one matrix."""
    if matrix.shape[:1] != x.shape[-1:]:
        raise ConvnetError(f"its weights take {matrix.shape[:1]} values, but its input has the shape {x.shape}.")
    leading = range(len(x.shape) - 1)
    bias = None if bias is None else np.broadcast_to(per_sample(bias, 2), matrix.shape[1])
    return _einsum(views, name, [(x, [*leading, "k"]), (matrix, ["k", "n"])], [*leading, "n"], bias)


def _gemm(views: Views, node: Node) -> View:
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    node.ignore("broadcast")
    x, matrix = data_of(node), node.constant(1)
    x = views.transposed(x, [1, 0]) if node.get("transA", 0) else x
    matrix = matrix.T if node.get("transB", 0) else matrix
    matrix = matrix if alpha == 1 else matrix * np.float32(alpha)
    addend = operand_of(node, 2, x.rank) if any(node.inputs[2:]) else None
    if isinstance(addend, View) or (addend is not None and math.prod(addend.shape[:-1]) > 1):
        scaled = views.scaled(node.part("addend"), addend, beta) if isinstance(addend, View) else addend * beta
        return combined(views, node.result, "ADD", _rows_times(views, node.part("matmul"), x, matrix, None), scaled)
    return _rows_times(views, node.result, x, matrix, None if addend is None else addend.ravel() * np.float32(beta))


def _matmul(views: Views, node: Node) -> View:
    """Converts a MatMul. It has a third input if a pattern merged a bias into it."""
    (a, b), rank = node.operands[:2], data_rank(node)
    if not isinstance(b, View) and (matrix := node.constant(1)).ndim == 1:
        return _rows_times(views, node.result, a, matrix[:, None], None).reshaped(a.shape[:-1])
    if not isinstance(b, View) and matrix.ndim <= rank and matrix.size == np.prod(matrix.shape[-2:]):
        return _rows_times(views, node.result, a, matrix.reshape(matrix.shape[-2:]), node.optional(2))
    if rank < 3:
        raise ConvnetError(MIXES_SAMPLES)
    y = matmul(views, node.result, operand_of(node, 0, rank), operand_of(node, 1, rank))
    return y if isinstance(a, View) or a.ndim > 1 else y.reshaped([*y.shape[:-2], y.shape[-1]])


def _labels(term: str, rank: int) -> list[Hashable]:
    """Returns the labels of an Einsum's term. Those of an ellipsis are numbers, which count from its end."""
    before, ellipsis, after = term.partition("...")
    labels: list[Hashable] = [*before, *(range(len(before + after) - rank, 0) if ellipsis else ()), *after]
    if len(labels) != rank or not re.fullmatch("[a-zA-Z]*", before + after):
        raise ValueError(f"'{term}' does not describe {rank} dimensions")
    if len(set(labels)) < rank:
        raise ConvnetError(f"'{term}' repeats an index, which is not supported.")
    return labels


def parse_equation(node: Node, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """Returns the labels of each input of an Einsum, and those of its result."""
    left, arrow, right = node.get("equation", "").replace(" ", "").partition("->")
    if len(ranks) > 2:
        node.refuse("only one or two inputs are supported.")
    inputs: list[Labels] = [_labels(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    dots = max(sum(isinstance(label, int) for label in labels) for labels in inputs)
    result = _labels(right, len(right.replace("...", "")) + dots * ("..." in right))
    if not {*result} <= {label for labels in inputs for label in labels}:
        raise ValueError(f"no input has all the indices of '{right}'")
    return inputs, result


def _einsum_node(views: Views, node: Node) -> View:
    """Converts an Einsum. Each operand comes as one sample's tensor, with all of the axes that the equation names."""
    inputs, result = parse_equation(node, [len(x.shape) for x in node.operands])
    return _einsum(views, node.result, list(zip(node.operands, inputs, strict=True)), result)


MATMULS: dict[str, Callable[[Views, Node], View]] = {"Einsum": _einsum_node, "Gemm": _gemm, "MatMul": _matmul}
