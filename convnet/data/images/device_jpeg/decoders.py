"""Decodes images into device memory, in the background: JPEG files on the device, and all others on the CPU."""

import itertools
import os
import queue
from concurrent.futures import CancelledError, ThreadPoolExecutor

from PIL import features

from convnet.data.device.rows import DeviceRows
from convnet.data.images import resampling
from convnet.data.images.decoders import Decoders, Pending, Problems, Tasks
from convnet.data.images.device_jpeg.cache import ScanCache
from convnet.data.images.device_jpeg.layouts import Layouts
from convnet.data.images.device_jpeg.worker import Worker, buffer_bytes, stages_on
from convnet.data.images.transform import ImageTransform, Transform
from convnet.support.errors import ConvnetError
from cudamat.runtime.async_uploads import QueuedWork
from cudamat.runtime.dtypes import UINT8
from cudamat.runtime.memory import Device

VARIABLE = "CONVNET_DECODER"
MIN_IMAGES = 128  # Fewer images do not repay the decoder's memory and kernels.
MIN_JOB, MAX_JOB = 64, 128  # in images. Larger jobs cost the device less, and smaller ones use more workers.
MAX_WORKERS, WORKERS_PER_CORE = 8, 2  # A worker sleeps while the device runs its pass.
MAX_WORKER_FRACTION = 1 / 8  # of the memory that is free for this process


def decodes_on_device(transform: Transform, count: int, is_gpu: bool) -> bool:
    """Returns whether `count` files go through `DeviceDecoders`, which match Pillow only if it uses libjpeg-turbo."""
    choice = os.environ.get(VARIABLE, "").strip().lower() or ("device" if is_gpu and count >= MIN_IMAGES else "cpu")
    if choice not in ("cpu", "device"):
        raise ConvnetError(f"{VARIABLE} is '{choice}'; set it to cpu or device.")
    is_supported = type(transform) is ImageTransform and transform.interpolation in resampling.REACHES
    return choice == "device" and is_supported and bool(features.check_feature("libjpeg_turbo"))


class DeviceDecoders:
    """Decodes about `count` files in all, to the bytes and the errors of the `fallback`, which it closes at its end.

    `fallbacks` counts the images that were left to the CPU.
    """

    def __init__(
        self, device: Device, fallback: Decoders, count: int, cache: ScanCache | None = None, ranks_on_device: int = 1
    ) -> None:
        assert isinstance(fallback.transform, ImageTransform)
        self._device, self._fallback, self.transform, self.fallbacks = device, fallback, fallback.transform, 0
        budget = device.free_bytes() / ranks_on_device * MAX_WORKER_FRACTION
        affordable = int(budget / sum(buffer_bytes(self.transform.min_side)))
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
