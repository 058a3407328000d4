"""Reads the frames of one video by their numbers."""

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from PIL import Image

from convnet.data.images.bilinear import resized
from convnet.data.images.decoding import read_whole
from convnet.data.images.views import Size
from convnet.data.tables.file_lists import LIST_SUFFIXES, read_paths
from convnet.data.tables.reader import DETECTED, Columns
from convnet.data.video.index import check_index
from convnet.support.errors import ConvnetError
from cudamat.runtime.extras import how_to_install

MIN_PYAV = 17
MAX_FRAME_PIXELS = 8192 * 4352  # 8K, the largest frame of any level of H.264 or HEVC
MIN_TILT = 0.02  # the sine of about one degree
MAX_DECODED_GAP = 16  # Decoding this many frames is about as fast as seeking.
SEEK_TRIES = 3  # Some formats land after the key frame that is asked for.
TIMED_FORMATS = {"mp4", "matroska", "mpegts", "flv", "nut"}  # These store presentation times.
COUNTED_FORMATS = {"avi", "asf"}  # These store decoding times, which differ from those if there are B-frames.

Frames = Generator[Any, None, None]  # PyAV's video frames


def video_paths(name: str, columns: Columns = DETECTED) -> list[str]:
    """Returns the path of one video, or the paths in a list of videos."""
    extension = os.path.splitext(name)[1].lower()
    if extension and extension in LIST_SUFFIXES:
        return read_paths(name, columns=columns)
    if not os.path.isfile(name):
        raise ConvnetError(f"there is no video or .txt list '{name}' (the working directory is {os.getcwd()}).")
    return [name]


def frame_row(frame: Any, size: Size, colors: int) -> np.ndarray:
    """Returns the frame as a player shows it, stretched to `size` and ordered [color][y][x]."""
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        pixels = np.asarray(read_whole(Image.fromarray(frame.to_ndarray(format="rgba")), is_gray=colors == 1))
    else:
        pixels = frame.to_ndarray(format="rgb24" if colors == 3 else "gray")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        pixels = _displayed(pixels, np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].T)
    return resized(np.ascontiguousarray(np.atleast_3d(pixels)), size).transpose(2, 0, 1)


