"""Reads and writes checkpoints: HDF5 in Toronto ConvNet's layout, with more attributes. See docs/reference/files.md.

`__log_sums__` is float64, with the loss and the metric in a row for each output and place in the batch. A FRAME_SOFTMAX
has a row for each frame, and a third column counts its samples. For a PIXEL_SOFTMAX that column counts pixels, and for
a mean IoU each class's intersection and then each class's union follow it. Older files may lack `__network__`,
`__data__` and `__batch_size__`.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from convnet.formats.pbtxt.schema import Model, enum_name
from convnet.ir.parameters import Parameter, Values
from convnet.ir.stores import RING, TrainingStore
from convnet.ir.weights import Weights
from convnet.support.atomic import replacing_hdf5
from convnet.support.errors import ConvnetError
from convnet.support.hdf5 import DamagedFile, numeric_dataset, open_hdf5, read_floats, translating_hdf5_errors
from convnet.support.notices import warn
from cudamat.ops.images import ceil_div
from cudamat.ops.loss_scale import MAX_SCALE, MIN_SCALE, LossScale
from cudamat.ops.optimizer import Method, Rule

FORMAT_VERSION = 1  # Toronto ConvNet's files have none, and count as 0.
HISTORY_SUFFIXES = {Method.ADAGRAD: "_adagrad_history", Method.RMSPROP: "_rms_history", Method.ADAM: "_adam_square"}
# Each kind of velocity means something else, so each has a name of its own.
TORONTO_VELOCITY, STANDARD_VELOCITY, ADAM_MEAN = VELOCITY_SUFFIXES = "_gradient_history", "_momentum", "_adam_mean"
DISPERSIONS = ("running_deviation", "running_variance")  # A batch norm's bn_form picks one.
CHUNKING = ("__chunk_size__", "__chunk_run_length__")
WAITING = ("__early_stopping_best__", "__early_stopping_criterion__", "__early_stopping_validations__")
LOSS_SCALE, FINITE_STEPS = "__loss_scale__", "__loss_scale_finite_steps__"
COMPACT_BYTES, CHUNK_BYTES = 4096, 1 << 20
PREPARED_BYTES = 16 << 20
MAX_COUNT, MAX_NOTES = 2**31 - 1, 1 << 26

Destination = TrainingStore | Weights


class Diverged(ConvnetError):
    """Signals that the weights are no longer worth saving."""


class Waiting(NamedTuple):
    """Holds early stopping's state: the best validation's loss and metric, and the number of validations since."""

    best: tuple[float, float]
    criterion: int  # It identifies the output, the metric and the data that were scored.
    validations: int = 0


class Position(NamedTuple):
    """Holds how far a run has come, and all of its state except the parameters' and their average's."""

    iteration: int = 0
    reductions: int = 0  # This field and the next two are the plateau rule's state.
    plateaus_to_skip: int = 1
    recent_metrics: tuple[float, ...] = ()
    owes_validation: bool = False  # whether the run stopped during this step's validation
    summed_steps: int = 0  # since the last line of the log
    sums: np.ndarray | None = None  # each output's loss and metric over those steps, by position in the batch
    chunking: tuple[int, int] | None = None  # the feed's
    batch_size: int = 0  # of all ranks together; 0 if it is not known
    waiting: Waiting | None = None

    def is_final(self, model: Model) -> bool:
        """Returns whether the model has nothing left to train or validate. Its length must be in steps."""
        return not self.owes_validation and (self.iteration >= model.max_iter or self.stops_early(model.early_stopping))

    def stops_early(self, patience: int) -> bool:
        return self.waiting is not None and 0 < patience <= self.waiting.validations


Entries = Iterable[tuple[str, np.ndarray | int]]  # datasets and root attributes, with their names


def save(path: Path, store: TrainingStore, position: Position, more: Entries = ()) -> None:
    entries = itertools.chain(_parameter_state(store), _loss_scale_state(store), _position_state(position), more)
    with replacing_hdf5(path) as file:
        _write(file, entries, position.iteration)


def save_weights(path: Path, weights: Weights, step: int, more: Entries = ()) -> None:
    with replacing_hdf5(path) as file:
        write_weights(file, weights, step, more)


def write_weights(file: h5py.File, weights: Weights, step: int = 0, more: Entries = ()) -> None:
    """Makes `file` a checkpoint that has no optimizer state."""
    values = ((parameter.name, parameter.as_columns(weights[parameter.name])) for parameter in weights.parameters)
    counts = {"__format_version__": FORMAT_VERSION, "__current_iter__": step}
    _write(file, itertools.chain(values, counts.items(), more), step)


def load(path: Path, store: Destination) -> Position:
    with opened(path) as file:
        _load_parameters(file, store)
        if isinstance(store, TrainingStore) and store.loss_scale:
            _load_loss_scale(file, store.loss_scale)
        if isinstance(store, TrainingStore) and "__current_iter__" not in file.attrs:
            warn(f"{path} does not say at which step it was saved, so it counts as step 0.")
        return _read_position(file)


def position_in(path: Path) -> Position:
    with opened(path) as file:
        return _read_position(file)


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[h5py.File]:
    with translating_hdf5_errors(path), open_hdf5(path) as file:
        if (version := read_count(file, "__format_version__")) > FORMAT_VERSION:
            raise ConvnetError(
                f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade it."
            )
        yield file


def read_parameter(file: h5py.File, owner: str, store: Destination, parameter: Parameter) -> Values:
    """Reads from the edge or layer that the file calls `owner`. Missing or foreign optimizer state starts at zero."""
    name, is_converted = f"{owner}:{parameter.role}{parameter.suffix}", _has_other_bn_form(file, owner, parameter)

    def read(key: str) -> np.ndarray:
        values = read_like(file, key, parameter)
        if key.endswith((*DISPERSIONS, HISTORY_SUFFIXES[Method.ADAM])) and (values < 0).any():
            raise DamagedFile(f"'{key}' in {file.filename} holds negative values; the file is damaged.")
        return values

    if is_converted and parameter.role == "running_variance":
        return Values(np.maximum(read(f"{owner}:running_deviation") ** 2 - parameter.owner.bn_epsilon, 0))
    if is_converted and parameter.role == "running_deviation":
        return Values(np.sqrt(read(f"{owner}:running_variance") + parameter.owner.bn_epsilon))
    value = read(name)
    if not isinstance(store, TrainingStore) or parameter.is_statistic:
        return Values(value)
    rule, step = store.rules[parameter], read_count(file, f"{name}_step")
    if is_converted or _has_foreign_velocity(file, name, rule):  # The batch norm forms scale gradients differently.
        return Values(value, step=step)
    velocity, history = (
        read(name + suffix) if suffix and name + suffix in file else None
        for suffix in (_velocity_suffix(rule), HISTORY_SUFFIXES.get(rule.method))
    )
    is_torontos = not read_count(file, "__format_version__")
    if is_torontos and velocity is not None and history is not None and np.array_equal(history, velocity):
        history = None  # Toronto ConvNet saved the velocity here by mistake.
    adam_step, memory = read_count(file, f"{name}_adam_step"), _read_lbfgs_memory(file, name, parameter)
    return Values(value, velocity, history, step, adam_step, memory=memory)


def read_like(file: h5py.File, name: str, parameter: Parameter) -> np.ndarray:
    """Reads a dataset that must have as many elements as `parameter`, and returns it in the parameter's file shape."""
    if (dataset := numeric_dataset(file, name)).size != parameter.size:
        raise ConvnetError(
            f"'{name}' in {file.filename} has shape {dataset.shape}, but the model needs {parameter.file_shape}; "
            "use the model file that it was trained with."
        )
    return read_floats(file, name).reshape(parameter.file_shape)


