"""Reads the rows of a VIDEO_RAW stream, which are the frames of its videos."""

import contextlib
import os
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from convnet.data.rows import Chunk
from convnet.data.sizes import DecodedRows
from convnet.data.tables.boundaries import read_boundaries
from convnet.data.tables.reader import Columns
from convnet.data.video.reader import Cursor, Video, frame_row, video_paths
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.support.atomic import replacing
from convnet.support.errors import ConvnetError
from cudamat.cpu.threads import usable_cores

MAX_IDLE_CURSORS = 8  # This exceeds the number of chunks that are read at once.
RECOUNT = "remove that file, and the frames are counted again."


class VideoRows(DecodedRows):
    """Decodes several videos in parallel. Cursors stay open where they stopped, so rows in order need no seek."""

    def __init__(self, config: schema.DataStreamConfig, layer: Layer) -> None:
        super().__init__(config, layer)
        self.paths, self._boundary_file = video_paths(config.file_pattern, Columns.of(config)), config.boundary_file
        self._videos = [Video(path, is_threaded=len(self.paths) < usable_cores()) for path in self.paths]
        self._threads, self._lock = ThreadPoolExecutor(usable_cores()), threading.Lock()
        self._idle: list[Cursor] = []
        self._is_closed = False
        try:
            counts = self._counts(config)
        except BaseException:
            self.close()
            raise
        for video, count in zip(self._videos, counts.tolist(), strict=True):
            video.count = count
        self.clips, self._firsts, self.count = counts, np.cumsum(counts) - counts, int(counts.sum())

    def decode(self, rows: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, list[int]]:
        pixels, order = np.empty((len(rows), *self.row_shape), np.uint8), np.argsort(rows)
        videos = np.searchsorted(self._firsts, rows, "right") - 1
        numbers = rows - self._firsts[videos]
        groups = np.split(order, np.flatnonzero(np.diff(videos[order])) + 1)
        jobs = [self._threads.submit(self._read, self._videos[videos[at[0]]], numbers[at], at, pixels) for at in groups]
        for job in jobs:
            job.result()
        return pixels.reshape(len(rows), self.width), []

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.pop().close()

    def _counts(self, config: schema.DataStreamConfig) -> np.ndarray:
        """Returns the number of frames in each video. For sequences, a boundary file may list shorter clips instead."""
        is_cached = os.path.exists(config.boundary_file)
        if is_cached:
            counts = read_boundaries(config.boundary_file)
            if len(counts) == len(self._videos):
                list(self._threads.map(self._check_count, self._videos, counts.tolist()))
                return counts
            if not config.is_sequence:
                raise ConvnetError(
                    f"{config.boundary_file} has {len(counts)} counts of {counts.sum()} frames in all, but {self.name} "
                    f"has {len(self._videos)} videos; {RECOUNT}"
                )
        counts = np.array(list(self._threads.map(self._count, self._videos)))
        if config.boundary_file and not is_cached:
            with replacing(Path(config.boundary_file)) as (file,):
                file.write("".join(f"{count}\n" for count in counts).encode())
        return counts

    def _check_count(self, video: Video, cached: int) -> None:
        """Checks a cached frame count. Frames are decoded only if neither the header nor the packets confirm it."""
        self._check_open()
        if not (cached and video.seems_to_have(cached)) and (count := self._count(video)) != cached:
            raise ConvnetError(f"{video.path} has {count} frames, but {self._boundary_file} says {cached}; {RECOUNT}")

    def _count(self, video: Video) -> int:
        """Counts the frames by decoding them, as headers and packets often miscount."""
        count = 0
        for _ in video.all_frames():
            self._check_open()
            count += 1
        return count

    def _read(self, video: Video, numbers: np.ndarray, positions: np.ndarray, pixels: np.ndarray) -> None:
        """Writes the frames with these ascending `numbers` to those `positions` in `pixels`."""
        (colors, height, width), cursor = self.row_shape, self._cursor(video, numbers[0])
        for number, position in zip(numbers.tolist(), positions, strict=True):
            self._check_open()
            if number >= cursor.position:  # Otherwise the same frame is wanted again.
                if (frame := cursor.frame(number)) is None:
                    raise self._changed(video, f"{cursor.position} frames")
                row = frame_row(frame, (width, height), colors)
            pixels[position] = row
        if cursor.position < video.count:
            return self._keep(cursor)
        with contextlib.closing(cursor):
            if cursor.has_more():
                raise self._changed(video, "more frames")

    def _changed(self, video: Video, found: str) -> ConvnetError:
        if self._boundary_file:
            return ConvnetError(f"{video.path} has {found}, but {self._boundary_file} says {video.count}; {RECOUNT}")
        return ConvnetError(f"{video.path} has {found}, but it had {video.count}; leave it unchanged during a run.")

    def _cursor(self, video: Video, number: int) -> Cursor:
        with self._lock:
            if behind := [cursor for cursor in self._idle if cursor.video is video and cursor.position <= number]:
                self._idle.remove(nearest := max(behind, key=lambda cursor: cursor.position))
                return nearest
        return Cursor(video)

    def _keep(self, cursor: Cursor) -> None:
        with self._lock:
            self._idle.append(cursor)
            if len(self._idle) > MAX_IDLE_CURSORS:
                self._idle.pop(0).close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise CancelledError
