"""Computes each task's metrics from batches of scores and targets, with scikit-learn's definitions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

TOP_K = 5
MAX_MATRIX_CLASSES = 5000  # Their confusion matrix takes 200 MB.


class Accumulator:
    """Takes batches in `add`, and gives their metrics in `result`. Scores have a column for each of `names`."""

    def __init__(self, names: Sequence[str]) -> None:
        repeated = {name for name, count in Counter(names).items() if count > 1}
        self.names = [f"{name} ({index})" if name in repeated else name for index, name in enumerate(names)]
        self.count = 0  # the targets that were not ignored

    def add(self, scores: np.ndarray, targets: np.ndarray) -> None:
        raise NotImplementedError

    def result(self) -> dict[str, Any]:
        """Returns the metrics. `count` must be positive."""
        raise NotImplementedError

    def _by_name(self, columns: Mapping[str, np.ndarray], is_kept: np.ndarray) -> dict[str, dict[str, float]]:
        return {
            self.names[index]: {key: values[index].item() for key, values in columns.items()}
            for index in np.flatnonzero(is_kept)
        }


class _Counting(Accumulator):
    """Counts each class's true positives, predictions and targets, and sums a loss."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._hits, self._predicted, self._support = np.zeros((3, len(names)), np.int64)
        self._loss = 0.0

    def _class_metrics(self, has_iou: bool, **others: np.ndarray) -> dict[str, Any]:
        """Returns values per class and their means. A class that is neither a target nor predicted is left out."""
        hits, total = self._hits, self._predicted + self._support
        columns = {
            "precision": _ratio(hits, self._predicted),
            "recall": _ratio(hits, self._support),
            "f1": _ratio(2 * hits, total),
        } | ({"iou": _ratio(hits, total - hits)} if has_iou else {})
        means = {
            key.replace("iou", "mean_iou"): float(_ratio(values.sum(), np.count_nonzero(total)))
            for key, values in columns.items()
        }
        return means | {
            "weighted_f1": float(_ratio(columns["f1"] @ self._support, self._support.sum())),
            "loss": self._loss / self.count,
            "classes": self.names,
            "per_class": self._by_name(columns | others | {"support": self._support}, total > 0),
        }


class Classification(_Counting):
    """Takes logits, and a column of class indices, in which any other number is ignored.

    The first of equal scores wins. If the rows are pixels, it gives IoU in place of the top-5 accuracy.
    """

    def __init__(self, names: Sequence[str], are_pixels: bool = False) -> None:
        super().__init__(names)
        self._are_pixels, self._in_top_k = are_pixels, 0
        self._matrix = np.zeros((len(names),) * 2, np.int64) if len(names) <= MAX_MATRIX_CLASSES else None

    def add(self, scores: np.ndarray, targets: np.ndarray) -> None:
        classes = len(self.names)
        is_counted = (targets[:, 0] >= 0) & (targets[:, 0] < classes)
        logits, labels = scores[is_counted].astype(np.float64), targets[is_counted, 0].astype(np.intp)
        predictions, rows = logits.argmax(axis=1), np.arange(len(labels))
        self.count += len(labels)
        self._hits += np.bincount(labels[labels == predictions], minlength=classes)
        self._predicted += np.bincount(predictions, minlength=classes)
        self._support += np.bincount(labels, minlength=classes)
        if self._matrix is not None:
            np.add.at(self._matrix.reshape(-1), labels * classes + predictions, 1)
        if not self._are_pixels:
            own = logits[rows, labels, None]
            is_ahead = (logits > own) | ((logits == own) & (np.arange(classes) < labels[:, None]))
            self._in_top_k += int((is_ahead.sum(axis=1) < TOP_K).sum())
        logits -= logits[rows, predictions, None]
        self._loss += float((np.log(np.exp(logits).sum(axis=1)) - logits[rows, labels]).sum())

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"accuracy": int(self._hits.sum()) / self.count}
        result |= {"pixel_accuracy": result["accuracy"]} if self._are_pixels else {"top5": self._in_top_k / self.count}
        result |= self._class_metrics(has_iou=self._are_pixels)
        return result if self._matrix is None else result | {"confusion_matrix": self._matrix}


