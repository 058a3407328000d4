"""Converts attention: ONNX's operator, and the groups of nodes that a pattern finds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from convnet.formats.onnx.graph.file import check_size
from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.operators.arithmetic import combined
from convnet.formats.onnx.operators.matmul import matmul
from convnet.formats.onnx.operators.operands import Operand, data_of, data_rank, operand_of, sample_axes
from convnet.formats.onnx.operators.reductions import reduced, softmax
from convnet.formats.onnx.tensors.arrangement import Arrangement, Part, arranged_array, count, within, without
from convnet.formats.onnx.tensors.storage import part_name
from convnet.formats.onnx.tensors.view import Selection, View
from convnet.formats.onnx.tensors.views import Views
from convnet.support.errors import ConvnetError

MASKED = -1e30  # It stands for a bias of -inf, since weights are finite.
MAX_MASKING_SCORE = -1e9  # A score that is set to this or less has no weight beside one that is kept.


@dataclass
class Scores:
    """Stands for factor * q k + bias + the `addends`, which are data."""

    factor: np.ndarray
    bias: np.ndarray
    addends: list[View] = field(default_factory=list)
    cap: float = 0  # If positive, factor * q k is first bounded by cap * tanh(x / cap).
    is_guarded: bool = False  # If True, a query whose scores are all -inf gets zeros.
    is_kept: np.ndarray | bool = True  # It is False where any mask has replaced the score.

    @classmethod
    def plain(cls, axes: int) -> "Scores":
        return cls(np.ones((1,) * axes), np.zeros((1,) * axes))

    def add(self, values: Operand) -> None:
        if isinstance(values, View):
            self.addends.append(values)
        else:
            check_size(np.broadcast_shapes(self.bias.shape, values.shape), 8)
            self.bias = self.bias + values

    def finite_bias(self) -> np.ndarray:
        is_masked = self.bias == -np.inf
        if (is_masked.any(-1) & (self.bias.max(-1) <= MASKED / 2)).any():
            raise ConvnetError("its mask leaves a query no key to attend to, which is not supported.")
        return np.where(is_masked, MASKED, self.bias)


def _swapped(views: Views, x: View) -> View:
    *leading, rows, columns = range(len(x.shape))
    return views.transposed(x, [*leading, columns, rows])


def _attended(views: Views, name: str, qkv: Sequence[View], scores: Scores, axes: Sequence[int]) -> View:
    """Returns softmax(scores) v over those axes. As for a MatMul, k is (..., channels, keys)."""
    q, k, v = qkv
    if q.shape[-1] != k.shape[-2] or k.shape[-1] != v.shape[-2]:
        raise ConvnetError(f"its queries {q.shape}, keys {k.shape} and values {v.shape} do not fit together.")
    shape = (*np.broadcast_shapes(*(x.shape[:-2] for x in qkv)), q.shape[-2], k.shape[-1])
    is_plain = not (scores.addends or scores.cap) and list(axes) == [len(shape) - 1] and scores.factor.shape[-1] == 1
    if is_plain and np.broadcast_shapes(shape, scores.factor.shape, scores.bias.shape) == shape:
        return _fused(views, name, (q, _swapped(views, k), v), scores)
    y = matmul(views, part_name(name, "scores"), q, k)
    if scores.cap:
        y = views.activated(
            part_name(name, "capped"), views.scaled(part_name(name, "scaled"), y, scores.factor / scores.cap), "TANH"
        )
    y = views.scaled(part_name(name, "biased"), y, scores.cap or scores.factor, scores.finite_bias())
    for addend in scores.addends:
        y = combined(views, part_name(name, "sum"), "ADD", y, addend)
    weights = softmax(views, part_name(name, "weights"), y, axes)
    if scores.is_guarded and scores.addends:
        weights = combined(views, part_name(name, "guarded"), "MULTIPLY", weights, _has_key(views, name, y, axes))
    return matmul(views, name, weights, v)


def _has_key(views: Views, name: str, scores: View, axes: Sequence[int]) -> View:
    """Returns 0 where all scores are -inf, and otherwise 1. The scaling keeps a finite score's reciprocal above 0."""
    y = views.scaled(part_name(name, "top"), reduced(views, part_name(name, "max"), scores, axes, "MAXIMUM"), 1e-10)
    for activation in ("RECIPROCAL", "ABS", "SIGN"):
        y = views.activated(part_name(name, activation.lower()), y, activation)
    return y


