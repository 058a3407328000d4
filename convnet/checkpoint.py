"""Checkpoints: HDF5 in the original's layout, with a few more root attributes. See docs/training.md."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from convnet.config.schema import enum_name
from convnet.errors import ConvnetError
from convnet.files import open_hdf5, read_floats, replacing_hdf5
from convnet.notices import warn
from convnet.parameters import Parameter, TrainingStore, Values
from convnet.weights import Weights
from cudamat.ops.optimizer import Method, Rule

FORMAT_VERSION = 1  # the original's files have none, and count as 0
HISTORY_SUFFIXES = {Method.ADAGRAD: "_adagrad_history", Method.RMSPROP: "_rms_history", Method.ADAM: "_adam_square"}
# Each kind of velocity means something else, so each has a name of its own.
ORIGINAL_VELOCITY, STANDARD_VELOCITY, ADAM_MEAN = VELOCITY_SUFFIXES = "_gradient_history", "_momentum", "_adam_mean"
SPREADS = ("running_deviation", "running_variance")  # batch norm has one or the other, by its bn_form

Destination = TrainingStore | Weights


class Position(NamedTuple):
    """How far a run has come. The last three are the state of the reduce-lr rule."""

    iteration: int = 0
    reductions: int = 0
    stalls_to_skip: int = 1
    recent_metrics: tuple[float, ...] = ()


def save(path: Path, store: TrainingStore, position: Position) -> None:
    with replacing_hdf5(path) as file:
        for parameter in store.parameters:
            name, values = parameter.name, store.read(parameter)
            if not all(np.isfinite(array).all() for array in values[:3] if array is not None):
                raise ConvnetError(
                    f"'{name}' is no longer finite at step {position.iteration}, so nothing was saved; lower epsilon."
                )
            file[name] = values.value
            if parameter.is_statistic:
                continue
            rule = store.rules[parameter]
            file[name + _velocity_suffix(rule)] = values.velocity
            if values.history is not None:
                file[name + HISTORY_SUFFIXES[rule.method]] = values.history
            file.attrs[f"{name}_step"] = np.int32(values.step)
            if rule.method is Method.ADAM:
                file.attrs[f"{name}_adam_step"] = np.int32(values.adam_step)
        file.attrs["__current_iter__"] = np.int32(position.iteration)
        file.attrs["__lr_reduce_counter__"] = np.int32(position.reductions)
        file.attrs["__format_version__"] = np.int32(FORMAT_VERSION)
        file.attrs["__lr_stalls_to_skip__"] = np.int32(position.stalls_to_skip)
        if position.recent_metrics:
            file["__lr_recent_metrics__"] = np.array(position.recent_metrics, np.float32)


def write_weights(file: h5py.File, weights: Weights) -> None:
    """Makes `file` a checkpoint of step 0, without optimizer state."""
    for parameter in weights.parameters:
        file[parameter.name] = parameter.as_columns(weights[parameter.name])
    file.attrs["__current_iter__"], file.attrs["__format_version__"] = np.int32(0), np.int32(FORMAT_VERSION)


def load(path: Path, store: Destination) -> Position:
    with opened(path) as file:
        _load_parameters(file, store)
        return Position(
            _count(file, "__current_iter__"),
            _count(file, "__lr_reduce_counter__"),
            _count(file, "__lr_stalls_to_skip__", Position().stalls_to_skip),
            tuple(read_floats(file, "__lr_recent_metrics__").tolist()) if "__lr_recent_metrics__" in file else (),
        )


def is_checkpoint(path: Path) -> bool:
    try:
        with open_hdf5(path) as file:
            return "__current_iter__" in file.attrs
    except ConvnetError:
        return False


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[h5py.File]:
    with open_hdf5(path) as file:
        if (version := _count(file, "__format_version__")) > FORMAT_VERSION:
            raise ConvnetError(
                f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade it."
            )
        yield file


def read_parameter(file: h5py.File, owner: str, store: Destination, parameter: Parameter) -> Values:
    """From the edge or layer that the file calls `owner`. Optimizer state that is missing or foreign starts afresh."""
    name, is_converted = f"{owner}:{parameter.role}", _has_other_bn_form(file, owner, parameter)

    def read(key: str) -> np.ndarray:
        values = read_floats(file, key)
        if values.size != parameter.size:
            raise ConvnetError(
                f"'{key}' in {file.filename} has shape {file[key].shape}, but the model needs {parameter.file_shape}; "
                "use the model file that it was trained with."
            )
        if key.endswith((*SPREADS, HISTORY_SUFFIXES[Method.ADAM])) and (values < 0).any():
            raise ConvnetError(f"'{key}' in {file.filename} holds negative values; the file is damaged.")
        return values

    if is_converted and parameter.role == "running_variance":
        return Values(np.maximum(read(f"{owner}:running_deviation") ** 2 - parameter.owner.bn_epsilon, 0))
    if is_converted and parameter.role == "running_deviation":
        return Values(np.sqrt(read(f"{owner}:running_variance") + parameter.owner.bn_epsilon))
    value = read(name)
    if not isinstance(store, TrainingStore) or parameter.is_statistic:
        return Values(value)
    rule, step = store.rules[parameter], _count(file, f"{name}_step")
    if is_converted or _has_foreign_velocity(file, name, rule):  # the forms of batch norm scale gradients differently
        return Values(value, step=step)
    velocity, history = (
        read(name + suffix) if suffix and name + suffix in file else None
        for suffix in (_velocity_suffix(rule), HISTORY_SUFFIXES.get(rule.method))
    )
    is_originals = not _count(file, "__format_version__")
    if is_originals and velocity is not None and history is not None and np.array_equal(history, velocity):
        history = None  # the original saved the velocity here by mistake
    return Values(value, velocity, history, step, _count(file, f"{name}_adam_step"))


def has_batch_norm(file: h5py.File, layer: str) -> bool:
    return any(f"{layer}:{role}" in file for role in ("gamma", "beta", "running_mean", *SPREADS))


def _load_parameters(file: h5py.File, store: Destination) -> None:
    """Warns once of each kind of state that the file cannot give as it is."""
    problems: dict[str, Parameter] = {}
    for parameter in store.parameters:
        owner = parameter.owner_name
        if not parameter.is_of_edge and not has_batch_norm(file, owner):
            if _count(file, "__format_version__"):
                raise ConvnetError(
                    f"{file.filename} has no batch norm for {parameter.owner_label}; use the model file that it was "
                    "trained with, or take its weights through PRETRAINED edges."
                )
            problems.setdefault("has no batch norm for {}; it gets its starting values", parameter)
            store.write(parameter, Values(parameter.constant_start))
            continue
        store.write(parameter, read_parameter(file, owner, store, parameter))
        if _has_other_bn_form(file, owner, parameter):
            problems.setdefault("has the other bn_form for {}; its running statistics were converted", parameter)
        if isinstance(store, TrainingStore) and _has_foreign_velocity(file, parameter.name, store.rules[parameter]):
            problems.setdefault("had another optimizer or momentum_form for {}; its state starts afresh", parameter)
    for problem, first in problems.items():
        warn(f"{file.filename} {problem.format(first.owner_label)}, here and wherever else that is so.")


def _velocity_suffix(rule: Rule) -> str:
    if rule.method is Method.ADAM:
        return ADAM_MEAN
    return STANDARD_VELOCITY if rule.standard_momentum else ORIGINAL_VELOCITY


def _has_foreign_velocity(file: h5py.File, name: str, rule: Rule) -> bool:
    """The original form's is a move of the weights under any optimizer. The others go with their history."""
    found = [suffix for suffix in VELOCITY_SUFFIXES if name + suffix in file]
    if found != [_velocity_suffix(rule)]:
        return bool(found)
    return found != [ORIGINAL_VELOCITY] and any(
        (name + suffix in file) != (method is rule.method) for method, suffix in HISTORY_SUFFIXES.items()
    )


def _has_other_bn_form(file: h5py.File, owner: str, parameter: Parameter) -> bool:
    if parameter.is_of_edge:
        return False
    own, other = SPREADS if enum_name(parameter.owner, "bn_form") == "ORIGINAL" else SPREADS[::-1]
    return f"{owner}:{other}" in file and f"{owner}:{own}" not in file


def _count(file: h5py.File, name: str, default: int = 0) -> int:
    value = np.ravel(file.attrs.get(name, default))
    if value.size != 1 or value.dtype.kind not in "iu" or not 0 <= value[0] < 2**31:
        raise ConvnetError(f"the attribute '{name}' of {file.filename} is {value}, not a count; the file is damaged.")
    return int(value[0])