class MultiLabel(_Counting):
    """Takes a logit and a target for each label. A target of 0.5 or more is positive, and a negative one is ignored.

    Average precision needs every score. So if the rows are pixels, it keeps none, and gives IoU instead.
    """

    def __init__(self, names: Sequence[str], are_pixels: bool = False) -> None:
        super().__init__(names)
        self._are_pixels, self._batches = are_pixels, list[tuple[np.ndarray, np.ndarray]]()
        self._right = self._rows = self._right_rows = 0

    def add(self, scores: np.ndarray, targets: np.ndarray) -> None:
        is_counted, is_true, logits = targets >= 0, targets >= 0.5, scores.astype(np.float64)
        is_predicted = (scores >= 0) & is_counted
        self.count += int(is_counted.sum())
        self._hits += (is_predicted & is_true).sum(axis=0)
        self._predicted += is_predicted.sum(axis=0)
        self._support += is_true.sum(axis=0)
        self._right += int((is_predicted == is_true)[is_counted].sum())
        self._rows += int((has_target := is_counted.any(axis=1)).sum())
        self._right_rows += int((is_predicted == is_true).all(axis=1)[has_target].sum())
        self._loss += float((np.logaddexp(0, logits) - targets * logits)[is_counted].sum())
        if not self._are_pixels:
            self._batches.append((np.where(is_counted, scores, np.nan), is_true))

    def result(self) -> dict[str, Any]:
        result = {
            "accuracy": self._right / self.count,
            "exact_match": self._right_rows / self._rows,
            "micro_f1": float(_ratio(2 * self._hits.sum(), (self._predicted + self._support).sum())),
        }
        if self._are_pixels:
            return result | self._class_metrics(has_iou=True)
        scores, are_true = (np.concatenate(parts) for parts in zip(*self._batches, strict=True))
        precisions = np.array([*map(_average_precision, scores.T, are_true.T)])
        mean = float(np.nanmean(precisions)) if self._support.any() else np.nan
        return {"map": mean} | result | self._class_metrics(has_iou=False, ap=precisions)


class Regression(Accumulator):
    """Takes a prediction and a target for each output."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        # `_spread` is the sum of the targets' squared deviations from `_mean`.
        self._absolute, self._squared, self._mean, self._spread = np.zeros((4, len(names)))

    def add(self, scores: np.ndarray, targets: np.ndarray) -> None:
        if not (added := len(targets)):
            return
        targets = targets.astype(np.float64)
        errors, mean = scores - targets, targets.mean(axis=0)
        self._absolute += np.abs(errors).sum(axis=0)
        self._squared += np.square(errors).sum(axis=0)
        # Merging deviations stays accurate under a large mean, which would cancel in a sum of squares.
        shift, fraction = mean - self._mean, added / (self.count + added)
        self._spread += np.square(targets - mean).sum(axis=0) + np.square(shift) * self.count * fraction
        self._mean += shift * fraction
        self.count += added

    def result(self) -> dict[str, Any]:
        r2 = np.where(self._spread > 0, 1 - _ratio(self._squared, self._spread), self._squared == 0)
        columns = {
            "mae": self._absolute / self.count,
            "rmse": np.sqrt(self._squared / self.count),
            "r2": r2 if self.count > 1 else np.full_like(r2, np.nan),
        }
        return {key: float(values.mean()) for key, values in columns.items()} | {
            "loss": float(self._squared.mean() / self.count),
            "per_output": self._by_name(columns, np.ones(len(self.names), bool)),
        }


def _ratio(numerator: Any, denominator: Any) -> np.ndarray:
    """Returns the quotient, or 0 where the denominator is 0."""
    return np.divide(numerator, denominator, out=np.zeros(np.shape(numerator)), where=denominator > 0)


def _average_precision(scores: np.ndarray, is_true: np.ndarray) -> float:
    """Returns the mean, over the positives, of the precision at their score. A score of NaN is ignored."""
    if not is_true.any():
        return np.nan
    everything, positives = np.sort(scores[~np.isnan(scores)]), np.sort(scores[is_true])
    hits, predicted = (len(ranked) - np.searchsorted(ranked, positives) for ranked in (positives, everything))
    return float(np.mean(hits / predicted))