def _fused(views: Views, name: str, qkv: Sequence[View], scores: Scores) -> View:
    """Adds an attention op. Leading axes are its heads where q has them in its channels, and otherwise its groups."""
    (q, k, v), factor, bias = qkv, scores.factor, scores.finite_bias()
    tokens, channels = len(q.shape) - 2, len(q.shape) - 1
    if factor.size > 1 or not 0 < factor.item() < math.inf:
        q, factor = views.scaled(part_name(name, "q"), q, factor), np.ones(1)
    (q, q_factor), (k, k_factor) = _unscaled(q), _unscaled(k)
    leading = np.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    q, k, v = (views.broadcast(part_name(name, "broadcast"), x, (*leading, *x.shape[-2:])) for x in (q, k, v))
    stored = Arrangement.of(q)
    heads = without(stored.channels, [tokens, channels]) if within(stored.channels, [channels]) else ()
    groups = tuple(part for part in without(stored.parts, [tokens, channels]) if part not in heads)

    def arranged(x: View, tokens_like: View, channels_like: View) -> Arrangement:
        own_tokens, own_channels = (
            within(Arrangement.of(tokens_like).parts, [tokens]),
            within(Arrangement.of(channels_like).parts, [channels]),
        )
        return Arrangement.of(x).rearranged(heads + own_channels, groups + own_tokens)

    arrangements = [arranged(q, q, q), arranged(k, k, q), arranged(v, k, v)]
    sources = _packed(views, name, (q, k, v), arrangements) or [
        own.layer(views, x) for own, x in zip(arrangements, (q, k, v), strict=True)
    ]
    fields = {
        "heads": count(heads),
        "scale": factor.item() * q_factor * k_factor,
        "groups": count(groups) if groups else None,
    }
    weight = None
    if bias.any():
        keys = tuple(part._replace(axis=channels) for part in within(arrangements[1].pixels, [tokens]))
        matrices = groups + heads if any(bias.shape[part.axis] > 1 for part in groups) else heads
        matrices = matrices if math.prod(bias.shape[:-2]) > 1 else ()
        bias = np.broadcast_to(bias, (*bias.shape[:-2], q.shape[-2], k.shape[-2]))
        weight = arranged_array(bias, [keys, matrices, within(arrangements[0].pixels, [tokens])])
        fields["biases"] = count(matrices)
    return (
        arrangements[0]
        ._replace(channels=arrangements[2].channels)
        .result(
            views,
            name,
            (*q.shape[:-1], v.shape[-1]),
            lambda own: views.draft.op(own, sources, "attention", weight, **fields),
        )
    )


def _unscaled(x: View) -> tuple[View, float]:
    """Returns a view without its scale, and that scale, if it is one positive number that is yet to be applied."""
    selection = x.selection
    if selection.scale.size > 1 or selection.shift.any() or not selection.is_scaled or not selection.scale.item() > 0:
        return x, 1
    return replace(x, selection=Selection(selection.layer, selection.indices)), selection.scale.item()


def _packed(views: Views, name: str, qkv: Sequence[View], arrangements: Sequence[Arrangement]) -> list[str]:
    """Returns the one layer that the op needs if q, k and v are the thirds of a layer's channels, or else no layer."""
    q, stored, wanted = qkv[0], Arrangement.exact(qkv[0]), arrangements[0]
    layer = views.of(q.selection.layer)
    channels, *pixels = layer.selection.indices
    if (
        len({(x.selection.layer, x.shape, x.order, x.selection.shape, x.selection.is_scaled) for x in qkv}) > 1
        or q.selection.is_scaled
    ):
        return []
    is_whole = all(
        list(own) == list(full) for x in qkv for own, full in zip(x.selection.indices[1:], pixels, strict=True)
    )
    if not stored or not is_whole or [index for x in qkv for index in x.selection.indices[0]] != list(channels):
        return []
    third = (Part(len(q.shape), 1, 3),)
    packed = stored._replace(channels=third + stored.channels).view(views, q.selection.layer, (*q.shape, 3))
    return [
        wanted._replace(channels=third + wanted.channels).layer(views, replace(packed, name=part_name(name, "qkv")))
    ]


