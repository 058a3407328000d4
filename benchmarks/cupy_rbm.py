"""Runs the loop of examples/rbm/rbm.py in CuPy, in place wherever that saves a call. A sample is a row."""

import cupy
from cupyx.scipy.special import expit


class CupyRbm:
    def __init__(self, visibles: int, hiddens: int, batch_size: int, learning_rate: float, momentum: float) -> None:
        def zeros(*shape: int) -> cupy.ndarray:
            return cupy.zeros(shape, cupy.float32)

        self.learning_rate, self.momentum, self.generator = learning_rate, momentum, cupy.random.default_rng(1)
        self.v, self.errors = zeros(batch_size, visibles), zeros(batch_size)
        self.h = zeros(batch_size, hiddens)
        self.weights = 0.01 * self.generator.standard_normal((hiddens, visibles), cupy.float32)
        self.v_bias, self.h_bias = zeros(visibles), zeros(hiddens)
        self.parameters = self.weights, self.v_bias, self.h_bias
        self.updates = [zeros(*parameter.shape) for parameter in self.parameters]

    def learn(self, batch: cupy.ndarray) -> None:
        for update, statistic in zip(self.updates, self.observe(batch), strict=True):
            update *= self.momentum
            update += statistic
        cupy.greater(self.h, self.generator.random(self.h.shape, cupy.float32), out=self.h)
        cupy.dot(self.h, self.weights, out=self.v)
        expit(cupy.add(self.v, self.v_bias, out=self.v), out=self.v)
        for parameter, update, statistic in zip(self.parameters, self.updates, self.observe(self.v), strict=True):
            update -= statistic
            parameter += self.learning_rate / len(batch) * update
        self.v -= batch
        self.errors += cupy.square(self.v, out=self.v).sum(1)

    def observe(self, v: cupy.ndarray) -> list[cupy.ndarray]:
        cupy.dot(v, self.weights.T, out=self.h)
        expit(cupy.add(self.h, self.h_bias, out=self.h), out=self.h)
        return [cupy.dot(self.h.T, v), v.sum(0), self.h.sum(0)]

    def run_epoch(self, data: cupy.ndarray) -> float:
        (size, pixels), batches = self.v.shape, len(data) // len(self.v)
        self.errors.fill(0)
        for start in range(0, batches * size, size):
            self.learn(data[start : start + size])
        return float(self.errors.sum()) / (batches * size * pixels)
