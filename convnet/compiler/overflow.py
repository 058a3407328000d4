"""Detects an overflow anywhere in a float16 forward pass, even one that a later op hides.

Kernels compute in float32, so a value overflows only where it is stored, and it then becomes an infinity. Most ops pass
an infinity on to the results, where it is found for free. A ReLU6, a softmax or a max pool does not. So each stored
tensor whose infinities are not sure to show gets a probe: a float32 sum for each sample, which is finite only if all of
its terms are. On Hopper, ResNet-50 needs only one, before its max pool. A transformer needs one for each attention.
Networks with ReLU6, or with a ReLU after depthwise convolutions, need one in most blocks.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import IntEnum

import numpy as np

from convnet.ir.graph import Graph
from convnet.ir.nodes import Call, Node
from convnet.ir.non_finite import NonFinite
from convnet.ir.op import Op
from convnet.ir.parameters import Parameter
from convnet.ir.tape import Tape
from convnet.ir.values import Value
from cudamat.ops.broadcast import Term, broadcast
from cudamat.ops.images import pitch_of
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer

LIKELY_ENOUGH_FILTERS = 64  # These nearly always have both signs, which saves reading the others.


class Visible(IntEnum):
    """Says which non-finite elements of a value are sure to make a result or a probe non-finite."""

    NONE = 0
    POSITIVE = 1  # +inf and NaN
    ALL = 2


class OverflowProbes:
    """Adds probes to the nodes of one program. The caller checks that their `sums` and the `results` are finite."""

    def __init__(self, graph: Graph, results: Collection[Value], weight_of: Callable[[Parameter], np.ndarray]) -> None:
        self._graph, self._results, self._weight_of = graph, results, weight_of
        self.probed: list[Value] = []
        self.sums: Buffer | None = None  # (probe, sample, 1)

    def added_to(self, nodes: Sequence[Node], tape: Tape, buffers: Mapping[Value, Buffer]) -> list[Node]:
        """Returns the nodes with each probe after the node that writes its tensor. Fused values are never rounded."""
        written = {out for node in nodes for out in node.outputs if out.dtype is tape.precision.dtype}
        stored: dict[Buffer, Value] = {}
        for value, buffer in buffers.items():  # An identity shares the buffer of an earlier value.
            if buffer in written:
                stored.setdefault(buffer, value)
        self.probed = self._needing_probes(set(stored.values()))
        if not self.probed:
            return list(nodes)
        device, samples = tape.store.device, tape.batch_size
        pitch = pitch_of(device, 1)
        self.sums = sums = device.zeros((len(self.probed), samples, 1), FLOAT32, pitch)
        outs = {
            buffers[value]: sums.view((samples, 1, 1, 1), pitch, index * samples * pitch)
            for index, value in enumerate(self.probed)
        }
        probed = []
        for node in nodes:
            probes = [Call([x], [outs[x]], functools.partial(_sum, x, outs[x])) for x in node.outputs if x in outs]
            for probe in probes:
                probe.label = node.label
            probed += [node, *probes]
        return probed

    def _needing_probes(self, stored: Collection[Value]) -> list[Value]:
        """Walks back from the results. A probe also serves the values before it whose infinities reach it."""
        visible = defaultdict(lambda: Visible.NONE, dict.fromkeys(self._results, Visible.ALL))
        probed = []

        def require(value: Value, needed: Visible) -> None:
            if value in stored and visible[value] < needed:
                probed.append(value)
                visible[value] = Visible.ALL

        for op in reversed(self._graph.ops):
            needs = {NonFinite.SATURATES: Visible.NONE, NonFinite.RECTIFIES: Visible.POSITIVE}
            for value in op.outputs:
                require(value, needs.get(op.non_finite, Visible.ALL))
            through = self._visible_through(op, visible[op.y])
            for value in op.inputs:
                visible[value] = max(visible[value], through)
        for value in self._graph.inputs:
            require(value, Visible.ALL)
        return probed

    def _visible_through(self, op: Op, after: Visible) -> Visible:
        match op.non_finite:
            case NonFinite.KEEPS_SIGN:
                return after
            case NonFinite.RECTIFIES:
                return min(after, Visible.POSITIVE)
            case NonFinite.KEEPS | NonFinite.MIXES if after is Visible.ALL:
                return Visible.ALL
            case NonFinite.MIXES if after is Visible.POSITIVE and self._has_both_signs(op):
                return Visible.ALL
        return Visible.NONE

    def _has_both_signs(self, op: Op) -> bool:
        """Returns whether some filter turns either infinity into +inf or NaN, at each tap and channel."""
        filters = self._weight_of(op.parameters["weight"])
        groups = filters.reshape(op.filter_groups, len(filters) // op.filter_groups, -1)
        parts = groups[:, :LIKELY_ENOUGH_FILTERS], groups
        return any((part.max(axis=1) >= 0).all() and (part.min(axis=1) <= 0).all() for part in parts)


def _sum(x: Buffer, out: Buffer) -> list[Launch]:
    samples, (images, height, width, channels) = out.shape[0], x.shape
    return broadcast(Term.COPY, [x.view((samples, images // samples * height, width, channels), x.pitch)], out)
