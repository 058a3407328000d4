"""Names the metrics in a run's logs, and charts them and its history."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convnet.compiler.outputs import ACCURACIES, accuracy_name, scoring_of
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.runs.history import Epoch
from convnet.reports.chart import Line, chart
from convnet.reports.logs import Logs
from convnet.reports.markup import Content, Markup, note, tag
from convnet.support.errors import ConvnetError


class Curve(NamedTuple):
    output: str
    metric: str
    is_accuracy: bool
    train: Line
    valid: Line


def curves_of(network: Network | None, logs: Logs) -> list[Curve]:
    """Returns a curve for each output."""
    names = [(f"output {index + 1}", "metric", False) for index in range(logs.outputs)]
    if network:
        names = [(layer.name, *_metric_of(layer)) for layer in network.outputs]
    return [
        Curve(
            *name,
            Line("training", logs.train[:, 0], logs.train[:, 2 + index]),
            Line("validation", logs.valid[:, 0], logs.valid[:, 1 + index]),
        )
        for index, name in enumerate(names)
    ]


def curves_section(network: Network | None, logs: Logs) -> Content:
    notes, by_epoch = list(logs.problems), _history_charts(logs.history)
    if not len(logs.train) and not len(logs.valid):
        notes.append("Nothing has been logged yet; print_after says how often that happens.")
        return [tag("div", by_epoch, class_="charts") if by_epoch else "", map(note, notes)]
    if not len(logs.valid):
        lacks_data = network and not network.model.HasField("valid_dataset")
        why = "the run has no validation data" if lacks_data else "none has been logged; see validate_after"
        notes.append(f"There is no validation curve, because {why}.")
    charts = [chart(f"{c.output}: {c.metric}", [c.train, c.valid], c.is_accuracy) for c in curves_of(network, logs)]
    return [tag("div", charts, by_epoch, class_="charts"), map(note, notes)]


def _history_charts(history: Sequence[Epoch]) -> list[Markup]:
    def line(name: str, key: str) -> Line:
        points = [(epoch["epoch"], epoch[key]) for epoch in history if key in epoch]
        return Line(name, *np.array(points, float).reshape(-1, 2).T)

    if not history:
        return []
    return [
        chart("loss", [line("training", "loss"), line("validation", "valid_loss")], False, "epoch"),
        chart("learning rate", [line("at the end of the epoch", "lr")], False, "epoch", is_linear=True),
    ]


def _metric_of(layer: Layer) -> tuple[str, bool]:
    """Returns the name of an output's metric, and whether it is an accuracy."""
    try:
        scoring = scoring_of(layer)
    except ConvnetError:
        return "metric", False
    if scoring.metric in ACCURACIES:
        return accuracy_name(scoring), True
    return scoring.metric.name.lower().replace("_", " "), False
