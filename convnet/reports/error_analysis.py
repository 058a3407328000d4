"""Scans a run's data for its worst mistakes, in bounded time and memory."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.ir.stores import ParameterStore
from convnet.reports.probe import Probe
from convnet.support.errors import ConvnetError, concerning

MAX_MISTAKES = 24  # per output
MAX_INPUTS = 2  # per sample
SHOWN_SAMPLES, MAX_SHOWN_LAYERS = 3, 16  # the samples and layers whose activations are kept
DATASETS = {"validation": "valid_dataset", "training": "train_dataset"}


class Sample(NamedTuple):
    """Holds one sample. `rows` has the input layers' data, and the activations of any other layers."""

    place: str
    rows: dict[Layer, np.ndarray]


class Mistake(NamedTuple):
    severity: tuple[float, float]  # the wrong class's score if the output has one label, and then the loss
    sample: Sample
    target: np.ndarray


@dataclass
class ErrorAnalysis:
    """Holds the results for `seen` of the `total` samples of one `kind` of data. `mistakes` lists the worst first."""

    kind: str
    total: int
    mistakes: dict[Layer, list[Mistake]]
    wrong: dict[Layer, int]  # Only outputs with labels count wrong answers.
    seen: int = 0
    frames: Counter[Layer] = field(default_factory=Counter)  # the frames of a FRAME_SOFTMAX that have a target
    samples: list[Sample] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def shown_layers(network: Network) -> list[Layer]:
    return [layer for layer in network.layers.values() if layer.config.display][:MAX_SHOWN_LAYERS]


def analyze_errors(network: Network, store: ParameterStore, seconds: float) -> ErrorAnalysis:
    """Scans the validation data, or else the training data, for `seconds` after the first batch is done."""
    problems = []
    for kind, name in DATASETS.items():
        if not network.model.HasField(name):
            continue
        hidden = [layer for layer in shown_layers(network) if not layer.is_input]
        try:
            with concerning(f"The {kind} data cannot be used"):
                probe = Probe(network, store, getattr(network.model, name), hidden)
        except ConvnetError as error:
            problems.append(str(error))
            continue
        outputs = network.outputs
        analysis = ErrorAnalysis(kind, probe.dataset.rows, {layer: [] for layer in outputs}, dict.fromkeys(outputs, 0))
        with contextlib.closing(probe), concerning(f"The {kind} data"):
            _scan(probe, analysis, network.inputs[:MAX_INPUTS], hidden, seconds)
        analysis.problems = problems
        return analysis
    raise ConvnetError(" ".join(problems) or "The model names no data.")


def _scan(probe: Probe, analysis: ErrorAnalysis, inputs: list[Layer], hidden: list[Layer], seconds: float) -> None:
    def sample(position: int, row: int, layers: list[Layer]) -> Sample:
        rows = {layer: probe.data(layer, position) for layer in inputs}
        return Sample(probe.location(row), rows | {layer: probe.activations(layer, position) for layer in layers})

    deadline = None
    for positions, rows in probe.batches():
        analysis.seen += len(rows)
        wanted = SHOWN_SAMPLES - len(analysis.samples)
        analysis.samples += [
            sample(position, row, hidden) for position, row in zip(positions[:wanted], rows, strict=False)
        ]
        for layer, worst in analysis.mistakes.items():
            scores, losses = np.zeros(len(rows)), probe.losses(layer)[positions]
            if not np.isfinite(losses).all():
                raise ConvnetError(f"the loss of {layer.label} is not finite on it, so the samples cannot be ranked.")
            is_wrong = np.ones(len(rows), bool)
            if layer.activation == "FRAME_SOFTMAX":
                targets = probe.data(layer)[positions]
                predictions = probe.activations(layer)[positions].reshape(*targets.shape, -1).argmax(axis=2)
                misses = (predictions != targets) & (targets >= 0)
                is_wrong = misses.any(axis=1)
                analysis.wrong[layer] += int(misses.sum())
                analysis.frames[layer] += int((targets >= 0).sum())
            elif layer.has_labels:
                predictions = probe.activations(layer)[positions]
                scores = predictions.max(axis=1)
                is_wrong = predictions.argmax(axis=1) != probe.data(layer)[positions, 0]
                analysis.wrong[layer] += int(is_wrong.sum())
            order = np.lexsort((-losses, -scores))
            for index in order[is_wrong[order]]:
                severity, position = (float(scores[index]), float(losses[index])), positions[index]
                if len(worst) == MAX_MISTAKES and severity <= worst[-1].severity:
                    break
                worst.append(Mistake(severity, sample(position, rows[index], [layer]), probe.data(layer, position)))
                worst[:] = sorted(worst, key=lambda mistake: mistake.severity, reverse=True)[:MAX_MISTAKES]
        deadline = deadline or time.monotonic() + seconds
        if time.monotonic() >= deadline:
            break
