"""Defines the result of an evaluation, and how it prints."""

import html
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from convnet.support.terminal import escape

MAX_ROWS, MAX_NAME_WIDTH = 32, 40
TRUNCATED_ROWS = 10  # A table of more than MAX_ROWS shows this many of the worst.
MAX_PRINTED_MATRIX = 12  # classes
TITLES = {
    **{"map": "mAP", "mean_iou": "mean IoU", "accuracy": "accuracy", "top5": "top-5", "exact_match": "exact match"},
    **{"precision": "precision", "recall": "recall", "f1": "F1", "micro_f1": "micro F1", "ap": "AP", "iou": "IoU"},
    **{"mae": "MAE", "rmse": "RMSE", "r2": "R squared", "loss": "loss", "support": "support"},
}
PLAIN_NUMBERS = ("mae", "rmse", "r2", "loss")


class Table(NamedTuple):
    """Holds a table's text. The first `name_columns` hold words, and the others numbers."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    name_columns: int = 1


class Metrics(dict[str, Any]):
    """Holds an evaluation's results, as a dict that prints as tables in a terminal and in a notebook.

    Every result has `task`, `samples`, `skipped` and `loss`. The `loss` is the mean cross-entropy of a sample, a tag or
    a pixel, or a regression's mean squared error. It has no label smoothing or class weights, so that models can be
    compared. Fractions run from 0 to 1, a ratio of 0 to 0 counts as 0, and an undefined value is NaN.

    All tasks but regression have these keys:

    - `classes` lists the names of the classes.
    - `per_class` has `precision`, `recall`, `f1` and `support` (the number of targets) for each class that is a target
      or is predicted.
    - `precision`, `recall` and `f1` are the plain (macro) means over `per_class`, and `weighted_f1` is weighted by
      `support`.

    Classification adds these:

    - `accuracy` and `top5` are the fractions of samples whose class has the highest score, or one of the five highest.
      Of equal scores, the first class wins. A `SOFTMAX_DIST` is scored against its likeliest target.
    - `confusion_matrix` is an array of counts, with a row for each true class and a column for each predicted one, in
      the order of `classes`. A model of over 5,000 classes has none.

    Multi-label classification predicts a tag from a probability of 0.5, ignores negative targets, and adds these:

    - `map` is the mean of the tags' average precision, without interpolation, which is `ap` in `per_class`. A tag that
      no sample has is left out. A map of sigmoids has `mean_iou` in place of `map`.
    - `accuracy` is the fraction of right decisions, and `exact_match` that of samples whose decisions are all right.
    - `micro_f1` is the F1 score of all decisions together.

    Segmentation scores the pixels that are not ignored, at the size of the network's output, and adds these:

    - `mean_iou` is the mean of each class's `iou` in `per_class`.
    - `pixel_accuracy`, which is also `accuracy`, and `confusion_matrix` count pixels.

    Regression has `mae`, `rmse` and `r2` in the targets' own units, for each output or channel in `per_output`, and as
    means over those. Constant targets have an `r2` of 1 if they are predicted exactly, and otherwise 0.

    With more than 32 classes, the printed table shows only those that the data has or, if that is still more, the 10
    with the lowest F1. The confusion matrix prints for up to 12 classes.
    """

    def __repr__(self) -> str:
        return "\n\n".join(map(_as_text, self._tables()))

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """Keeps IPython from printing it as a dict."""
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return "".join(map(as_html, self._tables()))

    def to_json(self) -> str:
        """Returns one JSON object, in which an undefined value is null."""
        return json.dumps(_plain(self), allow_nan=False)

    def _tables(self) -> list[Table]:
        return [summary_table(self), class_table(self), *_matrix_tables(self)]


def summary_table(metrics: Mapping[str, Any]) -> Table:
    keys = [key for key in TITLES if key in metrics and (key != "top5" or len(metrics["classes"]) > 5)]
    caption = f"{metrics['task']}, {metrics['samples']:,} sample{'s' * (metrics['samples'] > 1)}"
    caption += f" ({metrics['skipped']:,} skipped)" * bool(metrics["skipped"])
    header = ["pixel accuracy" if key == "accuracy" and "mean_iou" in keys else TITLES[key] for key in keys]
    return Table(caption, header, [[_shown(key, metrics[key]) for key in keys]], name_columns=0)


def class_table(metrics: Mapping[str, Any]) -> Table:
    """Returns a row for each class or output or, if there are many, for the worst that have targets."""
    kind = "class" if "per_class" in metrics else "output"
    rows, caption = list(metrics[f"per_{kind}"].items()), ""
    keys = list(rows[0][1]) if rows else []
    if len(rows) > MAX_ROWS:
        key, true = "f1" if kind == "class" else "r2", [row for row in rows if row[1].get("support", 1)]
        if len(true) > MAX_ROWS:
            caption = f"The {TRUNCATED_ROWS} of {len(true):,} with the lowest {TITLES[key]}"
            rows = sorted(true, key=lambda row: (row[1][key], -row[1].get("support", 0)))[:TRUNCATED_ROWS]
        else:
            caption, rows = f"Without {len(rows) - len(true):,} classes that are only predicted", true
    cells = [[short_name(name), *(_shown(key, values[key]) for key in keys)] for name, values in rows]
    return Table(caption, [kind, *(TITLES[key] for key in keys)], cells)


def short_name(name: str) -> str:
    """Returns a class's name on one short line, without control characters."""
    name = escape(name)
    return name if len(name) <= MAX_NAME_WIDTH else f"{name[: MAX_NAME_WIDTH - 3]}..."


def as_html(table: Table) -> str:
    def row(cells: list[str], element: str) -> str:
        sides = ["left" if column < table.name_columns else "right" for column in range(len(cells))]
        pairs = zip(sides, map(html.escape, cells), strict=True)
        return "".join(f'<{element} style="text-align: {side}">{text}</{element}>' for side, text in pairs)

    caption = f"<p>{html.escape(table.caption)}</p>" * bool(table.caption)
    body = "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in table.rows)
    # These classes keep a notebook from typesetting what lies between two dollar signs.
    start = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{caption}{start}<thead><tr>{row(table.header, 'th')}</tr></thead><tbody>{body}</tbody></table>"


def _matrix_tables(metrics: Mapping[str, Any]) -> list[Table]:
    if "confusion_matrix" not in metrics or "mean_iou" in metrics or len(metrics["per_class"]) > MAX_PRINTED_MATRIX:
        return []
    names = metrics["classes"]
    shown = [index for index, name in enumerate(names) if name in metrics["per_class"]]
    counts = metrics["confusion_matrix"][np.ix_(shown, shown)].tolist()
    rows = [[f"{index} {short_name(names[index])}", *map(str, own)] for index, own in zip(shown, counts, strict=True)]
    return [Table("Confusion matrix", ["true \\ predicted", *map(str, shown)], rows)]


def _shown(key: str, value: float) -> str:
    if math.isnan(value):
        return "-"
    if key == "support" or (abs(value) >= 1000 and abs(value) < 1e12):
        return f"{value:,.0f}"
    return f"{value:.4g}" if key in PLAIN_NUMBERS else f"{value:.2%}"


def _as_text(table: Table) -> str:
    from rich.cells import cell_len  # A letter may take two columns of a terminal, or none.

    rows = [table.header, *table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < table.name_columns else padding + cell

    lines = ["  ".join(padded(column, cell) for column, cell in enumerate(row)) for row in rows]
    return "\n".join([table.caption, *lines] if table.caption else lines)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if isinstance(value, float) and not math.isfinite(value) else value
