"""Turns an output layer's values and targets into the metrics of its task."""

import copy
from collections.abc import Sequence

import numpy as np

from convnet.data.dataset import Dataset
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.logits import gives_logits
from convnet.formats.pbtxt.network import Network
from convnet.inference.evaluation.accumulators import Accumulator, Classification, MultiLabel, Regression
from convnet.inference.evaluation.metrics import Metrics
from convnet.support.errors import ConvnetError

# A float32 probability may have been rounded to 0 or 1, where its logit is not finite.
MIN_PROBABILITY, MAX_PROBABILITY = 2.0**-150, 1 - 2.0**-25


class Scorer:
    """Scores the batches of one `output`. Each pixel of a map, and each frame of a FRAME_SOFTMAX, counts on its own.

    It takes the values of `layer`. Those are the output's logits if it has any, because probabilities that round to 0
    or 1 have lost their ranking and their loss.
    """

    def __init__(self, network: Network, output: Layer, task: str, names: Sequence[str]) -> None:
        self.layer, self.task, self._samples = output, task, 0
        self._are_probabilities = task != "regression" and not gives_logits(network, output)
        if self._are_probabilities and (output.has_softmax or output.activation == "LOGISTIC") and output.frames == 1:
            self.layer, self._are_probabilities = copy.copy(output), False
            self.layer.value = output.logits
        is_map = output.shape[:2] != (1, 1) and task != "classification"
        self._columns = output.shape.channels if is_map else output.classes
        if len(names) != self._columns:
            names = [f"{'output' if task == 'regression' else 'class'} {index}" for index in range(self._columns)]
        self._accumulator: Accumulator = Regression(names)
        if task != "regression":
            self._accumulator = (MultiLabel if task == "multilabel" else Classification)(names, is_map)

    def add(self, values: np.ndarray, targets: np.ndarray) -> None:
        """Adds samples. Each has a row of values and a row of targets, in the order [channel][y][x]."""
        if not len(values):
            return
        self._samples += len(values)
        scores = self._by_column(values)
        if self._are_probabilities:
            clipped = np.clip(scores.astype(np.float64), MIN_PROBABILITY, MAX_PROBABILITY)
            scores = np.log(clipped / (1 - clipped) if self.task == "multilabel" else clipped)
        if self.layer.activation == "SOFTMAX_DIST":
            targets = targets.argmax(axis=1)
        are_indices = isinstance(self._accumulator, Classification)
        self._accumulator.add(scores, targets.reshape(-1, 1) if are_indices else self._by_column(targets))

    def metrics(self, skipped: int = 0) -> Metrics:
        if not self._samples:
            raise ConvnetError("none of the images can be read; fix them.")
        if not self._accumulator.count:
            raise ConvnetError(f"every target of {self.layer.label} is marked as ignored, so nothing can be scored.")
        return Metrics(task=self.task, samples=self._samples, skipped=skipped, **self._accumulator.result())

    def _by_column(self, rows: np.ndarray) -> np.ndarray:
        if self.layer.activation != "FRAME_SOFTMAX":
            rows = rows.reshape(len(rows), self._columns, -1).transpose(0, 2, 1)
        return rows.reshape(-1, self._columns)


def in_target_units(dataset: Dataset, output: Layer, rows: np.ndarray) -> np.ndarray:
    """Undoes, in rows of an output's values or targets, any normalization that the dataset gives its targets."""
    if not (statistics := dataset.streams[dataset.network.data_owner(output).name].statistics):
        return rows
    mean, std = (np.repeat(x, rows.shape[-1] // len(x)).astype(np.float64) for x in statistics)
    return rows * std + mean
