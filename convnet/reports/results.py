"""Presents what a run has logged: a chart of each metric, and the latest results beside the run's settings."""

import datetime
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convnet.compiler.outputs import ACCURACIES, scoring_of
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import merged_optimizer
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.reports.chart import Line, chart, show_value
from convnet.reports.logs import Logs
from convnet.reports.markup import Content, note, tag
from convnet.support.errors import ConvnetError

MAX_HEADLINES = 6

Facts = Iterator[tuple[str, str]]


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
    notes = list(logs.problems)
    if not len(logs.train) and not len(logs.valid):
        return map(note, [*notes, "Nothing has been logged yet; print_after says how often that happens."])
    if not len(logs.valid):
        lacks_data = network and not network.model.HasField("valid_dataset")
        why = "the run has no validation data" if lacks_data else "none has been logged; see validate_after"
        notes.append(f"There is no validation curve, because {why}.")
    charts = [chart(f"{c.output}: {c.metric}", [c.train, c.valid], c.is_accuracy) for c in curves_of(network, logs)]
    return [tag("div", charts, class_="charts"), map(note, notes)]


def _metric_of(layer: Layer) -> tuple[str, bool]:
    """Returns the name of an output's metric, and whether it is an accuracy."""
    try:
        scoring = scoring_of(layer)
    except ConvnetError:
        return "metric", False
    if scoring.metric in ACCURACIES:
        return f"top-{scoring.top_k} " * (scoring.top_k > 1) + "accuracy", True
    return scoring.metric.name.lower().replace("_", " "), False


def facts_section(network: Network | None, logs: Logs, step: int, batch_size: int, files: dict[str, str]) -> Content:
    """Returns the facts, followed by `files`. `batch_size` is the global batch size, or 0 to use the config's."""
    if network and network.model.HasField("train_dataset"):
        batch_size = batch_size or network.model.train_dataset.batch_size
    headlines = [*_results(network, logs)][:MAX_HEADLINES]
    of_total = f" of {network.model.max_iter:,}" if network and 0 < step <= network.model.max_iter else ""
    headlines.append(("step", f"{step:,}{of_total}"))
    setup = _setup(network, batch_size) if network else ()
    facts = [*_best(network, logs), *_time(logs, batch_size), *setup, *files.items()]
    return [
        tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in headlines), class_="headlines"),
        tag("dl", ((tag("dt", name), tag("dd", value)) for name, value in facts), class_="facts"),
    ]


def _results(network: Network | None, logs: Logs) -> Facts:
    for curve in curves_of(network, logs):
        lines = [line for line in (curve.valid, curve.train) if len(line.steps)]
        for line in lines[:1] if logs.outputs > 1 else lines:
            name = f"{curve.output}: " * (logs.outputs > 1) + f"{line.name} {curve.metric}"
            yield name, show_value(line.values[-1], curve.is_accuracy)


def _best(network: Network | None, logs: Logs) -> Facts:
    for curve in curves_of(network, logs) if network else ():
        _, steps, values = curve.valid
        if np.isfinite(values).any():
            best = (np.nanargmax if curve.is_accuracy else np.nanargmin)(values)
            output = f" for {curve.output}" * (logs.outputs > 1)
            yield (
                "Best validation",
                f"{show_value(values[best], curve.is_accuracy)}{output}, at step {steps[best]:,.0f}",
            )


def _time(logs: Logs, batch_size: int) -> Facts:
    seconds = logs.train[:, 1].sum()
    if not 0 < seconds < 1e10:
        return
    text = f"{seconds:.3g} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))
    if batch_size and len(logs.train) > 1:
        # The first line is skipped, because the log does not say at which step its interval began.
        samples = (logs.train[-1, 0] - logs.train[0, 0]) * batch_size
        if (timed_seconds := logs.train[1:, 1].sum()) > 1e-9:
            text += f", at {samples / timed_seconds:,.0f} samples a second"
    yield "Training time", text


def _setup(network: Network, batch_size: int) -> Facts:
    model, learned = network.model, [parameter for parameter in network.parameters if parameter.is_trainable]
    yield "Network", f"{len(network.layers):,} layers, {sum(p.size for p in learned):,} parameters"
    yield "FLOPs", f"{sum(edge.flops for edge in network.edges):,} in one sample's forward pass"
    optimizers = {_optimizer(merged_optimizer(model, p.owner, p.role)): p for p in learned if p.role == "weight"}
    if optimizers:
        yield "Optimizer", "; ".join([*optimizers][:3]) + "; …" * (len(optimizers) > 3)
    precision = enum_name(model, "precision").lower()
    yield "Precision", precision + " (float32 on the CPU)" * (precision != "float32")
    for name, field in (("Training data", "train_dataset"), ("Validation data", "valid_dataset")):
        if model.HasField(field):
            dataset = getattr(model, field)
            files = ", ".join(dict.fromkeys(filter(None, (stream.file_pattern for stream in dataset.data_config))))
            size = batch_size if field == "train_dataset" else dataset.batch_size
            yield name, files + f", in batches of {size}" * dataset.HasField("batch_size")


def _optimizer(config: schema.Optimizer) -> str:
    method = enum_name(config, "optimizer_type").replace("STOCHASTIC_GRADIENT_DESCENT", "SGD").removesuffix("_SGD")
    decay = enum_name(config, "epsilon_decay")
    settings = {"momentum": config.final_momentum, "L2": config.l2_decay}
    parts = [method, f"learning rate {config.epsilon:g}" + f" ({decay.lower().replace('_', ' ')})" * (decay != "NONE")]
    return ", ".join([*parts, *(f"{name} {value:g}" for name, value in settings.items() if value)])
