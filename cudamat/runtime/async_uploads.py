"""Uploads to device memory from any thread, concurrently with the work on the device's stream."""

import contextlib
import ctypes
import functools
import queue
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cudamat.runtime.gpu import CudaGpu, Gpu
from cudamat.runtime.memory import Buffer, Device

PINNED_BYTES = 8 << 20  # A larger upload costs an extra host copy.


class QueuedWork:
    """Records an event after the work that is queued on a device so far."""

    def __init__(self, device: Device) -> None:
        self.event = None
        if isinstance(device, CudaGpu):
            self.event = device.new_event()
            weakref.finalize(self, device.call, "cuEventDestroy", self.event).atexit = False
            device.call("cuEventRecord", self.event, device.stream)


class Lane(NamedTuple):
    """Holds pinned memory, a stream that copies from it, and an event whose waiters sleep rather than spin."""

    pinned: np.ndarray
    stream: Any
    copied: Any


@contextlib.contextmanager
def uploading(buffer: Buffer, after: QueuedWork) -> Iterator[np.ndarray]:
    """Yields an array whose contents are in `buffer` once the `with` block ends.

    The buffer must have no padding, and no work that is queued later than `after` may use it meanwhile.
    """
    device, storage = buffer.device, buffer.dtype.storage
    if not isinstance(device, Gpu):
        yield _bytes_at(buffer.address, buffer.nbytes).view(storage).reshape(buffer.shape)
        return
    if not isinstance(device, CudaGpu):
        yield np.empty(buffer.shape, storage)
        return
    with _lane_of(device) as lane:
        values = lane.pinned[: buffer.nbytes] if buffer.nbytes <= PINNED_BYTES else np.empty(buffer.nbytes, np.uint8)
        yield values.view(storage).reshape(buffer.shape)
        device.call("cuStreamWaitEvent", lane.stream, after.event, 0)
        for start in range(0, buffer.nbytes, PINNED_BYTES):
            size = min(PINNED_BYTES, buffer.nbytes - start)
            if buffer.nbytes > PINNED_BYTES:
                lane.pinned[:size] = values[start : start + size]
            device.call("cuMemcpyHtoDAsync", buffer.address + start, lane.pinned.ctypes.data, size, lane.stream)
            device.call("cuEventRecord", lane.copied, lane.stream)
            device.call("cuEventSynchronize", lane.copied)


def _bytes_at(address: int, count: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_ubyte * count).from_address(address)), np.uint8)


@functools.cache
def _idle_lanes(gpu: CudaGpu) -> queue.SimpleQueue[Lane]:
    return queue.SimpleQueue()


@contextlib.contextmanager
def _lane_of(gpu: CudaGpu) -> Iterator[Lane]:
    """Borrows an idle lane, or creates one. A GPU keeps as many as were ever in use at once."""
    from cudamat.runtime.driver import cu

    idle = _idle_lanes(gpu)
    try:
        lane = idle.get_nowait()
    except queue.Empty:
        flags = cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        lane = Lane(
            _bytes_at(int(gpu.call("cuMemAllocHost", PINNED_BYTES)), PINNED_BYTES),
            gpu.call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING),
            gpu.call("cuEventCreate", int(flags)),
        )
    try:
        yield lane
    finally:
        idle.put(lane)
