"""Scores output layers: chooses each one's loss and metric, and accumulates their totals on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.graph import Graph
from convnet.ir.ops import loss as loss_op
from convnet.ir.ops.pixel_loss import PixelLoss
from convnet.ir.ops.reframe import Reframe
from convnet.ir.values import ValueType
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import ConvnetError
from cudamat.ops.losses import CROSS_ENTROPIES, HINGES, TOTALS, Loss, Scoring
from cudamat.ops.pixel_loss import MAX_CLASSES, totals_width
from cudamat.runtime.dtypes import FLOAT64
from cudamat.runtime.memory import Device

LOSSES = {loss.name: loss for loss in Loss}
SUGGESTED_LOSSES = {"SOFTMAX_DIST": Loss.CROSS_ENTROPY_MULTINOMIAL_DISTRIBUTED, "LOGISTIC": Loss.CROSS_ENTROPY_BINARY}
# These metrics are fractions, and higher is better.
ACCURACIES = (Loss.CLASSIFICATION_MULTINOMIAL, Loss.CLASSIFICATION_BINARY, Loss.MEAN_IOU)


class Score(NamedTuple):
    """Holds means per sample, or per frame or pixel that counts. A mean IoU is that of all the samples together."""

    loss: float
    metric: float

    @classmethod
    def of(cls, totals: np.ndarray) -> "Score":
        loss, metric, _, samples = totals[:TOTALS].tolist()
        intersections, unions = totals[TOTALS:].reshape(2, -1)
        if (occurs := unions > 0).any():
            return cls(loss / samples, float(np.mean(intersections[occurs] / unions[occurs])))
        return cls(loss / (samples or 1), metric / (samples or 1))


def scoring_of(layer: Layer) -> Scoring:
    config = layer.config
    loss, metric = (LOSSES[enum_name(config, field)] for field in ("loss_function", "performance_metric"))
    if layer.has_masks:
        return _pixel_scoring(layer, loss, metric if config.HasField("performance_metric") else Loss.MEAN_IOU)
    if Loss.MEAN_IOU in (loss, metric):
        raise ConvnetError(f"{layer.label}: MEAN_IOU needs 'activation: PIXEL_SOFTMAX'; set that, or remove it.")
    if not layer.has_labels and not config.HasField("performance_metric"):
        metric = loss
    instead = SUGGESTED_LOSSES.get(layer.activation, Loss.SQUARED_ERROR)
    for field, chosen in (("loss_function", loss), ("performance_metric", metric)):
        lacks_labels = chosen is Loss.CLASSIFICATION_MULTINOMIAL and not layer.has_labels
        if lacks_labels or (chosen is Loss.CROSS_ENTROPY_MULTINOMIAL and not (layer.has_softmax and layer.has_labels)):
            raise ConvnetError(
                f"{layer.label} is an output, and its {field} {chosen.name} needs 'activation: SOFTMAX'; "
                f"set that, or a {field} such as {instead.name}."
            )
    scoring = Scoring(
        layer.has_softmax, layer.has_labels, loss, metric, config.loss_function_weight / layer.indexed_frames
    )
    if not layer.has_labels:
        return scoring
    if not 1 <= config.top_k <= layer.classes:
        raise ConvnetError(f"{layer.label}: top_k is {config.top_k}; it must be from 1 to its {layer.classes} classes.")
    if config.hinge_margin < 0 and {loss, metric} & {*HINGES}:
        raise ConvnetError(f"{layer.label}: hinge_margin is {config.hinge_margin:g}; it must be 0 or more.")
    margin = config.hinge_margin if config.HasField("hinge_margin") else 1.0
    return scoring._replace(smoothing=_smoothing(layer) * scoring.softmax, top_k=config.top_k, margin=margin)


def accuracy_name(scoring: Scoring) -> str:
    """Returns what logs and charts call a metric that is one of `ACCURACIES`."""
    is_top_k = scoring.metric is Loss.CLASSIFICATION_MULTINOMIAL and scoring.top_k > 1
    return "mean IoU" if scoring.metric is Loss.MEAN_IOU else f"top-{scoring.top_k} " * is_top_k + "accuracy"


def _smoothing(layer: Layer) -> float:
    if not 0 <= (smoothing := layer.config.label_smoothing) <= 1:
        raise ConvnetError(f"{layer.label}: label_smoothing is {smoothing:g}; it must be from 0 to 1.")
    return smoothing


def _pixel_scoring(layer: Layer, loss: Loss, metric: Loss) -> Scoring:
    if loss is not Loss.CROSS_ENTROPY_MULTINOMIAL or metric not in (Loss.MEAN_IOU, Loss.CLASSIFICATION_MULTINOMIAL):
        raise ConvnetError(
            f"{layer.label}: a PIXEL_SOFTMAX takes the loss_function CROSS_ENTROPY_MULTINOMIAL, and the "
            f"performance_metric MEAN_IOU or CLASSIFICATION_MULTINOMIAL, but it has {loss.name} and {metric.name}."
        )
    if not 2 <= layer.classes <= MAX_CLASSES:
        raise ConvnetError(
            f"{layer.label}: a PIXEL_SOFTMAX learns 2 to {MAX_CLASSES} classes, counting the background, but its "
            f"num_channels is {layer.classes}."
        )
    return Scoring(True, True, loss, metric, layer.config.loss_function_weight / layer.row.size, _smoothing(layer))


def class_weights_of(layer: Layer) -> tuple[float, ...]:
    """Returns the weights of an output's classes, if its loss is a cross-entropy. A softmax's get a mean of 1."""
    weights, loss = tuple(layer.config.class_weight), LOSSES[enum_name(layer.config, "loss_function")]
    if not weights or loss not in CROSS_ENTROPIES:
        return ()
    is_binary = loss is Loss.CROSS_ENTROPY_BINARY
    if not (layer.activation == "LOGISTIC" if is_binary else layer.has_softmax):
        needed = "'activation: LOGISTIC'" if is_binary else "a softmax"
        raise ConvnetError(f"{layer.label}: class_weight with {loss.name} needs {needed}; set that, or remove it.")
    if len(weights) != (count := layer.shape.channels if is_binary else layer.classes):
        raise ConvnetError(
            f"{layer.label} has {count} classes but {len(weights)} class_weight fields; give one each, or none."
        )
    if not (0 < (total := sum(weights)) < math.inf and min(weights) >= 0):
        raise ConvnetError(f"{layer.label}: each class_weight must be finite and 0 or more, and one must be above 0.")
    return weights if is_binary else tuple(weight * count / total for weight in weights)


def with_losses(network: Network) -> Graph:
    """Returns the network's graph with a loss op for each output layer."""
    graph = network.graph.copy()
    for layer in network.outputs:
        scoring, targets = scoring_of(layer), layer.data
        if layer.indexed_frames > 1:
            targets = graph.add(Reframe(frames=layer.indexed_frames, name=targets.name, label=layer.label), targets)
        scores = layer.logits if scoring.softmax else layer.value
        receiver, dtype = (layer.logits, ValueType.COMPUTE) if layer.loss_skips_activation else (scores, None)
        kind = PixelLoss if layer.has_masks else loss_op.Loss
        loss = kind(scoring=scoring, class_weights=class_weights_of(layer), name=layer.name, label=layer.label)
        graph.add(loss, scores, targets, receiver, dtype=dtype).name = f"{layer.name}/gradient"
    return graph


