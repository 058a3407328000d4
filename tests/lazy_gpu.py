"""Mocks the driver's streams and events with the laziest schedule that CUDA allows: nothing runs until it is awaited.

So a result that is read too early, or memory that is reused too early, gives wrong bytes here.
"""

import ctypes
import itertools
import threading
from collections import defaultdict, deque

from cudnn_stand_in import OWN_STREAM
from simulated_gpu import SimulatedGpu

from cudamat.runtime.gpu import CudaGpu


class LazyGpu(SimulatedGpu):
    """Runs copies on host memory. `enqueue` adds any other work to a stream."""

    copy_within, synchronize, clear = CudaGpu.copy_within, CudaGpu.synchronize, CudaGpu.clear

    def __init__(self):
        super().__init__("sm_90a", None)
        self._queues, self._handles, self._lock = defaultdict(deque), itertools.count(OWN_STREAM + 1), threading.RLock()
        self._done, self._events = defaultdict(int), {}

    def new_event(self):
        return self.call("cuEventCreate", 0)

    def copy_in(self, address, array):
        own = array.copy()
        self.enqueue(self.stream, lambda: SimulatedGpu.copy_in(self, address, own))

    def copy_out(self, array, address):
        self.synchronize()
        super().copy_out(array, address)

    def enqueue(self, stream, work):
        with self._lock:
            self._queues[stream].append(work)

    def call(self, function, *arguments):
        with self._lock:
            match function, *arguments:
                case "cuMemAllocHost", int(nbytes):
                    return self.reserve(nbytes)
                case "cuStreamCreate" | "cuEventCreate", _:
                    return next(self._handles)
                case "cuMemcpyHtoDAsync" | "cuMemcpyDtoHAsync" | "cuMemcpyDtoDAsync", int(to), int(source), int(
                    n
                ), stream:
                    self.enqueue(stream, lambda: ctypes.memmove(to, source, n))
                case "cuMemsetD8Async", int(address), value, int(n), stream:
                    self.enqueue(stream, lambda: ctypes.memset(address, value, n))
                case "cuEventRecord", event, stream:
                    self._events[event] = self._end_of(stream)
                case "cuStreamWaitEvent", stream, event, 0:
                    self.enqueue(stream, lambda place=self._events[event]: self._run_to(*place))
                case "cuEventSynchronize", event:
                    self._run_to(*self._events[event])
                case "cuStreamSynchronize", stream:
                    self._run_to(*self._end_of(stream))
                case _:
                    assert function == "cuEventDestroy", (function, arguments)

    def _end_of(self, stream):
        return stream, self._done[stream] + len(self._queues[stream])

    def _run_to(self, stream, count):
        while self._done[stream] < count:
            self._done[stream] += 1
            self._queues[stream].popleft()()
