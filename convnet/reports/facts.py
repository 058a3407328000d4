"""Lists a run's latest results and its settings."""

import datetime
from collections.abc import Iterator

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import merged_optimizer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.reports.chart import show_value
from convnet.reports.curves import curves_of
from convnet.reports.logs import Logs
from convnet.reports.markup import Content, tag

MAX_HEADLINES = 6

Facts = Iterator[tuple[str, str]]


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
