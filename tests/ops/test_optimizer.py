import numpy as np
import pytest
from engines import assert_matches, each_type

from cudamat.ops.gradient_norms import Norms
from cudamat.ops.optimizer import Decay, Method, Optimizer, Rule, State, Tensor
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.program import Program

BASE = Rule(learning_rate=0.1, final_momentum=0.9, l2_decay=0.01)
STANDARD = BASE._replace(standard_momentum=True, decay=Decay.COSINE, decay_timescale=5)
ADAM = BASE._replace(method=Method.ADAM, adam_beta1=0.75, adam_beta2=0.875, adam_epsilon=0.01)
RULES = [
    BASE._replace(initial_momentum=0.3, momentum_timescale=3),
    BASE._replace(nesterov=True),
    BASE._replace(method=Method.ADAGRAD, start_after=2),
    BASE._replace(method=Method.RMSPROP, rms_factor=0.8),
    BASE._replace(gradient_clip=0.3, start_after=2),
    BASE._replace(norm_limit=34.0),
    BASE._replace(norm_constraint=2.0),
    *(
        BASE._replace(decay=decay, decay_timescale=2, decay_factor=0.5, min_learning_rate=0.03)
        for decay in list(Decay)[1:]
    ),
    STANDARD,
    STANDARD._replace(nesterov=True, initial_momentum=0.3, momentum_timescale=3),
    STANDARD._replace(method=Method.RMSPROP, rms_factor=0.8),
    STANDARD._replace(warmup_steps=4, min_learning_rate=0.05),
    BASE._replace(decay=Decay.MILESTONES, milestones=(4, 1, 4), decay_factor=0.5),
    BASE._replace(decay=Decay.MILESTONES, milestones=(0,), decay_factor=0.5),
    ADAM,
    ADAM._replace(decouples_decay=True, l2_decay=0.5, gradient_clip=0.3, warmup_steps=3),
    ADAM._replace(start_after=2, nesterov=True, norm_limit=34.0),
]


def reference_learning_rate(rule, t):
    f, floor = t / max(rule.decay_timescale, 1), rule.min_learning_rate / rule.learning_rate
    share = {
        Decay.NONE: 1,
        Decay.INVERSE_T: 1 / (1 + f),
        Decay.EXPONENTIAL: np.exp(-f),
        Decay.LINEAR: np.interp(f, [0, 1], [1, floor]),
        Decay.EXPONENTIAL_STEP: rule.decay_factor ** int(f),
        Decay.COSINE: floor + (1 - floor) * np.cos(np.pi / 2 * min(f, 1)) ** 2,
        Decay.MILESTONES: rule.decay_factor ** sum(t >= milestone for milestone in rule.milestones),
    }[rule.decay]
    return rule.learning_rate * max(share, floor) * min((t + 1) / max(rule.warmup_steps, 1), 1)


def reference_step(rule, t, g, w, v, h):
    mu, rate = rule.final_momentum, reference_learning_rate(rule, t)
    if rule.momentum_timescale:
        mu = rule.initial_momentum + (mu - rule.initial_momentum) * (1 - np.exp(-t / rule.momentum_timescale))
    if rule.nesterov and not rule.standard_momentum and rule.method is not Method.ADAM:
        v, w = v * mu, w - v * mu
    if rule.method is Method.ADAGRAD:
        h = rule.adagrad_delta + np.hypot(h - rule.adagrad_delta, g)
        g = g * np.sqrt(t + 1) / h
    if t < rule.start_after:
        return w, v, h
    g, w = (g, w * (1 - rate * rule.l2_decay)) if rule.decouples_decay else (g + rule.l2_decay * w, w)
    g = np.clip(g, -(rule.gradient_clip or np.inf), rule.gradient_clip or np.inf)
    if rule.method is Method.RMSPROP:
        h = np.sqrt(rule.rms_factor * h**2 + (1 - rule.rms_factor) * g**2)
        g = g / h
    if rule.method is Method.ADAM:
        b1, b2, count = rule.adam_beta1, rule.adam_beta2, t + 1 - rule.start_after
        v, h = b1 * v + (1 - b1) * g, b2 * h + (1 - b2) * g**2
        w = w - rate * v / (1 - b1**count) / (np.sqrt(h / (1 - b2**count)) + rule.adam_epsilon)
    elif rule.standard_momentum:
        v = mu * v + g
        w = w - rate * (g + mu * v if rule.nesterov else v)
    else:
        v = (v if rule.nesterov else mu * v) + rate * g
        w = w - (rate * g if rule.nesterov else v)
    norms = np.linalg.norm(w, axis=1, keepdims=True)
    return w * (rule.norm_constraint or np.minimum(norms, rule.norm_limit or np.inf)) / norms, v, h


