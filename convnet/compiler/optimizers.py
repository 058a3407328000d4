"""Translates a model's optimizer fields into the rules that the update kernel follows."""

from collections.abc import Iterable

from convnet.compiler.depth import relative_depths
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import merged_optimizer
from convnet.formats.pbtxt.freezing import is_fixed
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.ir.parameters import Parameter
from convnet.support.errors import ConvnetError, concerning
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
MIN_ADAM_EPSILON = 1e-30  # It must not round to 0.
DEFAULT_MOMENTUM_TIMESCALE = 500
DECAYS_TO_THE_END = ("LINEAR", "COSINE")
LAYER_DECAY_LEVELS = 12  # as for a ViT-B in timm, where the usual values of layer_decay come from


def rules_for(network: Network) -> dict[Parameter, Rule]:
    """Returns each parameter's update rule. The model's lengths must already be in steps."""
    model, depths = network.model, relative_depths(network.graph)
    if not 0 < model.layer_decay <= 1:
        raise ConvnetError(f"layer_decay is {model.layer_decay:g}; it must be above 0 and at most 1, such as 0.8.")
    return {
        p: _rule_for(model, p, model.layer_decay ** (LAYER_DECAY_LEVELS * depths.get(p, 0))) for p in network.parameters
    }


def _rule_for(model: schema.Model, parameter: Parameter, lr_factor: float) -> Rule:
    if not parameter.is_trainable:
        return Rule()
    config = merged_optimizer(model, parameter.owner, parameter.role)
    kind, decay = enum_name(config, "optimizer_type"), Decay[enum_name(config, "epsilon_decay")]
    with concerning(f"{parameter.owner_label}: {parameter.role}_optimizer"):
        _check_ranges(config)
        timescale = _decay_timescale(config, decay, model.max_iter)
    final_momentum, momentum_timescale = _momentum_schedule(config)
    return Rule(
        method=METHODS[kind],
        nesterov=config.nesterov_momentum,
        standard_momentum=enum_name(config, "momentum_form") == "STANDARD",
        decouples_decay=kind == "ADAMW",
        start_after=config.start_optimization_after,
        decay=decay,
        decay_timescale=timescale,
        momentum_timescale=momentum_timescale,
        warmup_steps=config.warmup_steps,
        learning_rate=config.epsilon * lr_factor,
        min_learning_rate=0.0 if is_fixed(config) else config.minimum_epsilon * lr_factor,
        decay_factor=config.decay_factor,
        initial_momentum=config.initial_momentum,
        final_momentum=final_momentum,
        l2_decay=config.l2_decay,
        gradient_clip=config.gradient_clip,
        norm_limit=0.0 if parameter.is_scale else config.weight_norm_limit,
        norm_constraint=0.0 if parameter.is_scale else config.weight_norm_constraint,
        adagrad_delta=config.adagrad_delta,
        rms_factor=config.rms_prop_factor,
        adam_beta1=config.adam_beta1,
        adam_beta2=config.adam_beta2,
        adam_epsilon=config.adam_epsilon,
        milestones=tuple(config.milestones),
        lbfgs_memory=config.lbfgs_memory,
        norms=Norms(parameter.gradient_norm, config.max_gradient_norm, model.max_gradient_norm),
    )


def check_learning_rates(model: schema.Model, parameters: Iterable[Parameter]) -> None:
    """Refuses a model that leaves a parameter without a learning rate, or in which every learning rate is 0."""
    optimizers = {p: merged_optimizer(model, p.owner, p.role) for p in parameters if p.learns}
    unset = [parameter for parameter, optimizer in optimizers.items() if not optimizer.HasField("epsilon")]
    remedy = "set one, as in: default_weight_optimizer { epsilon: 0.01 }"
    if len(unset) == len(optimizers):
        raise ConvnetError(f"the model has no learning rate, so nothing would be learned; {remedy}")
    if unset:
        raise ConvnetError(
            f"{unset[0].owner_label} has no learning rate. To keep it as it is, give its {unset[0].role}_optimizer "
            f"'epsilon: 0'; otherwise {remedy}"
        )
    if not any(optimizer.epsilon for optimizer in optimizers.values()):
        raise ConvnetError(f"every learning rate is 0, so nothing would be learned; {remedy}")


def _check_ranges(config: schema.Optimizer) -> None:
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
    if config.adam_epsilon < MIN_ADAM_EPSILON:
        raise ConvnetError(f"adam_epsilon is {config.adam_epsilon:g}; it must be {MIN_ADAM_EPSILON} or more.")
    for field, steps in (("warmup_steps", config.warmup_steps), ("milestones", min(config.milestones, default=0))):
        if steps < 0:
            raise ConvnetError(f"{field} holds {steps}; a number of steps cannot be negative.")


def ends_with_the_run(config: schema.Optimizer) -> bool:
    """Returns whether the optimizer's decay takes its length from the run's."""
    decay, has_length = enum_name(config, "epsilon_decay"), config.HasField("epsilon_decay_timescale")
    return decay in DECAYS_TO_THE_END and config.epsilon_decay_timescale <= 0 and (decay == "COSINE" or not has_length)


def _momentum_schedule(config: schema.Optimizer) -> tuple[float, int]:
    """Returns the final momentum and the timescale of the transition to it."""
    if config.HasField("momentum_transition_timescale") or not config.HasField("initial_momentum"):
        return config.final_momentum, config.momentum_transition_timescale
    if config.HasField("final_momentum"):
        return config.final_momentum, DEFAULT_MOMENTUM_TIMESCALE
    return config.initial_momentum, 0


def _decay_timescale(config: schema.Optimizer, decay: Decay, last_step: int) -> int:
    """Returns the decay's length in steps, and refuses a decay that would leave the learning rate constant."""
    timescale, name = config.epsilon_decay_timescale, enum_name(config, "epsilon_decay")
    if decay is Decay.NONE:
        if timescale > 0:
            raise ConvnetError("epsilon_decay_timescale or epsilon_decay_epochs is set; choose an epsilon_decay too.")
        return timescale
    if 0 < config.epsilon <= config.minimum_epsilon:
        raise ConvnetError(
            f"epsilon is {config.epsilon:g}, so it cannot decay to a minimum_epsilon of {config.minimum_epsilon:g}; "
            "lower minimum_epsilon."
        )
    if decay is Decay.MILESTONES:
        if not config.milestones or config.decay_factor == 1:
            raise ConvnetError("epsilon_decay is MILESTONES; give a decay_factor, and milestones or milestone_epochs.")
        return timescale
    if ends_with_the_run(config):
        if last_step < 1:
            raise ConvnetError(f"the {name} has no end; set max_iter, max_epochs or epsilon_decay_timescale.")
        return last_step
    if not config.HasField("epsilon_decay_timescale"):
        raise ConvnetError(f"epsilon_decay is {name}; give it an epsilon_decay_timescale or epsilon_decay_epochs.")
    if decay is Decay.EXPONENTIAL_STEP and timescale > 0 and config.decay_factor == 1:
        raise ConvnetError("epsilon_decay is EXPONENTIAL_STEP; give a decay_factor, such as 0.1.")
    return timescale
