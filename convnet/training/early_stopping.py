"""Ends a run once its validation has stopped improving."""

from collections.abc import Sequence

from convnet.compiler.outputs import Score
from convnet.formats.checkpoint import Position, Waiting
from convnet.formats.pbtxt.network import Network
from convnet.formats.runs.record import RunRecord
from convnet.training.best import Criterion


class EarlyStopping:
    """Applies the model's `early_stopping`. Its state is in `Position`, so that a checkpoint keeps it."""

    def __init__(self, network: Network, record: RunRecord) -> None:
        self._patience, self._criterion = network.model.early_stopping, Criterion(network, record)
        self._key = int.from_bytes(self._criterion.digest[:4]) >> 1

    def continuing(self, position: Position) -> Position:
        """Returns a saved position, which keeps its count only if the same metric and data are still watched."""
        is_comparable = self._patience and position.waiting and position.waiting.criterion == self._key
        return position if is_comparable else position._replace(waiting=None)

    def after_validation(self, position: Position, scores: Sequence[Score]) -> Position:
        if not self._patience:
            return position
        score, waiting = scores[self._criterion.output], position.waiting
        if waiting and not self._criterion.is_better(score, Score(*waiting.best)):
            return position._replace(waiting=waiting._replace(validations=waiting.validations + 1))
        return position._replace(waiting=Waiting((score.loss, score.metric), self._key))
