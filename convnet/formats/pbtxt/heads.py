"""Tells a network's classifier from its backbone."""

from collections.abc import Sequence
from typing import NamedTuple

from convnet.formats.pbtxt.edges import Edge
from convnet.formats.pbtxt.freezing import is_fixed
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.ops.conv import Conv

REGRESSION_LOSSES = ("SQUARED_ERROR", "LINEAR_ERROR")
HIDDEN_ACTIVATIONS = ("HARD_SWISH", "GELU", "SILU")  # No classifier's scores pass through these.
EMBEDDING = "embedding"  # This alias marks what a classifier reads. An output that has it is a backbone's.


class Head(NamedTuple):
    """Holds the classifier's `edges` with weights, and the `layers` from the one that they enter to the output."""

    edges: list[Edge]
    layers: list[Layer]


def find_head(network: Network) -> Head | None:
    """Returns the last trained weights, if they are in one layer that looks like a classifier's."""
    output, trained, passed = network.last_output, list[Layer](), list[Layer]()
    wanted = {output.name}
    for layer in reversed(network.layers.values()):
        if layer.name in wanted:
            passed.append(layer)
            if any(map(is_trained, layer.incoming)):
                trained.append(layer)
            else:
                wanted.update(edge.config.source for edge in layer.incoming)
    if len(trained) != 1 or EMBEDDING in output.config.alias or any(layer.is_input for layer in passed):
        return None
    edges = list(filter(is_trained, trained[0].incoming))
    if not all(isinstance(edge.op, Conv) and edge.op.is_linear for edge in edges):
        return None
    kinds = {edge.kind for edge in edges}
    is_pooled_map = (
        output.shape.size == trained[0].shape.channels
        and all(edge.used_parameters[0].shape[1:3] == (1, 1) or edge.shape[:2] == (1, 1) for edge in edges)
        and not any(layer.parameters or layer.activation in HIDDEN_ACTIVATIONS for layer in passed)
        and not (trained[0].shape[:2] == (1, 1) and output.activation == "RECTIFIED_LINEAR")
    )
    return Head(edges, passed[::-1]) if kinds == {"FC"} or is_pooled_map or has_softmax(passed) else None


def is_trained(edge: Edge) -> bool:
    return any(not p.is_constant for p in edge.used_parameters) and not is_fixed(edge.config.weight_optimizer)


def is_regression(output: Layer) -> bool:
    has_classes = output.has_softmax or output.has_labels
    return not has_classes and enum_name(output.config, "loss_function") in REGRESSION_LOSSES


def has_softmax(layers: Sequence[Layer]) -> bool:
    return any(layer.has_softmax or any(edge.kind == "SOFTMAX" for edge in layer.incoming) for layer in layers)
