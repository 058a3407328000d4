"""Implements one optimizer for all of a network's tensors, with its schedules on the device. See `update_rule.h`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cudamat.cpu import loops
from cudamat.ops import gradient_norms
from cudamat.ops.gradient_norms import UNSCALED, Gradient, Norms
from cudamat.ops.images import THREADS, ceil_div
from cudamat.ops.lbfgs import Lbfgs
from cudamat.ops.loss_scale import LossScale
from cudamat.ops.shared_prior import Prior, prior_gradient
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer

SPAN_LENGTH = 2048
STEP_VALUE_FIELDS, LEARNING_RATE_FIELD = 11, 4  # of the C struct ScheduledValues


class Method(IntEnum):
    SGD = 0
    ADAGRAD = 1
    RMSPROP = 2
    ADAM = 3
    LBFGS = 4


class Decay(IntEnum):
    NONE = 0
    INVERSE_T = 1
    EXPONENTIAL = 2
    LINEAR = 3
    EXPONENTIAL_STEP = 4
    COSINE = 5
    MILESTONES = 6


class Rule(NamedTuple):
    """Mirrors the C struct of an update rule: the integers, and then the floats. The last three are passed separately.

    Adam ignores the momentum fields, and only Adam uses `decouples_decay`, which makes it AdamW. L-BFGS ignores
    momentum and clipping.
    """

    method: Method = Method.SGD
    nesterov: bool = False
    standard_momentum: bool = False
    decouples_decay: bool = False
    start_after: int = 0
    decay: Decay = Decay.NONE
    decay_timescale: int = 0
    momentum_timescale: int = 0
    warmup_steps: int = 0
    learning_rate: float = 0.0
    min_learning_rate: float = 0.0
    decay_factor: float = 1.0
    initial_momentum: float = 0.0
    final_momentum: float = 0.0
    l2_decay: float = 0.0
    gradient_clip: float = 0.0
    norm_limit: float = 0.0
    norm_constraint: float = 0.0
    adagrad_delta: float = 1.0
    rms_factor: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    milestones: tuple[int, ...] = ()
    lbfgs_memory: int = 0
    norms: Norms = UNSCALED

    @property
    def looks_ahead(self) -> bool:
        return self.nesterov and not self.standard_momentum and self.method not in (Method.ADAM, Method.LBFGS)

    def words(self) -> np.ndarray:
        """Returns the C struct as 32-bit words."""
        integers = self._fields.index("learning_rate")
        return np.concatenate(
            [np.array(self[:integers], np.int32), np.array(self[integers:-3], np.float32).view(np.int32)]
        )


class Tensor(NamedTuple):
    """Describes a parameter tensor as `units` runs of `unit_length` elements from `start` on.

    A norm limit applies to each run. `gradient`, if given, replaces this tensor's part of the state's gradients, which
    then need not reach that far. A `prior` adds to the gradient as weight decay does.
    """

    start: int
    units: int
    unit_length: int
    rule: Rule
    gradient: Buffer | None = None
    prior: Prior | None = None

    @property
    def length(self) -> int:
        return self.units * self.unit_length

    @property
    def end(self) -> int:
        return self.start + self.length


class State(NamedTuple):
    """Holds flat float32 buffers of one layout.

    Plain SGD needs no `histories`. `rounded` is a 16-bit copy of weights.
    """

    gradients: Buffer
    weights: Buffer
    velocities: Buffer
    histories: Buffer | None = None
    rounded: Buffer | None = None


class Optimizer:
    """Builds the launches that update the weights.

    `steps` counts each tensor's steps, which its schedules follow. `adam_steps` counts the steps that Adam has seen.

    With a `loss_scale`, the gradients include that factor, and its `save` and `restore` must enclose each step. A
    skipped step then advances `steps`, and changes nothing else.
    """

    def __init__(self, state: State, tensors: Sequence[Tensor], loss_scale: LossScale | None = None) -> None:
        self.state, self.tensors, self._loss_scale = state, list(tensors), loss_scale
        self._device = device = state.weights.device
        for start, units, unit_length, rule, *_ in tensors:
            is_aligned = not device.is_gpu or start % 4 == unit_length % 4 == 0
            if start + units * unit_length > state.weights.length or not is_aligned:
                raise ShapeError(f"optimizer: {units} x {unit_length} elements at {start} do not fit {state.weights}")
            if rule.method is not Method.SGD and state.histories is None:
                raise ShapeError(f"optimizer: {rule.method.name} needs a history buffer")
        self.steps, self.adam_steps = (device.zeros((len(tensors),), INT64) for _ in range(2))
        self.lbfgs = {
            index: Lbfgs(device, tensor.length, tensor.rule.lbfgs_memory)
            for index, tensor in enumerate(tensors)
            if tensor.rule.method is Method.LBFGS
        }
        lists = [tensor.rule.milestones for tensor in tensors]
        longest = max([1, *map(len, lists)])
        self._milestones = device.array(np.array([row + (-1,) * (longest - len(row)) for row in lists]), INT32)
        self._step_values = device.empty((len(tensors), STEP_VALUE_FIELDS), FLOAT32)
        self._rules = device.empty((len(tensors), len(Rule().words())), INT32)
        self.scale_learning_rates(1.0)
        if loss_scale:
            looking_ahead = [(tensor.start, tensor.length) for tensor in tensors if tensor.rule.looks_ahead]
            loss_scale.protect(state.weights, looking_ahead, state.rounded)
            loss_scale.protect(state.velocities, looking_ahead)
            if any(tensor.rule.method is Method.ADAM for tensor in tensors):
                loss_scale.protect(self.adam_steps, [(0, len(tensors))])

    def scale_learning_rates(self, factors: float | Sequence[float]) -> None:
        """Sets each tensor's base learning rate to its factor times the one in its rule, from the next step on."""
        pairs = zip(self.tensors, np.broadcast_to(factors, len(self.tensors)), strict=True)
        rules = [tensor.rule._replace(learning_rate=tensor.rule.learning_rate * factor) for tensor, factor in pairs]
        self._rules.upload(np.stack([rule.words() for rule in rules]))

    def learning_rates(self) -> np.ndarray:
        """Returns each tensor's learning rate in the latest step, after waiting for the device."""
        return self._step_values.download()[:, LEARNING_RATE_FIELD]

    def begin_step(self) -> list[Launch]:
        """Returns the launches that precede the forward pass: the schedules, and Nesterov's look-ahead."""
        count, writes = len(self.tensors), (self.steps, self.adam_steps, self._step_values)
        arguments = self._rules, count, self._milestones, self._milestones.shape[1], *writes
        schedules: Launch
        if self._device.is_gpu:
            schedules = KernelLaunch(specialize("advance_schedules"), ceil_div(count, 32), 32, arguments, writes)
        else:
            schedules = HostLaunch(loops.advance_schedules, arguments, writes)
        nesterov_indices = [index for index, tensor in enumerate(self.tensors) if tensor.rule.looks_ahead]
        return [schedules, *(self._update(nesterov_indices, look_ahead=True) if nesterov_indices else [])]

    def finish_step(self) -> list[Launch]:
        """Returns the updates.

        A tensor with its own gradient may update while the backward pass is on earlier layers.
        """
        gradients = [
            Gradient(t.gradient or self.state.gradients, 0 if t.gradient else t.start, t.length, t.rule.norms)
            for t in self.tensors
        ]
        launches, together = gradient_norms.compute_scales(gradients, self._step_values, self._loss_scale), []
        for index, tensor in enumerate(self.tensors):
            weights, prior_terms = self.state.weights.view((tensor.length,), start=tensor.start), None
            if lbfgs := self.lbfgs.get(index):
                rule, step_values = (
                    rows.view(rows.shape[1:], start=index * rows.pitch) for rows in (self._rules, self._step_values)
                )
                launches += lbfgs.find_direction(
                    self._gradients(index, tensor.start, tensor.end), weights, rule, step_values
                )
            if tensor.prior:
                prior_terms = self._device.zeros(weights.shape, FLOAT32)
                launches += prior_gradient(weights, prior_terms, tensor.prior, tensor.rule.l2_decay)
            if tensor.gradient or prior_terms:
                launches += self._update([index], prior_terms=prior_terms)
            else:
                together.append(index)
        return launches + (self._update(together) if together else [])

    def _update(
        self, indices: Sequence[int], look_ahead: bool = False, prior_terms: Buffer | None = None
    ) -> list[Launch]:
        start, end = min(self.tensors[i].start for i in indices), max(self.tensors[i].end for i in indices)
        spans = self._device.array(np.concatenate([self._spans(index) for index in indices]) - (0, start, 0), INT64)
        views = State._make(
            flat and flat.view((end - start,), start=start) for flat in (self.state.weights, *self.state[1:])
        )
        state = views if look_ahead else views._replace(gradients=self._gradients(indices[0], start, end))
        arguments, writes = (spans, self._rules, self._step_values, *state, prior_terms), state[1:]
        if not self._device.is_gpu:
            return [HostLaunch(loops.update_weights, (*arguments, look_ahead), writes)]
        kernel = specialize(
            "update_weights",
            THREADS=THREADS,
            LOOK_AHEAD=look_ahead,
            HAS_HISTORY=state.histories is not None,
            HAS_PRIOR_GRADIENTS=prior_terms is not None,
            MAY_SKIP=self._loss_scale is not None,
            Rounded=(state.rounded or state.weights).dtype,
        )
        return [KernelLaunch(kernel, spans.shape[0], THREADS, arguments, writes)]

    def _gradients(self, index: int, start: int, end: int) -> Buffer:
        own = self.tensors[index].gradient
        return own.view((end - start,)) if own else self.state.gradients.view((end - start,), start=start)

    def _spans(self, index: int) -> np.ndarray:
        start, _, unit_length, rule, *_ = self.tensors[index]
        length = unit_length if rule.norm_limit > 0 or rule.norm_constraint > 0 else SPAN_LENGTH
        end = self.tensors[index].end
        starts = np.arange(start, end, length, dtype=np.int64)
        return np.stack([np.full_like(starts, index), starts, np.minimum(length, end - starts)], axis=1)
