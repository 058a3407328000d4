"""Gives parameters their initial values: drawn from the seed, or taken from a pretrained checkpoint."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np

from convnet.formats import checkpoint
from convnet.formats.checkpoint import Destination
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.parameters import Draw, Parameter, Values
from convnet.ir.stores import TrainingStore
from convnet.support.errors import ConvnetError, concerning
from convnet.support.hdf5 import numeric_dataset
from convnet.support.notices import warn
from convnet.support.seeds import generator_for
from cudamat.cpu.threads import usable_cores
from cudamat.ops.optimizer import Decay, Rule

BLOCK_SIZE = 1 << 18  # About this many weights share a random stream. A change would give every seed other weights.
SPARSE_CONNECTIONS = 15  # Each unit gets this many nonzero weights, as in Martens (2010).


def initialize(store: Destination, model: schema.Model) -> None:
    drawn = []
    for parameter in store.parameters:
        is_weight = parameter.role == "weight"
        if is_weight and parameter.owner.pretrained_model and not parameter.owner.HasField("initialization"):
            raise ConvnetError(
                f"{parameter.owner_label} names a pretrained_model, but would not start from it; add "
                "'initialization: PRETRAINED'."
            )
        if _is_pretrained(parameter):
            _load_edge(store, parameter, model)
        elif _is_inherited(parameter, model):
            continue
        elif parameter.default_draw and not parameter.owner.HasField("initialization" if is_weight else "init_bias"):
            store.write(parameter, Values(_default_values(parameter, parameter.default_draw, model.seed)))
        elif is_weight and enum_name(parameter.owner, "initialization") != "CONSTANT":
            drawn.append(parameter)
            store.write_optimizer_state(parameter)
        else:
            store.write(parameter, Values(parameter.constant_values))
    if model.pretrained_model:
        _inherit(store, model)
    _load_batch_norms(store, model)
    _draw(store, drawn, model.seed)


def starts_untrained(parameter: Parameter, model: schema.Model) -> bool:
    return parameter.belongs_to_edge and not (_is_pretrained(parameter) or _is_inherited(parameter, model))


def _is_pretrained(parameter: Parameter) -> bool:
    return parameter.belongs_to_edge and enum_name(parameter.owner, "initialization") == "PRETRAINED"


def _is_inherited(parameter: Parameter, model: schema.Model) -> bool:
    return bool(model.pretrained_model) and parameter.belongs_to_edge and not parameter.owner.HasField("initialization")


def _inherit(store: Destination, model: schema.Model) -> None:
    """Loads the model's own pretrained_model. A batch norm starts from scratch if an edge into its layer does."""
    renewed = {edge.dest for edge in model.edge if edge.HasField("initialization")}
    with concerning("pretrained_model"), checkpoint.opened(model.pretrained_model) as file:
        for parameter in store.parameters:
            owner, remedy = parameter.owner_name, "To start it from scratch, set an `initialization` on the edge"
            if _is_inherited(parameter, model) or not (parameter.belongs_to_edge or owner in renewed):
                try:
                    _load(file, owner, store, parameter)
                except ConvnetError as error:
                    raise ConvnetError(f"{error} {remedy}{' into it' * (not parameter.belongs_to_edge)}.") from None


def _default_values(parameter: Parameter, draw: Draw, seed: int) -> np.ndarray:
    generator, shape = generator_for(seed, "initial", parameter.name), parameter.file_shape
    values = (
        generator.standard_normal(shape, np.float32) if draw.is_normal else 2 * generator.random(shape, np.float32) - 1
    )
    factor = parameter.owner.init_wt if parameter.role == "weight" else 1
    return draw.center * factor + values * (draw.spread * factor)