def has_batch_norm(file: h5py.File, layer: str) -> bool:
    return any(f"{layer}:{role}" in file for role in ("gamma", "beta", "running_mean", *DISPERSIONS))


def read_notes(file: h5py.File, name: str, dtype: type = np.float64) -> np.ndarray | None:
    """Returns a dataset whose size the model does not give, flat, or None if the file lacks it."""
    if name not in file:
        return None
    if (dataset := numeric_dataset(file, name)).size > MAX_NOTES:
        raise DamagedFile(f"'{name}' in {file.filename} has the shape {dataset.shape}; the file is damaged.")
    return read_floats(file, name, dtype)


def read_count(file: h5py.File, name: str, default: int = 0) -> int:
    """Returns a root attribute, or `default` if the file lacks it."""
    if name not in file.attrs:
        return default
    stored = file.attrs.get_id(name)  # HDF5 may never return from reading a damaged string.
    if stored.dtype.kind in "iu" and stored.shape is not None and math.prod(stored.shape) == 1:
        count = int(np.ravel(file.attrs[name])[0])
        if 0 <= count <= MAX_COUNT:
            return count
    raise DamagedFile(f"the attribute '{name}' of {file.filename} is not a count; the file is damaged.")


def _write(file: h5py.File, entries: Entries, step: int) -> None:
    """Writes each group of entries while a thread downloads, transposes and checks the next."""
    remaining = iter(entries)

    def prepare() -> list[tuple[str, np.ndarray]]:
        group, nbytes = [], 0
        while nbytes < PREPARED_BYTES and (entry := next(remaining, None)):
            name, array = entry[0], np.asarray(entry[1], order="C")
            if not np.isfinite(array).all():
                raise Diverged(f"'{name}' is no longer finite at step {step}, so nothing was saved; lower epsilon.")
            group.append((name, array))
            nbytes += array.nbytes
        return group

    with ThreadPoolExecutor(1) as thread:
        prepared = thread.submit(prepare)
        while group := prepared.result():
            prepared = thread.submit(prepare)
            for name, array in group:
                if array.ndim:
                    _write_with_checksums(file, name, array)
                else:
                    file.attrs[name] = np.int32(min(int(array), MAX_COUNT))