def _displayed(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies the rotation and mirroring of a `matrix` that maps stored (x, y) to displayed (x, y).

    As in FFmpeg, a rotation by other than a multiple of 90 degrees keeps the frame's size, and leaves black corners.
    """
    if not np.linalg.det(matrix):
        return pixels
    (a, b), (c, d) = matrix = matrix / np.linalg.norm(matrix, axis=0)
    if max(abs(b), abs(c)) < MIN_TILT:
        return pixels[:: round(d), :: round(a)]
    if max(abs(a), abs(d)) < MIN_TILT:
        return pixels.swapaxes(0, 1)[:: round(c), :: round(b)]
    image, inverse = Image.fromarray(pixels), np.linalg.inv(matrix)
    center = np.array(image.size) / 2
    mapping = np.column_stack([inverse, center - inverse @ center]).ravel().tolist()
    return np.asarray(image.transform(image.size, Image.Transform.AFFINE, mapping, Image.Resampling.BILINEAR))


class Video:
    """Holds what is known about a video file. `count` is its number of frames, from boundary_file or from counting."""

    def __init__(self, path: str, is_threaded: bool = True) -> None:
        self.path, self.count, self._is_threaded = path, 0, is_threaded
        self.can_seek = True  # This holds until the timestamps prove unfit for numbering the frames.
        self._times: tuple[np.ndarray, np.ndarray] | None = None

    def all_frames(self) -> Frames:
        with contextlib.closing(self.frames()) as frames:
            if (first := next(frames, None)) is None:
                raise ConvnetError(f"{self.path} has no frames; fix or remove it.")
            yield first
            yield from frames

    def frames(self, time: int | None = None) -> Frames:
        """Yields the frames from the start, or from about `time`."""
        with self._opened() as (container, stream):
            decoder = stream.codec_context
            decoder.thread_type, decoder.thread_count = "AUTO", 0 if self._is_threaded else 1
            if time is not None:
                container.seek(time, stream=stream)
            yield from container.decode(stream)

    def seems_to_have(self, count: int) -> bool:
        """Returns whether the header or the number of packets agrees with `count`. Nothing is decoded for this."""
        with self._opened() as (container, stream):
            return count == stream.frames or count == sum(1 for _ in _shown_packets(container, stream))

    def times(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sorted timestamps of all frames, and the numbers of the key frames. Nothing is decoded."""
        if self._times is None:
            with self._opened() as (container, stream):
                names = set(container.format.name.split(","))
                is_timed = names & TIMED_FORMATS or (names & COUNTED_FORMATS and not stream.codec_context.has_b_frames)
                shown = _shown_packets(container, stream)
                packets = sorted((packet.pts, packet.is_keyframe) for packet in shown if packet.pts is not None)
            times, are_keys = np.array(packets, np.int64).reshape(-1, 2).T
            self.can_seek &= bool(is_timed and len(times) == self.count and np.diff(times).all())
            self._times = times, np.flatnonzero(are_keys)
        return self._times

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            import av
        except ImportError:
            raise ConvnetError(f"reading video needs PyAV, of the extra `video`; {how_to_install('video')}.") from None
        if (version := int(av.__version__.split(".")[0])) < MIN_PYAV:
            raise ConvnetError(
                f"reading video needs PyAV {MIN_PYAV} or later, not {version}; {how_to_install('video')}."
            )
        limit = {"max_pixels": str(MAX_FRAME_PIXELS)}
        settings: dict[str, Any] = {"metadata_errors": "ignore"} if version < 19 else {}
        # PyAV 17 crashes on options if a file's streams are found only by probing, as in MPEG.
        if version > 17:
            settings["options"] = limit
        try:
            check_index(self.path)
            with av.open(os.path.abspath(self.path), **settings) as container:
                if not container.streams.video or not (decoder := container.streams.video[0].codec_context):
                    raise ConvnetError(f"{self.path} holds no video that can be decoded; convert or remove it.")
                if not 0 < decoder.width * decoder.height <= MAX_FRAME_PIXELS:
                    raise ConvnetError(
                        f"the frames of {self.path} are damaged, or have more pixels than the limit of "
                        f"{MAX_FRAME_PIXELS:,}; scale the video down, or remove it."
                    )
                decoder.options = limit
                yield container, container.streams.video[0]
        except (av.FFmpegError, OSError) as error:
            reason = error.strerror or error
            raise ConvnetError(f"cannot read the video {self.path}: {reason}. Fix or remove it.") from None


def _shown_packets(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)


class Cursor:
    """Reads an open video, for one thread at a time. `position` is the number of the next frame.

    After a seek, timestamps give the position, and each frame is checked against them. If a check fails, the cursor
    counts frames from the start instead.
    """

    def __init__(self, video: Video) -> None:
        self.video, self.position, self._has_sought = video, 0, False
        self._frames = video.frames()

    def frame(self, number: int) -> Any | None:
        """Returns frame `number`, which must be at least `position`, or None if the video ends before it."""
        if number > self.position + MAX_DECODED_GAP and (found := self._seek(number)) and self.position > number:
            return found
        while True:
            frame = next(self._frames, None)
            if self._has_sought and (frame is None or frame.pts != self.video.times()[0][self.position]):
                self.video.can_seek = False
                self._restart(self.video.frames(), 0)
            elif frame is None:
                return None
            else:
                self.position += 1
                if self.position > number:
                    return frame

    def has_more(self) -> bool:
        """Returns whether there is another frame, and consumes it."""
        return next(self._frames, None) is not None

    def close(self) -> None:
        self._frames.close()

    def _seek(self, number: int) -> Any | None:
        """Seeks to a key frame after `position` and up to `number`, and returns that frame, or None if it cannot."""
        times, keys = self.video.times()
        if not self.video.can_seek:
            return None
        for key in keys[(keys > self.position) & (keys <= number)][::-1][:SEEK_TRIES]:
            frames, frame = self.video.frames(int(times[key])), None
            with contextlib.suppress(ConvnetError):
                frame = next(frames, None)
            if frame and frame.key_frame and frame.pts is not None:
                at = int(np.searchsorted(times, frame.pts))
                if self.position < at <= number and times[at] == frame.pts and at in keys:
                    self._restart(frames, at + 1)
                    return frame
        return None

    def _restart(self, frames: Frames, position: int) -> None:
        self.close()
        self._frames, self.position, self._has_sought = frames, position, position > 0
