"""Rewrites a graph into one that gives the same results with less work."""

import dataclasses
from collections.abc import Collection

import numpy as np

from convnet.ir.graph import Graph
from convnet.ir.op import Op
from convnet.ir.ops.batch_norm import BatchNorm
from convnet.ir.ops.conv import Conv
from convnet.ir.ops.identity import Identity
from convnet.ir.parameters import Parameter
from convnet.ir.values import Value
from convnet.ir.weights import Weights


class FoldedBatchNorms:
    """Moves batch norms into the convolutions before them, for inference. `graph` gives the same `results`."""

    def __init__(self, graph: Graph, weights: Weights, results: Collection[Value]) -> None:
        self._weights, self._producers, self._uses = weights, graph.producers(), graph.parameter_uses()
        self._readers = graph.reader_counts()
        self._readers.update(results)
        self._scales: dict[Parameter, np.ndarray] = {}
        self._shifts: dict[Parameter, np.ndarray] = {}
        replacements: dict[Op, Op] = {}
        for op in graph.ops:
            if isinstance(op, BatchNorm) and (convs := self._convolutions_summed_into(op.x)):
                scale, shift = op.coefficients(weights)
                replacements[op] = Identity(name=op.name, label=op.label, inputs=op.inputs, outputs=op.outputs)
                replacements[convs[0]] = first = _with_bias(convs[0])
                self._scales |= {p: scale for conv in (first, *convs[1:]) for p in conv.parameters.values()}
                self._shifts[first.parameters["bias"]] = shift
        self.graph = Graph([replacements.get(op, op) for op in graph.ops])

    def value(self, parameter: Parameter) -> np.ndarray:
        """Returns the values of one of `graph`'s parameters."""
        if (scale := self._scales.get(parameter)) is None:
            return self._weights[parameter.name]
        if parameter.role == "weight":
            return np.multiply(self._weights[parameter.name], scale.astype(np.float32)[:, None, None, None], order="C")
        bias = self._weights.get(parameter.name, np.zeros(parameter.shape))
        by_channel = bias.reshape(-1, len(scale))  # An unshared bias has the channels of each pixel and frame.
        return (by_channel * scale + self._shifts.get(parameter, 0)).reshape(bias.shape)

    def _convolutions_summed_into(self, total: Value) -> list[Conv]:
        """Returns the convolutions whose sum is `total`, or none if it has other terms or another op would notice."""
        convs, terms = [], [total]
        while terms:
            term = terms.pop()
            if self._readers[term] > 1 or not (op := self._producers.get(term)):
                return []
            if op.is_sum_at_inference:
                terms += reversed(op.inputs)
            elif isinstance(op, Conv) and op.is_linear and self._uses[op.parameters["weight"]] == 1:
                convs.append(op)
            else:
                return []
        return convs


def _with_bias(conv: Conv) -> Conv:
    if "bias" in conv.parameters:
        return conv
    bias = Parameter("bias", (1, 1, 1, conv.filters), owner_name=conv.parameters["weight"].owner_name)
    return dataclasses.replace(conv, has_bias=True, shares_bias=True, parameters=conv.parameters | {"bias": bias})
