"""Scans a run's data for its metrics and its worst mistakes, in bounded time and memory."""

import contextlib
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.tasks import task_of
from convnet.inference.evaluation.scorer import Scorer, in_target_units
from convnet.ir.stores import ParameterStore
from convnet.reports.probe import Probe
from convnet.support.errors import ConvnetError, concerning

MAX_MISTAKES = 24  # per output
MAX_INPUTS = 2  # per sample
SHOWN_SAMPLES, MAX_SHOWN_LAYERS = 3, 16  # the samples and layers whose activations are kept
MAX_EXAMPLES = 6  # the masks that are kept whatever their loss
MAX_POINTS, MAX_PLOTTED_OUTPUTS = 500, 4  # of a regression
DATASETS = {"validation": "valid_dataset", "training": "train_dataset"}

Candidate = tuple[tuple[float, float], int, int]  # a sample's severity, its position in the batch, and its row


class Sample(NamedTuple):
    """Holds one sample. `rows` has the input layers' data, and the activations of any other layers.

    An output's row is in its targets' units or, for a PIXEL_SOFTMAX, has the likeliest class of each pixel.
    """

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
    scorers: dict[Layer, Scorer]
    wrong: Counter[Layer] = field(default_factory=Counter)  # Only outputs with labels or tags count wrong answers.
    seen: int = 0
    frames: Counter[Layer] = field(default_factory=Counter)  # the frames of a FRAME_SOFTMAX that have a target
    samples: list[Sample] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    examples: dict[Layer, list[Mistake]] = field(default_factory=lambda: defaultdict(list))  # random masks
    # A regression's first samples, each as its targets and its predictions.
    points: dict[Layer, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))

    @property
    def extent(self) -> str:
        seen = "all" if self.seen == self.total else f"{self.seen:,} of the"
        return f"{seen} {self.total:,} {self.kind} samples"


def shown_layers(network: Network) -> list[Layer]:
    return [layer for layer in network.layers.values() if layer.config.display][:MAX_SHOWN_LAYERS]


def analyze_errors(network: Network, store: ParameterStore, seconds: float) -> ErrorAnalysis:
    """Scans the validation data, or else the training data, for `seconds` after the first batch is done."""
    problems = []
    for kind, name in DATASETS.items():
        if not network.model.HasField(name):
            continue
        hidden = [layer for layer in shown_layers(network) if not layer.is_input]
        scorers = {
            layer: Scorer(network, layer, task_of(network, layer), layer.config.class_name) for layer in network.outputs
        }
        kept = [*hidden, *(scorer.layer for scorer in scorers.values())]
        try:
            with concerning(f"The {kind} data cannot be used"):
                probe = Probe(network, store, getattr(network.model, name), kept)
        except ConvnetError as error:
            problems.append(str(error))
            continue
        analysis = ErrorAnalysis(kind, probe.dataset.rows, {layer: [] for layer in scorers}, scorers)
        with contextlib.closing(probe), concerning(f"The {kind} data"):
            _scan(probe, analysis, network.inputs[:MAX_INPUTS], hidden, seconds)
        analysis.problems = problems
        return analysis
    raise ConvnetError(" ".join(problems) or "The model names no data.")


def _scan(probe: Probe, analysis: ErrorAnalysis, inputs: list[Layer], hidden: list[Layer], seconds: float) -> None:
    def sample(position: int, row: int, layers: list[Layer]) -> Sample:
        rows = {layer: probe.data(layer, position) for layer in inputs}
        return Sample(probe.location(row), rows | {layer: probe.activations(layer, position) for layer in layers})

    def keep_top(kept: list[Mistake], limit: int, layer: Layer, candidates: list[Candidate]) -> None:
        """Merges a batch's samples into `kept`. It downloads only those that are severe enough."""
        for severity, position, row in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
            if len(kept) == limit and severity <= kept[-1].severity:
                break
            own, target = sample(position, row, [layer]), probe.data(layer, position)
            output, target = (in_target_units(probe.dataset, layer, values) for values in (own.rows[layer], target))
            own.rows[layer] = output.reshape(layer.classes, -1).argmax(axis=0) if layer.has_masks else output
            kept.append(Mistake(severity, own, target))
            kept[:] = sorted(kept, key=lambda mistake: mistake.severity, reverse=True)[:limit]

    rng = np.random.default_rng(0)
    deadline = None
    for positions, rows in probe.batches():
        analysis.seen += len(rows)
        wanted = SHOWN_SAMPLES - len(analysis.samples)
        analysis.samples += [
            sample(position, row, hidden) for position, row in zip(positions[:wanted], rows, strict=False)
        ]
        for layer, worst in analysis.mistakes.items() if len(rows) else ():
            if not np.isfinite(losses := probe.losses(layer)[positions]).all():
                raise ConvnetError(f"the loss of {layer.label} is not finite on it, so the samples cannot be ranked.")
            is_wrong, scores = _score_batch(probe, analysis, layer, positions)
            candidates = [((scores[at], losses[at]), positions[at], rows[at]) for at in np.flatnonzero(is_wrong)]
            keep_top(worst, MAX_MISTAKES, layer, candidates)
            if layer.has_masks:
                drawn = [((rng.random(), losses[at]), positions[at], rows[at]) for at in range(len(rows))]
                keep_top(analysis.examples[layer], MAX_EXAMPLES, layer, drawn)
        deadline = deadline or time.monotonic() + seconds
        if time.monotonic() >= deadline:
            break


def _score_batch(
    probe: Probe, analysis: ErrorAnalysis, layer: Layer, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Adds samples to an output's metrics. Returns which may be shown as mistakes, and a classifier's confidence."""
    scorer, is_wrong, confidence = analysis.scorers[layer], np.ones(len(positions), bool), np.zeros(len(positions))
    values, targets = (
        in_target_units(probe.dataset, layer, rows[positions])
        for rows in (probe.activations(scorer.layer), probe.data(layer))
    )
    scorer.add(values, targets)
    if layer.activation == "FRAME_SOFTMAX":
        misses = (values.reshape(*targets.shape, -1).argmax(axis=2) != targets) & (targets >= 0)
        is_wrong = misses.any(axis=1)
        analysis.wrong[layer] += int(misses.sum())
        analysis.frames[layer] += int((targets >= 0).sum())
    elif layer.has_labels:
        is_wrong, confidence = values.argmax(axis=1) != targets[:, 0], probe.activations(layer)[positions].max(axis=1)
        analysis.wrong[layer] += int(is_wrong.sum())
    elif has_tags(layer, scorer):
        is_wrong = (((probe.activations(layer)[positions] >= 0.5) != (targets >= 0.5)) & (targets >= 0)).any(axis=1)
        analysis.wrong[layer] += int(is_wrong.sum())
    elif scorer.task == "regression" and layer.shape[:2] == (1, 1):
        points = analysis.points[layer]
        points.extend(np.stack([x[: MAX_POINTS - len(points), :MAX_PLOTTED_OUTPUTS] for x in (targets, values)], 1))
    return is_wrong, confidence


def has_tags(layer: Layer, scorer: Scorer) -> bool:
    return scorer.task == "multilabel" and layer.shape[:2] == (1, 1)
