"""A network's weights and their optimizer state on a device, in flat buffers, the large weights last."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convnet.formats.pbtxt.precision import Precision
from convnet.formats.pbtxt.schema import Config, enum_name
from cudamat.ops.images import ceil_div, images, pitch_of
from cudamat.ops.lbfgs import Lbfgs
from cudamat.ops.optimizer import Method, Optimizer, Rule, State, Tensor
from cudamat.ops.shared_prior import Prior
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer, Device

ALIGNMENT = 64  # elements
LARGE = 1 << 19  # elements that are worth an update launch of their own
RING = ("lbfgs_start", "lbfgs_count")


class Draw(NamedTuple):
    """Normal with that deviation, or uniform within it of the centre."""

    is_normal: bool
    spread: float = 1.0
    centre: float = 0.0


@dataclass(frozen=True, eq=False)
class Parameter:
    """An edge's "weight", (filters, height, width, channels), or its "bias", (1, height, width, channels).

    Or one of a layer's batch norm, (1, 1, 1, channels): "gamma", "beta", or a statistic whose role starts "running_".
    """

    owner: Config
    role: str
    shape: tuple[int, ...]
    saved_as: str = ""  # what a checkpoint calls its edge
    planes: int = 1  # the frames, or the LOCAL positions, that a weight's channels are shared among
    suffix: str = ""  # tells an edge's several weights or biases apart
    usual: Draw | None = None  # its first values, unless its edge sets an initialization, or for a bias an init_bias
    is_float32: bool = False  # as an operand too

    @property
    def is_of_edge(self) -> bool:
        return self.role in ("weight", "bias")

    @property
    def is_statistic(self) -> bool:
        """If so, the forward pass updates it, and it has no optimizer."""
        return self.role.startswith("running_")

    @property
    def learns(self) -> bool:
        return not (self.owner.block_backprop if self.is_of_edge else self.is_statistic or self.owner.bn_frozen)

    @property
    def name(self) -> str:
        return f"{self.owner_name}:{self.role}{self.suffix}"

    @property
    def owner_label(self) -> str:
        return f"{'edge' if self.is_of_edge else 'layer'} '{self.owner_name}'"

    @property
    def owner_name(self) -> str:
        return self.saved_as or (f"{self.owner.source}:{self.owner.dest}" if self.is_of_edge else self.owner.name)

    @property
    def file_shape(self) -> tuple[int, int]:
        """Files have a column per filter, ordered [channel][y][x]."""
        return math.prod(self.shape[1:]), self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_large(self) -> bool:
        return self.role == "weight" and self.size >= LARGE

    @property
    def constant_start(self) -> np.ndarray:
        """Its first value, unless it is drawn at random."""
        field = {"weight": "init_wt", "bias": "init_bias", "gamma": "init_gamma"}.get(self.role)
        value = getattr(self.owner, field) if field else self.role not in ("beta", "running_mean")
        return np.full(self.file_shape, value, np.float32)

    def channels_last(self, columns: np.ndarray) -> np.ndarray:
        """Some or all filters, from the layout of files to that of `shape`, without a copy."""
        _, height, width, channels = self.shape
        return columns.reshape(channels, height, width, -1).transpose(3, 1, 2, 0)

    def as_columns(self, values: np.ndarray) -> np.ndarray:
        return values.transpose(3, 1, 2, 0).reshape(self.file_shape)


class Values(NamedTuple):
    """One parameter's state, in the layout of files. What is None is at its start."""

    value: np.ndarray
    velocity: np.ndarray | None = None
    history: np.ndarray | None = None
    step: int = 0
    adam_step: int = 0
    memory: dict[str, np.ndarray] | None = None  # LBFGS's, by the endings of their names in a checkpoint


class ParameterStore:
    """Where a forward pass finds the weights. If it `is_fixed`, they never change."""

    device: Device
    is_fixed: bool

    def value(self, parameter: Parameter) -> Buffer:
        raise NotImplementedError

    def operand(self, parameter: Parameter) -> Buffer:
        """The value in the type of the activations."""
        raise NotImplementedError

    def gradient(self, parameter: Parameter) -> Buffer:
        raise NotImplementedError


