"""From the optimizer fields of a model to the rules that the update kernel follows."""

from convnet.config import schema
from convnet.config.schema import Config, enum_name
from convnet.errors import ConvnetError, concerning
from convnet.parameters import Parameter
from cudamat.ops.optimizer import Decay, Method, Rule

METHODS = {"STOCHASTIC_GRADIENT_DESCENT": Method.SGD, "ADAGRAD_SGD": Method.ADAGRAD, "RMSPROP_SGD": Method.RMSPROP}


def merged_optimizer(model: Config, parameter: Parameter) -> Config:
    merged = schema.Optimizer()
    is_weight = parameter.role in ("weight", "gamma")
    merged.MergeFrom(model.default_weight_optimizer if is_weight else model.default_bias_optimizer)
    merged.MergeFrom(getattr(parameter.owner, f"{parameter.role}_optimizer"))
    return merged


def rule_for(model: Config, parameter: Parameter) -> Rule:
    if parameter.is_statistic:
        return Rule()
    config = merged_optimizer(model, parameter)
    decay = Decay[enum_name(config, "epsilon_decay")]
    with concerning(f"{parameter.owner_label}: {parameter.role}_optimizer"):
        if config.epsilon_decay_timescale > 0 and decay is Decay.NONE:
            raise ConvnetError("epsilon_decay_timescale is set; choose an epsilon_decay too.")
        if config.epsilon < 0:
            raise ConvnetError(f"epsilon is {config.epsilon:g}; a learning rate cannot be negative.")
        for field in ("initial_momentum", "final_momentum", "rms_prop_factor"):
            if not 0 <= getattr(config, field) <= 1:
                raise ConvnetError(f"{field} is {getattr(config, field):g}; it must be from 0 to 1.")
    return Rule(
        method=METHODS[enum_name(config, "optimizer_type")],
        nesterov=config.nesterov_momentum,
        start_after=config.start_optimization_after,
        decay=decay,
        decay_timescale=config.epsilon_decay_timescale,
        momentum_timescale=config.momentum_transition_timescale,
        rate=config.epsilon,
        minimum_rate=config.minimum_epsilon,
        decay_factor=config.decay_factor,
        initial_momentum=config.initial_momentum,
        final_momentum=config.final_momentum,
        l2_decay=config.l2_decay,
        gradient_clip=config.gradient_clip,
        norm_limit=config.weight_norm_limit,
        norm_constraint=config.weight_norm_constraint,
        adagrad_delta=config.adagrad_delta,
        rms_factor=config.rms_prop_factor,
    )
