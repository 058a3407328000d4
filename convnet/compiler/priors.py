"""Translates an optimizer's shared_prior fields into the groups of weights that it pulls together."""

import numpy as np

from convnet.data.tables.numbers import read_numbers
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import merged_optimizer
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.parameters import Parameter
from convnet.support.errors import ConvnetError, concerning
from cudamat.ops.images import pitch_of
from cudamat.ops.shared_prior import Prior
from cudamat.runtime.memory import Device


def priors_for(model: schema.Model, parameters: list[Parameter], device: Device) -> dict[Parameter, Prior]:
    """Returns each parameter's prior. Its strength is l2_decay, so it needs that. RMSProp and L-BFGS have none."""
    priors = {}
    for parameter in (parameter for parameter in parameters if parameter.learns and not parameter.is_scale):
        config = merged_optimizer(model, parameter.owner, parameter.role)
        is_supported = enum_name(config, "optimizer_type") not in ("RMSPROP_SGD", "LBFGS")
        if config.shared_prior and config.l2_decay > 0 and is_supported:
            with concerning(f"{parameter.owner_label}: {parameter.role}_optimizer"):
                priors[parameter] = _prior(config, parameter, pitch_of(device, parameter.shape[3]))
    return priors


def _prior(config: schema.Optimizer, parameter: Parameter, pitch: int) -> Prior:
    """Returns a prior over the output units or, if only those fit the file, over each unit's inputs."""
    path, cost = config.shared_prior_file, config.shared_prior_cost
    if not path or cost < 0:
        raise ConvnetError("shared_prior needs a shared_prior_file, and a shared_prior_cost of 0 or more.")
    groups, (units, height, width, channels) = read_numbers(path).values, parameter.shape
    if (groups != np.floor(groups)).any():
        raise ConvnetError(f"{path} holds {groups[groups != np.floor(groups)][0]:g}; a group is a whole number.")
    unit_length, inputs = height * width * pitch, parameter.file_shape[0]
    if len(groups) == units:
        return Prior(np.arange(units) * unit_length, groups, unit_length, 1, cost)
    if len(groups) == inputs:
        offsets = np.arange(channels)[:, None] + np.arange(height * width) * pitch
        return Prior(offsets.ravel(), groups, units, unit_length, cost)
    wanted = f"{units} units, or of their {inputs} inputs" if parameter.role == "weight" else f"{inputs} units"
    raise ConvnetError(f"{path} has {len(groups)} groups; give one for each of the {wanted}.")