def _recognized(views: Views, node: Node) -> View:
    """Converts what a pattern found. Each of its `steps` takes further operands, in their order."""
    if (rank := data_rank(node)) < 3:
        raise ConvnetError(MIXES_SAMPLES)
    others = iter([operand_of(node, index, rank) for index in range(len(node.operands))][3:])
    qkv, scores = [data_of(node, index) for index in range(3)], Scores.plain(rank - 1)
    scores.is_guarded = node.get("is_guarded", False)
    for place, step in map(str.split, node.get("steps", [])):
        values = next(others)
        if step == "Add":
            scores.add(values)
            continue
        assert isinstance(values, np.ndarray)
        if step in ("Keep", "Fill"):
            _mask(views, node, scores, values.astype(bool) == (step == "Keep"), np.asarray(next(others), float))
        elif place == "scores" or values.size == 1:
            _multiply(views, node, scores, values.astype(float) ** (1 if step == "Mul" else -1))
        else:
            function, index = "MULTIPLY" if step == "Mul" else "DIVIDE", "qk".index(place)
            qkv[index] = combined(views, node.part(place), function, qkv[index], values)
    is_old = node.opset < 13
    (axis,) = sample_axes(node, [node.get("axis", 1 if is_old else -1)], qkv[0])
    return _attended(views, node.result, qkv, scores, range(axis, rank - 1 if is_old else axis + 1))


def _multiply(views: Views, node: Node, scores: Scores, factor: np.ndarray) -> None:
    check_size(np.broadcast_shapes(scores.factor.shape, scores.bias.shape, factor.shape), 8)
    scores.factor, scores.bias = scores.factor * factor, scores.bias * factor if scores.bias.any() else scores.bias
    scores.addends = [views.scaled(node.part("addend"), addend, factor) for addend in scores.addends]


def _mask(views: Views, node: Node, scores: Scores, is_kept: np.ndarray, fill: np.ndarray) -> None:
    """Replaces the scores that are not kept. A `fill` that leaves them no weight can be a mere bias."""
    check_size(np.broadcast_shapes(scores.bias.shape, is_kept.shape, fill.shape), 8)
    bias = np.where(is_kept, scores.bias, fill)
    scores.is_kept = kept_by_all = is_kept & scores.is_kept
    if fill.max() > MAX_MASKING_SCORE or not kept_by_all.any(-1).all():
        _multiply(views, node, scores, kept_by_all.astype(float))
    scores.bias = bias


def _split_heads(views: Views, x: View, heads: int) -> View:
    return views.transposed(x.reshaped([*x.shape[:2], heads, _quotient(x.shape[2], heads)]), [0, 2, 1, 3])


def _quotient(total: int, parts: int) -> int:
    if parts < 1 or total % parts:
        raise ValueError(f"{total} cannot be split into {parts} equal parts")
    return total // parts


def _attention(views: Views, node: Node) -> View:
    """Converts an Attention, whose operands keep their first axis. Several heads of q may share one of k and v."""
    if any(node.inputs[4:]):
        node.refuse("a cache of keys and values is not supported.")
    node.ignore("softmax_precision", "qk_matmul_output_mode")
    counts = [node.get(f"{x}_num_heads", 0) for x in ("q", "kv", "kv")]
    qkv = [data_of(node, index) for index in range(3)]
    q, k, v = (x if x.shape[3:] else _split_heads(views, x, heads) for x, heads in zip(qkv, counts, strict=True))
    (sequences, heads, queries, channels), (_, shared, keys, _) = q.shape, k.shape
    scores = Scores.plain(5)
    scores.factor *= node.get("scale", channels**-0.5)
    scores.cap, scores.is_guarded = max(node.get("softcap", 0.0), 0), True

    def grouped(shape: Sequence[int]) -> list[int]:
        """Splits the heads into those of k, and those that share each."""
        return [shape[0], min(shared, shape[1]), _quotient(shape[1], min(shared, shape[1])), *shape[2:]]

    if any(node.inputs[3:4]):
        mask = node.constant(3)  # A mask that is data could be either bool or float, which layers do not tell.
        mask = (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask).reshape((1, 1, 1, 1, *mask.shape)[-4:])
        mask = np.pad(mask, [(0, 0)] * 3 + [(0, keys - mask.shape[-1])], constant_values=-np.inf)
        if mask.shape[1] not in (1, heads):
            raise ConvnetError(f"its mask of shape {mask.shape} does not fit {heads} heads and {keys} keys.")
        scores.add(mask.reshape(grouped(mask.shape)))
    if node.get("is_causal", 0):
        check_size((queries, keys), 8)
        scores.add(np.where(np.tri(queries, keys), 0, -np.inf))
    q, k, v = (x.reshaped(grouped(x.shape)) for x in (q, k, v))
    y = _attended(views, node.result, (q, _swapped(views, k), v), scores, [4]).reshaped(
        [sequences, heads, queries, v.shape[-1]]
    )
    return (
        y if qkv[0].shape[3:] else views.transposed(y, [0, 2, 1, 3]).reshaped([sequences, queries, heads * v.shape[-1]])
    )


ATTENTION: dict[str, Callable[[Views, Node], View]] = {"Attention": _attention, "fused.Attention": _recognized}
