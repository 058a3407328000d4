"""Keeps parameters on a device: for training, with their optimizer state, or fixed for inference."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from convnet.ir.parameters import Parameter, Values
from convnet.ir.values import Precision
from cudamat.cpu.threads import usable_cores
from cudamat.ops.average import Averaging, update_average
from cudamat.ops.batches import count_step
from cudamat.ops.epilogue import pointwise
from cudamat.ops.images import ceil_div, images, pitch_of
from cudamat.ops.lbfgs import Lbfgs
from cudamat.ops.loss_scale import LossScale
from cudamat.ops.optimizer import Method, Optimizer, Rule, State, Tensor
from cudamat.ops.shared_prior import Prior
from cudamat.runtime.dtypes import FLOAT32, INT64
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer, Device

ALIGNMENT = 64  # elements
LARGE = 1 << 19  # A weight with this many elements is worth an update launch of its own.
RING = ("lbfgs_start", "lbfgs_count")
EMA_WARMUP_POWER = 9  # Until its decay is reached, the average's weights are a tenth of the run old, on average.


class Ema(NamedTuple):
    """Holds the exponential moving average of a store's weights, in their layout, and the steps that it has seen."""

    flat: Buffer
    steps: Buffer
    decay: float


class ParameterStore:
    """Gives ops their parameters. If it `is_fixed`, they never change."""

    device: Device
    is_fixed: bool
    loss_scale: LossScale | None = None  # It multiplies the gradient of every loss.

    def value(self, parameter: Parameter) -> Buffer:
        raise NotImplementedError

    def operand(self, parameter: Parameter) -> Buffer:
        """Returns the value in the compute type."""
        raise NotImplementedError

    def gradient(self, parameter: Parameter) -> Buffer:
        raise NotImplementedError


