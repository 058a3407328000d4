"""Converts ONNX's RNN, GRU and LSTM."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from convnet.formats.onnx.graph.node import MIXES_SAMPLES, Node
from convnet.formats.onnx.operators.movement import tensor_of, trials
from convnet.formats.onnx.tensors.batches import Batched, is_data
from convnet.formats.onnx.tensors.view import View
from convnet.formats.onnx.tensors.views import Views
from convnet.formats.pbtxt.edges import CELLS
from convnet.ir.ops.recurrent import ONNX_GATE_ORDERS
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError

# Each operator's edge type for each list of activations that it may have. The first list is the default.
EDGE_TYPES: dict[str, dict[tuple[str, ...], str]] = {
    "GRU": {("Sigmoid", "Tanh"): "GRU"},
    "LSTM": {("Sigmoid", "Tanh", "Tanh"): "LSTM"},
    "RNN": {("Tanh",): "RNN_TANH", ("Relu",): "RNN_RELU"},
}
LENGTHS, PEEPHOLES = 4, 7  # These are positions among the inputs, as are the values below.
STATES = {"state": 5, "cell": 6}


def _edge_type(node: Node, directions: int) -> str:
    """Returns the type of the node's edge, and refuses the variants that no edge computes."""
    choices = {own * directions: kind for own, kind in EDGE_TYPES[node.kind].items()}
    if (activations := tuple(node.get("activations", list(next(iter(choices)))))) not in choices:
        node.refuse(f"the activations {list(activations)} are not supported.")
    if node.kind == "GRU" and not node.get("linear_before_reset", 0):
        node.refuse("linear_before_reset=0 is not supported; only 1 is, as PyTorch and Keras write it.")
    if (peepholes := node.optional(PEEPHOLES)) is not None and peepholes.any():
        node.refuse("peepholes are not supported.")
    node.require("input_forget", 0)
    return choices[activations]


def _initial(views: Views, node: Node, x: Batched, role: str, shape: tuple[int, int]) -> str | None:
    """Returns the layer of an initial state, or None if that is zeros. `shape` is (directions, hidden)."""
    if not any(node.inputs[STATES[role] : STATES[role] + 1]):
        return None
    state, axis = node.operands[STATES[role]], 1 - node.get("layout", 0)
    if is_data(state):
        if (given := Batched.of(state, views.batch)).axis != x.axis:
            raise ConvnetError(MIXES_SAMPLES)
        state = given.view
    else:
        state = x.one_sample(node.inputs[STATES[role]], state, axis)
    if state.shape != (*shape[:axis], 1, *shape[axis:]):
        raise ValueError(f"its initial {role} has the shape {state.shape}")
    if isinstance(state, View):
        return views.layer(state, Shape(1, 1, state.size))
    return views.layer(views.constant(node.part(f"initial_{role}"), state.ravel())) if state.any() else None


def _set_weights(views: Views, node: Node, edge: str, kind: str, shape: tuple[int, int, int]) -> None:
    """Gives an edge the node's weights, with the gates in PyTorch's order. `shape` is (directions, hidden, inputs)."""
    (directions, hidden, inputs), cell = shape, CELLS[kind]
    rows, order = cell.gates * hidden, np.argsort(ONNX_GATE_ORDERS.get(cell, [0]))
    arrays = {"weight_ih": (node.constant(1), inputs), "weight_hh": (node.constant(2), hidden)}
    if (biases := node.optional(3)) is not None:
        arrays |= {"bias_ih": (biases[:, :rows, None], 1), "bias_hh": (biases[:, rows:, None], 1)}
    for role, (values, columns) in arrays.items():
        if values.shape != (directions, rows, columns):
            raise ValueError(f"its {role} has the shape {values.shape}")
        for suffix, own in zip(("_l0", "_l0_reverse"), values, strict=False):
            stored = (1, 1, 1, rows) if role.startswith("bias") else (rows, 1, 1, columns)
            views.draft.arrays[f"{edge}:{role}{suffix}"] = own.reshape(cell.gates, -1)[order].reshape(stored)


def _recurrent(views: Views, node: Node) -> list[Batched]:
    """Makes a frame of each step, runs a recurrent edge, and joins the frames again."""
    x, axis, direction = tensor_of(views, node), 1 - node.get("layout", 0), node.get("direction", "forward")
    if direction not in ("bidirectional", "reverse"):
        node.require("direction", "forward")
    directions, hidden = 1 + (direction == "bidirectional"), node.constant(2).shape[-1]
    node.require("hidden_size", hidden)
    kind, (steps, inputs) = _edge_type(node, directions), (x.shape[1 - axis], x.shape[2])
    if x.ndim != 3 or x.axis not in (None, axis):
        raise ConvnetError(MIXES_SAMPLES)
    if x.shape[axis] > 1:
        node.refuse("it runs over several sequences of each sample; only one is supported.")
    if any(node.inputs[LENGTHS : LENGTHS + 1]) and any(
        (own.constant(LENGTHS) != steps).any() for _, own in trials(views, node)
    ):
        node.refuse("sequences that are shorter than the input are not supported.")
    times, draft = range(steps)[:: -1 if direction == "reverse" else 1], views.draft
    sequence = views.selected(node.part("reversed"), x.view, 1 - axis, times)
    source = draft.op(node.part("frames"), views.layer(sequence, Shape(1, 1, x.view.size)), "reframe", frames=steps)
    roles = list(STATES)[: 1 + (kind == "LSTM")]
    fields: dict[str, Any] = {f"initial_{role}": _initial(views, node, x, role, (directions, hidden)) for role in roles}
    fields |= {"bidirectional": directions > 1 or None, "has_no_bias": node.optional(3) is None or None}
    cells = draft.layer("recurrent", node.part("cells"), source, directions * hidden, kind, **fields)
    _set_weights(views, node, f"{source}:{cells}", kind, (directions, hidden, inputs))
    y = views.of(draft.op(node.part("joined"), cells, "reframe"), (steps, directions, hidden))
    y = views.selected(node.result, y, 0, times).reshaped((steps, directions, 1, hidden) if axis else (1, *y.shape))
    results = [replace(x, view=y, axis=x.axis and 2)]
    for role in roles:
        final = draft.layer("add", node.part(role), [cells], edge_type=f"FINAL_{role.upper()}")
        results.append(replace(x, view=views.of(final, (directions, 1, hidden) if axis else (1, directions, hidden))))
    return results


RECURRENT: dict[str, Callable[[Views, Node], list[Batched]]] = dict.fromkeys(EDGE_TYPES, _recurrent)