def _draw(store: Destination, weights: Sequence[Parameter], seed: int) -> None:
    """Draws blocks of whole filters, whose numbers depend on neither the device nor the threads."""
    blocks = []
    for weight in weights:
        filters, count = weight.shape[0], max(BLOCK_SIZE // weight.file_shape[0], 1)
        blocks += [(weight, first, min(count, filters - first)) for first in range(0, filters, count)]
    with ThreadPoolExecutor(usable_cores()) as threads:
        results = threads.map(lambda block: _draw_filters(seed, *block), blocks)
        for (weight, first, _), values in zip(blocks, results, strict=True):
            store.write_filters(weight, first, values)


def _draw_filters(seed: int, weight: Parameter, first: int, count: int) -> np.ndarray:
    """Draws them in the order of files. A block is small enough to be transposed within the cache."""
    edge, shape, kind = weight.owner, (weight.file_shape[0], count), enum_name(weight.owner, "initialization")
    generator = generator_for(seed, "initial", weight.name, *([first] if first else []))
    if "UNIFORM" in kind:
        values = 2 * generator.random(shape, np.float32) - 1
        values *= edge.init_wt * (1 if kind == "DENSE_UNIFORM" else math.sqrt(3 * _variance(kind, weight)))
    else:
        values = generator.standard_normal(shape, np.float32)
        values *= edge.init_wt * (1 if kind.endswith("_GAUSSIAN") else math.sqrt(_variance(kind, weight)))
    if kind == "SPARSE_GAUSSIAN":
        by_unit = values.reshape(weight.units_per_filter, -1, count)
        by_unit[generator.random(by_unit.shape).argsort(axis=1) >= SPARSE_CONNECTIONS] = 0
    return np.ascontiguousarray(weight.channels_last(values))


def _variance(kind: str, weight: Parameter) -> float:
    """Returns the variance for the kinds of initialization that follow the fan-in or the fan-out."""
    filters, height, width, channels = weight.shape
    fan_in, fan_out = weight.fans or (height * width * channels, filters * weight.taps)
    return (2 if kind.startswith("KAIMING") else 1) / (fan_out if kind == "KAIMING_NORMAL_FAN_OUT" else fan_in)


def _load_edge(store: Destination, parameter: Parameter, model: schema.Model) -> None:
    edge = parameter.owner
    with concerning(parameter.owner_label):
        if not (path := edge.pretrained_model or model.pretrained_model):
            raise ConvnetError("it is PRETRAINED; name the checkpoint in pretrained_model.")
        with checkpoint.opened(path) as file:
            _load(file, edge.pretrained_edge_name or parameter.owner_name, store, parameter)


def _load_batch_norms(store: Destination, model: schema.Model) -> None:
    """Loads each layer's batch norm with the first PRETRAINED edge into it whose checkpoint has one of that size."""
    edges: dict[str, list[schema.Edge]] = {}
    for edge in model.edge:
        if enum_name(edge, "initialization") == "PRETRAINED" and (edge.pretrained_model or model.pretrained_model):
            edges.setdefault(edge.dest, []).append(edge)
    missed = []
    for gamma in (parameter for parameter in store.parameters if parameter.role == "gamma"):
        entering = edges.get(gamma.owner_name, [])
        with concerning(gamma.owner_label):
            if entering and not any(_load_batch_norm(store, gamma, edge, model) for edge in entering):
                path = entering[0].pretrained_model or model.pretrained_model
                missed.append(f"{path} has no batch norm that fits {gamma.owner_label}")
    if missed:
        warn(f"{missed[0]}; it gets its starting values, here and wherever else that is so.")


def _load_batch_norm(store: Destination, gamma: Parameter, edge: schema.Edge, model: schema.Model) -> bool:
    words = edge.pretrained_edge_name.split(":")  # A layer's name may hold a colon too.
    names = [":".join(words[start:]) for start in range(1, len(words))] or [edge.dest]
    names += [name.removesuffix(f"_{edge.dest_slice}") for name in names if edge.dest_slice]
    with checkpoint.opened(edge.pretrained_model or model.pretrained_model) as file:
        layer = next((name for name in names if _size_in(file, f"{name}:gamma") == gamma.size), None)
        if layer is None:
            return False
        for parameter in store.parameters:
            if not parameter.belongs_to_edge and parameter.owner_name == edge.dest:
                _load(file, layer, store, parameter)
    return True


def _size_in(file: h5py.File, name: str) -> int:
    return numeric_dataset(file, name).size if name in file else 0


def _load(file: h5py.File, owner: str, store: Destination, parameter: Parameter) -> None:
    values = checkpoint.read_parameter(file, owner, store, parameter)
    if isinstance(store, TrainingStore) and _restarts_schedule(store.rules[parameter], values.step):
        values = values._replace(step=0)
    store.write(parameter, values)


def _restarts_schedule(rule: Rule, saved_step: int) -> bool:
    """Returns whether the schedule has a start or an end that continuing from a pretrained step would skip."""
    is_delayed = 0 < rule.start_after <= saved_step
    return is_delayed or rule.warmup_steps > 0 or rule.decay in (Decay.LINEAR, Decay.COSINE, Decay.MILESTONES)
