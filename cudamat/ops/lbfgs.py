"""LBFGS's two-loop recursion, for one tensor. It is right, but not tuned: one block or one thread does it all."""

from cudamat.cpu import loops
from cudamat.runtime.dtypes import FLOAT32, INT32
from cudamat.runtime.kernel import specialise
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer, Device

THREADS = 512


class Lbfgs:
    """`memory` has a row for the last weights, one for the last gradient, and then `capacity` each for s and for y.

    `ring` has the oldest pair's place among those, and the points met so far, which is one more than the pairs.
    """

    def __init__(self, device: Device, length: int, capacity: int) -> None:
        self.capacity = capacity
        self.memory, self.ring = device.zeros((2 + 2 * capacity, length), FLOAT32), device.zeros((2,), INT32)

    def find_direction(self, gradient: Buffer, weights: Buffer, rule: Buffer, pace: Buffer) -> list[Launch]:
        """Replaces `gradient`. A pair that shows no positive curvature is passed over."""
        fields = self.memory.shape[1], self.capacity, self.memory, gradient, weights, self.ring
        writes = self.memory, gradient, self.ring
        if not gradient.device.is_gpu:
            return [HostLaunch(loops.lbfgs_direction, (fields, rule, pace), writes)]
        kernel = specialise("lbfgs_direction", THREADS=THREADS, CAPACITY=self.capacity)
        return [KernelLaunch(kernel, 1, THREADS, (fields, rule, pace), writes)]
