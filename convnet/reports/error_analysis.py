"""Looks through a run's data for its worst mistakes, in bounded time and memory."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.ir.parameters import ParameterStore
from convnet.reports.probe import Probe
from convnet.support.errors import ConvnetError, concerning

MOST_MISTAKES, MOST_INPUTS = 24, 2  # for each output, and of each case
SAMPLES, MOST_SHOWN = 3, 16  # the cases whose activations are kept, and the layers
DATASETS = {"validation": "valid_dataset", "training": "train_dataset"}


class Case(NamedTuple):
    """`rows` has the inputs' data, and the activations of any other layers."""

    place: str
    rows: dict[Layer, np.ndarray]


class Mistake(NamedTuple):
    badness: tuple[float, float]  # the score of a wrong answer, if the output has one label; and the loss
    case: Case
    target: np.ndarray


@dataclass
class Survey:
    """Of the `total` cases of this `kind` of data, `seen` were looked at. `mistakes` has the worst first."""

    kind: str
    total: int
    mistakes: dict[Layer, list[Mistake]]
    wrong: dict[Layer, int]  # only outputs with labels count these
    seen: int = 0
    frames: Counter[Layer] = field(default_factory=Counter)  # those with a target, of a FRAME_SOFTMAX
    samples: list[Case] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def shown_layers(network: Network) -> list[Layer]:
    return [layer for layer in network.layers.values() if layer.config.display][:MOST_SHOWN]


def survey(network: Network, store: ParameterStore, seconds: float) -> Survey:
    """Of the validation data, or else the training data. The `seconds` count from when the first batch is done."""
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
        found = Survey(kind, probe.dataset.rows, {layer: [] for layer in outputs}, dict.fromkeys(outputs, 0))
        with contextlib.closing(probe), concerning(f"The {kind} data"):
            _look_through(probe, found, network.inputs[:MOST_INPUTS], hidden, seconds)
        found.problems = problems
        return found
    raise ConvnetError(" ".join(problems) or "The model names no data.")


def _look_through(probe: Probe, found: Survey, inputs: list[Layer], hidden: list[Layer], seconds: float) -> None:
    def case(position: int, row: int, layers: list[Layer]) -> Case:
        rows = {layer: probe.data(layer, position) for layer in inputs}
        return Case(probe.place(row), rows | {layer: probe.activations(layer, position) for layer in layers})

    deadline = None
    for positions, rows in probe.batches():
        found.seen += len(rows)
        wanted = SAMPLES - len(found.samples)
        found.samples += [case(at, row, hidden) for at, row in zip(positions[:wanted], rows, strict=False)]
        for layer, worst in found.mistakes.items():
            scores, losses = np.zeros(len(rows)), probe.losses(layer)[positions]
            if not np.isfinite(losses).all():
                raise ConvnetError(f"the loss of {layer.label} is not finite on it, so no case is worst.")
            is_wrong = np.ones(len(rows), bool)
            if layer.activation == "FRAME_SOFTMAX":
                targets = probe.data(layer)[positions]
                answers = probe.activations(layer)[positions].reshape(*targets.shape, -1).argmax(axis=2)
                misses = (answers != targets) & (targets >= 0)
                is_wrong = misses.any(axis=1)
                found.wrong[layer] += int(misses.sum())
                found.frames[layer] += int((targets >= 0).sum())
            elif layer.has_labels:
                answers = probe.activations(layer)[positions]
                scores, is_wrong = answers.max(axis=1), answers.argmax(axis=1) != probe.data(layer)[positions, 0]
                found.wrong[layer] += int(is_wrong.sum())
            order = np.lexsort((-losses, -scores))
            for index in order[is_wrong[order]]:
                badness, at = (float(scores[index]), float(losses[index])), positions[index]
                if len(worst) == MOST_MISTAKES and badness <= worst[-1].badness:
                    break
                worst.append(Mistake(badness, case(at, rows[index], [layer]), probe.data(layer, at)))
                worst[:] = sorted(worst, key=lambda mistake: mistake.badness, reverse=True)[:MOST_MISTAKES]
        deadline = deadline or time.monotonic() + seconds
        if time.monotonic() >= deadline:
            break