class TrainingStore(ParameterStore):
    """With gradients and an optimizer. `rules` has every parameter; those that do not learn never step."""

    is_fixed = False

    def __init__(
        self,
        device: Device,
        rules: dict[Parameter, Rule],
        precision: Precision,
        priors: dict[Parameter, Prior] | None = None,
    ) -> None:
        self.device, self.parameters = device, list(rules)
        self._starts: dict[Parameter, int] = {}
        self._length = 0
        for parameter in sorted(rules, key=lambda parameter: parameter.is_large):
            self._starts[parameter] = self._length
            self._length += self._room(parameter)
        self.weights = device.zeros((self._length,), FLOAT32)
        self._rounded = None if precision.dtype is FLOAT32 else device.zeros((self._length,), precision.dtype)
        self.rules = rules
        small_end = min((start for p, start in self._starts.items() if p.is_large), default=self._length)
        gradients, velocities = (device.zeros((length,), FLOAT32) for length in (max(small_end, 1), self._length))
        self._large_gradients = {p: images(device, p.shape, FLOAT32) for p in rules if p.is_large and p.learns}
        has_history = any(rule.method is not Method.SGD for rule in rules.values())
        histories = device.zeros((self._length,), FLOAT32) if has_history else None
        self._state = State(gradients, self.weights, velocities, histories, self._rounded)
        learning = [parameter for parameter in rules if parameter.learns]
        tensors = [
            Tensor(self._starts[p], p.shape[0], self._unit_length(p), rules[p], self._large_gradients.get(p))._replace(
                prior=priors.get(p) if priors else None
            )
            for p in learning
        ]
        self.optimizer = Optimizer(self._state, tensors)
        self._indices = {parameter: index for index, parameter in enumerate(learning)}
        self._frozen_counts = {parameter: (0, 0) for parameter in rules if not parameter.learns}

    def value(self, parameter: Parameter) -> Buffer:
        return self._view(self.weights, parameter)

    def operand(self, parameter: Parameter) -> Buffer:
        return self._view(self._rounded or self.weights, parameter)

    def gradient(self, parameter: Parameter) -> Buffer:
        """A large parameter's is a temporary, which takes no room until the backward pass has freed some."""
        return self._large_gradients.get(parameter) or self._view(self._state.gradients, parameter)

    def batch_results(self) -> list[Buffer]:
        """What a step makes of its own batch: gradients and running statistics. Neighbours leave no gap."""
        flats = {p: self.weights if p.is_statistic else self._state.gradients for p in self.parameters}
        return [
            self._large_gradients.get(parameter) or flat.view((self._room(parameter),), start=self._starts[parameter])
            for parameter, flat in flats.items()
            if parameter.learns or parameter.is_statistic
        ]

    def snapshot(self) -> np.ndarray:
        """All values, flat, in this device's layout."""
        return self.weights.download()

    def restore(self, snapshot: np.ndarray) -> None:
        for flat in filter(None, (self.weights, self._rounded)):
            flat.upload(snapshot)

    def scale_rates(self, factor: float) -> None:
        """As in the original, batch norms of its form keep their rates."""
        self.optimizer.scale_rates(
            [factor if p.is_of_edge or enum_name(p.owner, "bn_form") != "ORIGINAL" else 1 for p in self._indices]
        )

    def write(self, parameter: Parameter, values: Values) -> None:
        self.write_filters(parameter, 0, parameter.channels_last(values.value))
        self.write_optimizer_state(parameter, *values[1:])

    def write_filters(self, parameter: Parameter, first: int, filters: np.ndarray) -> None:
        """Part of the value, in the parameter's own layout."""
        start = self._starts[parameter] + first * self._unit_length(parameter)
        filters = np.ascontiguousarray(filters)
        for flat in filter(None, (self.weights, self._rounded)):
            flat.view(filters.shape, pitch_of(self.device, parameter.shape[3]), start).upload(filters)

    def write_optimizer_state(
        self,
        parameter: Parameter,
        velocity: np.ndarray | None = None,
        history: np.ndarray | None = None,
        step: int = 0,
        adam_step: int = 0,
        memory: dict[str, np.ndarray] | None = None,
    ) -> None:
        if parameter.learns:
            for counter, count in zip(self._counters(parameter), (step, adam_step), strict=True):
                counter.upload(np.array([count]))
        else:
            self._frozen_counts[parameter] = step, adam_step
        self._set(self._state.velocities, parameter, velocity, 0)
        if histories := self._histories(parameter):
            rule = self.rules[parameter]
            start = {Method.ADAGRAD: rule.adagrad_delta, Method.RMSPROP: 1, Method.ADAM: 0}[rule.method]
            self._set(histories, parameter, history, start)
        if lbfgs := self._lbfgs(parameter):
            self._write_memory(parameter, lbfgs, memory or {})

    def read(self, parameter: Parameter) -> Values:
        histories = self._histories(parameter)
        step, adam_step = self._frozen_counts.get(parameter) or [
            int(c.download()[0]) for c in self._counters(parameter)
        ]
        return Values(
            self._download(self.weights, parameter),
            self._download(self._state.velocities, parameter),
            self._download(histories, parameter) if histories else None,
            step,
            adam_step,
            self._read_memory(parameter, lbfgs) if (lbfgs := self._lbfgs(parameter)) else None,
        )

    def _lbfgs(self, parameter: Parameter) -> Lbfgs | None:
        return self.optimizer.lbfgs.get(self._indices.get(parameter, -1))

    def _rows_of(self, parameter: Parameter, lbfgs: Lbfgs) -> dict[str, Buffer]:
        names = ["w", "q", *(f"{kind}_{slot}" for kind in "sy" for slot in range(lbfgs.capacity))]
        pitch, memory = pitch_of(self.device, parameter.shape[3]), lbfgs.memory
        return {f"lbfgs_{name}": memory.view(parameter.shape, pitch, i * memory.pitch) for i, name in enumerate(names)}

    def _read_memory(self, parameter: Parameter, lbfgs: Lbfgs) -> dict[str, np.ndarray]:
        rows = {name: parameter.as_columns(row.download()) for name, row in self._rows_of(parameter, lbfgs).items()}
        return rows | dict(zip(RING, map(np.asarray, lbfgs.ring.download()), strict=True))

    def _write_memory(self, parameter: Parameter, lbfgs: Lbfgs, memory: dict[str, np.ndarray]) -> None:
        """One of another lbfgs_memory, or the original's, starts afresh."""
        rows, (start, count) = self._rows_of(parameter, lbfgs), (int(memory.get(name, -1)) for name in RING)
        lbfgs.ring.zero()
        if memory.keys() == {*rows, *RING} and 0 <= start < lbfgs.capacity and 0 <= count <= lbfgs.capacity + 1:
            lbfgs.ring.upload(np.array([start, count]))
            for name, row in rows.items():
                row.upload(parameter.channels_last(memory[name]))

    def _unit_length(self, parameter: Parameter) -> int:
        return math.prod(parameter.shape[1:3]) * pitch_of(self.device, parameter.shape[3])

    def _room(self, parameter: Parameter) -> int:
        return ceil_div(parameter.shape[0] * self._unit_length(parameter), ALIGNMENT) * ALIGNMENT

    def _view(self, flat: Buffer, parameter: Parameter) -> Buffer:
        return flat.view(parameter.shape, pitch_of(self.device, parameter.shape[3]), self._starts[parameter])

    def _download(self, flat: Buffer, parameter: Parameter) -> np.ndarray:
        return parameter.as_columns(self._view(flat, parameter).download())

    def _set(self, flat: Buffer, parameter: Parameter, array: np.ndarray | None, otherwise: float) -> None:
        view = self._view(flat, parameter)
        if array is not None:
            view.upload(parameter.channels_last(array))
        elif otherwise:
            view.upload(np.full(parameter.shape, otherwise, np.float32))
        else:
            view.zero()

    def _counters(self, parameter: Parameter) -> list[Buffer]:
        counters = self.optimizer.steps, self.optimizer.adam_steps
        return [flat.view((1,), start=self._indices[parameter]) for flat in counters]

    def _histories(self, parameter: Parameter) -> Buffer | None:
        return None if self.rules[parameter].method in (Method.SGD, Method.LBFGS) else self._state.histories
