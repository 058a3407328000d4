"""Watches one output's validation metric, to keep the best weights and to lower the learning rates at a plateau."""

import contextlib
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from convnet.compiler.outputs import ACCURACIES, Score, scoring_of
from convnet.formats import checkpoint
from convnet.formats.checkpoint import Position
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.runs.record import RunRecord
from convnet.ir.stores import TrainingStore
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError, suggestion

SCORE, CRITERION = "__validation_score__", "__validation_criterion__"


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


class BestWeights:
    """Holds the best weights in host memory until the run's next save. Of equal metrics, the lower loss wins."""

    def __init__(self, network: Network, record: RunRecord) -> None:
        self._parameters, self._record, self._watched = network.parameters, record, watched_output(network)
        output, data = network.outputs[self._watched], record.data.get("valid_dataset")
        self._sign = -1 if is_accuracy(output) else 1
        scoring = scoring_of(output)
        criterion = output.name, scoring.metric.name, scoring.top_k, data and (data.rows, sorted(data.digests.items()))
        self._criterion = np.frombuffer(hashlib.sha256(repr(criterion).encode()).digest(), np.uint8)
        self._score: Score | None = None
        self._unsaved: Weights | None = None
        self.step: int | None = None

    def continue_from(self, path: Path) -> None:
        """Takes over an earlier run's best weights, if they were scored alike. That file stays in any case."""
        with contextlib.suppress(ConvnetError), checkpoint.opened(path) as file:
            score, criterion = checkpoint.read_notes(file, SCORE), checkpoint.read_notes(file, CRITERION)
            if score is None or criterion is None:
                return
            if score.size == 2 and np.array_equal(criterion, self._criterion):
                self.step = checkpoint.load(path, weights := Weights(self._parameters)).iteration
                self._score, self._unsaved = Score(*score.tolist()), weights

    def offer(self, scores: Sequence[Score], step: int, store: TrainingStore) -> None:
        """Copies the store's weights if no earlier ones scored as well."""
        score = scores[self._watched]
        if self._score is None or self._rank(score) < self._rank(self._score):
            weights = Weights(self._parameters)
            weights.update({parameter.name: store.value(parameter).download() for parameter in self._parameters})
            self._score, self.step, self._unsaved = score, step, weights

    def save(self, path: Path) -> None:
        if self._unsaved is not None and self.step is not None:
            notes = [(SCORE, np.array(self._score)), (CRITERION, self._criterion), *self._record.datasets()]
            checkpoint.save_weights(path, self._unsaved, self.step, notes)
            self._unsaved = None

    def _rank(self, score: Score) -> tuple[float, float]:
        return self._sign * score.metric, score.loss
