"""The optimizers in float64, for one tensor in the layout of files."""

import numpy as np

from convnet.formats.pbtxt.schema import enum_name


class Optimizer:
    def __init__(self, config, value):
        self.config, self.kind = config, enum_name(config, "optimizer_type")
        self.w, self.v, self.t = value, np.zeros_like(value), 0
        self.h = np.full_like(value, {"ADAGRAD_SGD": config.adagrad_delta, "ADAM": 0}.get(self.kind, 1))
        self.pairs, self.passed_over, self.previous = [], 0, None

    def rate(self):
        config = self.config
        if config.epsilon_decay_timescale <= 0:
            return config.epsilon
        f = self.t / config.epsilon_decay_timescale
        factor = {"INVERSE_T": 1 / (1 + f), "EXPONENTIAL": np.exp(-f)}[enum_name(config, "epsilon_decay")]
        return max(config.epsilon * factor, config.minimum_epsilon)

    def momentum(self):
        config, timescale = self.config, self.config.momentum_transition_timescale
        gap = np.exp(-self.t / timescale) if timescale > 0 else 0
        return config.final_momentum - (config.final_momentum - config.initial_momentum) * gap

    def look_ahead(self):
        if self.config.nesterov_momentum and self.kind != "LBFGS":
            self.v *= self.momentum()
            self.w -= self.v

    def step(self, g):
        config = self.config
        if self.kind == "ADAGRAD_SGD":
            self.h = config.adagrad_delta + np.sqrt((self.h - config.adagrad_delta) ** 2 + g**2)
            g = g * np.sqrt(self.t + 1) / self.h
        if self.t >= config.start_optimization_after:
            g = g + config.l2_decay * self.w
            self.w -= self.rate() * self._quasi_newton(g) if self.kind == "LBFGS" else self._move(g)
            lengths = np.linalg.norm(self.w, axis=0)
            if config.weight_norm_constraint > 0:
                self.w *= config.weight_norm_constraint / lengths
            elif config.weight_norm_limit > 0:
                self.w *= np.minimum(config.weight_norm_limit / lengths, 1)
        self.t += 1

    def _move(self, g):
        config = self.config
        if config.shared_prior and self.kind != "RMSPROP_SGD":
            groups = np.loadtxt(config.shared_prior_file)
            same, l2 = groups[:, None] == groups, config.l2_decay
            prior = l2 * (np.eye(len(groups)) - same / (same.sum(1) + config.shared_prior_cost / l2))
            g = g + (self.w @ prior if len(groups) == self.w.shape[1] else prior @ self.w)
        if config.gradient_clip > 0:
            g = np.clip(g, -config.gradient_clip, config.gradient_clip)
        if self.kind == "ADAM":
            first, second = config.adam_beta1, config.adam_beta2
            self.v, self.h = first * self.v + (1 - first) * g, second * self.h + (1 - second) * g**2
            mean, square = self.v / (1 - first ** (self.t + 1)), self.h / (1 - second ** (self.t + 1))
            return self.rate() * mean / (np.sqrt(square) + config.adam_epsilon)
        if self.kind == "RMSPROP_SGD":
            self.h = np.sqrt(config.rms_prop_factor * self.h**2 + (1 - config.rms_prop_factor) * g**2)
            g = g / self.h
        self.v = self.v * (1 if config.nesterov_momentum else self.momentum()) + self.rate() * g
        return self.rate() * g if config.nesterov_momentum else self.v

    def _quasi_newton(self, g):
        """By the update of the whole inverse Hessian, to which the two loops are a short cut."""
        now = self.w.flatten(), g.ravel()
        if self.previous:
            s, y = (new - old for new, old in zip(now, self.previous, strict=True))
            self.passed_over += s @ y <= 0
            self.pairs = [*self.pairs, (s, y)][-self.config.lbfgs_memory :] if s @ y > 0 else self.pairs
        self.previous, unit = now, np.eye(g.size)
        inverse = unit * next((s @ y / (y @ y) for s, y in reversed(self.pairs)), 1)
        for s, y in self.pairs:
            across = unit - np.outer(s, y) / (s @ y)
            inverse = across @ inverse @ across.T + np.outer(s, s) / (s @ y)
        return (inverse @ g.ravel()).reshape(g.shape)
