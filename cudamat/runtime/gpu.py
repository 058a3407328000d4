"""Provides GPUs as devices: real ones, and described ones, for which networks can be compiled but not run."""

import itertools
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cudamat.runtime import compiler
from cudamat.runtime.chips import KNOWN_CHIPS, OLDEST_CAPABILITY, Chip, Tier
from cudamat.runtime.errors import DeviceError, DriverOutOfMemoryError, OldGpuError
from cudamat.runtime.function import Context, Function
from cudamat.runtime.host import Cpu
from cudamat.runtime.kernel import Kernel
from cudamat.runtime.memory import Device
from cudamat.runtime.staging import MIN_STAGED_BYTES, Staging


class Gpu(Device):
    """Holds the properties that ops use to pick a kernel."""

    is_emulated = False

    def __init__(self, chip: Chip) -> None:
        super().__init__(True, sys.maxsize)
        self.plan_as(chip)

    def plan_as(self, chip: Chip) -> None:
        self.chip = chip
        self.forced_tier: Tier | None = None
        if name := os.environ.get("CUDAMAT_TIER", "").strip().lower():
            tiers = {tier.value: tier for tier in chip.tiers}
            if name not in tiers:
                raise DeviceError(f"CUDAMAT_TIER is '{name}', but {chip.name} runs only: {', '.join(tiers)}.")
            self.forced_tier = tiers[name]

    @property
    def allowed_tiers(self) -> list[Tier]:
        """Returns the tiers that ops may use, fastest first, and none faster than the forced one."""
        return self.chip.tiers[self.chip.tiers.index(self.forced_tier) :] if self.forced_tier else self.chip.tiers

    def compile(self, kernels: Iterable[Kernel]) -> dict[Kernel, bytes]:
        return compiler.compile_all(kernels, self.chip.architecture)


class DescribedGpu(Gpu):
    """Stands in for an absent GPU, for planning and compiling. Its memory has addresses but no contents."""

    def __init__(self, architecture: str) -> None:
        super().__init__(KNOWN_CHIPS[architecture])
        self._addresses = itertools.count(1 << 40, 1 << 40)

    def __str__(self) -> str:
        return f"a described {self.chip.name}"

    def reserve(self, nbytes: int) -> int:
        return next(self._addresses)

    def release(self, address: int) -> None:
        pass

    def free_bytes(self) -> int:
        return 1 << 40

    def clear(self, address: int, nbytes: int) -> None:
        pass

    def copy_in(self, address: int, array: np.ndarray) -> None:
        pass

    def copy_out(self, array: np.ndarray, address: int) -> None:
        raise DeviceError(f"Nothing can be read from {self}.")

    def copy_within(self, to: int, source: int, nbytes: int) -> None:
        pass

    def synchronize(self) -> None:
        pass