class MetricAccumulator:
    """Accumulates one output's totals since the last reset, per position in the batch so that no atomics are needed.

    `totals` and `by_sample` are this process's. All other methods are collective operations of the `ranks`.
    """

    def __init__(self, device: Device, layer: Layer, batch_size: int, ranks: Ranks = SINGLE_PROCESS) -> None:
        self.layer, self.scoring, self.ranks = layer, scoring_of(layer), ranks
        self.totals = device.zeros(
            (batch_size * layer.indexed_frames, totals_width(self.scoring, layer.classes)), FLOAT64
        )

    def mean(self) -> Score:
        """Returns the mean scores, after waiting for the device."""
        return Score.of(self.sums())

    def sums(self) -> np.ndarray:
        """Returns the totals of all samples together, after waiting for the device."""
        return np.sum(self.ranks.gather(self.totals.download().sum(axis=0)), axis=0)

    def by_sample(self) -> np.ndarray:
        """Returns the totals of each position in the batch, averaged over its frames."""
        return self.totals.download().reshape(-1, self.layer.indexed_frames, self.totals.shape[1]).mean(axis=1)

    def finite_steps(self) -> int:
        """Returns the number of steps since the last reset, before the first whose loss was not finite."""
        return int(min(self.ranks.gather(self.totals.download()[:, 2].min())))

    def reset(self) -> None:
        self.totals.zero()


def widened(totals: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Gives several outputs' rows of totals the same width, by adding classes that never occur."""
    width = max(own.shape[1] for own in totals)
    return [np.insert(own, np.repeat([TOTALS, own.shape[1]], (width - own.shape[1]) // 2), 0, axis=1) for own in totals]


def sums_of(accumulators: Sequence[MetricAccumulator]) -> np.ndarray:
    """Returns the totals for a checkpoint. They equal those of one process with all the ranks' batches together."""
    parts = [part for accumulator in accumulators for part in accumulator.ranks.gather(accumulator.totals.download())]
    return np.concatenate(widened(parts))[:, _kept_columns(accumulators)]


def restore_sums(accumulators: Sequence[MetricAccumulator], sums: np.ndarray, steps: int) -> bool:
    """Restores the totals of that many steps, and returns whether they fit."""
    columns, ends = (
        _kept_columns(accumulators),
        np.cumsum([accumulator.totals.shape[0] * accumulator.ranks.count for accumulator in accumulators]),
    )
    if sums.size != ends[-1] * len(columns):
        return False
    totals = np.full((ends[-1], max(TOTALS, columns[-1] + 1)), float(steps))
    totals[:, columns] = sums.reshape(-1, len(columns))
    for accumulator, own in zip(accumulators, np.split(totals, ends[:-1]), strict=True):
        added = (own.shape[1] - accumulator.totals.shape[1]) // 2
        narrow = np.delete(own, np.r_[TOTALS : TOTALS + added, own.shape[1] - added : own.shape[1]], axis=1)
        accumulator.totals.upload(np.split(narrow, accumulator.ranks.count)[accumulator.ranks.index])
    return True


def _kept_columns(accumulators: Sequence[MetricAccumulator]) -> list[int]:
    """Returns the columns to save. The others equal the number of steps, unless frames or pixels are counted."""
    if any(accumulator.layer.activation in ("FRAME_SOFTMAX", "PIXEL_SOFTMAX") for accumulator in accumulators):
        return [0, 1, *range(3, max(accumulator.totals.shape[1] for accumulator in accumulators))]
    return [0, 1]
