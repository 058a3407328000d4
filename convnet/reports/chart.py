"""Draws line charts and scatter plots in SVG. The lines stretch with the page, and the text keeps its size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convnet.reports.markup import Content, Markup, note, tag

MAX_POINTS, MAX_DOTS = 400, 40  # per line
HEIGHT = 240
LOGARITHMIC_RATIO = 100  # The axis is logarithmic if the largest value over the smallest exceeds this.


class Line(NamedTuple):
    """Holds one series of values, sorted by step."""

    name: str
    steps: np.ndarray
    values: np.ndarray


class _Axis:
    """Maps values to percent of its length."""

    def __init__(self, low: float, high: float, is_logarithmic: bool = False, min_interval: float = 1e-45) -> None:
        self.is_logarithmic = is_logarithmic
        if is_logarithmic:
            low, high, min_interval = math.log10(low), math.log10(high), 1
        if high - low <= 1e-5 * abs(high):
            low, high = sorted((0, high or 1))
        rough = max((high - low) / 5, min_interval)
        power = 10.0 ** math.floor(math.log10(rough))
        interval = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        marks = np.arange(math.floor(low / interval + 1e-6), math.ceil(high / interval - 1e-6) + 1) * interval
        self._low, self._high = marks[0], marks[-1]
        self.ticks = (10**marks if is_logarithmic else marks).tolist()

    def __call__(self, values: np.ndarray | float) -> np.ndarray:
        return 100 * ((np.log10 if self.is_logarithmic else np.asarray)(values) - self._low) / (self._high - self._low)


def chart(
    title: str, lines: Sequence[Line], are_fractions: bool, unit: str = "step", is_linear: bool = False
) -> Markup:
    """Returns a chart of one or two lines. A line's position sets its color, even if the other line is empty."""
    finite = [*map(_finite, lines)]
    dropped = sum(len(line.steps) for line in lines) - sum(len(line.steps) for line in finite)
    notes = [f"Left out {dropped:,} of the values, as they are not finite."] * bool(dropped)
    if not (drawn := {index: line for index, line in enumerate(finite) if len(line.steps)}):
        return tag("figure", tag("h3", title), note(" ".join(notes) or "Nothing has been logged."))
    low, high = min(line.values.min() for line in drawn.values()), max(line.values.max() for line in drawn.values())
    x = _Axis(0, max(1, *(line.steps[-1] for line in drawn.values())), min_interval=1)
    y = _Axis(low, high, not (are_fractions or is_linear) and bool(0 < low < high / LOGARITHMIC_RATIO))
    notes += ["The scale is logarithmic."] * y.is_logarithmic
    if any(len(line.steps) > MAX_POINTS for line in drawn.values()):
        notes.append("A line with a band is the mean of neighbouring values, and the band is their range.")
    legend = (
        tag("span", tag("i", class_=f"s{index}"), f"{line.name}: {show_value(line.values[-1], are_fractions)}")
        for index, line in drawn.items()
    )
    strokes = (tag("g", _strokes(line, x, y), class_=f"s{index}") for index, line in drawn.items())
    return _figure(title, legend, _grid(x, y, are_fractions, unit), strokes, notes)


def scatter(title: str, true: np.ndarray, predicted: np.ndarray) -> Markup:
    """Returns a plot of predictions against their targets, with the diagonal on which they would be equal."""
    axis = _Axis(min(true.min(), predicted.min()), max(true.max(), predicted.max()))
    dots = "".join(f"M{x:.2f} {100 - y:.2f}h0" for x, y in zip(axis(true), axis(predicted), strict=True))
    paths = tag("path", d="M0 100L100 0", class_="diagonal"), tag("path", d=dots, class_="dots cloud")
    legend = tag("span", f"predicted, for {len(true):,} samples", class_="note")
    return _figure(title, legend, _grid(axis, axis, False, "true"), tag("g", paths, class_="s0"), [])


def _figure(title: str, legend: Content, grid: Content, strokes: Content, notes: list[str]) -> Markup:
    stretched = tag("svg", strokes, viewBox="0 0 100 100", preserveAspectRatio="none")
    plot = tag("svg", grid, stretched, width="100%", height=HEIGHT, role="img", aria_label=title)
    parts = tag("h3", title), tag("div", legend, class_="legend"), tag("div", plot, class_="plot")
    return tag("figure", parts, note(" ".join(notes)) if notes else "")


def show_value(value: float, is_fraction: bool) -> str:
    return f"{value:.2%}" if is_fraction else f"{value:.4g}"


def _finite(line: Line) -> Line:
    """Returns the points within float32's range, so that no axis overflows."""
    with np.errstate(over="ignore"):
        values = line.values.astype(np.float32).astype(np.float64)
    return Line(line.name, line.steps[np.isfinite(values)], values[np.isfinite(values)])


def _grid(x: _Axis, y: _Axis, are_fractions: bool, x_label: str) -> list[Markup]:
    parts = [tag("text", x_label, x="50%", y="100%", dy=36, text_anchor="middle")]
    for tick in y.ticks:
        position, label = f"{100 - y(tick):.2f}%", f"{100 * tick:g}%" if are_fractions else f"{tick:g}"
        parts.append(tag("line", x2="100%", y1=position, y2=position))
        parts.append(tag("text", label, x=-6, y=position, dy=4, text_anchor="end"))
    unit, suffix = (1e6, "M") if x.ticks[-1] >= 1e6 else (1e3, "k") if x.ticks[-1] >= 1e4 else (1, "")
    for tick in x.ticks:
        label = f"{tick / unit:g}{suffix * bool(tick)}"
        parts.append(tag("text", label, x=f"{x(tick):.2f}%", y="100%", dy=18, text_anchor="middle"))
    return parts


def _strokes(line: Line, x: _Axis, y: _Axis) -> list[Markup]:
    """Returns a line's paths. A long line is averaged in bins, and a band shows each bin's range."""

    def points(steps: np.ndarray, values: np.ndarray) -> list[str]:
        return [
            f"{x_percent:.2f} {100 - y_percent:.2f}" for x_percent, y_percent in zip(x(steps), y(values), strict=True)
        ]

    _, steps, values = line
    parts = []
    if len(steps) > MAX_POINTS:
        starts = np.arange(MAX_POINTS) * len(steps) // MAX_POINTS
        lows, highs = (extreme.reduceat(values, starts) for extreme in (np.minimum, np.maximum))
        counts = np.diff(starts, append=len(steps))
        steps, values = (np.add.reduceat(column, starts) / counts for column in (steps, values))
        parts.append(tag("path", d="M" + "L".join(points(steps, highs) + points(steps, lows)[::-1]), class_="range"))
    elif len(steps) <= MAX_DOTS:
        parts.append(tag("path", d="".join(f"M{point}h0" for point in points(steps, values)), class_="dots"))
    return [*parts, tag("path", d="M" + "L".join(points(steps, values)))]
