"""Decodes images into device memory, in the background: JPEG files on the device, and all others on the CPU."""

import itertools
import queue
from concurrent.futures import CancelledError, ThreadPoolExecutor

from convnet.data.device.rows import DeviceRows
from convnet.data.images.decoders import Decoders, Pending, Problems, Tasks
from convnet.data.images.device_jpeg.cache import ScanCache
from convnet.data.images.device_jpeg.choice import affordable_workers
from convnet.data.images.device_jpeg.layouts import Layouts
from convnet.data.images.device_jpeg.worker import Worker, stages_on
from convnet.data.images.transform import ImageTransform
from cudamat.runtime.async_uploads import QueuedWork
from cudamat.runtime.dtypes import UINT8
from cudamat.runtime.memory import Device

MIN_JOB, MAX_JOB = 64, 128  # in images. Larger jobs cost the device less, and smaller ones use more workers.
MAX_WORKERS, WORKERS_PER_CORE = 8, 2  # A worker sleeps while the device runs its pass.


class DeviceDecoders:
    """Decodes about `count` files in all, to the bytes and the errors of the `fallback`, which it closes at its end.

    `fallbacks` counts the images that were left to the CPU.
    """

    def __init__(
        self, device: Device, fallback: Decoders, count: int, cache: ScanCache | None = None, ranks_on_device: int = 1
    ) -> None:
        assert isinstance(fallback.transform, ImageTransform)
        self._device, self._fallback, self.transform, self.fallbacks = device, fallback, fallback.transform, 0
        affordable = affordable_workers(device, self.transform, ranks_on_device)
        workers = max(min(WORKERS_PER_CORE * fallback.cores, MAX_WORKERS, -(-count // MIN_JOB), affordable), 1)
        layouts, cache = Layouts(self.transform), cache or ScanCache(device)
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for _ in range(workers):
            self._idle.put(Worker(device, layouts, cache))
        self._threads, self._is_closed = ThreadPoolExecutor(workers, "convnet-jpeg"), False
        self._stages = self._threads.submit(stages_on, device)

    def submit(self, tasks: Tasks, rows: DeviceRows | None = None) -> Pending[DeviceRows]:
        """Starts to decode files into `rows`, or into new ones. There is a row for each view."""
        views = self.transform.views
        if rows is None:
            buffer = self._device.empty((len(tasks) * views, self.transform.view_bytes), UINT8)
            rows = DeviceRows(buffer, QueuedWork(self._device))
        size = MAX_JOB if len(tasks) >= 2 * MAX_JOB else MIN_JOB
        parts = [(first, tasks[first : first + size]) for first in range(0, len(tasks), size)]
        jobs = [self._threads.submit(self._decode, own, rows.part(at * views, len(own) * views)) for at, own in parts]
        return Pending(rows, jobs)

    def release(self) -> None:
        """Waits for the pending work, and frees the workers' memory. Only the fallback stays usable."""
        self._threads.shutdown()
        self._idle = queue.SimpleQueue()
        self._device.pool.release()

    def close(self) -> None:
        """Abandons pending work. It does not wait, as the device may be stuck; a running job keeps its memory alive."""
        self._is_closed = True
        self._fallback.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _decode(self, tasks: Tasks, rows: DeviceRows) -> Problems:
        stages, worker = self._stages.result(), self._idle.get()
        try:
            declined = worker.decode(tasks, rows, stages)  # type: ignore[arg-type]
        finally:
            self._idle.put(worker)
        problems: Problems = [None] * len(tasks)
        if not declined:
            return problems
        if self._is_closed:
            raise CancelledError
        self.fallbacks += len(declined)
        pixels, reasons = self._fallback.submit([tasks[at] for at in declined]).result()
        for number, reason in reasons.items():
            problems[declined[number]] = reason
        views = self.transform.views
        for distance, run in itertools.groupby(range(len(declined)), lambda number: declined[number] - number):
            first, *_, last = [*run] * 2
            rows.write((first + distance) * views, pixels[first * views : (last + 1) * views])
        return problems
