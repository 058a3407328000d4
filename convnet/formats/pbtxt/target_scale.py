"""Handles a regression that is trained on standardized targets, and predicts in their own units."""

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.heads import is_regression
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError


def has_linear_edges(layer: Layer) -> bool:
    """Returns whether the weights and biases of the layer's own edges can give it any scale and shift."""
    kinds = "FC", "CONV_ONETOONE", "CONVOLUTIONAL"
    are_linear = all(edge.kind in kinds and len(edge.parameters) == 2 for edge in layer.incoming)
    return are_linear and not (layer.parameters or layer.config.layer_slice)


def can_be_standardized(layer: Layer) -> bool:
    is_plain = layer.is_output and layer.activation == "LINEAR" and layer.shape[:2] == (1, 1)
    return is_plain and is_regression(layer) and has_linear_edges(layer)


def target_statistics(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    mean, std = (np.array(values, np.float32) for values in (layer.config.target_mean, layer.config.target_std))
    if not (len(mean) == len(std) == layer.shape.size and (std > 0).all()):
        raise ConvnetError(f"{layer.label} needs a target_mean and a positive target_std for each of its units.")
    if not can_be_standardized(layer):
        raise ConvnetError(
            f"{layer.label} has a target_std, so it must be a LINEAR output of one pixel with SQUARED_ERROR, which "
            "only FC edges or convolutions with biases enter."
        )
    return mean, std


def fold_target_scale(network: Network, weights: Weights) -> None:
    """Moves each output's target_mean and target_std into its weights, so that it gives the targets' own units."""
    for layer in (layer for layer in network.outputs if layer.config.target_std):
        mean, std = target_statistics(layer)
        for index, edge in enumerate(layer.incoming):
            weight, bias = (parameter.name for parameter in edge.parameters)
            weights[weight] = weights[weight] * std[:, None, None, None]
            weights[bias] = weights[bias] * std + mean * (index == 0)
        schema.clear(layer.config, "target_mean", "target_std")