@each_type
def test_six_steps_of_every_rule_in_one_optimizer(engine, rng):
    shape = len(RULES), 5, 1100
    weights, velocities, histories = rng.standard_normal(shape), np.zeros(shape), np.ones(shape)
    histories[[rule.method is Method.ADAM for rule in RULES]] = 0
    flat = [engine.device.array(values.ravel(), FLOAT32) for values in (velocities, weights, velocities, histories)]
    state = State(*flat, None if engine.dtype is FLOAT32 else engine.device.zeros((weights.size,), engine.dtype))
    optimizer = Optimizer(state, [Tensor(i * 5 * 1100, 5, 1100, rule) for i, rule in enumerate(RULES)])
    step = Program(optimizer.begin_step() + optimizer.finish_step())
    for t in range(6):
        gradients = rng.standard_normal(shape)
        state.gradients.upload(gradients.ravel())
        step()
        for i, rule in enumerate(RULES):
            weights[i], velocities[i], histories[i] = reference_step(
                rule, t, gradients[i], weights[i], velocities[i], histories[i]
            )
    for buffer, expected in zip(state[1:], (weights, velocities, histories, weights), strict=True):
        if buffer:
            assert_matches(buffer, expected.ravel())
    assert optimizer.steps.download().tolist() == [6] * len(RULES)


def test_scaled_learning_rates_apply_from_the_next_step(device):
    state = State(*(device.array(np.full(4, value), FLOAT32) for value in (1, 0, 0)))
    optimizer = Optimizer(state, [Tensor(0, 1, 4, Rule(learning_rate=1.0))])
    step = Program(optimizer.begin_step() + optimizer.finish_step())
    step()
    optimizer.scale_learning_rates(0.25)
    step()
    assert state.weights.download() == pytest.approx([-1.25] * 4)


def one_step(device, rule, weights, gradients):
    zeros = np.zeros(len(weights))
    state = State(*(device.array(values, FLOAT32) for values in (gradients, weights, zeros, zeros)))
    optimizer = Optimizer(state, [Tensor(0, 1, len(weights), rule)])
    Program(optimizer.begin_step() + optimizer.finish_step())()
    return state.weights.download()


@pytest.mark.parametrize("size", [1e-30, 2e19, 1e30, 3e38])
def test_norms_of_values_whose_squares_are_beyond_float32(device, size):
    signs = np.resize([1.0, -1.0], 1600)
    values, zeros, plain = signs * size, 0 * signs, Rule(learning_rate=1.0)
    limited = min(size, 0.05)
    for rule, weights, gradients, expected in [
        (plain._replace(norm_constraint=2.0), values, zeros, 0.05),
        (plain._replace(norm_limit=2.0), values, zeros, limited),
        (plain._replace(norms=Norms(limit=2.0)), zeros, values, -limited),
        (plain._replace(norms=Norms(joint_limit=2.0)), zeros, values, -limited),
        (plain._replace(method=Method.RMSPROP, rms_factor=0.75), zeros, values, -2),
        (plain._replace(method=Method.ADAGRAD, adagrad_delta=0.0), zeros, values, -1),
    ]:
        found = one_step(device, rule, weights, gradients)
        np.testing.assert_allclose(found, expected * signs, rtol=1e-5, err_msg=str(rule))
