"""Implements L-BFGS's two-loop recursion for one tensor. It is not tuned: one block or one thread does it all."""

from cudamat.cpu import loops
from cudamat.runtime.dtypes import FLOAT32, INT32
from cudamat.runtime.kernel import specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer, Device

THREADS = 512


class Lbfgs:
    """Holds the L-BFGS history of one tensor.

    `memory` has a row for the last weights, a row for the last gradient, and then `capacity` rows each for s and y.
    `ring` has the index of the oldest pair, and the number of points seen, which is one more than the number of pairs.
    """

    def __init__(self, device: Device, length: int, capacity: int) -> None:
        self.capacity = capacity
        self.memory, self.ring = device.zeros((2 + 2 * capacity, length), FLOAT32), device.zeros((2,), INT32)

    def find_direction(self, gradient: Buffer, weights: Buffer, rule: Buffer, step_values: Buffer) -> list[Launch]:
        """Replaces `gradient` with the search direction. A pair without positive curvature is skipped."""
        fields = self.memory.shape[1], self.capacity, self.memory, gradient, weights, self.ring
        writes = self.memory, gradient, self.ring
        if not gradient.device.is_gpu:
            return [HostLaunch(loops.lbfgs_direction, (fields, rule, step_values), writes)]
        kernel = specialize("lbfgs_direction", THREADS=THREADS, CAPACITY=self.capacity)
        return [KernelLaunch(kernel, 1, THREADS, (fields, rule, step_values), writes)]
