"""Holds what a set of images is to be trained toward, and tells the task from targets that are given as arrays."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convnet.data.tables.classes import number_in, tag_lists
from convnet.formats.pbtxt.layer import Layer
from convnet.support.errors import ConvnetError, suggestion
from convnet.support.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from cudamat.runtime.dtypes import FLOAT32

GAPS = ("None", "nan", "<NA>", "NaT")  # how the missing values of Python, NumPy and pandas print


class Targets(NamedTuple):
    """Holds a row of `values` for each sample: a class index, a 0 or 1 for each tag, or a regression's values.

    `names` are those of the classes, the tags or the values. Columns of an array have none. `are_tags` says that the
    names were listed for each sample, so that a name which never occurs is simply absent. `are_positions` says
    that the classes' names only number an array's columns.
    """

    origin: str
    task: str
    names: list[str]
    values: np.ndarray
    are_tags: bool = False
    are_positions: bool = False

    @property
    def outputs(self) -> int:
        return len(self.names) or self.values.shape[1]

    def columns_for(self, layer: Layer) -> np.ndarray:
        """Returns the tags or the values in the order of the layer's units, by name if both have names."""
        known = list(layer.config.class_name)
        are_indices = self.are_tags and all(name.isdecimal() for name in self.names)
        if are_indices and not any(name.isdecimal() for name in known):
            known = [str(unit) for unit in range(layer.shape.size)]
        is_single_value = self.task == REGRESSION and self.outputs == len(known) == 1
        if is_single_value or not (known and self.names):
            if self.outputs != layer.shape.size:
                raise ConvnetError(
                    f"{self.origin} has {self.outputs} targets for each image, but {layer.label} has "
                    f"{layer.shape.size} units; they must be equal."
                )
            return self.values
        if unknown := [name for name in self.names if name not in known]:
            raise ConvnetError(f"{self.origin}: '{unknown[0]}' is not the model's. {suggestion(unknown[0], known)}")
        if not self.are_tags and (missing := [name for name in known if name not in self.names]):
            raise ConvnetError(f"{self.origin} has no column '{missing[0]}', which {layer.label} predicts; add it.")
        values = np.zeros((len(self.values), len(known)), np.float32)
        values[:, [known.index(name) for name in self.names]] = self.values
        return values


class TargetRows:
    """Gives an output layer rows that are held in memory."""

    dtype = FLOAT32

    def __init__(self, name: str, values: np.ndarray) -> None:
        self.name, self._values = name, values.reshape(len(values), -1).astype(np.float32)
        self.count, self.width = self._values.shape
        self.row_shape = [self.width]

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._values[rows]


def target_rows(targets: Targets, layer: Layer, is_for_training: bool) -> TargetRows:
    """Returns the rows of tags or values. Training records their names in a layer that has none."""
    are_indices = targets.are_tags and all(name.isdecimal() for name in targets.names)
    if is_for_training and not layer.config.class_name and len(targets.names) == layer.shape.size and not are_indices:
        layer.config.class_name.extend(targets.names)
    return TargetRows(targets.origin, targets.columns_for(layer))


def are_numbers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() and len(name) < 20 for name in names)


def sorted_names(names: Iterable[str]) -> list[str]:
    """Returns the distinct names in order or, if all are whole numbers, by value."""
    distinct = set(names)
    return sorted(distinct, key=lambda name: (int(name), name)) if are_numbers(distinct) else sorted(distinct)


def from_labels(origin: str, labels: Sequence[str]) -> Targets:
    numbers = {name: number for number, name in enumerate(sorted_names(labels))}
    return Targets(origin, CLASSIFICATION, list(numbers), np.array([numbers[label] for label in labels])[:, None])


def from_tags(origin: str, tags: Sequence[Collection[str]]) -> Targets:
    numbers = {name: number for number, name in enumerate(sorted_names(itertools.chain.from_iterable(tags)))}
    values = np.zeros((len(tags), len(numbers)), np.float32)
    for row, own in enumerate(tags):
        values[row, [numbers[tag] for tag in own]] = 1
    return Targets(origin, MULTILABEL, list(numbers), values, are_tags=True)


def look_like_indices(numbers: np.ndarray) -> bool:
    """Returns whether whole numbers run from 0 or 1 without a gap, and repeat, as the indices of classes do."""
    distinct = np.unique(numbers)
    is_dense = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    return bool(is_dense and (2 * len(distinct) <= len(numbers) or len(distinct) <= 2))


def unclear_task(origin: str, reason: str, *tasks: str) -> ConvnetError:
    return ConvnetError(f"{origin}: {reason}, so the task is not clear; give --task {' or --task '.join(tasks)}.")


