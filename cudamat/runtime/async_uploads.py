"""Copies to and from device memory in any thread, concurrently with the work on the device's stream."""

import contextlib
import ctypes
import functools
import queue
from collections.abc import Iterator

import numpy as np

from cudamat.runtime.cuda_context import destroy_with
from cudamat.runtime.gpu import CudaGpu, Gpu
from cudamat.runtime.memory import Buffer, Device

PINNED_BYTES = 8 << 20  # A larger upload costs an extra host copy.


class QueuedWork:
    """Records an event after the work that is queued on a device so far."""

    def __init__(self, device: Device) -> None:
        self.event = None
        if isinstance(device, CudaGpu):
            self.event = device.new_event()
            destroy_with(self, device.call, "cuEventDestroy", self.event)
            device.call("cuEventRecord", self.event, device.stream)


class Lane:
    """Holds `pinned` host memory, and a `stream` that is independent of the device's own. This base serves the CPU.

    A copy may still be queued when its call returns, so its memory must be left alone until `finish` has returned.
    """

    stream = 0

    def __init__(self, pinned: np.ndarray) -> None:
        self.pinned = pinned

    def wait_for(self, work: QueuedWork) -> None:
        """Makes what is queued from now on wait for the device's `work`."""

    def upload(self, address: int, pinned: np.ndarray) -> None:
        self.copy(address, pinned.ctypes.data, pinned.nbytes)

    def download(self, pinned: np.ndarray, address: int) -> None:
        self.copy(pinned.ctypes.data, address, pinned.nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def finish(self) -> None:
        """Sleeps until all that is queued has run."""


class GpuLane(Lane):
    def __init__(self, gpu: CudaGpu, pinned_bytes: int) -> None:
        from cudamat.runtime.driver import cu

        super().__init__(_bytes_at(int(gpu.call("cuMemAllocHost", pinned_bytes)), pinned_bytes))
        flags = cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.stream = int(gpu.call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._call, self._finished = gpu.call, gpu.call("cuEventCreate", int(flags))

    def wait_for(self, work: QueuedWork) -> None:
        self._call("cuStreamWaitEvent", self.stream, work.event, 0)

    def upload(self, address: int, pinned: np.ndarray) -> None:
        self._call("cuMemcpyHtoDAsync", address, pinned.ctypes.data, pinned.nbytes, self.stream)

    def download(self, pinned: np.ndarray, address: int) -> None:
        self._call("cuMemcpyDtoHAsync", pinned.ctypes.data, address, pinned.nbytes, self.stream)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        self._call("cuMemcpyDtoDAsync", to, source, nbytes, self.stream)

    def finish(self) -> None:
        self._call("cuEventRecord", self._finished, self.stream)
        self._call("cuEventSynchronize", self._finished)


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
    with lane_of(device) as lane:
        values = lane.pinned[: buffer.nbytes] if buffer.nbytes <= PINNED_BYTES else np.empty(buffer.nbytes, np.uint8)
        yield values.view(storage).reshape(buffer.shape)
        lane.wait_for(after)
        for start in range(0, buffer.nbytes, PINNED_BYTES):
            size = min(PINNED_BYTES, buffer.nbytes - start)
            if buffer.nbytes > PINNED_BYTES:
                lane.pinned[:size] = values[start : start + size]
            lane.upload(buffer.address + start, lane.pinned[:size])
            lane.finish()


class QueuedDownload:
    """Copies a buffer of at most PINNED_BYTES as it is after the work that is queued so far."""

    def __init__(self, buffer: Buffer) -> None:
        device = buffer.device
        self._copy = device.empty(buffer.shape, buffer.dtype, buffer.pitch)
        device.copy_within(self._copy.address, buffer.address, buffer.nbytes)
        self._after = QueuedWork(device)

    def download(self) -> np.ndarray:
        """Returns what `Buffer.download` would have, and waits for no work that was queued later."""
        copy = self._copy
        with lane_of(copy.device) as lane:
            lane.wait_for(self._after)
            lane.download(pinned := lane.pinned[: copy.nbytes], copy.address)
            lane.finish()
            stored = pinned.view(copy.dtype.storage).reshape(*copy.shape[:-1], copy.pitch)
            return copy.dtype.decode(stored[..., : copy.shape[-1]].copy())


def _bytes_at(address: int, count: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_ubyte * count).from_address(address)), np.uint8)


@functools.cache
def _idle_lanes(device: Device, pinned_bytes: int) -> queue.SimpleQueue[Lane]:
    return queue.SimpleQueue()


@contextlib.contextmanager
def lane_of(device: Device, pinned_bytes: int = PINNED_BYTES) -> Iterator[Lane]:
    """Borrows an idle lane, or creates one. A device keeps as many as were ever in use at once."""
    idle = _idle_lanes(device, pinned_bytes)
    try:
        lane = idle.get_nowait()
    except queue.Empty:
        lane = GpuLane(device, pinned_bytes) if isinstance(device, CudaGpu) else Lane(np.empty(pinned_bytes, np.uint8))
    try:
        yield lane
    finally:
        idle.put(lane)