class TrainingStore(ParameterStore):
    """Keeps weights, gradients and optimizer state in flat buffers, the large weights last.

    `rules` has every parameter. Those that do not learn never step. The optimizer takes the mean gradient of
    `batches_per_step` batches. With an `ema_decay`, the store also keeps the weights' moving average. With a
    `loss_scale`, a step whose gradients are not finite changes only the schedules' step counts.
    """

    is_fixed = False

    def __init__(
        self,
        device: Device,
        rules: dict[Parameter, Rule],
        precision: Precision,
        priors: dict[Parameter, Prior] | None = None,
        batches_per_step: int = 1,
        ema_decay: float = 0.0,
        loss_scale: LossScale | None = None,
    ) -> None:
        self.device, self.parameters, self.loss_scale = device, list(rules), loss_scale
        self._starts: dict[Parameter, int] = {}
        self._length = 0
        for parameter in sorted(rules, key=_is_large):
            self._starts[parameter] = self._length
            self._length += self._padded_size(parameter)
        self.weights = device.zeros((self._length,), FLOAT32)
        self._rounded = None if precision.dtype is FLOAT32 else device.zeros((self._length,), precision.dtype)
        self.rules = rules
        self._small_end = small_end = min(
            (start for p, start in self._starts.items() if _is_large(p)), default=self._length
        )
        self._gradients, velocities = (device.zeros((length,), FLOAT32) for length in (max(small_end, 1), self._length))
        self._large_gradients = {p: images(device, p.shape, FLOAT32) for p in rules if _is_large(p) and p.learns}
        has_history = any(rule.method is not Method.SGD for rule in rules.values())
        histories = device.zeros((self._length,), FLOAT32) if has_history else None
        # The optimizer reads a single batch's gradients where the backward pass writes them.
        self._batches_per_step, self._own_gradients = (
            batches_per_step,
            self._large_gradients if batches_per_step == 1 else {},
        )
        gradients = self._gradients if batches_per_step == 1 else device.zeros((self._length,), FLOAT32)
        self.ema = (
            Ema(device.zeros((self._length,), FLOAT32), device.zeros((1,), INT64), ema_decay) if ema_decay else None
        )
        self._state = State(gradients, self.weights, velocities, histories, self._rounded)
        learning = [parameter for parameter in rules if parameter.learns]
        tensors = [
            Tensor(self._starts[p], p.shape[0], self._filter_length(p), rules[p], self._own_gradients.get(p))._replace(
                prior=priors.get(p) if priors else None
            )
            for p in learning
        ]
        self.optimizer = Optimizer(self._state, tensors, loss_scale)
        if loss_scale:
            loss_scale.protect(self.weights, [(self._starts[p], p.size) for p in rules if p.is_statistic])
            if self.ema:
                loss_scale.protect(self.ema.steps, [(0, 1)])
        self._indices = {parameter: index for index, parameter in enumerate(learning)}
        self._frozen_counts = {parameter: (0, 0) for parameter in rules if not parameter.learns}

    def value(self, parameter: Parameter) -> Buffer:
        return self.part_of(self.weights, parameter)

    def operand(self, parameter: Parameter) -> Buffer:
        return self.part_of(self._rounded or self.weights, parameter)

    def gradient(self, parameter: Parameter) -> Buffer:
        """Returns its gradient. A large one is a temporary, which reuses memory that the backward pass has freed."""
        return self._large_gradients.get(parameter) or self.part_of(self._gradients, parameter)

    def part_of(self, flat: Buffer, parameter: Parameter) -> Buffer:
        """Returns the parameter's view of a buffer that is laid out as the weights are."""
        return flat.view(parameter.shape, pitch_of(self.device, parameter.shape[3]), self._starts[parameter])

    def batch_results(self) -> list[Buffer]:
        """Returns what a step computes from its data: gradients and running statistics. Neighbors leave no gap."""
        flats = {p: self.weights if p.is_statistic else self._state.gradients for p in self.parameters}
        return [
            self._own_gradients.get(parameter)
            or flat.view((self._padded_size(parameter),), start=self._starts[parameter])
            for parameter, flat in flats.items()
            if parameter.learns or parameter.is_statistic
        ]

    def accumulate_gradients(self, batches_done: Buffer) -> list[Launch]:
        """Returns the launches that add a batch's gradients to the step's mean. The counter spans the whole run."""
        gradients = [self._gradients] * (self._small_end > 0) + [*self._large_gradients.values()]
        mean = Averaging(period=self._batches_per_step)
        return [
            launch
            for own, block in zip(gradients, self._blocks(self._state.gradients), strict=True)
            for launch in update_average(own.view(block.shape), block, batches_done, mean)
        ]

    def begin_step(self) -> list[Launch]:
        """Returns the launches that precede a step's first forward pass."""
        return (self.loss_scale.save() if self.loss_scale else []) + self.optimizer.begin_step()

    def finish_step(self) -> list[Launch]:
        """Returns the launches that follow a step's last backward pass and its all-reduce."""
        launches = self.optimizer.finish_step() + self._update_ema()
        return launches + (self.loss_scale.restore() if self.loss_scale else [])

    def _update_ema(self) -> list[Launch]:
        """Returns the launches that follow the update. Each large weight's can run as soon as that weight is new."""
        if not self.ema:
            return []
        averaging = Averaging(power=EMA_WARMUP_POWER, min_rate=1 - self.ema.decay)
        blocks = zip(self._blocks(self.weights), self._blocks(self.ema.flat), strict=True)
        skips = self.loss_scale.skips if self.loss_scale else None
        launches = [launch for pair in blocks for launch in update_average(*pair, self.ema.steps, averaging, skips)]
        return launches + count_step(self.ema.steps)

    def copy_weights_to(self, flat: Buffer) -> list[Launch]:
        return _copy(self.weights, flat)

    def copy_weights_from(self, flat: Buffer) -> list[Launch]:
        return [launch for own in filter(None, (self.weights, self._rounded)) for launch in _copy(flat, own)]

    def snapshot(self) -> np.ndarray:
        """Returns all values, flat, in this device's layout."""
        return self.weights.download()

    def restore(self, snapshot: np.ndarray) -> None:
        for flat in filter(None, (self.weights, self._rounded)):
            flat.upload(snapshot)

    def scale_learning_rates(self, factor: float) -> None:
        self.optimizer.scale_learning_rates([factor if parameter.follows_plateau else 1 for parameter in self._indices])

    def write(self, parameter: Parameter, values: Values) -> None:
        self.write_filters(parameter, 0, parameter.channels_last(values.value))
        self.write_optimizer_state(parameter, *values[1:])

    def write_filters(self, parameter: Parameter, first: int, filters: np.ndarray) -> None:
        """Writes some of the filters, which are in the parameter's own layout."""
        start = self._starts[parameter] + first * self._filter_length(parameter)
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
        """Starts from scratch if `memory` has another capacity, or is Toronto ConvNet's."""
        rows, (start, count) = self._rows_of(parameter, lbfgs), (int(memory.get(name, -1)) for name in RING)
        lbfgs.ring.zero()
        if memory.keys() == {*rows, *RING} and 0 <= start < lbfgs.capacity and 0 <= count <= lbfgs.capacity + 1:
            lbfgs.ring.upload(np.array([start, count]))
            for name, row in rows.items():
                row.upload(parameter.channels_last(memory[name]))

    def _filter_length(self, parameter: Parameter) -> int:
        return math.prod(parameter.shape[1:3]) * pitch_of(self.device, parameter.shape[3])

    def _padded_size(self, parameter: Parameter) -> int:
        return ceil_div(parameter.shape[0] * self._filter_length(parameter), ALIGNMENT) * ALIGNMENT

    def _blocks(self, flat: Buffer) -> list[Buffer]:
        """Returns the parts of a buffer in the weights' layout that can change: all small ones, and each large one."""
        large = [flat.view((own.length,), start=self._starts[p]) for p, own in self._large_gradients.items()]
        return [flat.view((self._small_end,))] * (self._small_end > 0) + large

    def _download(self, flat: Buffer, parameter: Parameter) -> np.ndarray:
        return parameter.as_columns(self.part_of(flat, parameter).download())

    def _set(self, flat: Buffer, parameter: Parameter, array: np.ndarray | None, otherwise: float) -> None:
        view = self.part_of(flat, parameter)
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