class CudaGpu(Gpu):
    """Holds a GPU's primary context, and the one stream that orders all our work on it.

    That stream synchronizes with the default stream, which other libraries use unless told otherwise. Each call
    leaves the thread's current context, and so its current device, as it found them.
    """

    def __init__(self, index: int) -> None:
        from cudamat.runtime import driver
        from cudamat.runtime.textures import Textures

        self.index, self._driver = index, driver
        handle = driver.call("cuDeviceGet", index)

        def attribute(name: str) -> int:
            key = getattr(driver.cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return driver.call("cuDeviceGetAttribute", key, handle)

        chip = Chip(
            driver.call("cuDeviceGetName", 128, handle).split(b"\0")[0].decode(),
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        if chip.capability < OLDEST_CAPABILITY:
            raise OldGpuError(f"{chip.name} has compute capability {chip.capability / 10}; 7.5 or later is needed.")
        if not compiler.supports(chip.capability):
            major, minor = compiler.version()
            raise DeviceError(
                f"{chip.name} has compute capability {chip.capability / 10}, which NVRTC {major}.{minor} does not "
                f"know: upgrade the package nvidia-cuda-nvrtc{'-cu12' * (major == 12)}."
            )
        super().__init__(chip)
        context = driver.call("cuDevicePrimaryCtxRetain", handle)
        self.context = Context(int(context), driver.entry_point, driver.fail)
        self.stream = int(self.call("cuStreamCreate", driver.cu.CUstream_flags.CU_STREAM_DEFAULT))
        self._is_integrated = bool(attribute("INTEGRATED"))
        self._functions: dict[Kernel, Function] = {}
        self._total_bytes = driver.call("cuDeviceTotalMem", handle)
        self.staging = Staging(self)
        texels = self.call("cuDeviceGetTexture1DLinearMaxWidth", driver.cu.CUarray_format.CU_AD_FORMAT_FLOAT, 1, handle)
        self.textures = Textures(self, 4 * min(texels, 2**31 - 1), attribute("TEXTURE_ALIGNMENT"))
        # A call that synchronizes the whole device would break a stream capture.
        self.capture_lock = threading.RLock()

    def __str__(self) -> str:
        return f"cuda:{self.index} ({self.chip.name})"

    @property
    def bus_id(self) -> bytes:
        """Returns the PCI bus id, which identifies the GPU however a process numbers its devices."""
        return self.call("cuDeviceGetPCIBusId", 32, self.call("cuDeviceGet", self.index)).split(b"\0")[0]

    def call(self, function: str, *arguments: Any) -> Any:
        """Makes a checked driver call in this GPU's context, after launching any deferred work."""
        self.flush()
        with self.context:
            try:
                return self._driver.call(function, *arguments)
            except DriverOutOfMemoryError:
                if not self.pool.cached:
                    raise
            self.pool.release()
            return self._driver.call(function, *arguments)

    def reserve(self, nbytes: int) -> int:
        if nbytes > self._total_bytes:
            return 0
        with self.context:
            status, address = self._driver.cu.cuMemAlloc(nbytes)
        if status == self._driver.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return 0
        if status:
            self._driver.fail(status, "cuMemAlloc")
        return int(address)

    def release(self, address: int) -> None:
        self.textures.forget(address)
        self.free("cuMemFree", address)

    def free(self, function: str, address: int) -> None:
        with self.capture_lock:
            self.synchronize_all_streams()
            self.call(function, address)

    def free_bytes(self) -> int:
        free = self.call("cuMemGetInfo")[0]
        # An integrated GPU shares the host's memory, and its driver counts the page cache as used.
        return min(max(free, Cpu().free_bytes()), self._total_bytes) if self._is_integrated else free

    def clear(self, address: int, nbytes: int) -> None:
        self.call("cuMemsetD8Async", address, 0, nbytes, self.stream)

    def copy_in(self, address: int, array: np.ndarray) -> None:
        if array.nbytes >= MIN_STAGED_BYTES:
            self.staging.upload(address, array)
        else:  # The driver has read pageable memory by the time this returns, even if the copy is still queued.
            self.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)

    def copy_out(self, array: np.ndarray, address: int) -> None:
        if array.nbytes >= MIN_STAGED_BYTES:
            self.staging.download(array, address)
        else:
            self.call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)
            self.synchronize()

    def copy_within(self, to: int, source: int, nbytes: int) -> None:
        self.call("cuMemcpyDtoDAsync", to, source, nbytes, self.stream)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def synchronize_all_streams(self) -> None:
        with self.capture_lock:
            self.call("cuCtxSynchronize")

    def new_event(self) -> Any:
        return self.call("cuEventCreate", self._driver.cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def order(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for what is queued on the stream `earlier`."""
        event = self.new_event()
        try:
            self.call("cuEventRecord", event, earlier)
            self.call("cuStreamWaitEvent", later, event, 0)
        finally:
            self.call("cuEventDestroy", event)

    def index_of_owner(self, address: int) -> int:
        """Returns the index of the GPU that an address is on."""
        ordinal = self._driver.cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self.call("cuPointerGetAttribute", ordinal, address))

    def time_launches(self, launches: Sequence[Any]) -> float:
        from cudamat.runtime.graphs import time_launches

        return time_launches(self, launches)

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Compiles in parallel, and loads, the kernels that are not loaded yet."""
        shared_limit = self._driver.cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for kernel, cubin in self.compile(k for k in kernels if k not in self._functions).items():
            handle = self.call("cuModuleGetFunction", self.call("cuModuleLoadData", cubin), kernel.name.encode())
            if kernel.shared_bytes:
                self.call("cuFuncSetAttribute", handle, shared_limit, kernel.shared_bytes)
            self._functions.setdefault(kernel, Function(self.context, int(handle)))

    def function(self, kernel: Kernel) -> Function:
        if kernel not in self._functions:
            self.load([kernel])
        return self._functions[kernel]
