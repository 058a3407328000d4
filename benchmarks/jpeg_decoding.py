"""Times JPEG files to rows of 224x224 pixels, with no network, on the CPU's decoders and on the device's.

Prints a JSON line. Each side is timed on its second pass over the files, and the two must give the same bytes.
"""

import argparse
import contextlib
import json
import time
from collections import deque
from pathlib import Path

import numpy as np
import photos_files
import workloads

from convnet.data.images.decoders import Decoders, Pending
from convnet.data.images.device_jpeg.decoders import DeviceDecoders
from convnet.data.images.listing import find_images
from convnet.data.images.transform import ImageTransform
from convnet.support.errors import ConvnetError
from cudamat.runtime.devices import get_device

TRANSFORM = ImageTransform((224, 224), (256, 256), interpolation="BICUBIC")
BATCH_SIZE, PREFETCHED_BATCHES = 256, 6


def timed(decoders: Decoders | DeviceDecoders, paths: list[str]) -> tuple[float, np.ndarray]:
    """Returns the images a second, and the rows of the last batch."""
    for _ in range(2):
        started, start_time = deque[Pending](), time.perf_counter()
        for first in range(0, len(paths), BATCH_SIZE):
            started.append(decoders.submit([(path, 0) for path in paths[first : first + BATCH_SIZE]]))
            if len(started) > PREFETCHED_BATCHES:
                started.popleft().result()
        rows, _ = [pending.result() for pending in started][-1]
        seconds = time.perf_counter() - start_time
    return len(paths) / seconds, rows if isinstance(rows, np.ndarray) else rows.buffer.download()


def measure(arguments: argparse.Namespace, scratch: Path) -> None:
    jpegs = photos_files.make_jpegs(arguments, scratch / "originals", arguments.distinct)
    paths = find_images([photos_files.link_into_class_folders(jpegs, scratch / "links", arguments.count)])
    with contextlib.closing(Decoders(TRANSFORM, len(paths))) as on_cpu:
        cpu_rate, expected = timed(on_cpu, paths)
        with contextlib.closing(DeviceDecoders(get_device(arguments.device), on_cpu, len(paths))) as on_device:
            device_rate, actual = timed(on_device, paths)
    if not np.array_equal(actual, expected):
        raise ConvnetError("the device's bytes differ from the CPU's.")
    rates = {"cpu_images_per_s": round(cpu_rate, 1), "device_images_per_s": round(device_rate, 1)}
    outcome = {"speedup": round(device_rate / cpu_rate, 2), "left_to_cpu": on_device.fallbacks // 2}
    print(json.dumps(rates | outcome | photos_files.describe(jpegs) | {"device": arguments.device}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    photos_files.add_samples(parser)
    parser.add_argument("--count", type=workloads.positive_int, default=20_000, metavar="N", help="files")
    parser.add_argument("--distinct", type=workloads.positive_int, default=200, metavar="N", help="different files")
    photos_files.main(parser, measure)
