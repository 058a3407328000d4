"""Large transfers go in pieces through a pool of page-locked host buffers, so that copying overlaps the bus."""

import ctypes
import threading
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from cudamat.runtime.gpu import CudaGpu

PIECE_BYTES, BUFFER_COUNT = 2 << 20, 4
SMALLEST_STAGED = 1 << 20  # below this, the driver's own staging is as quick


class Stage(NamedTuple):
    address: int
    last_use: Any  # an event


class Staging:
    def __init__(self, gpu: "CudaGpu") -> None:
        self._gpu, self._lock = gpu, threading.RLock()
        self._stages: deque[Stage] = deque()

    @property
    def nbytes(self) -> int:
        return len(self._stages) * PIECE_BYTES

    def upload(self, device: int, host: int, nbytes: int) -> None:
        """The host's bytes have been read when this returns, though the copy may still be queued."""
        with self._lock:
            for start in range(0, nbytes, PIECE_BYTES):
                stage, size = self._next(), min(PIECE_BYTES, nbytes - start)
                self._gpu.call("cuEventSynchronize", stage.last_use)
                ctypes.memmove(stage.address, host + start, size)
                self._queue("cuMemcpyHtoDAsync", device + start, stage.address, size, stage)

    def download(self, host: int, device: int, nbytes: int) -> None:
        arriving: deque[tuple[Stage, int, int]] = deque()
        with self._lock:
            for start in range(0, nbytes, PIECE_BYTES):
                stage, size = self._next(), min(PIECE_BYTES, nbytes - start)
                self._queue("cuMemcpyDtoHAsync", stage.address, device + start, size, stage)
                arriving.append((stage, host + start, size))
                while len(arriving) == BUFFER_COUNT or (arriving and start + size == nbytes):
                    oldest, destination, length = arriving.popleft()
                    self._gpu.call("cuEventSynchronize", oldest.last_use)
                    ctypes.memmove(destination, oldest.address, length)

    def release(self) -> None:
        with self._lock:
            while self._stages:
                stage = self._stages.pop()
                self._gpu.call("cuEventDestroy", stage.last_use)
                self._gpu.free("cuMemFreeHost", stage.address)

    def _next(self) -> Stage:
        """A new buffer until there are enough, and then the one that was used longest ago."""
        if len(self._stages) < BUFFER_COUNT:
            self._stages.append(Stage(int(self._gpu.call("cuMemAllocHost", PIECE_BYTES)), self._gpu.new_event()))
        else:
            self._stages.rotate(-1)
        return self._stages[-1]

    def _queue(self, copy: str, to: int, source: int, size: int, stage: Stage) -> None:
        self._gpu.call(copy, to, source, size, self._gpu.stream)
        self._gpu.call("cuEventRecord", stage.last_use, self._gpu.stream)
