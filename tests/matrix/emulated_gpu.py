"""Emulates a GPU for elementwise ops: it defers them as a real one does, and runs the same kernels on the host."""

import ctypes
import re
import subprocess
from pathlib import Path

from cudamat.cpu import loops
from cudamat.ops.elementwise_batch import KERNELS
from cudamat.runtime.compiler import KERNEL_FOLDER
from cudamat.runtime.function import Context, Function
from cudamat.runtime.gpu import DescribedGpu
from cudamat.runtime.host import Cpu


class EmulatedGpu(DescribedGpu):
    def __init__(self, folder):
        super().__init__("sm_75")
        source, built = Path(__file__).with_suffix(".cpp"), folder / "emulated_gpu.so"
        flags = "-std=c++17 -O1 -fPIC -shared -fno-strict-aliasing -ffp-contract=off -w"
        subprocess.run(["c++", *flags.split(), "-I", KERNEL_FOLDER, source, "-o", built], check=True)
        self._library, self._host = ctypes.CDLL(built), Cpu()
        self._context = Context(0, self._entry_point, self._fail)
        for name in ("release", "clear", "copy_in", "copy_out", "synchronize", "synchronize_all_streams"):
            setattr(self, name, self._after_flush(getattr(self._host, name)))
        self.reserve = self._host.reserve

    def function(self, kernel):
        """Returns the kernel of a batch or a chain, or else the CPU's loop."""
        if kernel in KERNELS:
            return Function(self._context, KERNELS.index(kernel))
        if kernel.name == "routine":
            return loops.RoutineLoop(re.search(r"routines::(\w+)", kernel.source)[1])
        assert kernel.name == "elementwise", f"{kernel.name} needs a real GPU"
        return loops.ElementwiseLoop(*map(int, re.findall(r"(?:FORMULA|SPREAD) = (\d+)", kernel.source)))

    def _after_flush(self, method):
        def call(*arguments):
            self.flush()
            return method(*arguments)

        return call

    def _entry_point(self, name):
        return ctypes.cast(self._library["launch" if name == "cuLaunchKernel" else "succeed"], ctypes.c_void_p).value

    def _fail(self, status, call):
        raise AssertionError(f"{call} failed with status {status}")