class FixedStore(ParameterStore):
    """Keeps weights that never change. Filters are kept only in the compute type."""

    is_fixed = True

    def __init__(
        self,
        device: Device,
        parameters: Sequence[Parameter],
        value_of: Callable[[Parameter], np.ndarray],
        precision: Precision,
    ) -> None:
        self.device = device
        self.buffers = {p: images(device, p.shape, precision.dtype if p.is_operand else FLOAT32) for p in parameters}
        for buffer in self.buffers.values():
            buffer.memory.allocate()

        def upload(parameter: Parameter) -> None:
            with np.errstate(over="ignore", invalid="ignore"):  # The network's results are checked.
                self.buffers[parameter].upload(value_of(parameter))

        with ThreadPoolExecutor(min(usable_cores(), 8)) as threads:
            list(threads.map(upload, sorted(parameters, key=lambda parameter: -parameter.size)))

    def value(self, parameter: Parameter) -> Buffer:
        return self.buffers[parameter]

    def operand(self, parameter: Parameter) -> Buffer:
        return self.buffers[parameter]


def _copy(source: Buffer, destination: Buffer) -> list[Launch]:
    as_images = (source.length // ALIGNMENT, 1, 1, ALIGNMENT)
    return pointwise(source.view(as_images), destination.view(as_images))


def _is_large(parameter: Parameter) -> bool:
    return parameter.role == "weight" and parameter.size >= LARGE
