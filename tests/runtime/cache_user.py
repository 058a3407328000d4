"""Compiles kernels and autotunes a choice through the cache in `./cache`, and prints what it had to do.

Arguments: the user to become (or -1), which candidate is to seem fastest, and the variants of the kernel to compile.
It prints "ready", and starts when its input ends.
"""

import hashlib
import json
import os
import sys

from cudamat.ops.epilogue import pointwise
from cudamat.runtime import compiler, tuning
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.gpu import DescribedGpu
from cudamat.runtime.kernel import specialize

CANDIDATES = 3


class TimedGpu(DescribedGpu):
    """Mocks timing for candidates of which the n-th has n + 1 launches."""

    def __init__(self, fastest):
        super().__init__("sm_80")
        self.fastest, self.timings = fastest, 0

    def load(self, kernels):
        pass

    def time_launches(self, launches):
        self.timings += 1
        return 1 if len(launches) == self.fastest + 1 else 2


def main(user, fastest, *variants):
    kernels = [specialize("copy_block", WAY=0, VARIANT=variant) for variant in variants]
    # This loads everything now, since another user may not be able to read this Python.
    compiler.build(kernels[0], "sm_80")
    builds, build = [], compiler.build
    compiler.build = lambda *arguments: builds.append(arguments) or build(*arguments)
    tuning.CudaGpu, gpu = TimedGpu, TimedGpu(fastest)
    x, y = (gpu.empty((1, 1, 1, 8), FLOAT32) for _ in range(2))

    def candidate(number):
        return pointwise(x, y) * (number + 1)

    os.umask(0o077)
    if user >= 0:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    print("ready", flush=True)
    sys.stdin.read()
    choice = len(tuning.tuned(gpu, lambda: candidate(tuning.choose((gpu.chip, "copying"), CANDIDATES, candidate)))) - 1
    code = hashlib.sha256(b"".join(map(gpu.compile(kernels).get, kernels))).hexdigest()
    print(json.dumps({"builds": len(builds), "timings": gpu.timings, "choice": choice, "code": code}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
