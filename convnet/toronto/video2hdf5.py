"""Packs the frames of videos into an HDF5 file, for `video2hdf5`."""

import contextlib
import itertools
from pathlib import Path

import numpy as np

from convnet.data.hdf5.rows import CLIPS_SUFFIX
from convnet.data.video.reader import Video, frame_row, video_paths
from convnet.formats.pbtxt.preprocessing import MAX_RESIZE
from convnet.support.errors import ConvnetError
from convnet.support.notices import log_progress
from convnet.support.overwrite_guard import OverwriteGuard

SLAB_BYTES = 4 << 20
CHUNK_BYTES = 64 << 10  # or one frame, so that reading rows at random wastes little


def pack_videos(videos: Path, output: Path, width: int, height: int, overwrite: bool = False) -> None:
    """Writes a uint8 row per frame of `videos`, which is a video or a .txt list of them."""
    size, row_bytes = (width, height), 3 * width * height
    if max(size) > MAX_RESIZE:
        raise ConvnetError(f"--width is {width} and --height {height}; each must be at most {MAX_RESIZE}.")
    paths = video_paths(str(videos))
    guard = OverwriteGuard("video2hdf5", [output], overwrite, [videos, *paths])
    slab, chunk = (max(limit // row_bytes, 1) for limit in (SLAB_BYTES, CHUNK_BYTES))
    with guard.replacing_hdf5() as file:
        data = file.create_dataset(
            "data", (0, row_bytes), np.uint8, maxshape=(None, row_bytes), chunks=(chunk, row_bytes)
        )
        ends = []
        for path in paths:
            with contextlib.closing(Video(path).all_frames()) as frames:
                while rows := [frame_row(frame, size, 3).ravel() for frame in itertools.islice(frames, slab)]:
                    data.resize(len(data) + len(rows), axis=0)
                    data[-len(rows) :] = rows
            ends.append(len(data))
        file["data" + CLIPS_SUFFIX] = np.diff(ends, prepend=0)
        count = len(data)
    log_progress(f"Wrote {count:,} frames of 3x{height}x{width} to {output}.")
