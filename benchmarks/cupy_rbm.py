"""The loop of examples/rbm/rbm.py in CuPy, operation for operation, in place and with cuBLAS's own scaling."""

import cupy
from cupy import cublas
from cupyx.scipy.special import expit


class CupyRbm:
    def __init__(self, visibles: int, hiddens: int, batch_size: int, rate: float, momentum: float) -> None:
        def zeros(*shape: int) -> cupy.ndarray:
            return cupy.zeros(shape, cupy.float32, "F")

        self.rate, self.momentum, self.generator = rate, momentum, cupy.random.default_rng(1)
        self.v, self.batch, self.errors = zeros(visibles, batch_size), zeros(visibles, batch_size), zeros(batch_size)
        self.h, self.noise = zeros(hiddens, batch_size), zeros(hiddens, batch_size)
        self.weights = 0.01 * self.generator.standard_normal((hiddens, visibles), cupy.float32).T
        self.v_bias, self.h_bias = zeros(visibles, 1), zeros(hiddens, 1)
        self.parameters = self.weights, self.v_bias, self.h_bias
        self.updates = [zeros(*parameter.shape) for parameter in self.parameters]

    def learn(self) -> None:
        self.updates[1] *= self.momentum
        self.updates[2] *= self.momentum
        self.observe(self.batch, 1, self.momentum)
        cupy.greater(self.h, self.generator.random(dtype=cupy.float32, out=self.noise), out=self.h)
        cublas.gemm("N", "N", self.weights, self.h, self.v)
        expit(cupy.add(self.v, self.v_bias, out=self.v), out=self.v)
        self.observe(self.v, -1, 1)
        for parameter, update in zip(self.parameters, self.updates, strict=True):
            parameter += self.rate / self.batch.shape[1] * update
        self.v -= self.batch
        self.errors += cupy.square(self.v, out=self.v).sum(0)

    def observe(self, v: cupy.ndarray, sign: int, keep: float) -> None:
        cublas.gemm("T", "N", self.weights, v, self.h)
        expit(cupy.add(self.h, self.h_bias, out=self.h), out=self.h)
        cublas.gemm("N", "T", v, self.h, self.updates[0], sign, keep)
        for update, units in zip(self.updates[1:], (v, self.h), strict=True):
            (cupy.add if sign > 0 else cupy.subtract)(update, units.sum(1, keepdims=True), out=update)

    def run_epoch(self, data: cupy.ndarray) -> float:
        (pixels, size), batches = self.batch.shape, data.shape[1] // self.batch.shape[1]
        self.errors.fill(0)
        for start in range(0, batches * size, size):
            cupy.copyto(self.batch, data[:, start : start + size])
            self.learn()
        return float(self.errors.sum()) / (batches * size * pixels)
