"""Takes JPEG files from the disk to rows on the device, on the calling thread and a stream of its own."""

from collections.abc import Iterator, Sequence

from convnet.data.device.rows import DeviceRows
from convnet.data.images.device_jpeg import native
from convnet.data.images.device_jpeg.cache import ScanCache
from convnet.data.images.device_jpeg.layouts import Layouts
from cudamat.runtime.async_uploads import Lane, lane_of
from cudamat.runtime.dtypes import UINT8
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.kernel import specialize
from cudamat.runtime.memory import Device
from cudamat.runtime.work import Work

# These bound a file's size, the filters of one pass, and its intermediate results. Larger images are left to the CPU.
SCAN_BYTES, PLAN_BYTES, MIN_WORKSPACE_BYTES, MAX_WORKSPACE_BYTES = 24 << 20, 8 << 20, 192 << 20, 512 << 20
BYTES_PER_PIXEL, USUAL_ASPECT_RATIO = 8, 1.5
KERNELS = [specialize("decode_jpeg", STAGE=number) for number in range(native.STAGE_COUNT)]

Planned = tuple[native.Scan, native.Layout, int]  # The last is the address of the image's rows.


def stages_on(device: Device) -> Sequence[Work]:
    if not isinstance(device, CudaGpu):
        return [native.HostStage(number) for number in range(native.STAGE_COUNT)]
    device.load(KERNELS)
    return [device.function(kernel) for kernel in KERNELS]


def buffer_bytes(min_side: int) -> tuple[int, int, int]:
    """Returns the sizes of a worker's buffers. Once reduced, an image's shorter side is below twice `min_side`."""
    workspace = int(BYTES_PER_PIXEL * USUAL_ASPECT_RATIO * (2 * min_side) ** 2)
    return SCAN_BYTES, PLAN_BYTES, min(max(workspace, MIN_WORKSPACE_BYTES), MAX_WORKSPACE_BYTES)


class Worker:
    """Holds the device memory for one thread's work. The rows that it is given must wait for any earlier use of it."""

    def __init__(self, device: Device, layouts: Layouts, cache: ScanCache) -> None:
        self._device, self._layouts, self._cache, self._reader = device, layouts, cache, native.Reader()
        self._scans, self._plan, self._workspace = (
            device.empty((nbytes,), UINT8) for nbytes in buffer_bytes(layouts.min_side)
        )

    def decode(self, tasks: Sequence[tuple[str, int]], rows: DeviceRows, stages: Sequence[Work]) -> list[int]:
        """Decodes files, each with its seed, into `rows`. Returns the positions of those that the CPU must decode."""
        address, image_bytes = rows.buffer.address, rows.buffer.nbytes // len(tasks)
        decoded: set[int] = set()
        with lane_of(self._device, SCAN_BYTES + PLAN_BYTES) as lane:
            lane.wait_for(rows.after)
            try:
                for scans in self._uploaded(lane, [path for path, _ in tasks]):
                    images = {
                        at: (scan, layout, address + at * image_bytes)
                        for at, scan in scans.items()
                        if (layout := self._layouts.of(scan.shape, tasks[at][1]))
                    }
                    failures = self._run(lane, list(images.values()), stages)
                    decoded.update(at for at, has_failed in zip(images, failures, strict=True) if not has_failed)
            finally:
                lane.finish()
        return [at for at in range(len(tasks)) if at not in decoded]

    def _uploaded(self, lane: Lane, paths: Sequence[str]) -> Iterator[dict[int, native.Scan]]:
        """Yields scans by position, some at a time. Their data stays on the device until the next are asked for."""
        ready = {at: scan for at, path in enumerate(paths) if (scan := self._cache.scans.get(path))}
        unread = [at for at in range(len(paths)) if at not in ready]
        while unread:
            scans, nbytes = self._reader.read([paths[at] for at in unread], lane.pinned[:SCAN_BYTES])
            read = {at: scan for at, scan in zip(unread, scans, strict=False) if scan}
            if read:
                cached = self._cache.reserve([paths[at] for at in read], nbytes)
                lane.upload(start := cached or self._scans.address, lane.pinned[:nbytes])
                for scan in read.values():
                    scan.address += start
                yield ready | read
                lane.finish()  # This frees the pinned memory, and lets other streams read the cached data.
                if cached:
                    self._cache.scans.update({paths[at]: scan for at, scan in read.items()})
                ready = {}
            del unread[: len(scans)]
        yield ready

    def _run(self, lane: Lane, images: list[Planned], stages: Sequence[Work]) -> list[bool]:
        """Decodes the images in as many passes as the workspace needs, and returns whether each has failed."""
        failures: list[bool] = []
        staging = lane.pinned[SCAN_BYTES:]
        while rest := images[len(failures) :]:
            work = native.Pass(rest, self._layouts.format, staging, self._plan, self._workspace)
            if not work.count:
                failures.append(True)
                continue
            lane.upload(self._plan.address, staging[: work.nbytes])
            work.launch(stages, lane.stream)
            lane.download(staging[: work.failure_bytes], self._plan.address)
            lane.finish()
            failures += work.failures()
        return failures
