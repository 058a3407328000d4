"""Lowers the learning rates when the validation metric reaches a plateau."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from convnet.compiler.outputs import ACCURACIES, Score, scoring_of
from convnet.formats.checkpoint import Position
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.support.errors import ConvnetError, suggestion


def watched_output(network: Network) -> int:
    """Returns the index of the output whose validation metric decides plateaus and the best checkpoint."""
    outputs = [layer.name for layer in network.outputs]
    watched = network.model.reduce_lr_layer_name or outputs[0]
    if watched not in outputs:
        raise ConvnetError(f"reduce_lr_layer_name '{watched}' is not an output layer. {suggestion(watched, outputs)}")
    return outputs.index(watched)


def is_accuracy(output: Layer) -> bool:
    """Returns whether the output's metric should rise. Every other metric is a loss."""
    return scoring_of(output).metric in ACCURACIES


class PlateauRule:
    """Applies the model's `reduce_lr_*` fields. Its state is in `Position`, so that a checkpoint keeps it."""

    def __init__(self, network: Network) -> None:
        self._model = model = network.model
        self._max_reductions = model.reduce_lr_max if model.HasField("reduce_lr_max") else math.inf
        self._is_on = model.reduce_lr_factor < 1 and self._max_reductions > 0
        self._watched = watched_output(network)
        if not 0 <= model.reduce_lr_factor <= 1:
            raise ConvnetError(
                f"reduce_lr_factor is {model.reduce_lr_factor:g}; it multiplies the learning rates, so it must be from "
                "0 to 1, such as 0.1."
            )
        if self._is_on and model.reduce_lr_num_steps < 2:
            raise ConvnetError(
                f"reduce_lr_num_steps is {model.reduce_lr_num_steps}; set it to 2 or more, the number of validations "
                "over which a plateau is judged."
            )
        self._smaller_is_better = not is_accuracy(network.outputs[self._watched])
        if model.HasField("smaller_is_better"):
            self._smaller_is_better = model.smaller_is_better

    def lr_factor(self, position: Position) -> float:
        return self._model.reduce_lr_factor**position.reductions

    def after_validation(self, position: Position, scores: Sequence[Score]) -> Position:
        if not self._is_on:
            return position
        model, count = self._model, self._model.reduce_lr_num_steps
        latest = float(np.float32(scores[self._watched].metric))  # A checkpoint keeps it in float32.
        recent = (*position.recent_metrics, latest)[-count:]
        position = position._replace(recent_metrics=recent)
        if len(recent) < count or position.reductions >= self._max_reductions:
            return position
        gain = fmean(recent[count // 2 :]) - fmean(recent[: count // 2])
        gain = -gain if self._smaller_is_better else gain
        if gain >= model.reduce_lr_threshold if model.HasField("reduce_lr_threshold") else gain > 0:
            return position
        if position.plateaus_to_skip:
            return position._replace(plateaus_to_skip=position.plateaus_to_skip - 1)
        return position._replace(reductions=position.reductions + 1, plateaus_to_skip=count + 1)
