"""Checks the index of an MP4 or MOV file. FFmpeg allocates memory for every sample that it claims, as it opens it."""

import os
import struct
from collections.abc import Iterator
from typing import IO

from convnet.support.errors import ConvnetError

SAMPLE_SIZES = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsz")  # nested boxes, as in ISO/IEC 14496-12
MAX_SAMPLES_PER_BYTE = 64  # Old QuickTime files count each sample of compressed sound.


def check_index(path: str) -> None:
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        if (count := max(_sample_counts(file, 0, size), default=0)) > MAX_SAMPLES_PER_BYTE * size:
            raise ConvnetError(f"{path} is damaged: it claims {count:,} frames in {size:,} bytes. Fix or remove it.")


def _sample_counts(file: IO[bytes], start: int, end: int, depth: int = 0) -> Iterator[int]:
    """Yields the number of samples in each track. A file of another format has no such boxes."""
    while start + 8 <= end:
        file.seek(start)
        size, kind, long_size, count = struct.unpack(">I4sQI", file.read(20).ljust(20, b"\0"))
        header, size = (16, long_size) if size == 1 else (8, size or end - start)
        if size < header or not kind.isascii():
            return
        if kind == SAMPLE_SIZES[depth] == SAMPLE_SIZES[-1]:
            yield count
        elif kind == SAMPLE_SIZES[depth]:
            yield from _sample_counts(file, start + header, min(start + size, end), depth + 1)
        start += size
