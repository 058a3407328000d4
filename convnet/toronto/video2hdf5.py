"""`video2hdf5`."""

import contextlib
import itertools
from argparse import Namespace

import numpy as np

from convnet.data.hdf5.rows import CLIPS_SUFFIX
from convnet.data.video.reader import Video, frame_row, video_paths
from convnet.formats.pbtxt.preprocessing import MAX_RESIZE
from convnet.reports import summary
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard

SLAB_BYTES = 4 << 20
CHUNK_BYTES = 64 << 10  # or one frame, so that reading rows at random wastes little


def run(arguments: Namespace) -> int:
    size, width = (arguments.width, arguments.height), 3 * arguments.width * arguments.height
    if max(size) > MAX_RESIZE:
        raise ConvnetError(f"--width is {size[0]} and --height {size[1]}; each must be at most {MAX_RESIZE}.")
    paths = video_paths(str(arguments.input))
    guard = OverwriteGuard("video2hdf5", [arguments.output], arguments.overwrite, [arguments.input, *paths])
    slab, chunk = (max(limit // width, 1) for limit in (SLAB_BYTES, CHUNK_BYTES))
    with guard.replacing_hdf5() as file:
        data = file.create_dataset("data", (0, width), np.uint8, maxshape=(None, width), chunks=(chunk, width))
        ends = []
        for path in paths:
            with contextlib.closing(Video(path).all_frames()) as frames:
                while rows := [frame_row(frame, size, 3).ravel() for frame in itertools.islice(frames, slab)]:
                    data.resize(len(data) + len(rows), axis=0)
                    data[-len(rows) :] = rows
            ends.append(len(data))
        file["data" + CLIPS_SUFFIX] = np.diff(ends, prepend=0)
        report = f"Wrote {len(data):,} frames of 3x{size[1]}x{size[0]} to {arguments.output}."
    summary.open_console().print(report, soft_wrap=True)
    return 0