def from_array(origin: str, given: Any, task: str | None) -> Targets:
    """Interprets an array or a list of targets, other than masks. Without a `task`, it must be clear from them."""
    if tags := _as_tag_lists(given, task):
        if task not in (None, MULTILABEL):
            raise ConvnetError(f"{origin} are lists of tags, which do not suit {task}; give --task multilabel.")
        return from_tags(origin, tags)
    try:
        values = np.asarray(given)
        if values.dtype.kind in "OSUT":  # NumPy would turn a NaN among words into a word.
            _refuse_gaps(origin, objects := np.asarray(given, object))
            values = np.array(objects.tolist())
    except ValueError:
        raise ConvnetError(f"{origin} differ in length; for lists of tags, give --task multilabel.") from None
    if values.dtype.kind not in "biufUS" or values.ndim not in (1, 2) or not values.size:
        raise ConvnetError(
            f"{origin} are {values.dtype} of the shape {values.shape}; give a label or a number for each image, a row "
            "of numbers or tags for each, or masks of the shape (N, H, W)."
        )
    values = values.reshape(len(values), -1)
    if values.dtype.kind in "US":
        if task not in (None, CLASSIFICATION) or values.shape[1] > 1:
            wanted = "a list of tags for each image" if task == MULTILABEL else "numbers"
            raise ConvnetError(f"{origin} are text, such as '{values[0, 0]}'; {task or 'a table'} needs {wanted}.")
        labels = [
            label.decode(errors="replace") if isinstance(label, bytes) else label for label in values[:, 0].tolist()
        ]
        if not task:
            _check_are_classes(origin, list(dict.fromkeys(labels)))
        return from_labels(origin, labels)
    with np.errstate(over="ignore"):
        _refuse(origin, values, ~np.isfinite(values.astype(np.float32)), "targets must be finite in float32")
    columns = list(getattr(given, "columns", ()))  # A data frame numbers its columns from 0 if they have no names.
    names = [] if columns == list(range(len(columns))) else list(map(str, columns))
    if twice := [name for name, uses in Counter(names).items() if uses > 1]:
        raise ConvnetError(f"{origin} have two columns named '{twice[0]}'; rename one.")
    return from_numbers(origin, values, task or _task_of_numbers(origin, values), names)


def from_numbers(origin: str, values: np.ndarray, task: str, names: list[str]) -> Targets:
    """Checks a matrix of finite numbers, whose columns may have `names`, against the task."""
    if task == REGRESSION:
        return Targets(origin, task, names, values.astype(np.float64))
    if task == MULTILABEL or values.shape[1] > 1:
        _refuse(origin, values, ~np.isin(values, (0, 1)), f"a column for each class holds only 0 and 1 in {task}")
    if task == MULTILABEL:
        return Targets(origin, task, names, values.astype(np.float32))
    if task != CLASSIFICATION:
        raise ConvnetError(f"{origin} have the shape {values.shape}, but {task} needs a mask for each image.")
    if values.shape[1] > 1:
        counts = values.sum(axis=1, keepdims=True)
        _refuse(origin, counts, counts != 1, "its columns must sum to 1, as an image has one class")
        labels = names or [str(column) for column in range(values.shape[1])]
        return Targets(origin, task, labels, values.argmax(axis=1)[:, None], are_positions=not names)
    if values.dtype.kind != "b":
        _refuse(origin, values, (values % 1 != 0) | (values < 0), "a class is a whole number from 0, or a name")
    return from_labels(origin, [str(int(value)) for value in values[:, 0].tolist()])


def _check_are_classes(origin: str, labels: list[str]) -> None:
    """Refuses text that is more likely a column of joined tags, or of real values, than the names of classes."""
    remedy = "If they are classes, give --task classification."
    numbers = [number for label in labels if (number := number_in(label)) is not None]
    if 2 * len(numbers) > len(labels) and any(number != int(number) for number in numbers):
        raise ConvnetError(f"{origin} are real values written as text; convert them to floats. {remedy}")
    if joined := tag_lists(labels, labels):
        raise ConvnetError(f"{origin}: '{joined[0]}' may be several tags; split each target into a list. {remedy}")


def _task_of_numbers(origin: str, values: np.ndarray) -> str:
    if values.dtype.kind == "f" and (values % 1).any():
        return REGRESSION
    if values.shape[1] == 1:
        if values.dtype.kind != "f" and look_like_indices(values.astype(np.int64)):
            return CLASSIFICATION
        raise unclear_task(
            origin, "they are whole numbers, which may be classes or amounts", CLASSIFICATION, REGRESSION
        )
    if not np.isin(values, (0, 1)).all():
        raise unclear_task(
            origin, "they are rows of whole numbers, which may be tags or amounts", MULTILABEL, REGRESSION
        )
    return CLASSIFICATION if (values.sum(axis=1) == 1).all() else MULTILABEL


def _as_tag_lists(given: Any, task: str | None) -> list[list[str]]:
    """Returns each sample's tags if the targets are lists of names or, for multilabel, of class indices."""
    if np.ndim(given[:0] if isinstance(given, list | tuple) else given) != 1:
        return []
    rows = [row.tolist() if isinstance(row, np.ndarray) else row for row in given]  # Parquet's lists come as arrays.
    if not all(isinstance(row, list | tuple | set | frozenset) for row in rows):
        return []
    tags = list(itertools.chain.from_iterable(rows))
    is_matrix = len({len(row) for row in rows}) == 1 and not any(isinstance(row, set | frozenset) for row in rows)
    are_indices = task == MULTILABEL and all(isinstance(tag, int | np.integer) for tag in tags)
    if all(isinstance(tag, str) for tag in tags) or (are_indices and not (is_matrix and set(tags) <= {0, 1})):
        return [[str(tag) for tag in row] for row in rows]
    return []


def _refuse_gaps(origin: str, objects: np.ndarray) -> None:
    for place, item in np.ndenumerate(np.atleast_1d(objects)):
        if not item.strip() if isinstance(item, str | bytes) else str(item) in GAPS:
            raise ConvnetError(f"{origin}: target {place[0]} (from 0) is missing; fill it in, or remove the image.")


def _refuse(origin: str, values: np.ndarray, is_bad: np.ndarray, wanted: str) -> None:
    if is_bad.any():
        row, column = np.argwhere(is_bad)[0]
        raise ConvnetError(f"{origin}: row {row} (from 0) has {values[row, column]:g}, but {wanted}.")
