"""Renders a confusion matrix: as a table of counts or, for many classes, as a picture and its largest entries."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from convnet.inference.evaluation.metrics import Table, as_html, short_name
from convnet.reports.markup import Content, Markup, note, tag
from convnet.reports.pictures import embedded

MAX_TABLE_CLASSES, MAX_PAIRS = 24, 12
MAX_CELLS = 200  # along a side of the picture, so that a cell is visible on a phone
RIGHT_COLOR, WRONG_COLOR = (37, 99, 201), (214, 88, 12)
MIN_OPACITY = 0.3  # in the picture, of a cell that is not 0


def confusion_matrix(matrix: np.ndarray, names: Sequence[str], are_pixels: bool) -> Content:
    """Returns the matrix, whose rows are the true classes, without classes that are neither true nor predicted."""
    occurring = np.flatnonzero(matrix.any(axis=0) | matrix.any(axis=1))
    matrix, names = matrix[np.ix_(occurring, occurring)], [names[index] for index in occurring.tolist()]
    render = _table if len(names) <= MAX_TABLE_CLASSES else _overview
    return [tag("h3", "Confusion matrix"), render(matrix, names, are_pixels)]


def _table(matrix: np.ndarray, names: Sequence[str], are_pixels: bool) -> Content:
    fractions = _row_fractions(matrix)

    def cell(true: int, predicted: int) -> Markup:
        count, fraction = matrix[true, predicted], fractions[true, predicted]
        if not count:
            return tag("td")
        text = ("<1" if fraction < 0.005 else f"{100 * fraction:.0f}") if are_pixels else f"{count:,}"
        color = " ".join(map(str, RIGHT_COLOR if true == predicted else WRONG_COLOR))
        title = f"{names[true]}, predicted as {names[predicted]}: {count:,} ({fraction:.1%})"
        return tag("td", text, title=title, style=f"background: rgb({color} / {0.06 + 0.6 * fraction**0.5:.2f})")

    def heading(name: str, scope: str) -> Markup:
        return tag("th", tag("span", short_name(name)), title=name, scope=scope)

    classes = range(len(names))
    header = tag("tr", tag("th"), (heading(name, "col") for name in names))
    rows = (tag("tr", heading(names[row], "row"), (cell(row, column) for column in classes)) for row in classes)
    unit = " The numbers are percentages of the row's pixels." * are_pixels
    table = tag("table", tag("thead", header), tag("tbody", rows), class_="confusion")
    return [note(f"A row is a true class, and a column a predicted one.{unit}"), tag("div", table, class_="wide")]


def _overview(matrix: np.ndarray, names: Sequence[str], are_pixels: bool) -> Content:
    group = -(-len(names) // MAX_CELLS)
    starts = np.arange(0, len(names), group)
    fractions = _row_fractions(np.add.reduceat(np.add.reduceat(matrix, starts, axis=0), starts, axis=1))
    colors = np.where(np.eye(len(starts), dtype=bool)[..., None], RIGHT_COLOR, WRONG_COLOR)
    opacity = (fractions > 0) * (MIN_OPACITY + (1 - MIN_OPACITY) * fractions**0.5)
    image = Image.fromarray(np.dstack([colors, 255 * opacity]).astype(np.uint8))
    caption = f"Of {len(names):,} classes, the true one runs downward, and the predicted one to the right."
    caption += f" A cell joins {group} classes each way." * (group > 1)
    picture = tag("figure", embedded(image, "the confusion matrix"), note(caption))
    return tag("div", picture, _largest_confusions(matrix, names, are_pixels), class_="overview")


def _largest_confusions(matrix: np.ndarray, names: Sequence[str], are_pixels: bool) -> Content:
    pairs = np.argwhere((matrix > 0) & ~np.eye(len(names), dtype=bool))
    largest = pairs[np.argsort(-matrix[tuple(pairs.T)], kind="stable")[:MAX_PAIRS]]
    rows = [
        [short_name(names[true]), short_name(names[predicted]), f"{matrix[true, predicted]:,}"]
        for true, predicted in largest
    ]
    table = Table("The most frequent confusions", ["true", "predicted", "pixels" if are_pixels else "count"], rows, 2)
    return tag("div", Markup(as_html(table)), class_="wide") if rows else ""


def _row_fractions(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
