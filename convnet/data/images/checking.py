"""Finds unreadable images before training starts, without decoding those that look whole."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from convnet.data.images.decoding import explain, read_whole
from convnet.support.errors import ConvnetError

# A JPEG or PNG file that starts and ends like this was not cut short.
FRAMES = ((b"\xff\xd8\xff", b"\xff\xd9"), (b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"))
FRAME_BYTES, READERS = 8, 4


def check_images(paths: Sequence[str]) -> None:
    """Raises an error for the first image that is missing, is cut short, or is no image."""
    length = max(min(len(paths) // READERS, 1024), 1)
    threads = ThreadPoolExecutor(READERS, "convnet-checking")
    try:
        parts = threads.map(_problems, (paths[first : first + length] for first in range(0, len(paths), length)))
        problems = [problem for part in parts for problem in part]
    finally:
        threads.shutdown(cancel_futures=True)
    if problems:
        others = f" Nor can {len(problems) - 1:,} more be read." * (len(problems) > 1)
        raise ConvnetError(f"cannot read {problems[0]}.{others} Fix or remove it, or use --skip-bad.")


def _problems(paths: Sequence[str]) -> list[str]:
    problems = []
    for path in paths:
        try:
            if not _looks_whole(path):
                read_whole(path, is_gray=False)
        except Exception as error:  # A damaged file can make a decoder raise anything.
            problems.append(f"{path}: {explain(error)}")
    return problems


def _looks_whole(path: str) -> bool:
    if not os.path.isfile(path):  # Opening a pipe would block.
        return False
    with open(path, "rb", buffering=0) as file:
        start = file.read(FRAME_BYTES)
        file.seek(-len(start), os.SEEK_END)
        end = file.read()
    return any(start.startswith(first) and end.endswith(last) for first, last in FRAMES)
