import numpy as np
import pytest
from engines import assert_matches, each_type

from cudamat.ops.optimizer import Decay, Method, Optimizer, Rule, State, Tensor
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.program import Program

BASE = Rule(rate=0.1, final_momentum=0.9, l2_decay=0.01)
RULES = [
    BASE._replace(initial_momentum=0.3, momentum_timescale=3),
    BASE._replace(nesterov=True),
    BASE._replace(method=Method.ADAGRAD, start_after=2),
    BASE._replace(method=Method.RMSPROP, rms_factor=0.8),
    BASE._replace(gradient_clip=0.3, start_after=2),
    BASE._replace(norm_limit=34.0),
    BASE._replace(norm_constraint=2.0),
    *(BASE._replace(decay=decay, decay_timescale=2, decay_factor=0.5, minimum_rate=0.03) for decay in list(Decay)[1:]),
]


def reference_step(rule, t, g, w, v, h):
    mu, f = rule.final_momentum, t / max(rule.decay_timescale, 1)
    if rule.momentum_timescale:
        mu = rule.initial_momentum + (mu - rule.initial_momentum) * (1 - np.exp(-t / rule.momentum_timescale))
    linear = max(1 - f, 0) + rule.minimum_rate / rule.rate * min(f, 1)
    rate = max(
        rule.rate * [1, 1 / (1 + f), np.exp(-f), linear, rule.decay_factor ** int(f)][rule.decay], rule.minimum_rate
    )
    if rule.nesterov:
        v, w = v * mu, w - v * mu
    if rule.method is Method.ADAGRAD:
        h = rule.adagrad_delta + np.hypot(h - rule.adagrad_delta, g)
        g = g * np.sqrt(t + 1) / h
    if t < rule.start_after:
        return w, v, h
    g = np.clip(g + rule.l2_decay * w, -(rule.gradient_clip or np.inf), rule.gradient_clip or np.inf)
    if rule.method is Method.RMSPROP:
        h = np.sqrt(rule.rms_factor * h**2 + (1 - rule.rms_factor) * g**2)
        g = g / h
    v = (v if rule.nesterov else mu * v) + rate * g
    w = w - (rate * g if rule.nesterov else v)
    norms = np.linalg.norm(w, axis=1, keepdims=True)
    return w * (rule.norm_constraint or np.minimum(norms, rule.norm_limit or np.inf)) / norms, v, h


@each_type
def test_six_steps_of_every_rule_in_one_optimizer(engine, rng):
    shape = len(RULES), 5, 1100
    weights, velocities, histories = rng.standard_normal(shape), np.zeros(shape), np.ones(shape)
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


def test_scaled_rates_apply_from_the_next_step(device):
    state = State(*(device.array(np.full(4, value), FLOAT32) for value in (1, 0, 0)))
    optimizer = Optimizer(state, [Tensor(0, 1, 4, Rule(rate=1.0))])
    step = Program(optimizer.begin_step() + optimizer.finish_step())
    step()
    optimizer.scale_rates(0.25)
    step()
    assert state.weights.download() == pytest.approx([-1.25] * 4)
