"""Copies large transfers in chunks through pinned host buffers, which several threads fill or empty."""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from cudamat.runtime.cuda_context import CudaContext

CHUNK_BYTES, MAX_STAGES = 2 << 20, 6
MIN_STAGED_BYTES = 16 << 20  # Below this size, the driver's own staging is as fast.


class Stage(NamedTuple):
    address: int
    last_use: Any  # A CUDA event.


class Staging:
    def __init__(self, gpu: CudaContext) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._stages: list[Stage] = []
        self._threads = ThreadPoolExecutor(MAX_STAGES, "cudamat-staging")

    @property
    def nbytes(self) -> int:
        return len(self._stages) * CHUNK_BYTES

    def upload(self, address: int, array: np.ndarray) -> None:
        """Uploads an array. It has been read when this returns, though the copy may still be queued."""

        def copy_chunk(stage: Stage, start: int, size: int) -> None:
            self._gpu.call("cuEventSynchronize", stage.last_use)
            ctypes.memmove(stage.address, array.ctypes.data + start, size)
            self._queue("cuMemcpyHtoDAsync", address + start, stage.address, size, stage)

        self._copy_in_chunks(array.nbytes, copy_chunk)

    def download(self, array: np.ndarray, address: int) -> None:
        def copy_chunk(stage: Stage, start: int, size: int) -> None:
            self._queue("cuMemcpyDtoHAsync", stage.address, address + start, size, stage)
            self._gpu.call("cuEventSynchronize", stage.last_use)
            ctypes.memmove(array.ctypes.data + start, stage.address, size)

        self._copy_in_chunks(array.nbytes, copy_chunk)

    def release(self) -> None:
        with self._lock:
            while self._stages:
                stage = self._stages.pop()
                self._gpu.call("cuEventDestroy", stage.last_use)
                self._gpu.free("cuMemFreeHost", stage.address)

    def _copy_in_chunks(self, nbytes: int, copy_chunk: Callable[[Stage, int, int], None]) -> None:
        starts = range(0, nbytes, CHUNK_BYTES)

        def copy_through_stage(number: int) -> None:
            for start in starts[number::MAX_STAGES]:
                copy_chunk(self._stages[number], start, min(CHUNK_BYTES, nbytes - start))

        # In a forked child, which would wait forever for threads that it lacks, the context raises first.
        with self._gpu.context, self._lock:
            while len(self._stages) < min(len(starts), MAX_STAGES):
                self._stages.append(Stage(int(self._gpu.call("cuMemAllocHost", CHUNK_BYTES)), self._gpu.new_event()))
            self._run_concurrently(
                [functools.partial(copy_through_stage, number) for number in range(len(self._stages))]
            )

    def _run_concurrently(self, jobs: list[Callable[[], None]]) -> None:
        started: list[Future] = []
        try:
            for job in jobs:
                try:
                    started.append(self._threads.submit(job))
                except RuntimeError:  # Python is exiting, and starts no more threads.
                    job()
            for future in started:
                future.result()
        finally:
            wait(started)

    def _queue(self, copy: str, to: int, source: int, size: int, stage: Stage) -> None:
        self._gpu.call(copy, to, source, size, self._gpu.stream)
        self._gpu.call("cuEventRecord", stage.last_use, self._gpu.stream)
