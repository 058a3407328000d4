"""A recurrent edge as ONNX nodes: an RNN, GRU or LSTM for each stack."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto

from convnet.formats.onnx.exporting.nodes import Nodes, Value
from convnet.formats.pbtxt.edges.recurrent import Recurrent
from convnet.formats.pbtxt.schema import FINALS, INITIALS
from convnet.ir.parameters import Parameter
from convnet.ir.weights import Weights
from cudamat.ops.recurrent import Cell

ABSENT = Value("")
GATE_ORDERS = {Cell.GRU: [1, 0, 2], Cell.LSTM: [0, 3, 1, 2]}  # ONNX has z, r, n; and i, o, f, g


def recur(
    nodes: Nodes, edge: Recurrent, x: Value, given: Mapping[str, Value], weights: Weights
) -> tuple[Value, dict[str, Value]]:
    """Its result and its final states. Those, and what it is `given`, are by the type of edge that carries them."""
    config, directions, swap = edge.config, edge.directions, (1, 0, 2)
    attributes: dict[str, object] = {
        "hidden_size": edge.hidden,
        "direction": "bidirectional" if config.bidirectional else "forward",
    }
    attributes |= {"linear_before_reset": 1} if edge.cell is Cell.GRU else {}
    attributes |= {"activations": ["Relu"] * directions} if edge.cell is Cell.RELU else {}

    def matrices(parameters: Sequence[Parameter]) -> np.ndarray:
        """A row for each gate's unit, in each direction."""
        values = np.stack([weights[p.name].transpose(0, 3, 1, 2) for p in parameters])
        by_gate = values.reshape(directions, edge.cell.gates, edge.hidden, -1)
        return by_gate[:, GATE_ORDERS.get(edge.cell, [0])].reshape(directions, edge.cell.gates * edge.hidden, -1)

    lengths = nodes.add("Cast", nodes.reshape(given["LENGTHS"]), to=TensorProto.INT32) if "LENGTHS" in given else ABSENT
    starts = {
        final: nodes.add(
            "Transpose", nodes.reshape(given[kind], config.num_stacks * directions, edge.hidden), perm=swap
        )
        for kind, final in zip(INITIALS, FINALS, strict=True)
        if kind in given
    }
    ends: dict[str, list[Value]] = {kind: [] for kind in edge.finals}
    x = nodes.add("Transpose", nodes.reshape(x, edge.frames, edge.source.size), perm=swap)
    for first in range(0, len(edge.shares), directions):
        sides, bounds = [*zip(*edge.shares[first : first + directions], strict=True)], [[first], [first + directions]]
        pair = [nodes.shared(side[0].weight.name, matrices([share.weight for share in side])) for side in sides]
        biases = [matrices([s.bias for s in side if s.bias])[..., 0] for side in sides if not config.has_no_bias]
        states = [nodes.add("Slice", starts[kind], *np.array(bounds)) if kind in starts else ABSENT for kind in ends]
        operands = *pair, np.hstack(biases) if biases else ABSENT, lengths, *states
        y = nodes.add(edge.type_name.split("_")[0], x, *operands, **attributes)
        for (kind, own), start, end in zip(ends.items(), states, [nodes.next_output() for _ in ends], strict=True):
            if kind in starts and lengths is not ABSENT:  # ONNX Runtime ends a case without frames in zeros
                has_frames = nodes.add("Cast", nodes.reshape(lengths, 1), to=TensorProto.BOOL)
                end = nodes.add("Where", has_frames, end, start)
            own.append(end)
        x = nodes.add("Reshape", nodes.add("Transpose", y, perm=(0, 2, 1, 3)), np.array([0, 0, -1]))

    def by_case(value: Value, channels: int) -> Value:
        return nodes.reshape(nodes.add("Transpose", value, perm=swap), channels, 1, 1)

    finals = {kind: by_case(nodes.add("Concat", *own, axis=0), edge.state_channels) for kind, own in ends.items()}
    return by_case(x, edge.shape.channels), finals
