"""Keeps the weights that validated best, so that a run which gets worse does not lose them."""

import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convnet.compiler.outputs import Score, scoring_of
from convnet.formats import checkpoint
from convnet.formats.pbtxt.network import Network
from convnet.formats.runs.record import RunRecord
from convnet.ir.stores import TrainingStore
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError
from convnet.training.plateau import is_accuracy, watched_output

SCORE, CRITERION = "__validation_score__", "__validation_criterion__"


class Criterion:
    """Compares validations by the metric of the watched `output`. Of equal metrics, the lower loss wins.

    Only scores with the same `digest` are comparable.
    """

    def __init__(self, network: Network, record: RunRecord) -> None:
        self.output = watched_output(network)
        layer, data = network.outputs[self.output], record.data.get("valid_dataset")
        self._sign, scoring = -1 if is_accuracy(layer) else 1, scoring_of(layer)
        facts = layer.name, scoring.metric.name, scoring.top_k, data and (data.rows, sorted(data.digests.items()))
        self.digest = hashlib.sha256(repr(facts).encode()).digest()

    def is_better(self, score: Score, other: Score) -> bool:
        return (self._sign * score.metric, score.loss) < (self._sign * other.metric, other.loss)


class BestWeights:
    """Holds the best weights in host memory until the run's next save."""

    def __init__(self, network: Network, record: RunRecord) -> None:
        self._parameters, self._record, self._criterion = network.parameters, record, Criterion(network, record)
        self._digest = np.frombuffer(self._criterion.digest, np.uint8)
        self._score: Score | None = None
        self._unsaved: Weights | None = None
        self.step: int | None = None

    def continue_from(self, path: Path) -> None:
        """Takes over an earlier run's best weights, if they were scored alike. That file stays in any case."""
        with contextlib.suppress(ConvnetError), checkpoint.opened(path) as file:
            score, criterion = checkpoint.read_notes(file, SCORE), checkpoint.read_notes(file, CRITERION)
            if score is None or criterion is None:
                return
            if score.size == 2 and np.array_equal(criterion, self._digest):
                self.step = checkpoint.load(path, weights := Weights(self._parameters)).iteration
                self._score, self._unsaved = Score(*score.tolist()), weights

    def offer(self, scores: Sequence[Score], step: int, store: TrainingStore) -> None:
        """Copies the store's weights if no earlier ones scored as well."""
        score = scores[self._criterion.output]
        if self._score is None or self._criterion.is_better(score, self._score):
            weights = Weights(self._parameters)
            weights.update({parameter.name: store.value(parameter).download() for parameter in self._parameters})
            self._score, self.step, self._unsaved = score, step, weights

    def save(self, path: Path) -> None:
        if self._unsaved is not None and self.step is not None:
            notes = [(SCORE, np.array(self._score)), (CRITERION, self._digest), *self._record.datasets()]
            checkpoint.save_weights(path, self._unsaved, self.step, notes)
            self._unsaved = None
