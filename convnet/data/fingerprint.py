"""Fingerprints a data set by its content, so that a run can tell changed data from data that was only moved."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from convnet.data.dataset import Dataset
from convnet.data.streams.stream import Stream
from convnet.formats.runs.record import Fingerprint

# Larger data is sampled, so that starting a run stays quick.
MAX_STREAM_BYTES, SAMPLED_RUNS = 64 << 20, 32
MAX_SIZED_FILES, MAX_READ_FILES, MAX_FILE_BYTES, READERS = 50_000, 1024, 64 << 10, 8


def fingerprint(dataset: Dataset) -> Fingerprint:
    files, digests = _digest_of_files(dataset.decoded_paths()), {}
    for name, stream in dataset.streams.items():
        digest = hashlib.sha256(b"normalize_local" * stream.config.normalize_local)
        for values in stream.statistics:
            digest.update(values.astype(np.float32).tobytes())
        if hasattr(stream.rows, "digests"):
            digest.update(b"".join(stream.rows.digests()))
        elif hasattr(stream.rows, "decode"):
            digest.update(files + _digest_of_files([stream.config.bbox_file] if stream.config.bbox_file else []))
        else:
            for values in _sampled_rows(stream, dataset.rows):
                digest.update(values.tobytes())
        digests[name] = digest.hexdigest()[:32]
    return Fingerprint(dataset.rows, digests, dataset.steps_per_epoch)


def _sampled_rows(stream: Stream, count: int) -> Iterator[np.ndarray]:
    """Yields all rows, or evenly spaced runs of them. Runs suit compressed files better than single rows do."""
    length = max(MAX_STREAM_BYTES // SAMPLED_RUNS // stream.row_bytes, 1)
    is_whole = length * SAMPLED_RUNS >= count
    for first in range(0, count, length) if is_whole else _evenly(count - length + 1, SAMPLED_RUNS):
        yield stream.rows.read(np.arange(first, min(first + length, count)))  # type: ignore[attr-defined]


def _digest_of_files(paths: Sequence[str]) -> bytes:
    """Hashes every file's name without its folder, the sizes of many files, and the first bytes of some."""
    digest = hashlib.sha256(os.fsencode("\0".join(path.rpartition(os.sep)[2] for path in paths)))
    with ThreadPoolExecutor(READERS) as threads:
        for describe, limit in ((_size, MAX_SIZED_FILES), (_first_bytes, MAX_READ_FILES)):
            sample = [paths[index] for index in _evenly(len(paths), limit)]
            for part in threads.map(functools.partial(_digest, describe), (sample[i::READERS] for i in range(READERS))):
                digest.update(part)
    return digest.digest()


def _digest(describe: Callable[[str], bytes], paths: Sequence[str]) -> bytes:
    digest = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError):  # Decoding reports the file, or skips it on request.
            digest.update(describe(path))
    return digest.digest()


def _size(path: str) -> bytes:
    return b"%d " % os.stat(path).st_size


def _first_bytes(path: str) -> bytes:
    if not os.path.isfile(path):  # Opening a pipe would block.
        return b""
    with open(path, "rb") as file:
        return file.read(MAX_FILE_BYTES)


def _evenly(count: int, limit: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, limit)).round().astype(np.int64).tolist()
