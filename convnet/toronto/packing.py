"""Packs images or the frames of videos into an HDF5 file, for `image2hdf5` and `video2hdf5`."""

import contextlib
import itertools
from pathlib import Path

import numpy as np

from convnet.data.hdf5.rows import CLIPS_SUFFIX
from convnet.data.images.bit_depth import checked_bit_depth
from convnet.data.images.decoders import Decoders, Pending
from convnet.data.images.raw_transforms import Choice, RawImageTransform
from convnet.data.tables.file_lists import read_paths
from convnet.data.tables.reader import DETECTED, Columns
from convnet.data.video.reader import Video, frame_row, video_paths
from convnet.formats.pbtxt.preprocessing import MAX_RESIZE
from convnet.support.errors import ConvnetError
from convnet.support.notices import ProgressBar, log_progress, no_bar
from convnet.support.overwrite_guard import OverwriteGuard

SLAB_BYTES, MAX_PER_SLAB = 64 << 20, 1024  # One slab is decoded while the one before is written.
VIDEO_SLAB_BYTES = 4 << 20
CHUNK_BYTES = 64 << 10  # or one frame, so that reading rows at random wastes little


def pack_images(
    listing: Path,
    output: Path,
    resize: int,
    crop: int,
    bit_depth: int = 0,
    columns: Columns = DETECTED,
    overwrite: bool = False,
    bar: ProgressBar = no_bar,
) -> None:
    """Writes a uint8 row per listed image: its center `crop`, once its shorter side is scaled to `resize`."""
    if not crop <= resize <= MAX_RESIZE:
        raise ConvnetError(f"--resize is {resize}; it must be from --crop, which is {crop}, to {MAX_RESIZE}.")
    paths = read_paths(listing, columns=columns)
    transform = RawImageTransform((crop, crop), 3, (resize, resize), bit_depth=checked_bit_depth(paths, bit_depth))
    guard = OverwriteGuard("image2hdf5", [output], overwrite, [listing, *paths])
    slab = min(max(SLAB_BYTES // transform.view_bytes, 1), MAX_PER_SLAB)
    with (
        guard.replacing_hdf5() as file,
        contextlib.closing(Decoders(transform, len(paths))) as decoders,
        bar(len(paths)) as advance,
    ):

        def start(first: int) -> Pending:
            return decoders.submit([(path, Choice()) for path in paths[first : first + slab]])

        data, following = file.create_dataset("data", (len(paths), transform.view_bytes), np.uint8), start(0)
        for first in range(0, len(paths), slab):
            current, following = following, start(first + slab)
            pixels, problems = current.result()
            for position, problem in problems.items():
                raise ConvnetError(f"cannot read {paths[first + position]}: {problem}. Fix or remove it.")
            data[first : first + len(pixels)] = pixels
            advance(len(pixels))
    log_progress(f"Wrote {len(paths):,} images of 3x{crop}x{crop} to {output}.")


def pack_videos(videos: Path, output: Path, width: int, height: int, overwrite: bool = False) -> None:
    """Writes a uint8 row per frame of `videos`, which is a video or a .txt list of them."""
    size, row_bytes = (width, height), 3 * width * height
    if max(size) > MAX_RESIZE:
        raise ConvnetError(f"--width is {width} and --height {height}; each must be at most {MAX_RESIZE}.")
    paths = video_paths(str(videos))
    guard = OverwriteGuard("video2hdf5", [output], overwrite, [videos, *paths])
    slab, chunk = (max(limit // row_bytes, 1) for limit in (VIDEO_SLAB_BYTES, CHUNK_BYTES))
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
