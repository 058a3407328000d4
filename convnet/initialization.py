"""Gives parameters their first values: drawn from the seed, or taken from a pretrained checkpoint."""

import numpy as np

from convnet import checkpoint
from convnet.config.schema import enum_name
from convnet.errors import ConvnetError, concerning
from convnet.parameters import Parameter, ParameterStore, Values
from convnet.seeds import generator_for


def initialize(store: ParameterStore, seed: int) -> None:
    for parameter in store.parameters:
        edge = parameter.owner
        if not is_pretrained(parameter):
            store.write(parameter, Values(_draw(parameter, seed)))
            continue
        with concerning(parameter.owner_label):
            if not edge.pretrained_model:
                raise ConvnetError("it is PRETRAINED; name the checkpoint in pretrained_model.")
            name = f"{edge.pretrained_edge_name}:{parameter.role}" if edge.pretrained_edge_name else parameter.name
            with checkpoint.opened(edge.pretrained_model) as file:
                checkpoint.load_parameter(file, name, store, parameter)


def is_pretrained(parameter: Parameter) -> bool:
    return parameter.is_of_edge and enum_name(parameter.owner, "initialization") == "PRETRAINED"


def _draw(parameter: Parameter, seed: int) -> np.ndarray:
    if not parameter.is_of_edge:
        start = {"gamma": parameter.owner.init_gamma, "beta": 0, "running_mean": 0}.get(parameter.role, 1)
        return np.full(parameter.file_shape, start, np.float32)
    edge, shape, kind = parameter.owner, parameter.file_shape, enum_name(parameter.owner, "initialization")
    if parameter.role == "bias" or kind == "CONSTANT":
        return np.full(shape, edge.init_bias if parameter.role == "bias" else edge.init_wt, np.float32)
    generator, fan = generator_for(seed, "initial", parameter.name), shape[0]
    if kind.endswith("FAN_OUT"):
        fan = shape[1] * (1 if enum_name(edge, "edge_type") == "FC" else parameter.shape[1] * parameter.shape[2])
    gain = 2 if kind.startswith("KAIMING") else 1 if kind.endswith("FAN_IN") else 0
    if "UNIFORM" not in kind:
        return edge.init_wt * ((gain / fan) ** 0.5 if gain else 1) * generator.standard_normal(shape, np.float32)
    return edge.init_wt * ((3 * gain / fan) ** 0.5 if gain else 1) * (2 * generator.random(shape, np.float32) - 1)
