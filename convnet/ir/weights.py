"""Holds a network's weights on the host, without any optimizer state."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convnet.ir.parameters import Parameter, Values


class Weights(dict[str, np.ndarray]):
    """Maps each parameter's name to an array of its shape. It has the writing methods of `TrainingStore`."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        super().__init__()
        self.parameters = list(parameters)
        self.origin: Path | None = None  # It is the checkpoint that they came from, if any.

    def write(self, parameter: Parameter, values: Values) -> None:
        self[parameter.name] = parameter.channels_last(values.value)

    def write_filters(self, parameter: Parameter, first: int, filters: np.ndarray) -> None:
        if not first:
            self[parameter.name] = np.empty(parameter.shape, np.float32)
        self[parameter.name][first : first + len(filters)] = filters

    def write_optimizer_state(self, parameter: Parameter) -> None:
        """Does nothing, because there is no state to reset."""
