"""The reduce-lr rule: lowers the rates when the validation metric stalls."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from convnet.checkpoint import Position
from convnet.errors import ConvnetError, suggestion
from convnet.network import Network
from convnet.outputs import ACCURACIES, Score, scoring_of


class PlateauRule:
    def __init__(self, network: Network) -> None:
        self._model = model = network.model
        self._is_on = model.reduce_lr_factor < 1 and model.reduce_lr_max > 0
        outputs = [layer.name for layer in network.outputs]
        watched = model.reduce_lr_layer_name or outputs[0]
        if watched not in outputs:
            raise ConvnetError(
                f"reduce_lr_layer_name '{watched}' is not an output layer. {suggestion(watched, outputs)}"
            )
        if self._is_on and (model.reduce_lr_num_steps < 2 or model.reduce_lr_factor < 0):
            raise ConvnetError(
                "to reduce rates, reduce_lr_num_steps must be 2 or more, and reduce_lr_factor not negative."
            )
        self._watched, self._smaller_is_better = outputs.index(watched), model.smaller_is_better
        layer = network.outputs[self._watched]
        if not layer.config.HasField("performance_metric") and not model.HasField("smaller_is_better"):
            self._smaller_is_better = scoring_of(layer).metric not in ACCURACIES

    def rate_factor(self, position: Position) -> float:
        return min(max(self._model.reduce_lr_factor, 0), 1) ** position.reductions

    def after_validation(self, position: Position, scores: Sequence[Score]) -> Position:
        if not self._is_on:
            return position
        model, count = self._model, self._model.reduce_lr_num_steps
        latest = float(np.float32(scores[self._watched].metric))  # as a checkpoint keeps it
        recent = (*position.recent_metrics, latest)[-count:]
        position = position._replace(recent_metrics=recent)
        if len(recent) < count or position.reductions >= model.reduce_lr_max:
            return position
        gain = fmean(recent[count // 2 :]) - fmean(recent[: count // 2])
        if (-gain if self._smaller_is_better else gain) >= model.reduce_lr_threshold:
            return position
        if position.stalls_to_skip:
            return position._replace(stalls_to_skip=position.stalls_to_skip - 1)
        return position._replace(reductions=position.reductions + 1, stalls_to_skip=count + 1)