def _parameter_state(store: TrainingStore) -> Iterator[tuple[str, np.ndarray | int]]:
    for parameter in store.parameters:
        name, values = parameter.name, store.read(parameter)
        yield name, values.value
        if values.velocity is None or parameter.is_statistic:
            continue
        rule = store.rules[parameter]
        yield name + _velocity_suffix(rule), values.velocity
        yield f"{name}_step", values.step
        if values.history is not None:
            yield name + HISTORY_SUFFIXES[rule.method], values.history
        if rule.method is Method.ADAM:
            yield f"{name}_adam_step", values.adam_step
        yield from ((f"{name}_{key}", array) for key, array in (values.memory or {}).items())


def _loss_scale_state(store: TrainingStore) -> Iterator[tuple[str, np.ndarray | int]]:
    if store.loss_scale:
        yield LOSS_SCALE, store.loss_scale.scale.download()
        yield FINITE_STEPS, int(store.loss_scale.finite_steps.download()[0])


def _load_loss_scale(file: h5py.File, loss_scale: LossScale) -> None:
    """Keeps the initial scale if the file has none, as after training in another precision."""
    if (scale := read_notes(file, LOSS_SCALE)) is None:
        return
    if scale.size != 1 or not MIN_SCALE <= scale.item() <= MAX_SCALE:
        raise DamagedFile(f"'{LOSS_SCALE}' in {file.filename} is not a loss scale; the file is damaged.")
    loss_scale.scale.upload(scale.ravel())
    loss_scale.finite_steps.upload(np.array([read_count(file, FINITE_STEPS)]))


def _position_state(position: Position) -> Entries:
    entries: dict[str, np.ndarray | int | None] = {  # None is not written.
        "__format_version__": FORMAT_VERSION,
        "__current_iter__": position.iteration,
        "__lr_reduce_counter__": position.reductions,
        "__lr_stalls_to_skip__": position.plateaus_to_skip,
        "__lr_recent_metrics__": np.array(position.recent_metrics, np.float32) if position.recent_metrics else None,
        "__owes_validation__": int(position.owes_validation) or None,
        "__log_steps__": None if position.sums is None else position.summed_steps,
        "__log_sums__": position.sums,
        **dict(zip(CHUNKING, position.chunking or (), strict=False)),
        "__batch_size__": position.batch_size or None,
    }
    if position.waiting:
        entries |= zip(WAITING, map(np.array, position.waiting), strict=True)
    return [(name, value) for name, value in entries.items() if value is not None]


def _read_position(file: h5py.File) -> Position:
    metrics, sums = read_notes(file, "__lr_recent_metrics__"), read_notes(file, "__log_sums__")
    best, counts = read_notes(file, WAITING[0]), [read_count(file, name) for name in WAITING[1:]]
    iteration, (chunk_size, run_length) = (
        read_count(file, "__current_iter__"),
        (read_count(file, name) for name in CHUNKING),
    )
    return Position(
        iteration,
        read_count(file, "__lr_reduce_counter__"),
        read_count(file, "__lr_stalls_to_skip__", Position().plateaus_to_skip),
        () if metrics is None else tuple(metrics.tolist()),
        bool(read_count(file, "__owes_validation__")),
        min(read_count(file, "__log_steps__"), iteration),
        sums,
        (chunk_size, run_length) if CHUNKING[0] in file.attrs else None,
        read_count(file, "__batch_size__"),
        Waiting((float(best[0]), float(best[1])), *counts) if best is not None and best.size == 2 else None,
    )


