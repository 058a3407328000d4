"""A network's weights and their optimizer state on a device, in flat buffers that one kernel updates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convnet.config.schema import Config
from convnet.precision import Precision
from cudamat.ops.images import ceil_div, pitch_of
from cudamat.ops.optimizer import Method, Optimizer, Rule, State, Tensor
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer, Device

ALIGNMENT = 64  # elements


@dataclass(frozen=True, eq=False)
class Parameter:
    """An edge's "weight", (filters, height, width, channels), or its "bias", (1, height, width, channels).

    Or one of a layer's batch norm, (1, 1, 1, channels): "gamma", "beta", or a statistic whose role starts "running_".
    """

    owner: Config
    role: str
    shape: tuple[int, ...]

    @property
    def is_of_edge(self) -> bool:
        return self.role in ("weight", "bias")

    @property
    def is_statistic(self) -> bool:
        """If so, the forward pass updates it, and it has no optimizer."""
        return self.role.startswith("running_")

    @property
    def learns(self) -> bool:
        return not (self.owner.block_backprop if self.is_of_edge else self.is_statistic)

    @property
    def name(self) -> str:
        return f"{self._owner_name}:{self.role}"

    @property
    def owner_label(self) -> str:
        return f"{'edge' if self.is_of_edge else 'layer'} '{self._owner_name}'"

    @property
    def _owner_name(self) -> str:
        return f"{self.owner.source}:{self.owner.dest}" if self.is_of_edge else self.owner.name

    @property
    def file_shape(self) -> tuple[int, int]:
        """Files have a column per filter, ordered [channel][y][x]."""
        return math.prod(self.shape[1:]), self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Values(NamedTuple):
    """One parameter's state, in the layout of files. What is None is at its start."""

    value: np.ndarray
    velocity: np.ndarray | None = None
    history: np.ndarray | None = None
    step: int = 0
    adam_step: int = 0


class ParameterStore:
    """The weights alone, for inference."""

    def __init__(self, device: Device, parameters: Sequence[Parameter], precision: Precision) -> None:
        self.device, self.parameters = device, list(parameters)
        self._starts: dict[Parameter, int] = {}
        self._length = 0
        for parameter in parameters:
            self._starts[parameter] = self._length
            self._length += ceil_div(parameter.shape[0] * self._unit_length(parameter), ALIGNMENT) * ALIGNMENT
        self._weights = device.zeros((self._length,), FLOAT32)
        self._rounded = None if precision.dtype is FLOAT32 else device.zeros((self._length,), precision.dtype)

    def value(self, parameter: Parameter) -> Buffer:
        return self._view(self._weights, parameter)

    def operand(self, parameter: Parameter) -> Buffer:
        """The value in the type of the activations."""
        return self._view(self._rounded or self._weights, parameter)

    def gradient(self, parameter: Parameter) -> Buffer:
        raise TypeError("A store for inference has no gradients.")

    def write(self, parameter: Parameter, values: Values) -> None:
        for flat in filter(None, (self._weights, self._rounded)):
            self._upload(flat, parameter, values.value)

    def _unit_length(self, parameter: Parameter) -> int:
        return math.prod(parameter.shape[1:3]) * pitch_of(self.device, parameter.shape[3])

    def _view(self, flat: Buffer, parameter: Parameter) -> Buffer:
        return flat.view(parameter.shape, pitch_of(self.device, parameter.shape[3]), self._starts[parameter])

    def _upload(self, flat: Buffer, parameter: Parameter, array: np.ndarray) -> None:
        filters, height, width, channels = parameter.shape
        self._view(flat, parameter).upload(array.reshape(channels, height, width, filters).transpose(3, 1, 2, 0))

    def _download(self, flat: Buffer, parameter: Parameter) -> np.ndarray:
        return self._view(flat, parameter).download().transpose(3, 1, 2, 0).reshape(parameter.file_shape)


class TrainingStore(ParameterStore):
    """With gradients and an optimizer. `rules` has every parameter; those that do not learn never step."""

    def __init__(self, device: Device, rules: dict[Parameter, Rule], precision: Precision) -> None:
        super().__init__(device, list(rules), precision)
        self.rules = rules
        gradients, velocities = (device.zeros((self._length,), FLOAT32) for _ in range(2))
        has_history = any(rule.method is not Method.SGD for rule in rules.values())
        histories = device.zeros((self._length,), FLOAT32) if has_history else None
        self._state = State(gradients, self._weights, velocities, histories, self._rounded)
        learning = [parameter for parameter in rules if parameter.learns]
        self.optimizer = Optimizer(
            self._state, [Tensor(self._starts[p], p.shape[0], self._unit_length(p), rules[p]) for p in learning]
        )
        counters = self.optimizer.steps, self.optimizer.adam_steps
        self._counters = {p: [flat.view((1,), start=i) for flat in counters] for i, p in enumerate(learning)}
        for frozen in rules.keys() - self._counters.keys():
            self._counters[frozen] = [device.zeros((1,), flat.dtype) for flat in counters]

    def gradient(self, parameter: Parameter) -> Buffer:
        return self._view(self._state.gradients, parameter)

    def write(self, parameter: Parameter, values: Values) -> None:
        super().write(parameter, values)
        for counter, count in zip(self._counters[parameter], (values.step, values.adam_step), strict=True):
            counter.upload(np.array([count]))
        if values.velocity is None:
            self._view(self._state.velocities, parameter).zero()
        else:
            self._upload(self._state.velocities, parameter, values.velocity)
        if histories := self._histories(parameter):
            rule = self.rules[parameter]
            first = {Method.ADAGRAD: rule.adagrad_delta, Method.RMSPROP: 1, Method.ADAM: 0}[rule.method]
            start = np.full(parameter.size, first, np.float32)
            self._upload(histories, parameter, start if values.history is None else values.history)

    def read(self, parameter: Parameter) -> Values:
        histories = self._histories(parameter)
        return Values(
            self._download(self._weights, parameter),
            self._download(self._state.velocities, parameter),
            self._download(histories, parameter) if histories else None,
            *(int(counter.download()[0]) for counter in self._counters[parameter]),
        )

    def _histories(self, parameter: Parameter) -> Buffer | None:
        return None if self.rules[parameter].method is Method.SGD else self._state.histories
