"""Defines how a run uses averaged weights, and implements their exponential moving average."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from convnet.formats import checkpoint
from convnet.ir.parameters import Parameter
from convnet.ir.stores import TrainingStore
from convnet.ir.weights import Weights
from cudamat.runtime.program import Program

EMA_STEPS = "__ema_steps__"


class Average:
    """Stands for no averaging, unless a subclass keeps averaged weights.

    Validation scores those, and each save writes them to a file of their own. Training continues from the live weights.
    """

    is_on = False

    def __init__(self, store: TrainingStore) -> None:
        self._store = store

    def start(self, source: Path | None) -> None:
        """Continues the average of the checkpoint `source`, if it has one. Call it once the store has its weights."""

    def steps_due(self, after: int, until: int) -> list[int]:
        """Returns the steps after which the host must call `push`. An average that the step updates has none."""
        return []

    def push(self) -> None:
        """Adds the store's weights to the average."""

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Gives the store the averaged weights during the block."""
        return contextlib.nullcontext()

    def state(self) -> checkpoint.Entries:
        """Returns what a checkpoint must hold for the average to continue exactly."""
        return ()

    def save(self, path: Path, position: checkpoint.Position, more: checkpoint.Entries) -> None:
        """Writes the averaged weights as a checkpoint."""


class MovingAverage(Average):
    """Uses the exponential moving average that the store updates in each step. It never passes through the host."""

    is_on = True

    def __init__(self, store: TrainingStore) -> None:
        super().__init__(store)
        assert store.ema
        self._ema, self._live = store.ema, store.device.zeros(store.weights.shape, store.weights.dtype)
        self._changing = [p for p in store.parameters if p.learns or p.is_statistic]
        self._set_aside = Program(store.copy_weights_to(self._live))
        self._use_average, self._use_live = (
            Program(store.copy_weights_from(own)) for own in (self._ema.flat, self._live)
        )

    def start(self, source: Path | None) -> None:
        """A parameter that the checkpoint has no average of, such as one that was frozen, starts from its value."""
        copy_weights = Program(self._store.copy_weights_to(self._ema.flat))
        copy_weights()
        self._store.device.synchronize()
        if not source:
            return
        with checkpoint.opened(source) as file:
            self._ema.steps.upload(np.array([checkpoint.read_count(file, EMA_STEPS)]))
            for parameter in (parameter for parameter in self._changing if _name(parameter) in file):
                columns = checkpoint.read_like(file, _name(parameter), parameter)
                self._store.part_of(self._ema.flat, parameter).upload(parameter.channels_last(columns))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        self._set_aside()
        try:
            self._use_average()
            yield
        finally:
            self._use_live()

    def state(self) -> Iterator[tuple[str, np.ndarray | int]]:
        yield EMA_STEPS, int(self._ema.steps.download()[0])
        for parameter in self._changing:
            yield _name(parameter), parameter.as_columns(self._store.part_of(self._ema.flat, parameter).download())

    def save(self, path: Path, position: checkpoint.Position, more: checkpoint.Entries) -> None:
        weights = Weights(self._store.parameters)
        weights.update({p.name: self._store.part_of(self._ema.flat, p).download() for p in self._store.parameters})
        checkpoint.save_weights(path, weights, position.iteration, more)


def _name(parameter: Parameter) -> str:
    return f"__ema__{parameter.name}"
