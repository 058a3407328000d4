"""Runs the code that another GPU model would get on the GPU at hand, for testing. CUDAMAT_EMULATE names the model."""

import ctypes
import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from cudamat.runtime import cache, compiler
from cudamat.runtime.chips import KNOWN_CHIPS
from cudamat.runtime.errors import CompileError, DeviceError
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.kernel import Kernel
from cudamat.runtime.processes import available_cores

LOG_BYTES = 1 << 14


class EmulatedGpu(CudaGpu):
    """Plans as a known chip with this GPU's number of multiprocessors, and runs the PTX that NVRTC emits for that chip.

    The instructions and the tiles are the other chip's. The machine code, the speed and NVIDIA's libraries are not.
    """

    is_emulated = True

    def __init__(self, index: int, architecture: str) -> None:
        if architecture not in KNOWN_CHIPS:
            raise DeviceError(f"CUDAMAT_EMULATE is '{architecture}'; use one of {', '.join(KNOWN_CHIPS)}.")
        super().__init__(index)
        self.real_chip, chip = self.chip, KNOWN_CHIPS[architecture]
        if chip.shared_bytes > self.real_chip.shared_bytes or not set(chip.tiers) <= set(self.real_chip.tiers):
            raise DeviceError(f"{self.real_chip.name} cannot run the kernels of {chip.name}; unset CUDAMAT_EMULATE.")
        name = f"{chip.name} emulated on {self.real_chip.name}"
        self.plan_as(chip._replace(name=name, multiprocessors=self.real_chip.multiprocessors))
        self._driver_version = self.call("cuDriverGetVersion")

    def compile(self, kernels: Iterable[Kernel]) -> dict[Kernel, bytes]:
        sources = compiler.compile_all(kernels, self.chip.architecture.replace("sm_", "compute_"))
        with ThreadPoolExecutor(available_cores()) as threads:
            return dict(zip(sources, threads.map(self._cubin, sources, sources.values()), strict=True))

    def _cubin(self, kernel: Kernel, ptx: bytes) -> bytes:
        if kernel.shared_bytes > self.chip.shared_bytes:
            raise DeviceError(
                f"{kernel.name} needs {kernel.shared_bytes:,} bytes of shared memory, "
                f"and {self.chip.name} has {self.chip.shared_bytes:,}."
            )
        ptx = retarget(ptx, self.real_chip.capability, self._driver_version)
        key = hashlib.sha256(ptx + repr((self.real_chip.architecture, self._driver_version)).encode()).hexdigest()
        if not (cubin := cache.read(key)):
            cache.write(key, cubin := self._assemble(kernel, ptx))
        return cubin

    def _assemble(self, kernel: Kernel, ptx: bytes) -> bytes:
        """Assembles PTX with the driver's linker, which unlike `cuModuleLoadData` returns the cubin."""
        cu, log = self._driver.cu, bytearray(LOG_BYTES)
        options = [cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        linker = self.call("cuLinkCreate", len(options), options, [log, len(log)])
        try:
            kind = cu.CUjitInputType.CU_JIT_INPUT_PTX
            self.call("cuLinkAddData", linker, kind, ptx, len(ptx), kernel.name.encode(), 0, None, None)
            address, nbytes = self.call("cuLinkComplete", linker)
            return ctypes.string_at(int(address), nbytes)
        except DeviceError as error:
            text = log.rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"Cannot compile {kernel.name}.cu for {self.chip.name}: {error}\n{text}") from None
        finally:
            self.call("cuLinkDestroy", linker)


def retarget(ptx: bytes, capability: int, driver_version: int) -> bytes:
    """Returns PTX whose header asks for no newer a GPU and driver than these.

    An older target stays, so that the assembler rejects the instructions that it lacks.
    """
    ptx = re.sub(rb"(?m)^\.version .*", b".version %d.0" % (driver_version // 1000 - 4), ptx, count=1)  # CUDA 12: 8.0
    return re.sub(rb"(?m)^\.target sm_(\d+)", lambda m: b".target sm_%d" % min(int(m[1]), capability), ptx, count=1)
