"""Fills device memory from any thread, beside the work on the device's stream."""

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

LANE_BYTES = 8 << 20  # filling more than this at once costs another copy


class Mark:
    """The work queued on a device so far."""

    def __init__(self, device: Device) -> None:
        self.event = None
        if isinstance(device, CudaGpu):
            self.event = device.new_event()
            weakref.finalize(self, device.call, "cuEventDestroy", self.event).atexit = False
            device.call("cuEventRecord", self.event, device.stream)


class Lane(NamedTuple):
    """Page-locked memory, with a stream that copies from it, and an event whose waiters leave their core free."""

    room: np.ndarray
    stream: Any
    landed: Any


@contextlib.contextmanager
def filling(buffer: Buffer, after: Mark) -> Iterator[np.ndarray]:
    """An array that is in `buffer` once the block ends. That has no padding, and is unused `after` the mark."""
    device, storage = buffer.device, buffer.dtype.storage
    if not isinstance(device, Gpu):
        yield _bytes_at(buffer.address, buffer.nbytes).view(storage).reshape(buffer.shape)
        return
    if not isinstance(device, CudaGpu):
        yield np.empty(buffer.shape, storage)
        return
    with _lane_of(device) as lane:
        values = lane.room[: buffer.nbytes] if buffer.nbytes <= LANE_BYTES else np.empty(buffer.nbytes, np.uint8)
        yield values.view(storage).reshape(buffer.shape)
        device.call("cuStreamWaitEvent", lane.stream, after.event, 0)
        for start in range(0, buffer.nbytes, LANE_BYTES):
            size = min(LANE_BYTES, buffer.nbytes - start)
            if buffer.nbytes > LANE_BYTES:
                lane.room[:size] = values[start : start + size]
            device.call("cuMemcpyHtoDAsync", buffer.address + start, lane.room.ctypes.data, size, lane.stream)
            device.call("cuEventRecord", lane.landed, lane.stream)
            device.call("cuEventSynchronize", lane.landed)


def _bytes_at(address: int, count: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_ubyte * count).from_address(address)), np.uint8)


@functools.cache
def _idle_lanes(gpu: CudaGpu) -> queue.SimpleQueue[Lane]:
    return queue.SimpleQueue()


@contextlib.contextmanager
def _lane_of(gpu: CudaGpu) -> Iterator[Lane]:
    """A GPU keeps as many as were ever in use together."""
    from cudamat.runtime.driver import cu

    idle = _idle_lanes(gpu)
    try:
        lane = idle.get_nowait()
    except queue.Empty:
        flags = cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        lane = Lane(
            _bytes_at(int(gpu.call("cuMemAllocHost", LANE_BYTES)), LANE_BYTES),
            gpu.call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING),
            gpu.call("cuEventCreate", int(flags)),
        )
    try:
        yield lane
    finally:
        idle.put(lane)
