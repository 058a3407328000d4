"""From the optimizer fields of a model to the rules that the update kernel follows."""

import math

from convnet.config.defaults import merged_optimizer
from convnet.config.schema import Config, enum_name
from convnet.errors import ConvnetError, concerning
from convnet.parameters import Parameter
from cudamat.ops.gradient_norms import Norms
from cudamat.ops.optimizer import Decay, Method, Rule

METHODS = {
    "STOCHASTIC_GRADIENT_DESCENT": Method.SGD,
    "LBFGS": Method.LBFGS,
    "ADAGRAD_SGD": Method.ADAGRAD,
    "RMSPROP_SGD": Method.RMSPROP,
    "ADAM": Method.ADAM,
    "ADAMW": Method.ADAM,
}
LEAST_ADAM_EPSILON = 1e-30  # it must not round to 0


def rule_for(model: Config, parameter: Parameter) -> Rule:
    """The model's lengths must be in steps."""
    if parameter.is_statistic:
        return Rule()
    config = merged_optimizer(model, parameter.owner, parameter.role)
    kind, decay = enum_name(config, "optimizer_type"), Decay[enum_name(config, "epsilon_decay")]
    with concerning(f"{parameter.owner_label}: {parameter.role}_optimizer"):
        _check_ranges(config)
        timescale = _decay_timescale(config, decay, model.max_iter)
    return Rule(
        method=METHODS[kind],
        nesterov=config.nesterov_momentum,
        standard_momentum=enum_name(config, "momentum_form") == "STANDARD",
        decouples_decay=kind == "ADAMW",
        start_after=config.start_optimization_after,
        decay=decay,
        decay_timescale=timescale,
        momentum_timescale=config.momentum_transition_timescale,
        warmup_steps=config.warmup_steps,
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
        adam_beta1=config.adam_beta1,
        adam_beta2=config.adam_beta2,
        adam_epsilon=config.adam_epsilon,
        milestones=tuple(config.milestones),
        lbfgs_memory=config.lbfgs_memory,
        norms=Norms(_adapted_norm(parameter), config.max_gradient_norm, model.max_gradient_norm),
    )


def _adapted_norm(parameter: Parameter) -> float:
    is_adder = parameter.role == "weight" and enum_name(parameter.owner, "edge_type") == "ADDER"
    return parameter.owner.adaptive_rate * math.sqrt(parameter.size) if is_adder else 0.0


def _check_ranges(config: Config) -> None:
    if config.epsilon < 0:
        raise ConvnetError(f"epsilon is {config.epsilon:g}; a learning rate cannot be negative.")
    for field in ("initial_momentum", "final_momentum", "rms_prop_factor"):
        if not 0 <= getattr(config, field) <= 1:
            raise ConvnetError(f"{field} is {getattr(config, field):g}; it must be from 0 to 1.")
    for field in ("adam_beta1", "adam_beta2"):
        if not 0 <= getattr(config, field) < 1:
            raise ConvnetError(f"{field} is {getattr(config, field):g}; it must be at least 0, and below 1.")
    if enum_name(config, "optimizer_type") == "LBFGS" and config.lbfgs_memory < 1:
        raise ConvnetError(f"lbfgs_memory is {config.lbfgs_memory}; LBFGS needs 1 or more, such as 5.")
    if config.adam_epsilon < LEAST_ADAM_EPSILON:
        raise ConvnetError(f"adam_epsilon is {config.adam_epsilon:g}; it must be {LEAST_ADAM_EPSILON} or more.")
    for field, steps in (("warmup_steps", config.warmup_steps), ("milestones", min(config.milestones, default=0))):
        if steps < 0:
            raise ConvnetError(f"{field} holds {steps}; a number of steps cannot be negative.")


def _decay_timescale(config: Config, decay: Decay, last_step: int) -> int:
    timescale = config.epsilon_decay_timescale
    if timescale > 0 and decay is Decay.NONE:
        raise ConvnetError("epsilon_decay_timescale or epsilon_decay_epochs is set; choose an epsilon_decay too.")
    if decay is Decay.MILESTONES and not (config.milestones and config.HasField("decay_factor")):
        raise ConvnetError("epsilon_decay is MILESTONES; give a decay_factor, and milestones or milestone_epochs.")
    if decay is not Decay.COSINE or timescale > 0:
        return timescale
    if last_step < 1:
        raise ConvnetError("the COSINE has no end; set max_iter, max_epochs or epsilon_decay_timescale.")
    return last_step
