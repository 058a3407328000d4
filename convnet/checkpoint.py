"""Checkpoints: HDF5 in the original's layout, with a few more root attributes. See docs/training.md."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from convnet.errors import ConvnetError
from convnet.files import open_hdf5, read_floats, replacing_hdf5
from convnet.parameters import Parameter, ParameterStore, TrainingStore, Values
from cudamat.ops.optimizer import Method

FORMAT_VERSION = 1  # the original's files have none, and count as 0
HISTORY_SUFFIXES = {Method.ADAGRAD: "_adagrad_history", Method.RMSPROP: "_rms_history", Method.ADAM: "_adam_square"}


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
            file[name], file[f"{name}_gradient_history"] = values.value, values.velocity
            if values.history is not None:
                file[name + HISTORY_SUFFIXES[store.rules[parameter].method]] = values.history
            file.attrs[f"{name}_step"] = np.int32(values.step)
        file.attrs["__current_iter__"] = np.int32(position.iteration)
        file.attrs["__lr_reduce_counter__"] = np.int32(position.reductions)
        file.attrs["__format_version__"] = np.int32(FORMAT_VERSION)
        file.attrs["__lr_stalls_to_skip__"] = np.int32(position.stalls_to_skip)
        if position.recent_metrics:
            file["__lr_recent_metrics__"] = np.array(position.recent_metrics, np.float32)


def load(path: Path, store: ParameterStore) -> Position:
    with opened(path) as file:
        for parameter in store.parameters:
            load_parameter(file, parameter.name, store, parameter)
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


def load_parameter(file: h5py.File, name: str, store: ParameterStore, parameter: Parameter) -> None:
    """From the datasets called `name`. Optimizer state that the file lacks starts afresh."""

    def read(key: str) -> np.ndarray:
        values = read_floats(file, key)
        if values.size != parameter.size:
            raise ConvnetError(
                f"'{key}' in {file.filename} has shape {file[key].shape}, but the model needs {parameter.file_shape}; "
                "use the model file that it was trained with."
            )
        return values

    value = read(name)
    if not isinstance(store, TrainingStore):
        return store.write(parameter, Values(value))
    history_suffix = HISTORY_SUFFIXES.get(store.rules[parameter].method)
    velocity, history = (
        read(name + suffix) if suffix and name + suffix in file else None
        for suffix in ("_gradient_history", history_suffix)
    )
    if velocity is not None and history is not None and np.array_equal(history, velocity):
        history = None  # the original saved the velocity here by mistake
    store.write(parameter, Values(value, velocity, history, _count(file, f"{name}_step")))


def _count(file: h5py.File, name: str, default: int = 0) -> int:
    value = np.ravel(file.attrs.get(name, default))
    if value.size != 1 or value.dtype.kind not in "iu" or not 0 <= value[0] < 2**31:
        raise ConvnetError(f"the attribute '{name}' of {file.filename} is {value}, not a count; the file is damaged.")
    return int(value[0])
