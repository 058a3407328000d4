"""Decodes images in order, a batch at a time, ahead of their use."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convnet.data.device.rows import DeviceRows
from convnet.data.images.decoders import Decoders, Pending
from convnet.data.images.device_jpeg.choice import can_decode, suits_device
from convnet.data.images.device_jpeg.decoders import DeviceDecoders
from convnet.data.images.formats.loading import Source
from convnet.data.images.preprocessing import transform_for
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.preprocessing import statistics_for
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import ConvnetError
from cudamat.runtime.devices import get_device, may_use_gpus

# Prefetching this much keeps the cores busy while a network is compiled.
PREFETCH_BYTES, MIN_PREFETCHED_BATCHES = 256 << 20, 3
MAX_PREFETCH_FRACTION = 1 / 16  # of a device's free memory


class ImageBatch(NamedTuple):
    """Holds a row of `pixels` for each view of each of `paths`, and the `skipped` images, each with the reason."""

    paths: list[str]
    pixels: np.ndarray | DeviceRows
    skipped: list[tuple[str, str]]


class ImageBatches:
    """Yields batches of at most `size` images for an input `layer`. Decoding runs ahead, and stops on `close`.

    The `ranks` take the batches in turn, and each is given only its own.
    """

    def __init__(
        self,
        paths: Sequence[Source],
        layer: Layer,
        size: int,
        ten_crop: bool,
        skips: bool = False,
        ranks: Ranks = SINGLE_PROCESS,
        device_name: str | None = None,
    ) -> None:
        settings = layer.config.preprocessing
        transform = transform_for(layer, settings, ten_crop)
        self.statistics = statistics_for(layer, settings)
        # Images that are already in memory are not worth sending to a worker process.
        files = [path for path in paths if isinstance(path, str)]
        count = len(paths) // ranks.count * (are_files := len(files) == len(paths))
        is_suited = are_files and suits_device(transform, files, may_use_gpus(device_name))
        is_on_device = is_suited and can_decode(get_device(device_name), transform)
        on_cpu, self._skips, self._views = Decoders(transform, count), skips, transform.views
        self._decoders = DeviceDecoders(get_device(device_name), on_cpu, count) if is_on_device else on_cpu
        firsts = range(ranks.index * size, len(paths), ranks.count * size)
        self._waiting = ((first, paths[first : first + size]) for first in firsts)
        self._started: deque[tuple[Sequence[str], Pending]] = deque()
        batch_bytes = size * transform.views * max(transform.view_bytes, 1 << 16)
        budget = PREFETCH_BYTES
        if is_on_device:  # Decoding there waits for the batches that are queued, so it must start earlier.
            budget = min(2 * budget, int(get_device(device_name).free_bytes() * MAX_PREFETCH_FRACTION))
        self._prefetched = max(budget // batch_bytes, MIN_PREFETCHED_BATCHES)
        # Until the first batch has run, kernels may be timed, which decoding on the same device would disturb.
        self._start(0 if is_on_device else self._prefetched)

    def __iter__(self) -> Iterator[ImageBatch]:
        self._start(0 if self._started else 1)
        while self._started:
            paths, pending = self._started.popleft()
            pixels, problems = pending.result()
            skipped = [(paths[position], problem) for position, problem in sorted(problems.items())]
            if skipped and not self._skips:
                raise ConvnetError(
                    f"cannot read {skipped[0][0]}: {skipped[0][1]}. Fix or remove it, or use --skip-bad."
                )
            if skipped:
                pixels = _selected(pixels, [row for row in range(len(pixels)) if row // self._views not in problems])
            yield ImageBatch([path for at, path in enumerate(paths) if at not in problems], pixels, skipped)
            self._start(self._prefetched - len(self._started))

    def close(self) -> None:
        self._decoders.close()

    def _start(self, count: int) -> None:
        for first, sources in itertools.islice(self._waiting, count):
            names = [own if isinstance(own, str) else f"image {at} (from 0)" for at, own in enumerate(sources, first)]
            self._started.append((names, self._decoders.submit([(source, 0) for source in sources])))


def _selected(pixels: np.ndarray | DeviceRows, rows: list[int]) -> np.ndarray | DeviceRows:
    if isinstance(pixels, np.ndarray):
        return pixels[rows]
    pixels.copy(range(len(rows)), rows)
    return pixels.part(0, len(rows))
