"""Groups the consecutive rows of a stream, as frames, into sequences."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from convnet.data.images.box_rows import BoxRows
from convnet.data.rows import Chunk, location_of
from convnet.data.sizes import frames_per_row
from convnet.data.tables.boundaries import read_boundaries
from convnet.formats.pbtxt import schema
from convnet.support.errors import ConvnetError


def sequences_of(frames: Any, config: schema.DataStreamConfig, others: Iterable[Any] = ()) -> "Sequences":
    """Returns the sequences of `frames`. `others` are the open streams, whose videos these frames may label."""
    clips = _clips(frames, config, others)
    if isinstance(frames, BoxRows):
        return BoxSequences(frames, config, clips)
    return (DecodedSequences if hasattr(frames, "decode") else StoredSequences)(frames, config, clips)


def _clips(frames: Any, config: schema.DataStreamConfig, others: Iterable[Any]) -> np.ndarray:
    """Returns the number of frames in each clip. No clip runs from one video into the next."""
    source = next((rows for rows in (frames, *others) if hasattr(rows, "clips") and rows.count == frames.count), None)
    videos = source.clips if source else np.array([frames.count])
    clips = read_boundaries(config.boundary_file) if config.boundary_file else videos
    if clips.sum() != frames.count:
        raise ConvnetError(
            f"the {len(clips)} clips of {config.boundary_file or 'the videos'} have {clips.sum()} frames in all, but "
            f"{frames.name} has {frames.count} rows; give the number of frames in each clip, a line each"
            f"{', or remove that file if the videos have changed' if source and config.boundary_file else ''}."
        )
    if source and len(crossed := np.setdiff1d(np.cumsum(videos), np.cumsum(clips))):
        raise ConvnetError(
            f"a clip of {config.boundary_file} runs from one video of {source.name} into the next, after frame "
            f"{crossed[0]}; split that clip, or remove boundary_file to make each video a clip."
        )
    return clips


class Sequences:
    """Makes a row of each sequence by concatenating its frames. Whoever opened the frames closes them."""

    def __init__(self, frames: Any, config: schema.DataStreamConfig, clips: np.ndarray) -> None:
        if not 1 <= config.seq_length <= clips.max():
            raise ConvnetError(
                f"seq_length is {config.seq_length}; it must be from 1 to {clips.max()}, the longest clip's frames."
            )
        runs = np.maximum(clips - config.seq_length + 1, 0)
        self._ends = np.cumsum(runs)
        self._shifts = (np.cumsum(clips) - clips) - (
            self._ends - runs
        )  # for each clip, a row's first frame minus the row
        self._frames, self._length = frames, frames_per_row(config)
        self.name = f"{frames.name} in sequences of {config.seq_length}"
        self.count, self.width, self.dtype = int(self._ends[-1]), frames.width * self._length, frames.dtype
        self.row_shape, self.is_random = [self.width], getattr(frames, "is_random", False)
        if len(frames.row_shape) in (2, 3):
            colors, height, width = [1, *frames.row_shape][-3:]
            self.row_shape = [self._length * colors, height, width]
        if hasattr(frames, "image_size"):
            self.image_size = frames.image_size

    def location(self, row: int) -> str:
        location = location_of(self._frames, int(self._frames_of(np.array([row]))[0, 0]))
        return f"the sequence that starts at {location}" if self._length > 1 else location

    def _frames_of(self, rows: np.ndarray) -> np.ndarray:
        firsts = rows + self._shifts[np.searchsorted(self._ends, rows, "right")]
        return firsts[:, None] + np.arange(self._length)

    def _distinct_frames(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each frame that the rows need once, although sequences overlap, and each row's indices in them."""
        frames, positions = np.unique(self._frames_of(rows), return_inverse=True)
        return frames, positions.reshape(len(rows), self._length)


class StoredSequences(Sequences):
    def read(self, rows: np.ndarray) -> np.ndarray:
        frames, positions = self._distinct_frames(rows)
        return self._frames.read(frames)[positions].reshape(len(rows), self.width)


class BoxSequences(StoredSequences, BoxRows):
    """Gives each sequence the boxes of all its frames."""


class DecodedSequences(Sequences):
    def decode(self, rows: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, list[int]]:
        frames, positions = self._distinct_frames(rows)
        pixels, skipped = self._frames.decode(frames, chunk)
        is_skipped = np.isin(positions, skipped).any(axis=1)
        return pixels[positions].reshape(len(rows), self.width), np.flatnonzero(is_skipped).tolist()