def _write_with_checksums(file: h5py.File, name: str, array: np.ndarray) -> None:
    """Writes a small array into its dataset's header, and a large one in chunks.

    The chunk index has no checksum. A lost chunk reads as NaN, and none is so small that padding could pass for it.
    """
    if array.nbytes <= COMPACT_BYTES:
        layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        layout.set_layout(h5py.h5d.COMPACT)
        file.create_dataset(name, data=array, dcpl=layout)
        return
    rows = ceil_div(len(array), ceil_div(array.nbytes, CHUNK_BYTES))
    lost = np.nan if array.dtype.kind == "f" else 0xFF  # No UTF-8 text has that byte.
    file.create_dataset(name, data=array, chunks=(rows, *array.shape[1:]), fletcher32=True, fillvalue=lost)


def _read_lbfgs_memory(file: h5py.File, name: str, parameter: Parameter) -> dict[str, np.ndarray]:
    """Returns whichever parts of L-BFGS's memory the file has."""
    keys = ["lbfgs_w", "lbfgs_q"]
    for pair in itertools.takewhile(lambda pair: f"{name}_lbfgs_s_{pair}" in file, itertools.count()):
        keys += [f"lbfgs_s_{pair}", f"lbfgs_y_{pair}"]
    arrays = {key: read_like(file, f"{name}_{key}", parameter) for key in keys if f"{name}_{key}" in file}
    counts = [key for key in RING if f"{name}_{key}" in file.attrs]
    return arrays | {key: np.array(read_count(file, f"{name}_{key}")) for key in counts}


def _load_parameters(file: h5py.File, store: Destination) -> None:
    """Loads every parameter, and warns once of each kind of state that the file cannot give as it is."""
    problems: dict[str, Parameter] = {}
    for parameter in store.parameters:
        owner = parameter.owner_name
        if not parameter.belongs_to_edge and not has_batch_norm(file, owner):
            if read_count(file, "__format_version__"):
                raise ConvnetError(
                    f"{file.filename} has no batch norm for {parameter.owner_label}; use the model file that it was "
                    "trained with, or take its weights through PRETRAINED edges."
                )
            problems.setdefault("has no batch norm for {}; it gets its initial values", parameter)
            store.write(parameter, Values(parameter.constant_values))
            continue
        store.write(parameter, read_parameter(file, owner, store, parameter))
        if _has_other_bn_form(file, owner, parameter):
            problems.setdefault("has the other bn_form for {}; its running statistics were converted", parameter)
        if isinstance(store, TrainingStore) and _has_foreign_velocity(file, parameter.name, store.rules[parameter]):
            problems.setdefault("had another optimizer or momentum_form for {}; its state starts from zero", parameter)
        if isinstance(store, TrainingStore) and parameter.learns and f"{parameter.name}_step" not in file.attrs:
            problems.setdefault("has no step count for {}; its schedules start at 0", parameter)
    for problem, first in problems.items():
        warn(f"{file.filename} {problem.format(first.owner_label)}, here and wherever else that is so.")


def _velocity_suffix(rule: Rule) -> str:
    if rule.method is Method.ADAM:
        return ADAM_MEAN
    return STANDARD_VELOCITY if rule.standard_momentum else TORONTO_VELOCITY


def _has_foreign_velocity(file: h5py.File, name: str, rule: Rule) -> bool:
    """Returns whether the file's velocity belongs to another optimizer or momentum form.

    Toronto ConvNet's velocity is a weight update, valid under any optimizer. The other kinds need their own history.
    """
    found = [suffix for suffix in VELOCITY_SUFFIXES if name + suffix in file]
    if found != [_velocity_suffix(rule)]:
        return bool(found)
    return found != [TORONTO_VELOCITY] and any(
        (name + suffix in file) != (method is rule.method) for method, suffix in HISTORY_SUFFIXES.items()
    )


def _has_other_bn_form(file: h5py.File, owner: str, parameter: Parameter) -> bool:
    if parameter.belongs_to_edge:
        return False
    own, other = DISPERSIONS if enum_name(parameter.owner, "bn_form") == "ORIGINAL" else DISPERSIONS[::-1]
    return f"{owner}:{other}" in file and f"{owner}:{own}" not in file
