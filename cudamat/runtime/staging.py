"""Large transfers go in pieces through a pool of page-locked host buffers, which several threads fill or empty."""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from cudamat.runtime.cuda_context import CudaContext

PIECE_BYTES, MOST_STAGES = 2 << 20, 6
SMALLEST_STAGED = 16 << 20  # below this, the driver's own staging is as quick


class Stage(NamedTuple):
    address: int
    last_use: Any  # an event


class Staging:
    def __init__(self, gpu: CudaContext) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._stages: list[Stage] = []
        self._threads = ThreadPoolExecutor(MOST_STAGES, "cudamat-staging")

    @property
    def nbytes(self) -> int:
        return len(self._stages) * PIECE_BYTES

    def upload(self, address: int, array: np.ndarray) -> None:
        """The array has been read when this returns, though the copy may still be queued."""

        def move(stage: Stage, start: int, size: int) -> None:
            self._gpu.call("cuEventSynchronize", stage.last_use)
            ctypes.memmove(stage.address, array.ctypes.data + start, size)
            self._queue("cuMemcpyHtoDAsync", address + start, stage.address, size, stage)

        self._in_pieces(array.nbytes, move)

    def download(self, array: np.ndarray, address: int) -> None:
        def move(stage: Stage, start: int, size: int) -> None:
            self._queue("cuMemcpyDtoHAsync", stage.address, address + start, size, stage)
            self._gpu.call("cuEventSynchronize", stage.last_use)
            ctypes.memmove(array.ctypes.data + start, stage.address, size)

        self._in_pieces(array.nbytes, move)

    def release(self) -> None:
        with self._lock:
            while self._stages:
                stage = self._stages.pop()
                self._gpu.call("cuEventDestroy", stage.last_use)
                self._gpu.free("cuMemFreeHost", stage.address)

    def _in_pieces(self, nbytes: int, move: Callable[[Stage, int, int], None]) -> None:
        starts = range(0, nbytes, PIECE_BYTES)

        def move_share(number: int) -> None:
            for start in starts[number::MOST_STAGES]:
                move(self._stages[number], start, min(PIECE_BYTES, nbytes - start))

        with self._lock:
            while len(self._stages) < min(len(starts), MOST_STAGES):
                self._stages.append(Stage(int(self._gpu.call("cuMemAllocHost", PIECE_BYTES)), self._gpu.new_event()))
            self._side_by_side([functools.partial(move_share, number) for number in range(len(self._stages))])

    def _side_by_side(self, jobs: list[Callable[[], None]]) -> None:
        started: list[Future] = []
        try:
            for job in jobs:
                try:
                    started.append(self._threads.submit(job))
                except RuntimeError:  # Python is exiting, and starts no more threads
                    job()
            for future in started:
                future.result()
        finally:
            wait(started)

    def _queue(self, copy: str, to: int, source: int, size: int, stage: Stage) -> None:
        self._gpu.call(copy, to, source, size, self._gpu.stream)
        self._gpu.call("cuEventRecord", stage.last_use, self._gpu.stream)
